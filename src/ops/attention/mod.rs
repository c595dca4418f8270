//! Scaled dot-product attention, fused so that the matrix of scores is never stored.
//! Only a bias and second derivatives need the form in `composed.rs`, which stores it.

mod composed;
mod cpu;
mod cuda;
mod dispatch;
mod hopper;
mod masks;
mod random_run;
mod reach;
mod sequences;
mod variant;

pub(crate) use masks::real_tokens;
use reach::{Packing, Reach};
use sequences::Sequence;
pub(crate) use sequences::Sequences;

use super::{CAST_ADVICE, require_float};
use crate::autograd::{self, Backward, Cast, Forward, Input, Op};
use crate::base::error::require;
use crate::device::Gpu;
use crate::tensor::host::with_real;
use crate::tensor::launch::{Kernel, KernelKind};
use crate::tensor::map;
use crate::tensor::observer::{self, Detail, Statistic};
use crate::tensor::random::Mask;
use crate::{DType, Result, Tensor};

const NAME: &str = "attention";

/// The settings of scaled dot-product attention, which computes softmax(Q·Kᵀ·scale)·V.
///
/// ```
/// use halfstep::{Device, Tensor, ops::Attention};
///
/// let x = Tensor::randn(&[2, 4, 16, 8], Device::Cpu)?; // batch, heads, length, head size
/// let y = Attention::new().causal().dropout(0.1).apply(&x, &x, &x)?;
/// assert_eq!(y.shape(), x.shape());
///
/// // The first query of a causal head sees only the first key, so it gets the first value.
/// let y = Attention::new().causal().apply(&x, &x, &x)?;
/// assert!((y - &x)?.select(2, 0)?.abs()?.max(..)?.item()? < 1e-5);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    causal: bool,
    window: Option<usize>,
    packing: Option<Packing>,
    masks: Vec<Tensor>,
    key_paddings: Vec<Tensor>,
    biases: Vec<Tensor>,
    scale: Option<f64>,
    dropout: f64,
}

