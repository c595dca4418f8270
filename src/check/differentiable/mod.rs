//! How a differentiable op is checked.
//!
//! First, the CPU's F64 kernels are compared with the reference, and their gradients with finite
//! differences of the reference. Then the device runs the op in each format and on each kind of view.
//! Its values are compared with the reference, its gradients with the F64 gradients, and a GPU's
//! results with the CPU's. `second_order.rs` then checks its second derivatives.

mod second_order;

use anyhow::{Context, Result, ensure};
use ndarray::{Axis, Slice};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::reference::{Array, swap_last};
use super::{Row, launch_log};
use crate::{DType, Device, Precision, Tensor, bf16, f16};

type Run = dyn Fn(&[Tensor]) -> crate::Result<Tensor>;
type Reference = dyn Fn(&[Array]) -> Array;

/// The random stream is seeded with this before every run of an op.
pub const SEED: u64 = 7;

pub struct Case {
    label: String,
    shapes: Vec<Vec<usize>>,
    run: Box<Run>,
    reference: Box<Reference>,
    terms: usize,
    roundings: usize,
    same_bits: bool,
}

/// Returns the generator from which a check draws its inputs.
pub fn seeded() -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(SEED)
}

/// Draws values of either sign with magnitudes from 1/4 to 2. That keeps quotients and their
/// derivatives in FP16's range.
pub fn random(shape: &[usize], generator: &mut ChaCha8Rng) -> Array {
    let draw = || generator.random_range(0.25..2.0) * if generator.random() { 1.0 } else { -1.0 };
    Array::from_shape_simple_fn(shape, draw)
}

