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
    /// The tables in F64 on the CPU, for F64 inputs. [`Rotary::from_tensor`] has none.
    exact: Option<Tables>,
    /// The same tables in FP32 on the device.
    tables: Tables,
}

/// The cosines, the sines and the negated sines, each of `[positions, size / 2]`.
type Tables = [Tensor; 3];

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
        let mut waves = [angles.cos()?, angles.sin()?];
        if gains.iter().any(|&gain| gain != 1.0) {
            waves = each(&waves, |wave| wave * vector(gains)?)?;
        }
        let [cosines, sines] = waves;
        let exact = [cosines, sines.clone(), (-sines)?];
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
        self.map(|table| super::embedding(table, places)?.unsqueeze(1))
    }

    /// Joins the FP32 tables into one tensor, which [`Rotary::from_tensor`] takes.
    pub(crate) fn to_tensor(&self) -> Result<Tensor> {
        super::cat(&self.tables, 0)
    }

    pub(crate) fn from_tensor(joined: &Tensor) -> Result<Self> {
        let positions = joined.shape()[0] / 3;
        let tables = each(&[0, 1, 2], |i| joined.narrow(0, i * positions, positions))?;
        Ok(Self { tables, exact: None })
    }

    /// Rotates `x`, which is `[…, positions, size]`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        require_float("rotary", x)?;
        let [cos, sin, minus_sin] = match (x.dtype(), &self.exact) {
            (DType::F64, Some(exact)) => exact.clone(),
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
