//! Launches the kernels of the three products of a convolution.

pub(super) use super::unfolded::{dgrad, forward, wgrad};