/// Returns the largest relative error of one rounding to `dtype`.
pub fn roundoff(dtype: DType) -> f64 {
    0.5 * match dtype {
        DType::F16 => f16::EPSILON.into(),
        DType::BF16 => bf16::EPSILON.into(),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}

pub fn rounded(x: &Array, dtype: DType) -> Array {
    x.mapv(|x| dtype.nearest(x))
}

/// Makes a tensor from an array. The values are rounded on the CPU, so every device gets the same.
pub fn upload(x: &Array, dtype: DType, device: Device) -> crate::Result<Tensor> {
    Tensor::from_ndarray(x, Device::Cpu)?.to_dtype(dtype)?.to_device(device)
}

/// Compares a result with the wanted array, and returns the largest error as a fraction of its
/// limit. `limit` is given the wanted value. It fails if any error is past its limit or is NaN.
pub fn compare(got: &Tensor, want: &Array, limit: impl Fn(f64) -> f64) -> Result<f64> {
    ensure!(got.shape() == want.shape(), "the shape is {:?}, not {:?}", got.shape(), want.shape());
    let mut worst = 0f64;
    for (place, (got, &want)) in got.to_vec::<f64>()?.into_iter().zip(want).enumerate() {
        let error = (got - want).abs();
        let limit = limit(want);
        ensure!(error <= limit, "element {place} is {got:e}, not {want:e} ± {limit:.1e}");
        worst = worst.max(error / limit);
    }
    Ok(worst)
}

/// How an input lies in memory.
#[derive(Clone, Copy, Debug)]
enum View {
    Contiguous,
    /// The input starts one element into a buffer with longer rows, and is surrounded by NaNs.
    Offset,
    /// The input is stored with its last two axes swapped.
    Transposed,
}

impl View {
    fn of(self, x: &Array, dtype: DType, device: Device) -> crate::Result<Tensor> {
        match (self, x.ndim()) {
            (Self::Offset, rank @ 1..) => {
                let mut shape = x.shape().to_vec();
                let len = shape[rank - 1];
                shape[rank - 1] += 3;
                let mut buffer = Array::from_elem(shape, f64::NAN);
                buffer.slice_axis_mut(Axis(rank - 1), Slice::from(1..=len)).assign(x);
                upload(&buffer, dtype, device)?.narrow(-1, 1, len)
            }
            (Self::Transposed, 2..) => upload(&swap_last(x), dtype, device)?.t(),
            _ => upload(x, dtype, device),
        }
    }
}

/// One way to run an op.
#[derive(Clone, Copy, Debug)]
struct Format {
    /// The dtype of the inputs.
    dtype: DType,
    autocast: Option<Precision>,
}

const F64: Format = Format { dtype: DType::F64, autocast: None };

impl Format {
    /// The dtype with the precision of the least precise values in this format.
    fn narrowest(self) -> DType {
        match self.autocast {
            // TF32 has as many fraction bits as FP16.
            Some(Precision::TF32) => DType::F16,
            autocast => autocast.map_or(self.dtype, Precision::dtype),
        }
    }

    fn is_supported(self, device: Device) -> bool {
        let own = if self.dtype == DType::BF16 { Precision::BF16 } else { Precision::FP32 };
        device.require(self.autocast.unwrap_or(own)).is_ok()
    }
}

impl Case {
    pub fn new(
        label: impl ToString,
        shapes: &[&[usize]],
        run: impl Fn(&[Tensor]) -> crate::Result<Tensor> + 'static,
        reference: impl Fn(&[Array]) -> Array + 'static,
    ) -> Self {
        Self {
            label: label.to_string(),
            shapes: shapes.iter().map(|shape| shape.to_vec()).collect(),
            run: Box::new(run),
            reference: Box::new(reference),
            terms: 0,
            roundings: 0,
            same_bits: false,
        }
    }

    /// Sets the length of the longest sum in either pass, which widens the tolerance.
    pub fn terms(self, terms: usize) -> Self {
        Self { terms, ..self }
    }

    /// Sets how many times values are rounded to 16 bits on the way to a result.
    pub fn roundings(self, roundings: usize) -> Self {
        Self { roundings, ..self }
    }

    /// Requires that a GPU's results equal the CPU's.
    pub fn same_bits(self) -> Self {
        Self { same_bits: true, ..self }
    }

    pub fn row(self, op: &'static str) -> Row {
        Row::new(op, move |device| {
            self.check(device).with_context(|| format!("{} {:?}", self.label, self.shapes))
        })
    }

    fn value(&self, inputs: &[Tensor], format: Format) -> crate::Result<Tensor> {
        crate::seed(SEED);
        match format.autocast {
            Some(precision) => crate::autocast(precision, || (self.run)(inputs)),
            None => (self.run)(inputs),
        }
    }

    /// Runs the op. It returns the op's value, followed by each input's gradient of the sum of that
    /// value times `weights`.
    fn evaluate(
        &self,
        inputs: &[Array],
        weights: &Array,
        format: Format,
        view: View,
        device: Device,
    ) -> Result<Vec<Tensor>> {
        let inputs = inputs.iter().map(|x| view.of(x, format.dtype, device)?.tracked());
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let value = self.value(&inputs, format)?;
        launch_log::note(device, "backward");
        let loss = (&value * view.of(weights, value.dtype(), device)?)?.sum(..)?;
        let gradients = loss.gradients(&Vec::from_iter(&inputs))?;
        Ok([value].into_iter().chain(gradients).collect())
    }

    /// Returns the error that each element of `got` may have. One part is the element's own
    /// rounding. The rest is for the roundings on the way and for the arithmetic, and is relative
    /// to the largest value, which the inputs make at least about 1. Tensor cores round toward
    /// zero, so a sum's error grows with its length, and not with the square root of it.
    fn limit(&self, got: &Tensor, want: &Array, narrowest: DType) -> impl Fn(f64) -> f64 {
        let own = roundoff(got.dtype());
        let largest = want.fold(1f64, |most, x| most.max(x.abs()));
        let arithmetic = roundoff(narrowest.max(DType::F32)) * (16.0 + self.terms as f64 / 2.0);
        let on_the_way = roundoff(narrowest) * self.roundings as f64;
        move |want| own * want.abs() + (arithmetic + on_the_way) * largest
    }

    fn check(&self, device: Device) -> Result<f64> {
        let mut generator = seeded();
        let inputs: Vec<Array> =
            self.shapes.iter().map(|shape| random(shape, &mut generator)).collect();
        let weights = random((self.reference)(&inputs).shape(), &mut generator);
        let worst = self.check_f64(&inputs, &weights, &mut generator).context("f64")?;
        // Each format has kernels of its own, so a failure in one does not end the check.
        let mut shares = Vec::new();
        let plain = [DType::F32, DType::BF16, DType::F16].map(|dtype| Format { dtype, ..F64 });
        let mixed = [Precision::TF32, Precision::BF16, Precision::FP16]
            .map(|precision| Format { dtype: DType::F32, autocast: Some(precision) });
        for format in [plain, mixed].concat().into_iter().filter(|x| x.is_supported(device)) {
            let share = self.check_format(&inputs, &weights, format, device);
            shares.push(launch_log::outcome(device, share));
        }
        let second_order = self.check_second_order(&inputs, &weights, device, &mut generator);
        shares.push(launch_log::outcome(device, second_order.context("second derivatives")));
        shares.into_iter().try_fold(worst, |worst, share| Ok(worst.max(share?)))
    }

    fn check_format(
        &self,
        inputs: &[Array],
        weights: &Array,
        format: Format,
        device: Device,
    ) -> Result<f64> {
        let narrowest = format.narrowest();
        let inputs: Vec<Array> = inputs.iter().map(|x| rounded(x, narrowest)).collect();
        let weights = rounded(weights, narrowest);
        let evaluate =
            |format, view, device| self.evaluate(&inputs, &weights, format, view, device);
        let exact = evaluate(F64, View::Contiguous, Device::Cpu)?;
        let mut wants = exact.iter().map(Tensor::to_ndarray).collect::<Result<Vec<Array>, _>>()?;
        wants[0] = (self.reference)(&inputs);
        let mut worst = 0f64;
        // Autocast copies its inputs, so a view would test no more of the op.
        let views = [View::Transposed, View::Contiguous, View::Offset];
        for &view in &views[..if format.autocast.is_some() { 1 } else { 3 }] {
            let place = |i| match i {
                0 => format!("{format:?}, {view:?}, value"),
                _ => format!("{format:?}, {view:?}, gradient {i}"),
            };
            let results = evaluate(format, view, device).with_context(|| place(0))?;
            for (i, (got, want)) in results.iter().zip(&wants).enumerate() {
                let share = compare(got, want, self.limit(got, want, narrowest));
                worst = worst.max(share.with_context(|| place(i))?);
                if i == 0 {
                    launch_log::note(device, "forward passed");
                }
            }
            if device == Device::Cpu {
                continue;
            }
            let on_cpu = evaluate(format, view, Device::Cpu)?;
            let both = if self.same_bits { 0.0 } else { 2.0 };
            for (i, (got, cpu)) in results.iter().zip(on_cpu).enumerate() {
                ensure!(got.dtype() == cpu.dtype(), "{}: {got:?}, but {cpu:?}", place(i));
                let limit = self.limit(got, &wants[i], narrowest);
                compare(got, &cpu.to_ndarray()?, |want| both * limit(want))
                    .with_context(|| format!("{}, against the CPU", place(i)))?;
            }
            launch_log::note(device, "passed");
        }
        Ok(worst)
    }

    fn check_f64(
        &self,
        inputs: &[Array],
        weights: &Array,
        generator: &mut ChaCha8Rng,
    ) -> Result<f64> {
        let results = self.evaluate(inputs, weights, F64, View::Offset, Device::Cpu)?;
        let want = (self.reference)(inputs);
        // The limit is doubled, because the reference has rounding errors too.
        let limit = self.limit(&results[0], &want, DType::F64);
        let worst = compare(&results[0], &want, |want| 2.0 * limit(want))?;
        // Each gradient is compared with a central difference along a random direction, which a
        // wrong element anywhere would upset. For each term, the difference's own error is about
        // the square of the step plus the roundoff divided by the step.
        const STEP: f64 = 1e-5;
        for (i, gradient) in results[1..].iter().enumerate() {
            let direction = random(inputs[i].shape(), generator);
            let moved = |by: f64| {
                let mut inputs = inputs.to_vec();
                inputs[i].scaled_add(by, &direction);
                (self.reference)(&inputs)
            };
            let slope = ((moved(STEP) - moved(-STEP)) * weights).sum() / (2.0 * STEP);
            let terms = gradient.to_ndarray::<f64>()? * &direction;
            let limit = 100.0 * STEP * STEP * (1.0 + terms.mapv(f64::abs).sum());
            let claimed = terms.sum();
            ensure!(
                (claimed - slope).abs() <= limit,
                "gradient {} gives the slope {claimed}, not {slope}",
                i + 1
            );
        }
        Ok(worst)
    }
}
