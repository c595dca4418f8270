//! Rotary position embeddings, alone or in one kernel with an RMS norm of each head.

mod cpu;
mod cuda;

use super::norm::{normalize, result_dtype};
use super::{linear_map, require_float};
use crate::autograd::{self, Backward, Cast, Forward, Gradients, Op};
use crate::base::error::require;
use crate::tensor::each;
use crate::tensor::host::with_real;
use crate::tensor::launch::Kernel;
use crate::{DType, Device, Result, Tensor};

/// The largest head that is normalized and rotated in one kernel. A GPU's warp holds such a head.
const MAX_FUSED: usize = 256;

/// The angles of rotary embeddings at some positions, to apply to queries and keys.
///
/// As in `transformers`' Llama, element i of a head is rotated together with element i + size/2, by
/// the angle position·base^(−2i/size).
///
/// ```
/// use halfstep::{Device, Tensor, ops::Rotary};
///
/// let q = Tensor::randn(&[4, 3, 8], Device::Cpu)?; // heads, positions, head size
/// let rotated = Rotary::new(0..3, 8, 10_000.0, Device::Cpu)?.apply(&q)?;
/// assert!((rotated.norm(..)?.item()? - q.norm(..)?.item()?).abs() < 1e-3);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotary {
    /// The tables in F64 on the CPU, for F64 inputs. [`Rotary::from_tensor`] has none.
    exact: Option<Tables>,
    /// The same tables in FP32 on the device.
    tables: Tables,
}

/// The cosines and the sines, each of `[positions, size / 2]`, or `[batch, length, size / 2]` for a
/// padded batch.
type Tables = [Tensor; 2];

impl Rotary {
    /// Computes the angles for heads of an even `size` at `positions`, such as `0..length`.
    pub fn new(
        positions: impl IntoIterator<Item = usize>,
        size: usize,
        base: f64,
        device: Device,
    ) -> Result<Self> {
        let periods = Self::periods(size, base)?;
        Self::with_periods(positions, &periods, &vec![1.0; periods.len()], device)
    }

    /// Returns the number of positions in which each pair of a head turns by one radian.
    pub(crate) fn periods(size: usize, base: f64) -> Result<Vec<f64>> {
        require!(size.is_multiple_of(2), "rotary", "the head size {size} is odd");
        require!(base > 0.0 && base.is_finite(), "rotary", "the base cannot be {base}");
        let pairs = size / 2;
        Ok((0..pairs).map(|pair| base.powf(pair as f64 / pairs as f64)).collect())
    }

    /// Computes the angles of pairs with these `periods`, whose results are multiplied by `gains`.
    pub(crate) fn with_periods(
        positions: impl IntoIterator<Item = usize>,
        periods: &[f64],
        gains: &[f64],
        device: Device,
    ) -> Result<Self> {
        // The angles are in F64, since at a far position FP32 would lose most of their fraction.
        let vector = |values: &[f64]| Tensor::from_slice(values, &[values.len()], Device::Cpu);
        let positions: Vec<f64> = positions.into_iter().map(|position| position as f64).collect();
        let angles = (vector(&positions)?.unsqueeze(1)? / vector(periods)?)?;
        let mut exact = [angles.cos()?, angles.sin()?];
        if gains.iter().any(|&gain| gain != 1.0) {
            exact = each(&exact, |wave| wave * vector(gains)?)?;
        }
        let tables = each(&exact, |table| table.cast(DType::F32)?.moved(device))?;
        // A GPU has no F64.
        Ok(Self { tables, exact: (device == Device::Cpu).then_some(exact) })
    }

