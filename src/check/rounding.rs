//! Checks rounding to each format against a search of all the format's values, and checks the
//! kernels that round weights or count what rounding did. Each must also give the CPU's bits.

use anyhow::{Context, Result, ensure};

use super::{Row, vector};
use crate::lab::Run;
use crate::optim::{Optimizer, Sgd};
use crate::{DType, Device, Format, Parameter, Precision, Rounding, Tensor};

/// A number format, described without the help of [`Format`].
#[derive(Clone, Copy)]
struct Definition {
    name: &'static str,
    /// The bits of the exponent. Fixed point has none.
    exponent: i32,
    /// The bits of the fraction.
    fraction: i32,
    /// How many of the highest codes are not finite numbers.
    reserved: i32,
    /// Whether a value past the largest rounds to the largest, and not to infinity.
    saturates: bool,
}

const FORMATS: [Definition; 12] = [
    Definition { name: "fp16", exponent: 5, fraction: 10, reserved: 1024, saturates: false },
    Definition { name: "bf16", exponent: 8, fraction: 7, reserved: 128, saturates: false },
    Definition { name: "fp8e4m3", exponent: 4, fraction: 3, reserved: 1, saturates: true },
    Definition { name: "fp8e5m2", exponent: 5, fraction: 2, reserved: 4, saturates: true },
    Definition { name: "fp6e2m3", exponent: 2, fraction: 3, reserved: 0, saturates: true },
    Definition { name: "fp6e3m2", exponent: 3, fraction: 2, reserved: 0, saturates: true },
    Definition { name: "fp4e2m1", exponent: 2, fraction: 1, reserved: 0, saturates: true },
    Definition { name: "fp5e1m3", exponent: 1, fraction: 3, reserved: 0, saturates: true },
    Definition { name: "e4m3", exponent: 4, fraction: 3, reserved: 8, saturates: false },
    Definition { name: "e2m1", exponent: 2, fraction: 1, reserved: 2, saturates: false },
    Definition { name: "e6m9", exponent: 6, fraction: 9, reserved: 512, saturates: false },
    Definition { name: "fixed16.8", exponent: 0, fraction: 8, reserved: 0, saturates: true },
];

/// Starts a run that is watched every so many steps, and prints no findings.
fn quiet_run(watch: u64) -> Run {
    let mut run = Run::new("").watch(watch);
    run.on_finding(|_| ());
    run
}

pub fn rows() -> Vec<Row> {
    let formats = FORMATS.map(|format| {
        Row::exact("rounding", move |device| rounds(format, device).context(format.name))
    });
    let recipes = [
        "bf16-pure",
        "fp16-pure",
        "bf16-stochastic",
        "bf16-kahan",
        "fp32+weights=fixed16.8-stochastic+moments=bf16-stochastic",
        "fp32+weights=e5m6-kahan+moments=fp8e4m3-scaled",
    ];
    let recipes = recipes
        .map(|recipe| Row::exact("recipe", move |device| updates(recipe, device).context(recipe)));
    formats.into_iter().chain(recipes).collect()
}

/// Lists the magnitudes of a format's finite codes in order, followed by the one that would come
/// next.
fn magnitudes(Definition { exponent, fraction, reserved, .. }: Definition) -> Vec<f64> {
    if exponent == 0 {
        return (0..=1 << 15).map(|code| f64::from(code) * 2f64.powi(-fraction)).collect();
    }
    let value = |code: i32| {
        let field = code >> fraction;
        let digits = code % (1 << fraction);
        let digits = digits + if field > 0 { 1 << fraction } else { 0 };
        f64::from(digits) * 2f64.powi(field.max(1) + 1 - (1 << (exponent - 1)) - fraction)
    };
    (0..=(1 << (exponent + fraction)) - reserved).map(value).collect()
}

fn bits(x: &Tensor) -> Result<Vec<u32>> {
    Ok(x.to_vec::<f32>()?.into_iter().map(f32::to_bits).collect())
}

