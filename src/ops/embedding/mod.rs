//! The embedding, which looks up rows of a table, and its transpose, which adds to them.

mod cpu;
mod cuda;

use crate::autograd::{self, Backward, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::Context;
use crate::tensor::host::with_number;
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
        accumulate("embedding_grad", &sums, ids, &grad)?;
        Ok(vec![Some(sums), None])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let shape = context.inputs[0].shape();
        let ids = context.saved(0)?;
        let zeros = Tensor::zeros(shape, grad.dtype(), grad.device())?;
        let terms = grad.reshape(&[ids.len(), shape[1]])?;
        Ok(vec![Some(add_rows(self.name, &zeros, &ids.reshape(&[ids.len()])?, &terms)?), None])
    }
}

/// Returns the matrix `table` with each row of `terms` added to the row that its id names. `ids` is
/// a vector that is known to be inside the table.
pub(super) fn add_rows(
    name: &'static str,
    table: &Tensor,
    ids: &Tensor,
    terms: &Tensor,
) -> Result<Tensor> {
    autograd::apply(AddRows { name }, &[table, ids, terms])
}

struct AddRows {
    name: &'static str,
}

impl Op for AddRows {
    fn name(&self) -> &'static str {
        self.name
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let [table, ids, terms] = inputs else { unreachable!("three inputs") };
        let dtype = table.dtype().promote(terms.dtype());
        let ids = &ids.dense(DType::I64)?;
        context.save_for(2, ids);
        let terms =
            terms.dense(if terms.dtype().is_float() { terms.dtype() } else { dtype.wide() })?;
        let sums = table.copied(dtype.wide())?;
        accumulate(self.name, &sums, ids, &terms)?;
        sums.cast(dtype)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let terms = context.gradient(2, |_| rows(self.name, grad, context.saved(0)?))?;
        Ok(vec![context.gradient(0, |_| Ok(grad.clone()))?, None, terms])
    }
}

/// Adds each row of `terms` to the row of `sums` that its id names, in place. All are contiguous.
/// Either `sums` has FP32 or F64 and `terms` has floats, or both have I64.
fn accumulate(name: &'static str, sums: &Tensor, ids: &Tensor, terms: &Tensor) -> Result<()> {
    if terms.is_empty() {
        return Ok(());
    }
    let is_sorted = terms.is_cuda() && sums.dtype().is_float();
    let plan = is_sorted.then(|| cuda::Plan::new(terms, ids, sums)).transpose()?;
    let plan = plan.as_ref();
    let terms = plan.map_or(terms, |plan| &plan.grad);
    let touched = &sums.narrow(0, 0, sums.shape()[0].min(ids.len()))?;
    let outputs: &Vec<_> = &[touched].into_iter().chain(plan.map(|x| &x.carries)).collect();
    Kernel { name, inputs: &[ids, terms, touched], outputs, flops: terms.len() }.launch(
        || with_number!(sums.dtype(), cpu::scatter(terms, ids, sums)),
        |gpu| match plan {
            Some(plan) => plan.sum_segments(gpu, ids),
            None => cuda::add_integers(gpu, terms, ids, sums),
        },
    )?;
    plan.map_or(Ok(()), cuda::Plan::join_carries)
}

/// Returns, for each id below `count`, the last position at which `ids` has it. Positions count from
/// 1 in row-major order, and 0 means none. The ids must be known to be below `count`.
pub(super) fn last_positions(ids: &Tensor, count: usize) -> Result<Tensor> {
    let ids = &ids.dense(DType::I64)?;
    let last = Tensor::zeros(&[count], DType::I64, ids.device())?;
    if !ids.is_empty() {
        Kernel { name: "last_positions", inputs: &[ids], outputs: &[&last], flops: 0 }.launch(
            || cpu::last_positions(ids, &last),
            |gpu| cuda::last_positions(gpu, ids, &last),
        )?;
    }
    Ok(last)
}
