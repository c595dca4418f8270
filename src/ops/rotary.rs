//! Rotary position embeddings.

use super::{linear_map, require_float};
use crate::base::error::require;
use crate::tensor::each;
use crate::tensor::map::{Function, function};
use crate::{DType, Device, Result, Tensor};

static TURN: Function<4> = function!("rotary", |x, cos, partner, sin| x * cos + partner * sin);

/// The angles of rotary embeddings at some positions, to apply to queries and keys.
///
/// As in `transformers`' Llama, element i of a head turns together with element i + size/2, by the
/// angle position·base^(−2i/size).
#[derive(Clone, Debug)]
pub struct Rotary {
    /// `[positions, size / 2]`, in F64 on the CPU, unless it was made from its tables.
    angles: Option<Tensor>,
    /// Their [`tables`] in FP32.
    tables: [Tensor; 3],
}

/// The cosines, sines and negated sines.
fn tables(angles: &Tensor, dtype: DType, device: Device) -> Result<[Tensor; 3]> {
    let (table, sines) = (|x: &Tensor| x.cast(dtype)?.moved(device), angles.sin()?);
    Ok([table(&angles.cos()?)?, table(&sines)?, table(&(-sines)?)?])
}

impl Rotary {
    /// The angles for heads of an even `size`, at `positions`, such as `0..length`.
    pub fn new(
        positions: impl IntoIterator<Item = usize>,
        size: usize,
        base: f64,
        device: Device,
    ) -> Result<Self> {
        require!(size.is_multiple_of(2), "rotary", "the head size {size} is odd");
        require!(base > 0.0 && base.is_finite(), "rotary", "the base cannot be {base}");
        // In F64, since at a far position FP32 would lose most of an angle's fraction.
        let positions: Vec<f64> = positions.into_iter().map(|place| place as f64).collect();
        let pairs = Tensor::arange(0..size as i64 / 2, Device::Cpu)?.cast(DType::F64)?;
        let exponents = (pairs / (size / 2) as f64)?;
        let periods = Tensor::full(base, &[], DType::F64, Device::Cpu)?.pow(exponents)?;
        let angles =
            (Tensor::from_slice(&positions, &[positions.len(), 1], Device::Cpu)? / periods)?;
        Ok(Self { tables: tables(&angles, DType::F32, device)?, angles: Some(angles) })
    }

    /// Its FP32 tables as one tensor, from which [`Rotary::from_tensor`] makes it again.
    pub(crate) fn to_tensor(&self) -> Result<Tensor> {
        super::cat(&self.tables, 0)
    }

    pub(crate) fn from_tensor(joined: &Tensor) -> Result<Self> {
        let positions = joined.shape()[0] / 3;
        let tables = each(&[0, 1, 2], |i| joined.narrow(0, i * positions, positions))?;
        Ok(Self { tables, angles: None })
    }

    /// Turns `x` of `[…, positions, size]`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        require_float("rotary", x)?;
        let [cos, sin, minus_sin] = match (x.dtype(), &self.angles) {
            (DType::F64, Some(angles)) => tables(angles, DType::F64, self.tables[0].device())?,
            _ => self.tables.clone(),
        };
        let [positions, half] = cos.dims()?;
        let fits = x.shape().ends_with(&[positions, 2 * half]) && x.device() == cos.device();
        require!(
            fits,
            "rotary",
            "{x:?} does not end in [{positions}, {}] on {}",
            2 * half,
            cos.device()
        );
        let turn = |sines: [Tensor; 2]| {
            let cos = cos.clone();
            move |x: &Tensor| {
                let out = x.empty_like(x.dtype())?;
                let part = |x: &Tensor, i: usize| x.narrow(-1, i * half, half);
                for i in [0, 1] {
                    let inputs = [&part(x, i)?, &cos, &part(x, 1 - i)?, &sines[i]];
                    TURN.write(inputs.map(Into::into), &part(&out, i)?)?;
                }
                Ok(out)
            }
        };
        let back = turn([sin.clone(), minus_sin.clone()]);
        linear_map("rotary", x, turn([minus_sin, sin]), move |grad, _| back(grad))
    }
}
