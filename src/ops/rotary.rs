//! Rotary position embeddings.

use super::{linear_map, require_float};
use crate::base::error::require;
use crate::tensor::each;
use crate::tensor::map::{Function, function};
use crate::{DType, Device, Result, Tensor};

static ROTATE: Function<4> = function!("rotary", |x, cos, partner, sin| x * cos + partner * sin);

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
    /// The angles are `[positions, size / 2]`, in F64 on the CPU. [`Rotary::from_tensor`] has none.
    angles: Option<Tensor>,
    /// The [`tables`] of the angles in FP32.
    tables: [Tensor; 3],
}

/// Returns the cosines, the sines and the negated sines of `angles`.
fn tables(angles: &Tensor, dtype: DType, device: Device) -> Result<[Tensor; 3]> {
    let table = |x: &Tensor| x.cast(dtype)?.moved(device);
    let sines = angles.sin()?;
    Ok([table(&angles.cos()?)?, table(&sines)?, table(&(-sines)?)?])
}

impl Rotary {
    /// Computes the angles for heads of an even `size` at `positions`, such as `0..length`.
    pub fn new(
        positions: impl IntoIterator<Item = usize>,
        size: usize,
        base: f64,
        device: Device,
    ) -> Result<Self> {
        require!(size.is_multiple_of(2), "rotary", "the head size {size} is odd");
        require!(base > 0.0 && base.is_finite(), "rotary", "the base cannot be {base}");
        // The angles are in F64, since at a far position FP32 would lose most of their fraction.
        let positions: Vec<f64> = positions.into_iter().map(|position| position as f64).collect();
        let pairs = Tensor::arange(0..size as i64 / 2, Device::Cpu)?.cast(DType::F64)?;
        let exponents = (pairs / (size / 2) as f64)?;
        let periods = Tensor::full(base, &[], DType::F64, Device::Cpu)?.pow(exponents)?;
        let angles =
            (Tensor::from_slice(&positions, &[positions.len(), 1], Device::Cpu)? / periods)?;
        Ok(Self { tables: tables(&angles, DType::F32, device)?, angles: Some(angles) })
    }

    /// Picks the angles at `places` of `[batch, length]`, so that each sequence has its own positions.
    /// The result applies to `[batch, heads, length, size]`.
    pub(crate) fn pick(&self, places: &Tensor) -> Result<Self> {
        let pick = |table: &Tensor| super::embedding(table, places)?.unsqueeze(1);
        // Only F64 reads the angles, and a GPU has no F64.
        let angles = self.angles.as_ref().filter(|_| !places.is_cuda()).map(pick).transpose()?;
        Ok(Self { tables: each(&self.tables, pick)?, angles })
    }

    /// Joins the FP32 tables into one tensor, which [`Rotary::from_tensor`] takes.
    pub(crate) fn to_tensor(&self) -> Result<Tensor> {
        super::cat(&self.tables, 0)
    }

    pub(crate) fn from_tensor(joined: &Tensor) -> Result<Self> {
        let positions = joined.shape()[0] / 3;
        let tables = each(&[0, 1, 2], |i| joined.narrow(0, i * positions, positions))?;
        Ok(Self { tables, angles: None })
    }

    /// Rotates `x`, which is `[…, positions, size]`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        require_float("rotary", x)?;
        let [cos, sin, minus_sin] = match (x.dtype(), &self.angles) {
            (DType::F64, Some(angles)) => tables(angles, DType::F64, self.tables[0].device())?,
            _ => self.tables.clone(),
        };
        let (leading, &[positions, half]) =
            cos.shape().split_last_chunk().expect("two axes or four");
        if let [batch, _] = *leading {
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
        let rotate = |sines: [Tensor; 2]| {
            let cos = cos.clone();
            move |x: &Tensor| {
                let out = x.empty_like(x.dtype())?;
                let part = |x: &Tensor, i: usize| x.narrow(-1, i * half, half);
                for i in [0, 1] {
                    let inputs = [&part(x, i)?, &cos, &part(x, 1 - i)?, &sines[i]];
                    ROTATE.write(inputs.map(Into::into), &part(&out, i)?)?;
                }
                Ok(out)
            }
        };
        let back = rotate([sin.clone(), minus_sin.clone()]);
        linear_map("rotary", x, rotate([minus_sin, sin]), move |grad, _| back(grad))
    }
}
