//! Checking gradients against finite differences.

use rand::{Rng, SeedableRng};

use crate::base::error::require;
use crate::tensor::Context;
use crate::{DType, Device, Result, Tensor};

/// The error of a central difference is about the square of this, plus the roundoff over it.
const STEP: f64 = 1e-6;
/// The tolerance leaves a thousandfold room above that error, for functions with large values or curvature.
const TOLERANCE: f64 = 1e-6;

/// Checks the gradients of `function` at `inputs` against finite differences, and names the first
/// element that is wrong.
///
/// Float inputs are taken to the CPU as F64, and integers as they are. Parameters read as F64 too,
/// so the function may run layers; buffers do not change.
///
/// The function runs twice for each element, so keep them small. Every run has the same random
/// stream, so dropout may be in it. To check second derivatives, let it return a
/// [derivative](Tensor::derivative).
///
/// ```
/// use halfstep::{Device, Tensor, gradcheck};
///
/// let x = Tensor::randn(&[2, 3], Device::Cpu)?;
/// gradcheck(&[&x], |x| x[0].softmax(-1)?.matmul(&x[0].t()?))?;
/// assert!(gradcheck(&[&x], |x| &x[0] * x[0].detach()).is_err());
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn gradcheck(inputs: &[&Tensor], function: impl Fn(&[Tensor]) -> Result<Tensor>) -> Result<()> {
    let prepare = |x: &&Tensor| match x.moved(Device::Cpu)? {
        x if x.dtype().is_float() => x.cast(DType::F64)?.tracked(),
        x => Ok(x),
    };
    let inputs = inputs.iter().map(prepare).collect::<Result<Vec<_>>>()?;
    let context = Context { gradcheck: true, ..Context::current() };
    let output = context.clone().replay(|| function(&inputs))?;
    require!(output.dtype() == DType::F64, "gradcheck", "F64 inputs must give F64, not {output:?}");
    // The outputs get unequal weights, so that errors in different outputs do not cancel.
    let mut generator = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let weights: Vec<f64> = (0..output.len()).map(|_| generator.random_range(0.5..1.5)).collect();
    let loss = (&output * Tensor::from_slice(&weights, output.shape(), Device::Cpu)?)?.sum(..)?;
    let floats: Vec<usize> = (0..inputs.len()).filter(|&i| inputs[i].dtype().is_float()).collect();
    let gradients = loss.gradients(&floats.iter().map(|&i| &inputs[i]).collect::<Vec<_>>())?;
    for (i, gradient) in floats.into_iter().zip(gradients) {
        let values = inputs[i].to_vec::<f64>()?;
        for (index, claimed) in gradient.to_vec::<f64>()?.into_iter().enumerate() {
            let moved = |by: f64| {
                let mut inputs = inputs.clone();
                let mut values = values.clone();
                values[index] += by;
                inputs[i] =
                    Tensor::from_slice(&values, inputs[i].shape(), Device::Cpu)?.tracked()?;
                context.clone().replay(|| function(&inputs))?.to_vec::<f64>()
            };
            let changes = moved(STEP)?.into_iter().zip(moved(-STEP)?).map(|(up, down)| up - down);
            let slope = changes.zip(&weights).map(|(change, weight)| change * weight).sum::<f64>()
                / (2.0 * STEP);
            require!(
                (claimed - slope).abs() <= TOLERANCE * (1.0 + slope.abs()),
                "gradcheck",
                "element {index} of input {i} has the gradient {claimed}, but finite \
                 differences give {slope}"
            );
        }
    }
    Ok(())
}
