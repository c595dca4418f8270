//! Looking up rows of a table.

mod cpu;
mod cuda;

use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::base::shape::Dims;
use crate::tensor::Context;
use crate::tensor::host::{with_number, with_real};
use crate::tensor::launch::Kernel;
use crate::{DType, Device, Error, Result, Tensor};

/// The rows of `table`, `[count, width]`, that the integers `ids` name: `[…ids, width]`.
/// Under autocast, those of a 16-bit table are FP32.
pub fn embedding(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    require!(table.rank() == 2, "embedding", "the table must have two axes, not be {table:?}");
    require_ids("embedding", ids, table.shape()[0])?;
    autograd::apply(Rows("embedding", Context::unrounded(table.dtype())), &[table, ids])
}

/// Fails unless `ids` are integers from 0 to below `count`.
pub(super) fn require_ids(op: &'static str, ids: &Tensor, count: usize) -> Result<()> {
    require!(!ids.dtype().is_float(), op, "the ids must be integers, not {ids:?}");
    let Some((place, id)) = ids.first_outside(0..=count as i64 - 1)? else { return Ok(()) };
    Err(Error::op(op, format!("id {id}, at place {place}, is not among {count} entries")))
}

/// [`embedding`] for a matrix of any dtype, and ids that are known to be inside it.
pub(super) fn rows(op: &'static str, table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    autograd::apply(Rows(op, table.dtype()), &[table, ids])
}

/// With its name, and the result's dtype.
struct Rows(&'static str, DType);

impl Op for Rows {
    fn name(&self) -> &'static str {
        self.0
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let (name, table, ids) = (self.name(), &inputs[0], &inputs[1]);
        let [_, width] = table.dims()?;
        let (table, ids) = (table.dense(table.dtype())?, ids.dense(DType::I64)?);
        context.save(&ids);
        let shape: Dims = ids.shape().iter().copied().chain([width]).collect();
        let out = Tensor::empty(&shape, self.1, table.device())?;
        Kernel { name, inputs: &[&ids, &out], outputs: &[&out], flops: 0 }.launch(
            || with_number!(out.dtype(), cpu::gather(&table, &ids, &out)),
            |gpu| cuda::gather(gpu, &table, &ids, &out),
        )?;
        out.inherit_bounds(&table);
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let (table, ids, grad) = (&context.inputs[0], context.saved(0)?, grad.dense(grad.dtype())?);
        let wide = table.dtype.wide();
        // A tied head has left its gradient already, and the few rows that change go into that.
        let sums = match (table.dtype == wide).then(|| context.take_earlier(0)) {
            Some(Some(earlier)) => earlier.into_owned()?,
            _ => Tensor::zeros(&table.shape, wide, grad.device())?,
        };
        if grad.is_empty() {
            return Ok(vec![Some(sums), None]);
        }
        let plan = (grad.device() != Device::Cpu).then(|| cuda::Plan::new(&grad, ids, &sums));
        let plan = plan.transpose()?;
        let grad = plan.as_ref().map_or(&grad, |plan| &plan.grad);
        let touched = &sums.narrow(0, 0, table.shape[0].min(ids.len()))?;
        let outputs: &Vec<_> =
            &[touched].into_iter().chain(plan.iter().map(|x| &x.carries)).collect();
        Kernel {
            name: "embedding_grad",
            inputs: &[ids, grad, touched],
            outputs,
            flops: grad.len(),
        }
        .launch(
            || with_real!(wide, cpu::scatter(grad, ids, &sums)),
            |gpu| plan.as_ref().map_or(Ok(()), |plan| plan.sum_segments(gpu, ids)),
        )?;
        plan.as_ref().map_or(Ok(()), cuda::Plan::join_carries)?;
        Ok(vec![Some(sums), None])
    }
}
