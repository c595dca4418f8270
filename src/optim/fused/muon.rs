//! Muon's update of a group, which is two fused kernels with matrix products between them.
//!
//! 1. [`FusedKernel::Nesterov`] updates the momentum, and writes each parameter's step to its row of
//!    a *stack*. The parameters of a stack have one shape.
//! 2. [`orthogonalize`] turns each stack into the directions in which its weights move.
//! 3. [`FusedKernel::Descent`] decays the weights and moves them.
//!
//! Both kernels are built on the same code as AdamW's, so they round, pack and count as it does.

use std::collections::BTreeMap;

use super::newton_schulz::orthogonalize;
use super::{Entry, FusedKernel, FusedRule, FusedUpdate, Roundings, RuleArgs, StatsBuffers};
use crate::ranks::shard::{copy_own_shard, slice};
use crate::tensor::map;
use crate::{DType, Format, Result, Tensor};

/// A stack has at most this many elements, unless one parameter has more. That bounds the memory of
/// its products.
const CAPACITY: usize = 1 << 26;
/// The bound is lower where a rank has to gather the stack, since shards are meant to save memory.
const GATHERED_CAPACITY: usize = 1 << 22;

/// What the parameters of one stack have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct StackKey {
    /// The shape of the whole parameter.
    pub shape: Vec<usize>,
    /// The length of this rank's shard, if that is all that it updates.
    pub shard_len: Option<usize>,
}

/// Runs the update. `keys` has one key for each of its entries.
pub fn update(launch: FusedUpdate, keys: &[StackKey]) -> Result<()> {
    let mut members = BTreeMap::<_, Vec<_>>::new();
    keys.iter().enumerate().for_each(|(i, key)| members.entry(key).or_default().push(i));
    let mut stacks = Vec::new();
    let mut entries = launch.entries.to_vec();
    for (key, members) in members {
        let len: usize = key.shape.iter().product();
        let capacity = if key.shard_len.is_some() { GATHERED_CAPACITY } else { CAPACITY };
        for members in members.chunks((capacity / len).max(1)) {
            let shape = [members.len(), key.shard_len.unwrap_or(len)];
            let stack = Tensor::zeros(&shape, DType::F32, launch.state.device())?;
            // The kernel adds its step to a weight, so these zeros stand in for that.
            for (&i, row) in members.iter().zip(rows_of(&stack)) {
                let roundings = Roundings { weight: Format::FP32.into(), ..entries[i].roundings };
                entries[i] = Entry {
                    weight: row,
                    copy: None,
                    compensation: None,
                    roundings,
                    ..entries[i].clone()
                };
            }
            stacks.push((key, stack));
        }
    }
    let stats = &StatsBuffers { packing: launch.stats.packing.clone(), ..Default::default() };
    FusedUpdate { entries: &entries, stats, ..launch }.run()?;

    stacks.iter().try_for_each(|(key, stack)| orthogonalize_stack(stack, key))?;

    for (entry, original) in entries.iter_mut().zip(launch.entries) {
        // The second kernel has no moments, so it gets an empty view in their place.
        let moments = slice(&entry.weight, 0, 0..0);
        *entry = Entry { grad: entry.weight.clone(), moments, packing: None, ..original.clone() };
    }
    let rule = FusedRule { kernel: FusedKernel::Descent, args: RuleArgs::default() };
    FusedUpdate { entries: &entries, rule, ..launch }.run()
}

/// Returns a view of each row, as `[1, length]`.
fn rows_of(stack: &Tensor) -> impl Iterator<Item = Tensor> {
    (0..stack.shape()[0]).map(|i| slice(stack, 0, i..i + 1))
}

/// Replaces the steps in a stack with their directions. For shards this is a collective, in which
/// every rank works on the whole matrices and keeps its own part.
fn orthogonalize_stack(stack: &Tensor, key: &StackKey) -> Result<()> {
    let (_, &[rows, columns]) = key.shape.split_last_chunk().expect("the rule takes only matrices");
    let as_matrices = |x: &Tensor| x.reshaped(&[x.len() / (rows * columns), rows, columns]);
    if key.shard_len.is_none() {
        return orthogonalize(&as_matrices(stack)?);
    }
    let len = key.shape.iter().product();
    let wholes = stack.new_empty(&[stack.shape()[0], len], DType::F32)?;
    for (shard, whole) in rows_of(stack).zip(rows_of(&wholes)) {
        map::copy(&Tensor::from_shard(&shard, &[1, len]), &whole)?;
    }
    orthogonalize(&as_matrices(&wholes)?)?;
    rows_of(&wholes).zip(rows_of(stack)).try_for_each(|(whole, own)| copy_own_shard(&whole, &own))
}