impl Attention {
    /// Makes the default settings: every query sees every key, the scale is 1/√(head size), and
    /// there is no dropout.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides later keys from each query. If the lengths differ, their ends line up.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Makes attention [causal](Attention::causal) within a sliding window: a query sees at most `keys`
    /// keys, its own among them. Hidden keys and padding count towards that number. The work then grows
    /// with the length and not with its square.
    ///
    /// ```
    /// use halfstep::{DType, Device, Tensor, ops::Attention};
    ///
    /// let equal = Tensor::zeros(&[1, 1, 4, 1], DType::F32, Device::Cpu)?;
    /// let v = Tensor::from_slice(&[1.0f32, 3.0, 5.0, 7.0], &[1, 1, 4, 1], Device::Cpu)?;
    /// let y = Attention::new().window(2).apply(&equal, &equal, &v)?;
    /// assert_eq!(y.to_vec::<f32>()?, [1.0, 2.0, 4.0, 6.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self.causal() }
    }

    /// Makes attention [causal](Attention::causal) within each of several sequences that lie end to end
    /// in a row. A row then costs what its sequences would cost apart.
    ///
    /// `positions` are integers of `[batch, length]`, each token's place in its own sequence. A new
    /// sequence starts wherever a position is not one more than the one before it, as in `transformers`.
    ///
    /// ```
    /// use halfstep::{DType, Device, Tensor, ops::Attention};
    ///
    /// let equal = Tensor::zeros(&[1, 1, 4, 1], DType::F32, Device::Cpu)?;
    /// let v = Tensor::from_slice(&[1.0f32, 3.0, 5.0, 7.0], &[1, 1, 4, 1], Device::Cpu)?;
    /// let positions = Tensor::from_slice(&[0i64, 1, 0, 1], &[1, 4], Device::Cpu)?;
    /// let y = Attention::new().packed(&positions).apply(&equal, &equal, &v)?;
    /// assert_eq!(y.to_vec::<f32>()?, [1.0, 2.0, 5.0, 6.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn packed(self, positions: &Tensor) -> Self {
        Self { packing: Some(Packing::Positions(positions.clone())), ..self.causal() }
    }

    /// Does what [`Attention::packed`] does, with sequences that have been found already.
    pub(crate) fn within(self, sequences: &Sequences) -> Self {
        Self { packing: Some(Packing::Found(sequences.clone())), ..self.causal() }
    }

    /// Hides keys where `mask` is 0. It is U8, and broadcasts to `[batch, heads, queries, keys]`.
    /// A query that sees no key gives zeros.
    ///
    /// A mask of two or three axes is an error if its first axis has the size of the batch, since it
    /// could be read in two ways. One of four axes is always clear.
    pub fn mask(mut self, mask: &Tensor) -> Self {
        self.masks.push(mask.clone());
        self
    }

    /// Hides padding from every query. `mask` is `[batch, keys]` in any integer dtype, with 1 for a real
    /// token and 0 for padding, as a tokenizer gives it. A key must pass the other masks too.
    ///
    /// ```
    /// use halfstep::{Device, Tensor, ops::Attention};
    ///
    /// let x = Tensor::from_slice(&[5.0f32, 7.0], &[1, 1, 2, 1], Device::Cpu)?;
    /// let mask = Tensor::from_slice(&[1i64, 0], &[1, 2], Device::Cpu)?;
    /// let y = Attention::new().key_padding(&mask).apply(&x, &x, &x)?;
    /// assert_eq!(y.to_vec::<f32>()?, [5.0, 5.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn key_padding(mut self, mask: &Tensor) -> Self {
        self.key_paddings.push(mask.clone());
        self
    }

    /// Adds `bias` to the scaled scores, as ALiBi and T5 do. It holds floats, broadcasts as a
    /// [mask](Attention::mask) does, and takes a gradient. A bias of −∞ hides its key.
    ///
    /// With a bias, attention is not fused: it stores the scores of `[batch, heads, queries, keys]` in
    /// FP32, and is slower. So prefer a mask for what only hides keys.
    ///
    /// ```
    /// use halfstep::{Device, Tensor, ops::Attention};
    ///
    /// let x = Tensor::randn(&[4, 2, 8, 16], Device::Cpu)?;
    /// let slopes = Tensor::from_slice(&[0.5f32, 0.25], &[1, 2, 1, 1], Device::Cpu)?;
    /// let alibi = (slopes * Tensor::arange(0..8, Device::Cpu)?)?;
    /// assert_eq!(Attention::new().causal().bias(&alibi).apply(&x, &x, &x)?.shape(), x.shape());
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.biases.push(bias.clone());
        self
    }

    /// Multiplies the scores by `scale`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Applies [dropout](Tensor::dropout) to the softmax's weights.
    pub fn dropout(self, rate: f64) -> Self {
        Self { dropout: rate, ..self }
    }

    /// Returns these settings, with this dropout `rate` if they have none.
    pub(crate) fn or_dropout(&self, rate: f64) -> Self {
        self.clone().dropout(if self.dropout == 0.0 { rate } else { self.dropout })
    }

    /// Attends with `q`, `k` and `v` of `[batch, heads, length, head size]`. The result has the
    /// shape of `q`. `k` and `v` may have fewer heads, each of which then serves a group of
    /// neighboring query heads.
    pub fn apply(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let same = |axis: usize| q.shape()[axis] == k.shape()[axis];
        let fits = q.rank() == 4
            && k.rank() == 4
            && k.shape() == v.shape()
            && same(0)
            && q.shape()[1].is_multiple_of(k.shape()[1])
            && same(3);
        require!(
            fits,
            NAME,
            "{q:?}, {k:?} and {v:?} are not queries, keys and values of \
             [batch, heads, length, head]"
        );
        self.run(&[q, k, v], q.dims()?, k.shape()[2], None)
    }

    /// Computes self-attention on one projection of `[batch, length, 3 × width]`, which holds the
    /// queries, keys and values of `heads` heads. The result is `[batch, length, width]`. This
    /// spares the backward pass from joining three gradients.
    pub fn apply_packed(&self, qkv: &Tensor, heads: usize) -> Result<Tensor> {
        let fits =
            qkv.rank() == 3 && heads > 0 && qkv.shape()[2].is_multiple_of(heads.saturating_mul(3));
        require!(fits, NAME, "{qkv:?} does not hold queries, keys and values of {heads} heads");
        let [batch, len, three_widths] = qkv.dims()?;
        let width = three_widths / 3;
        let out = self.run(&[qkv], [batch, heads, len, width / heads], len, Some(heads))?;
        out.transpose(1, 2)?.reshape(&[batch, len, width])
    }

    fn run(
        &self,
        inputs: &[&Tensor],
        [batch, heads, queries, head_size]: [usize; 4],
        keys: usize,
        packed: Option<usize>,
    ) -> Result<Tensor> {
        let scale = self.scale.unwrap_or((head_size.max(1) as f64).sqrt().recip());
        require!(scale.is_finite(), NAME, "the scale cannot be {scale}");
        let scores = [batch, heads, queries, keys];
        let settings = self.masks.iter().chain(&self.key_paddings).chain(&self.biases);
        let packing = self.packing.as_ref().map(Packing::tensor);
        let all = Vec::from_iter(inputs.iter().copied().chain(settings).chain(packing));
        let together = all.iter().all(|x| x.device() == all[0].device());
        require!(together, NAME, "the inputs are on different devices: {all:?}");
        let mask = self.joined_mask(scores)?;
        let bias = self.joined_bias(scores)?;
        let reach = self.reach(scores)?;
        let dropout = Mask::draw(NAME, self.dropout, inputs[0])?;
        let op = AttentionOp { packed, reach, masked: mask.is_some(), scale, dropout };
        crate::Part::Attention.run(|| match &bias {
            Some(bias) => op.with_bias(inputs, mask.as_ref(), bias),
            None => autograd::apply(op, &Vec::from_iter(inputs.iter().copied().chain(&mask))),
        })
    }
}

