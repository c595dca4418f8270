//! The three products of a convolution on the CPU.

pub(super) use super::unfolded::{dgrad, forward, wgrad};
