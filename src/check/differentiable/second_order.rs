//! How an op's second derivatives are checked. In F64 they are compared with finite differences of its
//! gradients, and in FP32 and under autocast with those in F64.

use anyhow::{Context, Result};
use rand_chacha::ChaCha8Rng;

use super::{Array, Case, F64, Format, View, compare, launch_log, random, rounded, roundoff};
use crate::{DType, Device, Precision, Tensor};

/// Larger cases exist to cross a kernel's tiles. Second derivatives have no kernels of their own, so
/// a GPU checks them only up to this number of input elements.
const MAX_SECOND_ORDER_LEN: usize = 4096;

impl Case {
    /// Returns how each result of [`Case::evaluate`] changes as the inputs move in `directions`. These
    /// are the gradients of the sum of the op's gradients times `directions`: first with respect to
    /// `weights`, and then to each input.
    fn differentiate_twice(
        &self,
        [inputs, directions]: [&[Array]; 2],
        weights: &Array,
        format: Format,
        device: Device,
    ) -> Result<Vec<Tensor>> {
        let view = View::Transposed;
        let inputs = inputs.iter().map(|x| view.of(x, format.dtype, device)?.tracked());
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let weights = view.of(weights, format.dtype, device)?.tracked()?;
        let loss = (self.value(&inputs, format)? * &weights)?.sum(..)?;
        let mut slope = Tensor::zeros(&[], format.dtype, device)?;
        for (gradient, direction) in
            loss.gradients_with_graph(&Vec::from_iter(&inputs))?.iter().zip(directions)
        {
            slope = (slope + (gradient * view.of(direction, format.dtype, device)?)?.sum(..)?)?;
        }
        Ok(slope.gradients(&Vec::from_iter([&weights].into_iter().chain(&inputs)))?)
    }

    pub(super) fn check_second_order(
        &self,
        inputs: &[Array],
        weights: &Array,
        device: Device,
        generator: &mut ChaCha8Rng,
    ) -> Result<f64> {
        let directions = &Vec::from_iter(inputs.iter().map(|x| random(x.shape(), generator)));
        let exact = self.differentiate_twice([inputs, directions], weights, F64, Device::Cpu)?;
        // The step is short, so that no element crosses a kink. The difference's error is then the
        // roundoff divided by the step, for which the limit leaves a thousandfold room.
        const STEP: f64 = 1e-7;
        let moved = |by: f64| {
            let inputs = Vec::from_iter(inputs.iter().zip(directions).map(|(x, way)| x + way * by));
            self.evaluate(&inputs, weights, F64, View::Contiguous, Device::Cpu)
        };
        for (i, ((got, up), down)) in exact.iter().zip(moved(STEP)?).zip(moved(-STEP)?).enumerate()
        {
            let up = up.to_ndarray::<f64>()?;
            let want = (&up - down.to_ndarray::<f64>()?) / (2.0 * STEP);
            let largest = want.iter().chain(&up).fold(1f64, |most, x| most.max(x.abs()));
            compare(got, &want, |_| 1e3 * roundoff(DType::F64) / STEP * largest)
                .with_context(|| format!("f64, result {i}"))?;
        }

        let is_small = inputs.iter().map(Array::len).sum::<usize>() <= MAX_SECOND_ORDER_LEN;
        let device = if is_small { device } else { Device::Cpu };
        let mut worst = 0f64;
        for autocast in [None, Some(Precision::BF16), Some(Precision::FP16)] {
            let format = Format { dtype: DType::F32, autocast };
            if !format.is_supported(device) {
                continue;
            }
            let narrowest = format.narrowest();
            let round = |all: &[Array]| Vec::from_iter(all.iter().map(|x| rounded(x, narrowest)));
            let arrays = [&round(inputs)[..], &round(directions)];
            let weights = &rounded(weights, narrowest);
            let wants = self.differentiate_twice(arrays, weights, F64, Device::Cpu)?;
            let results = self.differentiate_twice(arrays, weights, format, device)?;
            for (i, (got, want)) in results.iter().zip(wants).enumerate() {
                let want = &want.to_ndarray()?;
                // A result passes through four runs of the op's arithmetic: the composed form and
                // its gradient, each forward and backward. Each of them may round its result.
                let limit = self.limit(got, want, narrowest);
                let largest = want.fold(1f64, |most, x| most.max(x.abs()));
                let share =
                    compare(got, want, |want| 4.0 * (limit(want) + roundoff(narrowest) * largest));
                worst = worst.max(share.with_context(|| format!("{format:?}, result {i}"))?);
            }
        }
        launch_log::note(device, "passed");
        Ok(worst)
    }
}