/// Fails unless Q, K and V are floats of one dtype.
fn require_alike([q, k, v]: &[Tensor; 3]) -> Result<()> {
    require_float(NAME, q)?;
    let alike = q.dtype() == k.dtype() && q.dtype() == v.dtype();
    require!(alike, NAME, "{q:?}, {k:?} and {v:?} differ in dtype; {CAST_ADVICE}");
    Ok(())
}

/// The op of attention. Its inputs are Q, K and V, or one packed projection that holds all three.
/// The mask comes last.
struct AttentionOp {
    /// The number of heads, if the input is a packed projection.
    packed: Option<usize>,
    reach: Reach,
    masked: bool,
    scale: f64,
    dropout: Mask,
}

/// The tensors and settings that the kernels of both passes use. No axis is empty, and the last
/// axis of each tensor is contiguous.
///
/// Dropout draws element (b, h, i, j) from word 2·(bit 3 of i) + (bit 3 of j) of one Philox block,
/// whose number comes from the other bits. A tensor-core fragment holds rows and columns 8 apart,
/// so a GPU thread then uses all four words, whichever way the scores are transposed.
struct Problem<'a> {
    q: &'a Tensor,
    k: &'a Tensor,
    v: &'a Tensor,
    out: &'a Tensor,
    /// The log-sum-exp of each query's scores, as `[batch, heads, queries]`. It is +∞ for a query
    /// that sees no key.
    lse: &'a Tensor,
    /// The largest score of each query, or −∞ if it sees no key. Only the watcher asks for this.
    largest: Option<&'a Tensor>,
    mask: Option<&'a Tensor>,
    reach: &'a Reach,
    scale: f64,
    dropout: Mask,
}

/// The gradient of the output, and the gradients to write. Each head of `k` and `v` takes the sum
/// over one or more neighboring query heads of a group. On the CPU it is always one.
struct Gradients<'a> {
    out: &'a Tensor,
    q: &'a Tensor,
    k: &'a Tensor,
    v: &'a Tensor,
    /// On a GPU in 16 bits, these FP32 tensors take partial column sums of `q`, `k` and `v`. Each
    /// of their rows adds up [`cuda::SUMMED_ROWS`] rows.
    column_sums: Option<&'a [Tensor; 3]>,
}

