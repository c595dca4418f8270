//! Splitting a module's parameters among the ranks.

use super::Module;
use crate::tensor::Context;
use crate::{Result, ranks};

/// A bucket of weights or gradients holds about this share of its model. A rank has a few at a time.
const BUCKETS: usize = 48;
/// A bucket of a large model is full once it has this many elements.
const MAX_BUCKET_LEN: usize = 1 << 25;

/// Builds a module whose parameters are split among the [ranks], as PyTorch's `fully_shard` does.
/// Each rank holds only its shard of each weight, and an [`Optimizer`](crate::optim::Optimizer) keeps
/// only that shard's gradient and moments. In a process that runs alone, this just calls `build`.
///
/// Each parameter is cut as soon as `build` makes it, so no rank holds the whole model. It starts with
/// rank 0's values. Buffers stay whole.
///
/// The ranks gather a weight when an op reads it, and again for the backward pass. So **all ranks must
/// run the same layers in the same order**, and make the same backward passes. That includes
/// evaluating, generating, and printing or setting a weight. If they do not, the op fails. Asking for a
/// weight's shape involves no other rank.
///
/// ```
/// use halfstep::nn::{Layer, Linear, Module, shard_weights};
/// use halfstep::optim::{AdamW, Optimizer};
/// use halfstep::{Device, Tensor, ranks};
///
/// ranks::join()?;
/// let model = shard_weights(|| Linear::new(8, 1, Device::Cpu))?;
/// let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(0.05));
/// optimizer.backward(&model.forward(&Tensor::randn(&[32, 8], Device::Cpu)?)?.mean(..)?)?;
/// optimizer.step()?;
/// assert_eq!(model.weight.is_sharded(), ranks::count() > 1);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn shard_weights<M: Module>(build: impl FnOnce() -> Result<M>) -> Result<M> {
    if !ranks::is_joined() {
        return build();
    }
    let module = Context { shards_weights: true, ..Context::current() }.enter(build)?;
    let parameters = module.parameters();
    let len: usize = parameters.iter().map(|parameter| parameter.stored().len()).sum();
    let bucket_len = (len / BUCKETS).min(MAX_BUCKET_LEN);
    // This also cuts the parameters that were made before the call.
    parameters.iter().try_for_each(|parameter| parameter.shard(bucket_len))?;
    Ok(module)
}