fn rounds(definition: Definition, device: Device) -> Result<()> {
    let format: Format = definition.name.parse()?;
    let all = magnitudes(definition);
    let is_fixed = definition.exponent == 0;
    let last = all.len() - 1;
    // The inputs are every value of the format, and for some values the tie with the next one and
    // the floats on both sides of that tie.
    let ties = (0..last).filter(|i| i % 61 == 0 || !(130..last - 3).contains(i));
    let ties = ties.map(|i| f64::midpoint(all[i], all[i + 1]) as f32);
    let inputs = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]);
    let inputs = inputs.chain(all[..last].iter().map(|&x| x as f32)).chain([1e-45, f32::MAX]);
    let inputs: Vec<f32> = inputs.flat_map(|x| [x, -x]).collect();
    let value = |x: f32, code: usize| {
        let magnitude = match code {
            _ if code < last || (is_fixed && x < 0.0) => all[code],
            _ if definition.saturates => all[last - 1],
            _ => f64::INFINITY,
        };
        (magnitude as f32).copysign(x)
    };
    let nearest = |x: f32| {
        let size = f64::from(x.abs());
        let above = above(&all, x);
        let tie = f64::midpoint(all[above.saturating_sub(1)], all[above]);
        above - usize::from(size < tie || (size == tie && above % 2 == 1))
    };
    let round = |rounding: Rounding, device| {
        crate::seed(1);
        vector(&inputs, device)?.round_to(rounding, Format::FP32)
    };
    let plain = Rounding::to(format);
    let near = round(plain, device)?.to_vec::<f32>()?;
    let either = round(plain.stochastic(), device)?.to_vec::<f32>()?;
    for ((&x, near), either) in inputs.iter().zip(near).zip(either) {
        let want = value(x, nearest(x));
        let up = above(&all, x);
        ensure!(near.to_bits() == want.to_bits(), "{x:e} rounds to {near:e}, not {want:e}");
        let down = up - usize::from(all[up] > x.abs().into());
        ensure!([down, up].map(|i| value(x, i)).contains(&either), "{x:e} went to {either:e}");
    }
    for rounding in [plain.stochastic(), plain.scaled(), plain.scaled().stochastic()] {
        let same = bits(&round(rounding, device)?)? == bits(&round(rounding, Device::Cpu)?)?;
        ensure!(same, "{rounding} differs from the CPU's");
    }

    let count =
        |holds: &dyn Fn(f32) -> bool| inputs.iter().filter(|&&x| x != 0.0 && holds(x)).count();
    let is_past = |x: f32| match nearest(x) == last {
        true if is_fixed && x < 0.0 => f64::from(-x) > all[last] + all[1] / 2.0,
        past => past,
    };
    let is_subnormal = |x| !is_fixed && (1..1 << definition.fraction).contains(&nearest(x));
    let want = [count(&|x| nearest(x) == 0), count(&is_subnormal), count(&is_past)];
    let got = count_roundings(&inputs, plain, device)?;
    ensure!(got == want, "it counts {got:?} flushed, subnormal and overflowed, not {want:?}");
    Ok(())
}

/// Returns the first code whose magnitude is at least that of `x`, or else the last code.
fn above(all: &[f64], x: f32) -> usize {
    all.partition_point(|&value| value < x.abs().into()).min(all.len() - 1)
}

fn count_roundings(inputs: &[f32], rounding: Rounding, device: Device) -> Result<[usize; 3]> {
    let weight = Parameter::new(&Tensor::ones(&[1], DType::F32, device)?)?;
    let mut optimizer = Optimizer::new([weight.clone()], Sgd::new(0.1));
    let x = vector(inputs, device)?;
    let mut run = quiet_run(1);
    run.step(&weight, &mut optimizer, |optimizer| {
        x.round_to(rounding, Format::FP32)?;
        optimizer.backward(&weight.value().sum(..)?)?;
        optimizer.step()
    })?;
    let reading = run.readings().iter().find(|x| x.tensor == "input").context("no reading")?;
    for (exponent, count) in reading.histogram.bins() {
        let within = |x: &&f32| **x != 0.0 && (x.to_bits() >> 23 & 0xff) as i32 - 127 == exponent;
        let want = inputs.iter().filter(within).count() as u64;
        ensure!(count == want, "the histogram's count at 2^{exponent} is {count}, not {want}");
    }
    let shares = [reading.underflow, reading.subnormal, reading.overflow];
    Ok(shares.map(|share| (share * reading.nonzero as f64).round() as usize))
}

/// Trains two weights with a recipe on the device and on the CPU, and compares them. The learning
/// rate and the momentum are powers of two, so that only the recipe rounds.
fn updates(recipe: &str, device: Device) -> Result<()> {
    let recipe: Precision = recipe.parse()?;
    let train = |device| {
        crate::seed(1);
        let draw = |len: usize| {
            Tensor::randn(&[len], Device::Cpu)?
                .round_to(Format::FP8_E4M3, Format::FP32)?
                .to_device(device)
        };
        let weights = [Parameter::new(&draw(8192 + 37)?)?, Parameter::new(&draw(3)?)?];
        let mut optimizer = Optimizer::new(weights.clone(), Sgd::new(1.0 / 1024.0).momentum(0.5))
            .precision(recipe)
            .loss_scale(crate::LossScale::Static(1.0));
        let first = bits(&weights[0].value())?;
        let mut run = quiet_run(2);
        for _ in 0..3 {
            let slopes = [draw(8192 + 37)?, draw(3)?];
            let term = |i: usize| (weights[i].value() * &slopes[i])?.sum(..);
            run.step(&weights[..], &mut optimizer, |optimizer| {
                optimizer.backward(&(term(0)? + term(1)?)?)?;
                optimizer.step()
            })?;
        }
        let last = [bits(&weights[0].value())?, bits(&weights[1].value())?];
        ensure!(last[0] != first, "no weight moved");
        let lost = run.finish()?.last("lost_so_far").context("no reading")?;
        Ok((last, lost))
    };
    let (got, lost) = train(device)?;
    let (want, expected) = train(Device::Cpu)?;
    let format = recipe.weights.rounding().context("master weights")?.format;
    let held = |x: &u32| format.nearest(f32::from_bits(*x)).to_bits() == *x;
    ensure!(got.iter().flatten().all(held), "a weight is not in {format}");
    ensure!(got == want, "the weights differ from the CPU's");
    // The devices sum 8,192 terms in different orders.
    ensure!(
        (lost - expected).abs() < 1e-5,
        "{lost} of the update was lost, and {expected} on the CPU"
    );
    Ok(())
}