/// Allocates `[batch, heads, length, head]` with the heads of one position side by side in memory,
/// as the projections before and after attention have them.
fn position_major(shape: &[usize], like: &Tensor) -> Result<Tensor> {
    like.new_empty(&[shape[0], shape[2], shape[1], shape[3]], like.dtype())?.transpose(1, 2)
}

impl AttentionOp {
    /// Returns Q, K and V, or their gradients, as `[batch, heads, length, head]`.
    fn split(&self, tensors: &[Tensor]) -> Result<[Tensor; 3]> {
        let Some(heads) = self.packed else {
            return Ok(std::array::from_fn(|i| tensors[i].clone()));
        };
        let [batch, len, three_widths] = tensors[0].dims()?;
        let all = tensors[0].reshape(&[batch, len, 3 * heads, three_widths / 3 / heads])?;
        let part = |i: usize| all.transpose(1, 2)?.narrow(1, i * heads, heads);
        Ok([part(0)?, part(1)?, part(2)?])
    }

    /// Computes the gradient of a packed projection. If the layer that made it has a bias, a GPU
    /// also leaves the column sums that the bias needs.
    fn packed_gradient(&self, p: &Problem, dout: &Tensor, qkv: &Input) -> Result<Tensor> {
        let dtype = dout.dtype();
        let result = dout.new_empty(&qkv.shape, dtype)?;
        let [batch, len, columns] = result.dims()?;
        let wanted = qkv.gradient_use();
        let has_sums = wanted.column_sums
            && [wanted.dtype, Some(qkv.dtype)] == [Some(dtype); 2]
            && dtype.has_16_bits()
            && dout.is_cuda()
            && !result.is_empty();
        let parts = len.div_ceil(cuda::SUMMED_ROWS);
        let mut column_sums = None;
        if has_sums {
            let sums = dout.new_empty(&[batch, parts, columns], DType::F32)?;
            result.keep_column_sums(&sums.reshaped(&[batch * parts, columns])?);
            column_sums = Some(self.split(&[sums])?);
        }
        p.differentiate(dout, &self.split(std::slice::from_ref(&result))?, column_sums.as_ref())?;
        Ok(result)
    }
}

impl Problem<'_> {
    /// The floating-point operations in one matrix product over queries, keys and the head.
    fn product_flops(&self) -> Result<usize> {
        let [batch, heads, queries, size] = self.q.dims()?;
        Ok(heads * size * self.reach.doubled_area([batch, queries, self.k.shape()[2]])?)
    }

    /// Launches one pass. The CPU's version is given the sequences of packed rows.
    fn launch(
        &self,
        kernel: Kernel,
        cpu: impl FnOnce(Option<&[Sequence]>),
        cuda: impl FnOnce(&Gpu) -> Result<()>,
    ) -> Result<()> {
        let on_cpu = |x: &&Sequences| !x.bounds.is_cuda() && !x.bounds.is_meta();
        let listed = self.reach.sequences.as_ref().filter(on_cpu).map(Sequences::list);
        let listed = listed.transpose()?;
        kernel.launch_as(KernelKind::Attention, || cpu(listed), cuda)
    }

    /// Writes the gradients of Q, K and V.
    fn differentiate(
        &self,
        dout: &Tensor,
        results: &[Tensor; 3],
        column_sums: Option<&[Tensor; 3]>,
    ) -> Result<()> {
        if self.q.is_empty() || self.k.is_empty() {
            return results.iter().try_for_each(|result| map::copy(0.0, result));
        }
        let [q, k, v] = results;
        let gradients = Gradients { out: dout, q, k, v, column_sums };
        let inputs = &[self.q, self.k, self.v, self.out, dout];
        let flops = 5 * self.product_flops()?;
        self.launch(
            Kernel { name: "attention_grad", inputs, outputs: &[q, k, v], flops },
            |sequences| with_real!(q.dtype(), cpu::backward(self, sequences, &gradients)),
            |gpu| dispatch::backward(gpu, self, &gradients),
        )
    }

    /// Computes the gradients of Q, K and V. What the kernels do not sum over a group of heads is
    /// summed here.
    fn separate_gradients(&self, dout: &Tensor) -> Result<[Tensor; 3]> {
        let [batch, shared, keys, size] = self.k.dims()?;
        let is_summed = dout.is_cuda() && !self.q.is_empty() && !self.k.is_empty();
        let heads = self.q.shape()[1] / if is_summed { cuda::summed_heads(self) } else { 1 };
        let of_keys = || position_major(&[batch, heads, keys, size], dout);
        let results = [position_major(self.q.shape(), dout)?, of_keys()?, of_keys()?];
        self.differentiate(dout, &results, None)?;
        if heads == shared {
            return Ok(results);
        }
        let over_groups = |x: Tensor| {
            let groups =
                x.transpose(1, 2)?.reshape(&[batch, keys, shared, heads / shared, size])?;
            groups.sum(3)?.transpose(1, 2)
        };
        let [dq, dk, dv] = results;
        Ok([dq, over_groups(dk)?, over_groups(dv)?])
    }
}

