//! Attention as a composition of other ops. It stores the scores, and in return it can add a bias to
//! them and has derivatives of every order.

use super::{AttentionOp, NAME, require_alike};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::ops::{cat, dropout, keep};
use crate::tensor::Context;
use crate::{DType, Device, Precision, Result, Tensor};

/// An op that only takes its input as the fused kernels would: cast by autocast, and rounded by a
/// simulated precision.
struct AsOperand;

impl Op for AsOperand {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cast(&self, _input: usize) -> Cast {
        Cast::Autocast
    }

    fn forward(&self, inputs: &[Tensor], _: &mut Forward) -> Result<Tensor> {
        Ok(inputs[0].clone())
    }

    fn backward(&self, grad: &Tensor, _: &Backward) -> Result<Gradients> {
        Ok(vec![Some(grad.clone())])
    }
}

impl AttentionOp {
    /// Computes attention with a `bias`. Like the fused kernels, it takes its inputs in the precision of
    /// autocast, keeps the scores in FP32, and rounds the result once.
    pub(super) fn with_bias(
        &self,
        inputs: &[&Tensor],
        mask: Option<&Tensor>,
        bias: &Tensor,
    ) -> Result<Tensor> {
        let context = Context::for_op(inputs);
        let as_operand = |x: &&Tensor| context.clone().enter(|| autograd::apply(AsOperand, &[x]));
        let operands = inputs.iter().map(as_operand).collect::<Result<Vec<_>>>()?;
        let qkv = self.split(&operands)?;
        require_alike(&qkv)?;
        let dtype = qkv[0].dtype();
        for_scores(context, dtype.has_16_bits(), bias.device()).enter(|| {
            let [q, k, v, bias] = crate::tensor::each(&[&qkv[0], &qkv[1], &qkv[2], bias], |x| {
                x.to_dtype(dtype.wide())
            })?;
            self.composed(&[q, k, v], mask, Some(&bias))?.to_dtype(dtype)
        })
    }

    /// Computes the gradients of the fused op as part of the graph.
    pub(super) fn composed_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let qkv = context.saved_all::<3>()?.map(Tensor::detach);
        let mask = self.masked.then(|| context.saved(5)).transpose()?;
        let values = match self.packed {
            Some(_) => vec![cat(&qkv, 1)?.transpose(1, 2)?],
            None => qkv.into(),
        };
        let outer = Context::current();
        let is_narrow = outer.autocast.is_some();
        for_scores(outer, is_narrow, grad.device()).enter(|| {
            let values = Vec::from_iter(values.iter().map(Some));
            context
                .composed(grad, &values, |inputs| self.composed(&self.split(inputs)?, mask, None))
        })
    }

    /// Computes what the fused kernels do, on Q, K and V in FP32 or wider.
    fn composed(
        &self,
        [q, k, v]: &[Tensor; 3],
        mask: Option<&Tensor>,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let [batch, heads, queries, size] = q.dims()?;
        let [_, shared, keys, _] = k.dims()?;
        let shape = [batch, heads, queries, keys];
        // The queries of a group of heads are the rows of one product with that group's keys.
        let rows = heads / shared.max(1) * queries;
        let scaled = (q * self.scale)?.reshape(&[batch, shared, rows, size])?;
        let mut scores = scaled.matmul(&k.t()?)?.reshape(&shape)?;
        let mut masks = Vec::from_iter(mask.cloned());
        masks.extend(self.reach.masks(queries, keys, q.device())?);
        if let Some(bias) = bias {
            scores = (scores + bias)?;
            masks.push(bias.ne(f64::NEG_INFINITY)?);
        }
        let mut weights = match masks.split_first() {
            Some((first, rest)) => {
                masked_softmax(&scores, &rest.iter().try_fold(first.clone(), |a, b| a.minimum(b))?)?
            }
            None => scores.softmax(-1)?,
        };
        if self.dropout.threshold != 0 {
            weights = (&weights * self.dropout_factors(shape, q)?)?;
        }
        weights.reshape(&[batch, shared, rows, keys])?.matmul(v)?.reshape(q.shape())
    }

    /// Draws the factors that the fused kernels give the weights. Plain dropout takes Philox's words in
    /// order, so this only has to move them to the places that [`Problem`](super::Problem) describes.
    fn dropout_factors(
        &self,
        [batch, heads, queries, keys]: [usize; 4],
        q: &Tensor,
    ) -> Result<Tensor> {
        let rows = queries.div_ceil(16);
        let columns = keys.div_ceil(16);
        // The last two axes are bit 3 of the query and of the key. Each axis of 8 is their low bits.
        let drawn = [batch * heads * rows, 8, columns, 8, 2, 2];
        let factors =
            dropout::masked(&Tensor::ones(&drawn, q.dtype(), q.device())?, &self.dropout)?;
        let in_place = factors.permute(&[0, 4, 1, 2, 5, 3])?;
        in_place
            .reshape(&[batch, heads, rows * 16, columns * 16])?
            .narrow(2, 0, queries)?
            .narrow(3, 0, keys)
    }
}

/// Returns the context in which scores stay in FP32. If the operands had only 16 bits, which TF32 holds
/// exactly, a GPU may still use its tensor cores.
fn for_scores(outer: Context, is_narrow: bool, device: Device) -> Context {
    let fits_tf32 = is_narrow && device != Device::Cpu && device.require(Precision::TF32).is_ok();
    Context { autocast: None, tf32: outer.tf32 || fits_tf32, ..outer }
}

/// Computes the softmax of the `visible` scores. A query that sees none gets weights of 0.
fn masked_softmax(scores: &Tensor, visible: &Tensor) -> Result<Tensor> {
    let scores = visible.if_else(scores, f64::NEG_INFINITY)?;
    let powers = (&scores - scores.finite_max(keep(-1))?)?.exp()?;
    // The mask tells which queries these are. A sum of 0 may also come from an overflow, which must show.
    let rows = if visible.rank() == 0 { &visible.unsqueeze(0)? } else { visible };
    let sees_none = rows.to_dtype(DType::F32)?.sum(keep(-1))?.eq(0.0)?;
    &powers / sees_none.if_else(1.0, powers.sum(keep(-1))?)?
}