    /// Applies `change` to every table.
    fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let exact = self.exact.as_ref().map(|exact| each(exact, &change)).transpose()?;
        Ok(Self { tables: each(&self.tables, &change)?, exact })
    }

    /// Picks one head's angles, from tables that have those of several heads of `size` side by side.
    pub(crate) fn part(&self, index: usize, size: usize) -> Result<Self> {
        self.map(|table| table.narrow(-1, index * size / 2, size / 2))
    }

    /// Picks the angles at `places` of `[batch, length]`, so that each sequence has its own positions.
    /// The result applies to `[batch, heads, length, size]`.
    pub(crate) fn pick(&self, places: &Tensor) -> Result<Self> {
        self.map(|table| super::embedding(table, places))
    }

    /// Joins the FP32 tables into one tensor, which [`Rotary::from_tensor`] takes.
    pub(crate) fn to_tensor(&self) -> Result<Tensor> {
        super::cat(&self.tables, 0)
    }

    pub(crate) fn from_tensor(joined: &Tensor) -> Result<Self> {
        let positions = joined.shape()[0] / 2;
        let tables = each(&[0, 1], |i| joined.narrow(0, i * positions, positions))?;
        Ok(Self { tables, exact: None })
    }

    /// Rotates `x`, which is `[…, positions, size]`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        require_float("rotary", x)?;
        let cos = &self.tables[0];
        let (leading, &[positions, half]) =
            cos.shape().split_last_chunk().expect("two axes or three");
        if let [batch] = *leading {
            let fits = x.rank() == 4 && x.shape()[0] == batch;
            require!(
                fits,
                "rotary",
                "{x:?} is not [batch, heads, length, size] for a padded batch of {batch}"
            );
        }
        let fits = x.shape().ends_with(&[positions, 2 * half]) && x.device() == cos.device();
        require!(
            fits,
            "rotary",
            "{x:?} does not end in [{positions}, {}] on {}",
            2 * half,
            cos.device()
        );
        // Heads that were split from a projection lie side by side in memory, and can stay so.
        if !leading.is_empty() || x.rank() > 2 && !x.layout.is_contiguous() {
            return self.apply_to_heads(&x.transpose(-3, -2)?)?.transpose(-3, -2);
        }
        self.apply_to_heads(&x.unsqueeze(-2)?)?.squeeze(-2)
    }

    /// Rotates `x`, which must be `[…, positions, heads, size]`.
    pub(crate) fn apply_to_heads(&self, x: &Tensor) -> Result<Tensor> {
        let rotate = |sign| {
            let rotary = self.clone();
            move |x: &Tensor| rotary.problem(&x.to_contiguous()?, None, sign)?.forward(x.dtype())
        };
        let back = rotate(-1.0);
        linear_map("rotary", x, rotate(1.0), move |grad, _| back(grad))
    }

    /// Does what [`normalize`] does to `inputs`, and then what [`Rotary::apply_to_heads`] does. After
    /// an RMS norm, that takes one kernel and one rounding.
    pub(crate) fn apply_to_normalized(
        &self,
        inputs: &[&Tensor],
        epsilon: f64,
        offset: f64,
        rounded: bool,
    ) -> Result<Tensor> {
        if inputs.len() != 2 || inputs[1].len() > MAX_FUSED {
            return self.apply_to_heads(&normalize(inputs, epsilon, offset, rounded)?);
        }
        let norm = HeadNorm { epsilon, offset };
        let dtype = result_dtype(inputs[0], rounded);
        autograd::apply(NormRotary { rotary: self.clone(), norm, dtype }, inputs)
    }

    /// Describes a kernel's work on `x`, which is contiguous as any weight is.
    fn problem<'a>(
        &self,
        x: &'a Tensor,
        norm: Option<(HeadNorm, &'a Tensor)>,
        sign: f64,
    ) -> Result<Problem<'a>> {
        let tables =
            self.exact.as_ref().filter(|_| x.dtype() == DType::F64).unwrap_or(&self.tables);
        let (&half, leading) = tables[0].shape().split_last().expect("two axes or three");
        let [cos, sin] = each(tables, |table| table.reshaped(&[leading.iter().product(), half]))?;
        let rows = x.shape()[..x.rank() - 1].iter().product();
        Ok(Problem { x, cos, sin, norm, sign, rows, heads: x.shape()[x.rank() - 2], half })
    }
}

/// The settings of an RMS norm of each head, as [`normalize`] takes them.
#[derive(Clone, Copy, Default)]
struct HeadNorm {
    epsilon: f64,
    offset: f64,
}

/// What the kernels of both passes read.
struct Problem<'a> {
    x: &'a Tensor,
    /// Both tables are `[positions, half]` with the same strides. Their rows repeat over the tokens.
    cos: Tensor,
    sin: Tensor,
    /// The norm that comes before the rotation, with its weight.
    norm: Option<(HeadNorm, &'a Tensor)>,
    /// The sines are multiplied by this, so −1 rotates backwards.
    sign: f64,
    /// The number of heads in all tokens.
    rows: usize,
    /// The number of heads in each token.
    heads: usize,
    /// Half the size of a head.
    half: usize,
}

impl Problem<'_> {
    fn forward(&self, dtype: DType) -> Result<Tensor> {
        let Self { x, cos, sin, .. } = self;
        let out = x.empty_like(dtype)?;
        let (name, flops) = if self.norm.is_some() { (NORM_ROTARY, 7) } else { ("rotary", 3) };
        Kernel { name, inputs: &[x, cos, sin], outputs: &[&out], flops: flops * x.len() }.launch(
            || with_real!(x.dtype().wide(), cpu::forward(self, &out)),
            |gpu| cuda::forward(gpu, self, &out),
        )?;
        Ok(out)
    }
}

const NORM_ROTARY: &str = "rms_norm_rotary";

/// The op of an RMS norm and the rotation after it. Its inputs are x and the norm's weight. It saves
/// only those, and its backward pass computes each head's scale again.
struct NormRotary {
    rotary: Rotary,
    norm: HeadNorm,
    dtype: DType,
}

impl Op for NormRotary {
    fn name(&self) -> &'static str {
        NORM_ROTARY
    }

    fn cast(&self, input: usize) -> Cast {
        if input == 0 { Cast::Keep } else { Cast::Widen }
    }

    fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
        let x = &inputs[0].to_contiguous()?;
        let weight = &inputs[1].to_contiguous()?;
        context.save_all(&[x, weight]);
        self.rotary.problem(x, Some((self.norm, weight)), 1.0)?.forward(self.dtype)
    }

    fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let [x, weight] = context.saved_all()?;
        let problem = &self.rotary.problem(x, Some((self.norm, weight)), -1.0)?;
        let grad = &grad.to_contiguous()?;
        let wide = x.dtype().wide();
        let dx = x.empty_like(x.dtype())?;
        let chunk = if x.is_cuda() { problem.block_rows() } else { cpu::CHUNK * problem.heads };
        let partial = x.new_empty(&[problem.rows.div_ceil(chunk), weight.len()], wide)?;
        let inputs = &[grad, x, &problem.cos, &problem.sin];
        let outputs = [&dx, &partial];
        Kernel { name: "rms_norm_rotary_grad", inputs, outputs: &outputs, flops: 14 * x.len() }
            .launch(
                || with_real!(wide, cpu::backward(problem, grad, outputs)),
                |gpu| cuda::backward(gpu, problem, grad, outputs),
            )?;
        Ok(vec![Some(dx), context.gradient(1, |_| partial.sum(0))?])
    }

    fn differentiable_backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
        let HeadNorm { epsilon, offset } = self.norm;
        context.composed(grad, &context.saved_all::<2>()?.map(Some), |x| {
            self.rotary.apply_to_heads(&normalize(&[&x[0], &x[1]], epsilon, offset, false)?)
        })
    }
}
