//! The library's error type.

use std::path::{Path, PathBuf};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the op and the shapes, dtypes or path involved.
///
/// ```
/// use halfstep::{Device, Error, Tensor};
///
/// let x = Tensor::randn(&[2, 3], Device::Cpu)?;
/// let error = x.matmul(&x).unwrap_err();
/// assert!(matches!(error, Error::Op { op: "matmul", .. }));
/// assert!(error.to_string().contains("[2, 3]"));
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op was given a shape, dtype, device, axis or index that it cannot take.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    Op {
        /// The op's name.
        op: &'static str,
        /// What was wrong, with the values.
        reason: String,
    },
    /// A setting of a model or an optimizer is out of its range.
    #[error("{0}")]
    Setting(String),
    /// A buffer does not fit in the device's memory, or under its limit.
    #[error("out of memory on {device}: {requested} bytes do not fit beside {breakdown}")]
    #[non_exhaustive]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The size of the buffer, in bytes.
        requested: usize,
        /// The bytes that tensors held at the time.
        live: usize,
        /// A text that lists the live bytes by kind, and gives the device's limit.
        breakdown: String,
    },
    /// A GPU cannot be used, because this build has no kernels, or there is no driver or no such
    /// card.
    #[error("CUDA is not available: {0}")]
    CudaUnavailable(String),
    /// The CUDA driver reported a failure.
    #[error("CUDA failed {0}")]
    Cuda(String),
    /// A file cannot be read or written, or its contents are wrong.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What went wrong.
        reason: String,
    },
    /// Your own code has used `?` on a call of `std::io` or `std::fs`. [`Error::file`] also names the file.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// A checkpoint does not match the run that tries to resume from it, in a setting, a shape or
    /// a part.
    #[error("cannot resume: {0}")]
    Mismatch(String),
    /// Training cannot continue, for example because every recent step had a non-finite gradient.
    #[error("training diverged: {0}")]
    Diverged(String),
    /// The [ranks](crate::ranks) disagree on a setting or are out of step, or one of them has
    /// failed. Every rank that is still running gets this error.
    #[error("{0}")]
    Ranks(String),
}

impl Error {
    /// Makes the error that an [op of your own](crate::custom) returns for an input it cannot take.
    ///
    /// ```
    /// let error = halfstep::Error::op("mish", "the input must be a float");
    /// assert_eq!(error.to_string(), "mish: the input must be a float");
    /// ```
    pub fn op(op: &'static str, reason: impl Into<String>) -> Self {
        Self::Op { op, reason: reason.into() }
    }

    pub(crate) fn ranks(reason: impl ToString) -> Self {
        Self::Ranks(reason.to_string())
    }

    /// Makes the error for a file that your own code, such as a [loader](crate::data::Prefetch),
    /// cannot read or write.
    ///
    /// ```
    /// let error = halfstep::Error::file("rows.csv", "line 3 has no label");
    /// assert_eq!(error.to_string(), "rows.csv: line 3 has no label");
    /// ```
    pub fn file(path: impl AsRef<Path>, reason: impl ToString) -> Self {
        Self::File { path: path.as_ref().into(), reason: reason.to_string() }
    }
}

/// Returns an [`Error::Op`] from the calling function unless the condition holds.
macro_rules! require {
    ($condition:expr, $op:expr, $($reason:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::op($op, format!($($reason)+)));
        }
    }};
}
pub(crate) use require;
