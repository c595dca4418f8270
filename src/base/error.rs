//! The one error type.

use std::path::{Path, PathBuf};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the op and the shapes, dtypes or path involved.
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
        /// The size of the buffer.
        requested: usize,
        /// The bytes that tensors held at the time.
        live: usize,
        /// Those by kind, and the limit, in words.
        breakdown: String,
    },
    /// The GPU asked for cannot be used: no kernels in this build, no driver, or no such card.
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
    /// A checkpoint is of another run than the one that is to go on from it.
    #[error("cannot resume: {0}")]
    Mismatch(String),
    /// Training cannot go on: every recent step had a non-finite gradient.
    #[error("training diverged: {0}")]
    Diverged(String),
    /// The [ranks](crate::ranks) differ or are out of step, or another one has failed. Every rank that is left gets it.
    #[error("{0}")]
    Ranks(String),
}

impl Error {
    /// The error of an [op of your own](crate::custom).
    pub fn op(op: &'static str, reason: impl Into<String>) -> Self {
        Self::Op { op, reason: reason.into() }
    }

    pub(crate) fn ranks(reason: impl ToString) -> Self {
        Self::Ranks(reason.to_string())
    }

    /// The error of a file that your own code reads, as in a [loader](crate::data::Prefetch).
    pub fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.to_owned(), reason: reason.to_string() }
    }
}

/// Returns [`Error::Op`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $op:expr, $($reason:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::op($op, format!($($reason)+)));
        }
    }};
}
pub(crate) use require;
