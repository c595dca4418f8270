//! Rounding every tensor of a safetensors file, to see what a format does to it.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors, View};
use serde::Serialize;

use crate::nn::weights::{map_file, read_header, widened, write_error};
use crate::tensor::round::Round;
use crate::{DType, Device, Error, Result, Rounding, Tensor, disk};

/// What [`round_file`] did to one tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RoundedTensor {
    /// The tensor's name in the file.
    pub name: String,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The dtype that the tensor had in the file, as safetensors names it.
    pub dtype: String,
    /// The error ‖rounded − original‖ ÷ ‖original‖, over the values that were finite. It is `None` for
    /// a tensor that was copied because it holds no floats.
    pub error: Option<f64>,
    /// The number of values that were not 0 and became 0.
    pub flushed: usize,
    /// The number of values that are infinite or NaN after rounding.
    pub not_finite: usize,
}

/// Rounds each float tensor of a safetensors file on `device`, and returns what that did to each, in
/// the order of their names. Blocks and rows run along a tensor's last axis.
///
/// If there is an `out`, the rounded values are written there as F32 under the same names, and other
/// tensors are copied as they are. One tensor is in memory at a time.
pub fn round_file(
    path: impl AsRef<Path>,
    rounding: Rounding,
    out: Option<&Path>,
    device: Device,
) -> Result<Vec<RoundedTensor>> {
    let path = path.as_ref();
    rounding.check()?;
    let bytes = map_file(path)?;
    if out
        .and_then(|out| out.canonicalize().ok())
        .is_some_and(|out| path.canonicalize().is_ok_and(|own| own == out))
    {
        return Err(Error::file(path, "the rounded values would replace the original ones"));
    }
    let (_, header) = read_header(path, &bytes)?;
    let mut stored = SafeTensors::deserialize(&bytes).map_err(|x| Error::file(path, x))?.tensors();
    stored.sort_by(|a, b| a.0.cmp(&b.0));
    let entry = |(name, stored)| Entry {
        name,
        stored,
        round: Round::new(rounding),
        device,
        outcome: OnceCell::new(),
    };
    let entries = Vec::from_iter(stored.into_iter().map(entry));
    if let Some(out) = out {
        disk::write_with(out, |partial| {
            let views = entries.iter().map(|entry| (&entry.name, entry));
            safetensors::serialize_to_file(views, header.metadata().clone(), partial)
                .map_err(|error| write_error(out, error))?;
            let failed = entries.iter().find_map(|entry| entry.outcome.get()?.as_ref().err());
            failed.map_or(Ok(()), |error| Err(Error::file(out, error)))
        })?;
    }
    let outcome = |mut entry: Entry| entry.outcome.take().unwrap_or_else(|| Ok(entry.round()?.1));
    entries.into_iter().map(outcome).collect()
}

/// A tensor of the file, which is rounded when the serializer asks for its bytes.
struct Entry<'a> {
    name: String,
    stored: TensorView<'a>,
    round: Round,
    device: Device,
    outcome: OnceCell<Result<RoundedTensor>>,
}

impl Entry<'_> {
    fn is_float(&self) -> bool {
        use Dtype::{BF16, F8_E4M3, F8_E5M2, F16, F32, F64};
        [F8_E4M3, F8_E5M2, F16, BF16, F32, F64].contains(&self.stored.dtype())
    }

    /// Reads a float tensor's values.
    fn values(&self) -> Result<Vec<f32>> {
        let Self { name, stored, .. } = self;
        let len = stored.shape().iter().product();
        let wrong = |reason: &str| Error::op("round", format!("the tensor {name} {reason}"));
        widened(stored.data(), stored.dtype(), &[len], wrong)?.to_vec()
    }

    /// Returns the bytes to write, and what the rounding did.
    fn round(&self) -> Result<(Cow<'_, [u8]>, RoundedTensor)> {
        let mut report = RoundedTensor {
            name: self.name.clone(),
            shape: self.stored.shape().into(),
            dtype: self.stored.dtype().to_string(),
            error: None,
            flushed: 0,
            not_finite: 0,
        };
        if !self.is_float() {
            return Ok((self.stored.data().into(), report));
        }
        let before = self.values()?;
        let x = Tensor::from_slice(&before, self.stored.shape(), self.device)?;
        let is_exact = self.round.rounding.is_exact();
        let after: Vec<f32> =
            if is_exact { x } else { self.round.apply(&x, DType::F32)? }.to_vec()?;
        let mut squared_error = 0.0;
        let mut squared_size = 0.0;
        for (&before, &after) in before.iter().zip(&after) {
            report.flushed += usize::from(before != 0.0 && after == 0.0);
            report.not_finite += usize::from(!after.is_finite());
            if before.is_finite() {
                squared_error += (f64::from(after) - f64::from(before)).powi(2);
                squared_size += f64::from(before).powi(2);
            }
        }
        report.error = Some((squared_error / f64::max(squared_size, f64::MIN_POSITIVE)).sqrt());
        Ok((bytemuck::cast_slice(&after).to_vec().into(), report))
    }
}

impl View for &Entry<'_> {
    fn dtype(&self) -> Dtype {
        if self.is_float() { Dtype::F32 } else { self.stored.dtype() }
    }

    fn shape(&self) -> &[usize] {
        self.stored.shape()
    }

    /// The serializer has no way to take an error, so the entry keeps it.
    fn data(&self) -> Cow<'_, [u8]> {
        let (bytes, outcome) = match self.round() {
            Ok((bytes, report)) => (bytes, Ok(report)),
            Err(error) => (Cow::default(), Err(error)),
        };
        _ = self.outcome.set(outcome);
        bytes
    }

    fn data_len(&self) -> usize {
        self.stored.data().len() * self.dtype().bitsize() / self.stored.dtype().bitsize()
    }
}
