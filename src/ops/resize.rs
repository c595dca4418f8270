//! Ops that give an image another size: bilinear resizing and adaptive pooling. Each works on the
//! width and then on the height, and picks its pixels with [`Tensor::index_select`].

use super::require_float;
use crate::base::error::require;
use crate::{Result, Tensor};

/// The largest height or width of a result.
const MAX_SIDE: usize = 1 << 24;

/// Ops on images of `[batch, channels, height, width]`. They compute in FP32 or wider, and round the
/// result to the image's dtype.
impl Tensor {
    /// Resizes images to `size`, as PyTorch's `interpolate(mode="bilinear")` does. With
    /// `align_corners`, the centres of the corner pixels stay in place, and otherwise their edges do.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let image = Tensor::from_slice(&[0.0f32, 4.0], &[1, 1, 1, 2], Device::Cpu)?;
    /// assert_eq!(image.resize_bilinear2d([1, 4], false)?.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn resize_bilinear2d(&self, size: [usize; 2], align_corners: bool) -> Result<Self> {
        each_side("resize_bilinear2d", self, size, |x, old, new| {
            let position = |i: usize| match align_corners {
                true => (i * (old - 1)) as f64 / (new - 1).max(1) as f64,
                false => ((i as f64 + 0.5) * old as f64 / new as f64 - 0.5).max(0.0),
            };
            let pick = |offset: usize| {
                pixels(x, (0..new).map(|i| (position(i) as usize + offset).min(old - 1)), &[new])
            };
            let shares = Vec::from_iter((0..new).map(|i| position(i).fract()));
            let shares = constants(&shares, x)?;
            pick(0)? * (1 - &shares) + (pick(1)? * shares)?
        })
    }

    /// Averages windows that are chosen so that the result has `size`, as in PyTorch.
    ///
    /// ```
    /// use halfstep::{Device, Tensor};
    ///
    /// let image = Tensor::from_slice(&[1.0f32, 2.0, 6.0], &[1, 1, 1, 3], Device::Cpu)?;
    /// assert_eq!(image.adaptive_avg_pool2d([1, 1])?.item()?, 3.0);
    /// assert_eq!(image.adaptive_avg_pool2d([1, 2])?.to_vec::<f32>()?, [1.5, 4.0]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn adaptive_avg_pool2d(&self, size: [usize; 2]) -> Result<Self> {
        each_side("adaptive_avg_pool2d", self, size, |x, old, new| {
            let (windows, lengths) = windows(x, old, new)?;
            let longest = windows.shape()[4];
            if lengths.iter().all(|&len| len == longest as f64) {
                return windows.mean(-1);
            }
            let lengths = constants(&lengths, x)?;
            let is_inside =
                Self::arange(0..longest as i64, x.device())?.lt(lengths.unsqueeze(1)?)?;
            is_inside.if_else(windows, 0)?.sum(-1)? / lengths
        })
    }

    /// Returns the greatest element of each window of [`Tensor::adaptive_avg_pool2d`]. In a tie, the
    /// first gets the gradient.
    pub fn adaptive_max_pool2d(&self, size: [usize; 2]) -> Result<Self> {
        each_side("adaptive_max_pool2d", self, size, |x, old, new| windows(x, old, new)?.0.max(-1))
    }
}

/// Applies `resize`, which takes the last axis from an old length to a new one, to both sides.
fn each_side(
    op: &'static str,
    x: &Tensor,
    size: [usize; 2],
    resize: impl Fn(&Tensor, usize, usize) -> Result<Tensor>,
) -> Result<Tensor> {
    require_float(op, x)?;
    require!(x.rank() == 4, op, "expected [batch, channels, height, width], found {x:?}");
    let fits = size.iter().chain(&x.shape()[2..]).all(|side| (1..=MAX_SIDE).contains(side));
    require!(fits, op, "{x:?} cannot become {size:?}: each side must be from 1 to {MAX_SIDE}");
    let mut result = x.to_dtype(x.dtype().wide())?;
    for new in size.into_iter().rev() {
        let old = result.shape()[3];
        result = if old == new { result } else { resize(&result, old, new)? }.t()?;
    }
    result.to_dtype(x.dtype())
}

/// Picks `ids` along the last axis of `x`, and gives that axis the new `shape`.
fn pixels(x: &Tensor, ids: impl Iterator<Item = usize>, shape: &[usize]) -> Result<Tensor> {
    let ids = Vec::from_iter(ids.map(|id| id as i64));
    let ids = Tensor::from_slice(&ids, &[ids.len()], x.device())?;
    x.index_select(-1, &ids)?.reshape(&[&x.shape()[..3], shape].concat())
}

/// Makes a vector with the dtype and the device of `like`.
fn constants(values: &[f64], like: &Tensor) -> Result<Tensor> {
    let vector = Tensor::from_slice(values, &[values.len()], crate::Device::Cpu)?;
    vector.cast(like.dtype())?.moved(like.device())
}

/// Cuts the last axis into `new` windows, and returns them with their lengths. A window that is shorter
/// than others repeats its last pixel.
fn windows(x: &Tensor, old: usize, new: usize) -> Result<(Tensor, Vec<f64>)> {
    let ranges = Vec::from_iter((0..new).map(|i| i * old / new..((i + 1) * old).div_ceil(new)));
    let longest = ranges.iter().map(|range| range.len()).max().unwrap_or(0);
    let windows = if old.is_multiple_of(new) {
        x.reshape(&[&x.shape()[..3], &[new, longest]].concat())?
    } else {
        let ids = ranges.iter().flat_map(|x| (0..longest).map(|i| (x.start + i).min(x.end - 1)));
        pixels(x, ids, &[new, longest])?
    };
    Ok((windows, ranges.iter().map(|range| range.len() as f64).collect()))
}
