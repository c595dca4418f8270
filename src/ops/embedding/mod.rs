//! The embedding, which looks up rows of a table.

mod cpu;
mod cuda;

use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::Context;
use crate::tensor::host::{with_number, with_real};
use crate::tensor::launch::Kernel;
use crate::{DType, Error, Result, Tensor};

/// Looks up the rows of `table`, which is `[count, width]`, that the integers `ids` name. The
/// result is `[…ids, width]`. Under autocast, the rows of a 16-bit table come out in FP32.
///
/// ```
/// use halfstep::{Device, Tensor, ops};
///
/// let table = Tensor::from_slice(&[0.0f32, 0.5, 1.0, 1.5], &[2, 2], Device::Cpu)?;
/// let ids = Tensor::from_slice(&[1i64, 0], &[2], Device::Cpu)?;
/// assert_eq!(ops::embedding(&table, &ids)?.to_vec::<f32>()?, [1.0, 1.5, 0.0, 0.5]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn embedding(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    require!(table.rank() == 2, "embedding", "the table must have two axes, not be {table:?}");
    require_ids("embedding", ids, table.shape()[0]).map_err(|error| table.blame(error))?;
    let dtype = Context::unrounded(table.dtype());
    autograd::apply(Lookup { name: "embedding", dtype }, &[table, ids])
}

/// Fails unless `ids` are integers from 0 to below `count`.
pub(super) fn require_ids(op: &'static str, ids: &Tensor, count: usize) -> Result<()> {
    require!(!ids.dtype().is_float(), op, "the ids must be integers, not {ids:?}");
    let Some((place, id)) = ids.first_outside(0..=count as i64 - 1)? else { return Ok(()) };
    Err(Error::op(op, format!("id {id}, at place {place}, is not among {count} entries")))
}

/// Does what [`embedding`] does, for a matrix of any dtype and ids that are known to be inside it.
pub(super) fn rows(name: &'static str, table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    autograd::apply(Lookup { name, dtype: table.dtype() }, &[table, ids])
}

struct Lookup {
    name: &'static str,
    /// The dtype of the result.
    dtype: DType,
}

impl Op for Lookup {
    fn name(&self) -> &'static str {
        self.name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let table = &inputs[0].to_contiguous()?;
        let ids = &inputs[1].dense(DType::I64)?;
        context.save(ids);
        let out = table.new_empty(&[ids.shape(), &table.shape()[1..]].concat(), self.dtype)?;
        Kernel { name: self.name, inputs: &[ids, &out], outputs: &[&out], flops: 0 }.launch(
            || with_number!(out.dtype(), cpu::gather(table, ids, &out)),
            |gpu| cuda::gather(gpu, table, ids, &out),
        )?;
        out.inherit_bounds(table);
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let table = &context.inputs[0];
        let ids = context.saved(0)?;
        let grad = grad.to_contiguous()?;
        let wide = table.dtype.wide();
        // If an output head shares this table, it has left its gradient already. The few rows that
        // change are then added to that.
        let sums = match (table.dtype == wide).then(|| context.take_earlier(0)) {
            Some(Some(earlier)) => earlier.into_owned()?,
            _ => Tensor::zeros(&table.shape, wide, grad.device())?,
        };
        if grad.is_empty() {
            return Ok(vec![Some(sums), None]);
        }
        let plan = grad.is_cuda().then(|| cuda::Plan::new(&grad, ids, &sums)).transpose()?;
        let plan = plan.as_ref();
        let grad = plan.map_or(&grad, |plan| &plan.grad);
        let touched = &sums.narrow(0, 0, table.shape[0].min(ids.len()))?;
        let outputs: &Vec<_> = &[touched].into_iter().chain(plan.map(|x| &x.carries)).collect();
        Kernel {
            name: "embedding_grad",
            inputs: &[ids, grad, touched],
            outputs,
            flops: grad.len(),
        }
        .launch(
            || with_real!(wide, cpu::scatter(grad, ids, &sums)),
            |gpu| plan.map_or(Ok(()), |plan| plan.sum_segments(gpu, ids)),
        )?;
        plan.map_or(Ok(()), cuda::Plan::join_carries)?;
        Ok(vec![Some(sums), None])
    }
}