impl Op for AttentionOp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cast(&self, _input: usize) -> Cast {
        Cast::Autocast
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let qkv = self.split(inputs)?;
        require_alike(&qkv)?;
        let [q, k, v] = qkv;
        let [batch, heads, queries, _] = q.dims()?;
        let keys = k.shape()[2];
        let mask = inputs.last().filter(|_| self.masked);
        let mask =
            mask.map(|mask| mask.broadcast_to(&[batch, heads, queries, keys])).transpose()?;
        let q = &q.aligned()?;
        let k = &k.aligned()?;
        let v = &v.aligned()?;
        let out = position_major(q.shape(), q)?;
        let lse = &q.new_empty(&[batch, heads, queries], q.dtype().wide())?;
        let watched = observer::wanted(Detail::Values) && keys > 0 && !q.is_empty();
        let largest = watched.then(|| lse.empty_like(lse.dtype())).transpose()?;
        let Self { ref reach, scale, dropout, .. } = *self;
        let mask = mask.as_ref();
        let largest = largest.as_ref();
        let problem = Problem { q, k, v, out: &out, lse, largest, mask, reach, scale, dropout };
        if keys == 0 {
            map::copy(0.0, &out)?;
        } else {
            let flops = 2 * problem.product_flops()?;
            problem.launch(
                Kernel { name: NAME, inputs: &[q, k, v], outputs: &[&out], flops },
                |sequences| with_real!(q.dtype(), cpu::forward(&problem, sequences)),
                |gpu| dispatch::forward(gpu, &problem),
            )?;
        }
        if let Some(largest) = largest {
            let logit = Statistic::MaxLogit(largest.max(..)?.item()?);
            observer::notify(|observer| observer.on_statistic(NAME, &logit));
        }
        context.save_all(&[q, k, v, &out, lse]);
        context.save_all(mask.as_slice());
        Ok(out)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<autograd::Gradients> {
        let [q, k, v, out, lse] = context.saved_all()?;
        let mask = self.masked.then(|| context.saved(5)).transpose()?;
        let Self { ref reach, scale, dropout, .. } = *self;
        let problem = Problem { q, k, v, out, lse, largest: None, mask, reach, scale, dropout };
        let dout = &context.factor(grad)?.aligned()?;
        if self.packed.is_some() {
            return Ok(vec![Some(self.packed_gradient(&problem, dout, &context.inputs[0])?)]);
        }
        Ok(problem.separate_gradients(dout)?.map(Some).into())
    }

    fn differentiable_backward(
        &self,
        grad: &Tensor,
        context: &Backward,
    ) -> Result<autograd::Gradients> {
        self.composed_backward(grad, context)
    }
}
