use halfstep::{
    Format, LossScale, Precision, Rounding, Weights, autocast, bf16, f16, record_launches, seed,
};
use rand::{Rng, SeedableRng};

use super::*;

fn round(x: &[f32], rounding: impl Into<Rounding>, device: Device) -> Vec<f32> {
    values(&tensor(x, &[x.len()], device).round_to(rounding, Format::FP32).unwrap())
}

#[test]
fn rounding_agrees_with_the_half_crate_on_every_code_and_on_random_bits() {
    let mut generator = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let codes = (0..=u16::MAX).flat_map(|x| [f16::from_bits(x).into(), bf16::from_bits(x).into()]);
    let all: Vec<f32> =
        codes.chain((0..100_000).map(|_| f32::from_bits(generator.random()))).collect();
    let theirs: [fn(f32) -> f32; 2] = [|x| f16::from_f32(x).into(), |x| bf16::from_f32(x).into()];
    on_each_device(|device| {
        for (format, theirs) in [Format::FP16, Format::BF16].into_iter().zip(theirs) {
            for (&x, got) in all.iter().zip(round(&all, format, device)) {
                let agrees =
                    |y: f32| y.to_bits() == theirs(x).to_bits() || (y.is_nan() && x.is_nan());
                assert!(agrees(got) && agrees(format.nearest(x)), "{x:e} in {format} is {got:e}");
            }
        }
        Ok(())
    });
}

#[test]
fn stochastic_rounding_is_unbiased_and_follows_the_seed() {
    const COUNT: usize = 40_000;
    on_each_device(|device| {
        // Each case is a value with its two neighbors in the format. The values are normal,
        // subnormal, below the least number, and in fixed point.
        for (format, x, [low, high]) in [
            ("bf16", 1.001, [1.0, 1.0078125]),
            ("fp8e4m3", -0.3, [-0.3125, -0.28125]),
            ("fp16", 2f32.powi(-24) * 2.9, [2f32.powi(-23), 3.0 * 2f32.powi(-24)]),
            ("e4m3", 1e-4, [0.0, 2f32.powi(-9)]),
            ("fixed16.8", 100.003, [100.0, 100.0 + 1.0 / 256.0]),
        ] {
            let rounding = Rounding::to(format.parse()?).stochastic();
            let draw = || round(&[x; COUNT], rounding, device);
            seed(5);
            let first = draw();
            let second = draw();
            assert!(first.iter().all(|&y| y == low || y == high), "{format}");
            let ups = first.iter().filter(|&&y| y == high).count() as f32 / COUNT as f32;
            let chance = (x - low) / (high - low);
            let deviation = (chance * (1.0 - chance) / COUNT as f32).sqrt();
            assert!((ups - chance).abs() < 4.0 * deviation, "{format}: {ups} for {chance}");
            seed(5);
            assert!(draw() == first && first != second, "{format}");
            seed(6);
            assert!(draw() != first, "{format}");
        }
        Ok(())
    });
}

#[test]
fn each_pass_has_its_own_rule_and_scaling_fits_the_tensor() {
    on_each_device(|device| {
        let x = parameter(&[0.3, -1000.0], &[2], device).value();
        let y = x.round_to(Format::FP8_E4M3, Format::fixed(8, 2)?)?;
        assert_eq!(values(&y), [0.3125, -448.0]);
        assert_eq!(gradient(&(y * tensor(&[0.6, 99.0], &[2], device))?, &x), [0.5, 31.75]);

        let unit = 2f32.powi(-40);
        let tiny = [300.0 * unit, -0.3 * unit, 1e-4 * unit];
        assert_eq!(round(&tiny, Format::FP8_E4M3, device), [0.0; 3]);
        let scaled = Rounding::to(Format::FP8_E4M3).scaled();
        assert_eq!(round(&tiny, scaled, device), [288.0 * unit, -0.3125 * unit, 0.0]);
        assert_eq!(round(&[0.0, 0.0], scaled, device), [0.0; 2]);
        assert_eq!(round(&[], scaled, device), [0.0; 0]);
        // Clamping an infinity would hide an overflow from the optimizer.
        assert_eq!(
            round(&[f32::INFINITY, 1e9], Format::FP8_E5M2, device),
            [f32::INFINITY, 57344.0]
        );
        assert_refused(ids(&[1], &[1], device).round_to(scaled, scaled), &["round_to"]);
        Ok(())
    });
}

#[test]
fn a_simulated_matmul_rounds_each_operand_once_for_its_three_products() {
    let Precision { forward, backward, .. } = Precision::FP8;
    on_each_device(|device| {
        // A matrix on the right makes a linear layer, and a stack makes a batched matmul.
        for shape in [&[8, 4][..], &[2, 8, 4]] {
            let x = Tensor::randn(&[2, 3, 8], device)?.tracked()?;
            let w = Tensor::randn(shape, device)?.tracked()?;
            let grad = Tensor::randn(&[2, 3, 4], device)?;
            let products = |y: Tensor| -> Result<Vec<_>> {
                Ok(y.gradients_from(&grad, &[&x, &w])?.iter().chain([&y]).map(values).collect())
            };
            let (got, launches) =
                record_launches(|| products(autocast(Precision::FP8, || x.matmul(&w))?))?;
            let rounded = |x: &Tensor| x.round_to(forward, Format::FP32);
            let y = rounded(&x)?.matmul(&rounded(&w)?)?.round_to(Format::FP32, backward)?;
            assert_eq!(got, products(y)?, "{shape:?}");
            assert_eq!(launches.iter().filter(|launch| launch.name == "round_to").count(), 3);
        }
        Ok(())
    });
}

#[test]
fn names_parse_and_print_and_bad_ones_are_refused() {
    for name in [
        "fp32",
        "tf32",
        "bf16",
        "fp16",
        "fp16-unscaled",
        "fp16-pure",
        "bf16-pure",
        "bf16-stochastic",
        "bf16-kahan",
        "fp8",
        "e4m3",
        "fixed16.8",
        "fp16+loss-scale=0.25",
        "fp16+loss-scale=2^-16",
        "fp8+backward=e5m2-stochastic-scaled+moments=bf16",
    ] {
        let recipe: Precision = format!(" {} ", name.to_uppercase()).parse().unwrap();
        assert_eq!(recipe.to_string(), name);
    }
    assert_eq!(Precision::BF16_KAHAN.weights, Weights::Kahan(Format::BF16.into()));
    assert_eq!(Precision::FP16_PURE.loss_scale, Some(LossScale::Dynamic));
    assert_eq!("e5m10".parse::<Precision>().unwrap(), Precision::FP16_UNSCALED);
    for (name, cause) in [
        ("", "not a preset"),
        ("e9m3", "2 to 8 exponent bits"),
        ("e4m99999999999", "eXmY"),
        ("fixed40.8", "2 to 24 bits"),
        ("bf16+speed=1", "forward, backward"),
        ("bf16+weights=bf16-often", "stochastic or scaled"),
        ("fp16+loss-scale=-1", "above 0"),
    ] {
        assert_refused(name.parse::<Precision>(), &[cause]);
    }
}
