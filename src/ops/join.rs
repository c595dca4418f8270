//! Ops that join tensors or pad them.

use std::borrow::Borrow;

use super::axis;
use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::map;
use crate::{DType, Error, Result, Tensor};

/// Joins tensors along an existing axis. Their other axes must match, and their dtypes are
/// promoted.
///
/// ```
/// use halfstep::{Device, Tensor, ops};
///
/// let x = Tensor::arange(0..2, Device::Cpu)?;
/// let y = Tensor::arange(5..8, Device::Cpu)?;
/// assert_eq!(ops::cat(&[&x, &y], 0)?.to_vec::<i64>()?, [0, 1, 5, 6, 7]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn cat(tensors: &[impl Borrow<Tensor>], along: isize) -> Result<Tensor> {
    let tensors: Vec<&Tensor> = tensors.iter().map(Borrow::borrow).collect();
    require!(!tensors.is_empty(), "cat", "there are no tensors to join");
    let first = tensors[0].shape();
    let axis = axis("cat", tensors[0], along)?;
    let fits = |x: &&Tensor| {
        x.rank() == first.len() && (0..x.rank()).all(|i| i == axis || x.shape()[i] == first[i])
    };
    if let Some(odd) = tensors.iter().find(|x| !fits(x)) {
        return Err(Error::op(
            "cat",
            format!("{:?} differ outside axis {along}", [tensors[0], odd]),
        ));
    }
    autograd::apply(Cat(axis), &tensors)
}

/// Joins tensors of one shape along a new axis, which is axis `at` of the result.
///
/// ```
/// use halfstep::{Device, Tensor, ops};
///
/// let x = Tensor::arange(0..3, Device::Cpu)?;
/// assert_eq!(ops::stack(&[&x, &x], -1)?.shape(), [3, 2]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn stack(tensors: &[impl Borrow<Tensor>], at: isize) -> Result<Tensor> {
    let tensors: Vec<&Tensor> = tensors.iter().map(Borrow::borrow).collect();
    require!(!tensors.is_empty(), "stack", "there are no tensors to join");
    if let Some(odd) = tensors.iter().find(|x| x.shape() != tensors[0].shape()) {
        return Err(Error::op("stack", format!("{:?} differ in shape", [tensors[0], odd])));
    }
    let rank = tensors[0].rank() as isize + 1;
    require!((-rank..rank).contains(&at), "stack", "a stack of {:?} has no axis {at}", tensors[0]);
    cat(&tensors.iter().map(|x| x.unsqueeze(at)).collect::<Result<Vec<_>>>()?, at)
}

impl Tensor {
    /// Adds `before` and `after` entries of `value` at the two ends of an axis.
    pub fn pad(&self, along: isize, [before, after]: [usize; 2], value: f64) -> Result<Self> {
        let axis = axis("pad", self, along)?;
        let filler = Self::full(value, &[], self.dtype(), self.device())?;
        let border = |len| {
            let mut shape = self.layout.shape.clone();
            shape[axis] = len;
            let too_large = |_| Error::op("pad", format!("cannot add {len} entries to {self:?}"));
            filler.broadcast_to(&shape).map_err(too_large)
        };
        cat(&[&border(before)?, self, &border(after)?], along)
    }
}

/// The op that joins its inputs along the axis that it holds.
struct Cat(usize);

impl Cat {
    /// Cuts `whole` into consecutive parts of these lengths.
    fn parts(&self, whole: &Tensor, lengths: impl Iterator<Item = usize>) -> Result<Vec<Tensor>> {
        let parts = lengths.scan(0, |end, len| {
            *end += len;
            Some(whole.narrow(self.0 as isize, *end - len, len))
        });
        parts.collect()
    }
}

impl Op for Cat {
    fn name(&self) -> &'static str {
        "cat"
    }

    fn forward(&self, inputs: &[Tensor], _: &mut Forward) -> Result<Tensor> {
        let lengths = inputs.iter().map(|x| x.shape()[self.0]);
        let mut shape = inputs[0].layout.shape.clone();
        shape[self.0] = lengths.clone().fold(0, usize::saturating_add);
        let dtype = inputs.iter().map(Tensor::dtype).fold(DType::U8, DType::promote);
        let out = inputs[0].new_empty(&shape, dtype)?;
        inputs
            .iter()
            .zip(self.parts(&out, lengths)?)
            .try_for_each(|(x, part)| map::copy(x, &part))?;
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let lengths = context.inputs.iter().map(|x| x.shape[self.0]);
        Ok(self.parts(grad, lengths)?.into_iter().map(Some).collect())
    }
}
