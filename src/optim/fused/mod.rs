//! The kernels of a step: the gradients' norm, the decision to skip or clip, and the fused updates.
//!
//! The decision stays on the device in a [`StepState`], so the host does not wait between the
//! overflow check and the update. `kernels/optimizer.cu` mirrors the `repr(C)` types.

pub mod cpu;
pub mod cuda;
pub mod muon;
mod newton_schulz;
pub mod packing;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::StatsLevel;
use crate::tensor::launch::Kernel;
use crate::tensor::random::RoundingRng;
use crate::tensor::reduce::sum_to;
use crate::tensor::round::{Round, Rounder};
use crate::{DType, Device, MomentBits, Result, Rounding, Tensor, ranks};

/// The number of elements in a chunk, which is the work of one CPU task or one CUDA block. Chunks
/// are numbered through all parameters of a step. The norm sums each chunk first, and then the
/// chunks.
pub const CHUNK: usize = 8192;

/// An update takes this many random draws: one for the weights, and one for each moment.
pub const DRAWS: u64 = 3;

/// The optimizer's state on the device, with its decision about the latest step.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct StepState {
    pub loss_scale: f32,
    /// The number of steps since one was skipped or the scale grew.
    pub clean_steps: u32,
    /// The number of steps that were not skipped.
    pub updates: u32,
    // The remaining fields describe the latest step.
    pub skipped: u32,
    pub loss: f32,
    pub grad_norm: f32,
    /// The loss scale that the step's backward passes used.
    pub used_scale: f32,
    /// The clipped mean gradient is the summed gradient ÷ `used_scale` × `factor`. The two numbers
    /// stay apart, because their quotient could leave the range of FP32.
    pub factor: f32,
}

/// The arguments of the kernel that decides on a step.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct StepSettings {
    pub clip_norm: f32,
    /// The sum of the micro-batches' weights.
    pub total_weight: f32,
    /// The scale doubles after this many clean steps. It is 0 for a static scale.
    pub growth_interval: u32,
    pub min_scale: f32,
    pub max_scale: f32,
}

impl StepState {
    pub fn is_skipped(&self) -> bool {
        self.skipped != 0
    }

    /// Decides whether to skip and how much to clip, and adjusts the loss scale. `squares` is the
    /// squared norm of the unscaled gradients. The kernel `decide_step` does the same on a GPU.
    fn decide(&mut self, settings: &StepSettings, squares: f32, loss: f32) {
        let StepSettings { clip_norm, total_weight, growth_interval, .. } = *settings;
        self.loss = loss / total_weight;
        self.grad_norm = squares.sqrt() / total_weight;
        self.used_scale = self.loss_scale;
        let clipped = clip_norm > 0.0 && self.grad_norm > clip_norm;
        self.factor = if clipped { clip_norm / self.grad_norm } else { 1.0 } / total_weight;
        let skipped = !self.grad_norm.is_finite();
        self.skipped = skipped.into();
        self.updates += u32::from(!skipped);
        self.clean_steps = if skipped { 0 } else { self.clean_steps + 1 };
        if growth_interval != 0 && skipped {
            self.loss_scale = settings.min_scale.max(self.loss_scale / 2.0);
        } else if growth_interval != 0 && self.clean_steps == growth_interval {
            self.loss_scale = settings.max_scale.min(self.loss_scale * 2.0);
            self.clean_steps = 0;
        }
    }
}

/// A rule's fused kernel, with its arguments.
#[derive(Clone, Copy)]
pub struct FusedRule {
    pub kernel: FusedKernel,
    pub args: RuleArgs,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FusedKernel {
    AdamW,
    Sgd,
    SgdMomentum,
    /// The first kernel of [Muon](muon). It updates the momentum, and adds Nesterov's step to the
    /// entry's weight.
    Nesterov,
    /// The second kernel of Muon. It is plain SGD, along a direction that needs no unscaling or clipping.
    Descent,
}

/// The settings of a rule, as its kernel takes them.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct RuleArgs {
    /// The number of [`Entry::moments`] that the kernel loads and stores.
    pub moments: u32,
    pub betas: [f32; 2],
    /// These are computed in F64, because the subtraction would lose digits in FP32.
    pub one_minus_betas: [f32; 2],
    pub epsilon: f32,
}

/// How an update rounds what it stores.
#[derive(Clone, Copy, PartialEq)]
pub struct Roundings {
    pub weight: Rounding,
    pub moments: Rounding,
}

impl Roundings {
    /// Whether a format is scaled by its tensor's largest magnitude. A kernel cannot know that
    /// while it writes the tensor, so it writes FP32, and the host rounds the result afterward.
    pub fn is_scaled(&self) -> bool {
        self.weight.scaled || self.moments.scaled
    }
}

/// One parameter in the table of a kernel. Its tensors are contiguous, and nothing else refers to
/// those that the update writes.
#[derive(Clone)]
pub struct Entry {
    /// The parameter's index in the optimizer.
    pub index: usize,
    /// The numbers of the parameter's chunks.
    pub chunks: Range<usize>,
    /// The number of elements to update. This leaves out the padding of a shard whose moments are
    /// packed, so that its blocks are those of the whole tensor.
    pub len: usize,
    pub grad: Tensor,
    pub weight: Tensor,
    /// The weight's 16-bit copy, if it has one.
    pub copy: Option<Tensor>,
    /// The moments, as `[moments, elements]` unless they are [packed](packing).
    pub moments: Tensor,
    /// The size to which the moments are packed, if they are. They then have no other rounding.
    pub packing: Option<MomentBits>,
    /// The Kahan compensation, if the recipe has one.
    pub compensation: Option<Tensor>,
    /// Neither of these formats may be scaled.
    pub roundings: Roundings,
    pub decay: f32,
    /// The updates in which this parameter had no gradient. Adam's bias correction leaves them out.
    pub missed_updates: u32,
}

/// The numbers of all chunks of consecutive entries.
pub fn chunks(entries: &[Entry]) -> Range<usize> {
    entries.first().map_or(0, |x| x.chunks.start)..entries.last().map_or(0, |x| x.chunks.end)
}

/// The update of some parameters by one fused rule. It does nothing if `state` says to skip the
/// step.
#[derive(Clone, Copy)]
pub struct FusedUpdate<'a> {
    pub entries: &'a [Entry],
    pub rule: FusedRule,
    pub state: &'a Tensor,
    /// The learning rate, as a tensor of one element.
    pub rate: &'a Tensor,
    /// The random draws of update 0. The kernel advances them by the count of updates in `state`,
    /// so that each replay of a CUDA graph draws new values.
    pub rounding_rng: RoundingRng,
    pub stats: &'a StatsBuffers,
}

impl FusedUpdate<'_> {
    /// Returns the rounder for `rounding` that takes draw number `draw` of an update.
    fn rounder(&self, rounding: Rounding, draw: u64) -> Rounder {
        Round::with(rounding, self.rounding_rng.after(draw)).rounder()
    }

    /// The size to which the moments of some entries are packed. An optimizer has only one size.
    fn packing(&self) -> Option<MomentBits> {
        self.entries.iter().find_map(|entry| entry.packing)
    }

    /// Launches the kernel once for each run of entries that have the same roundings.
    pub fn run(self) -> Result<()> {
        let (plain, packed, flops_per_element) = match self.rule.kernel {
            FusedKernel::AdamW => ("adamw", "adamw_packed", 15),
            FusedKernel::Sgd | FusedKernel::SgdMomentum => ("sgd", "sgd_packed", 8),
            FusedKernel::Nesterov => ("nesterov", "nesterov_packed", 9),
            FusedKernel::Descent => ("descent", "descent", 4),
        };
        for entries in self.entries.chunk_by(|a, b| a.roundings == b.roundings) {
            let updated = entries
                .iter()
                .flat_map(|x| [&x.weight, &x.moments].into_iter().chain(&x.compensation));
            let inputs = &Vec::from_iter(updated.clone().chain(entries.iter().map(|x| &x.grad)));
            let outputs = &Vec::from_iter(updated.chain(entries.iter().flat_map(|x| &x.copy)));
            let flops = entries.iter().map(|entry| flops_per_element * entry.grad.len()).sum();
            let launch = &Self { entries, ..self };
            let name = if launch.packing().is_some() { packed } else { plain };
            Kernel { name, inputs, outputs, flops }
                .launch(|| cpu::update(launch), |gpu| cuda::update(gpu, name, launch))?;
        }
        Ok(())
    }
}

/// The buffers to which the fused kernels write statistics. Those that the step's [`StatsLevel`]
/// does not ask for are `None`.
#[derive(Default)]
pub struct StatsBuffers {
    /// The two sums of [`UpdateStats::moved`](super::UpdateStats::moved), as `[chunks, 2]`.
    pub totals: Option<Tensor>,
    /// The update that the rule asked for, as `[chunks × CHUNK]`.
    pub intended: Option<Tensor>,
    /// What was left of that update after rounding, in the same layout.
    pub achieved: Option<Tensor>,
    /// What packing did to each moment, as `[chunks, 2, COUNTS]`, if any entry is packed.
    pub packing: Option<Tensor>,
}

impl StatsBuffers {
    pub fn new(level: StatsLevel, entries: &[Entry], device: Device) -> Result<Self> {
        let chunks = chunks(entries).len();
        let has_packing = entries.iter().any(|entry| entry.packing.is_some());
        let counts = || Tensor::zeros(&[chunks, 2, packing::COUNTS], DType::I32, device);
        let per_chunk = || Tensor::zeros(&[chunks, 2], DType::F32, device);
        let per_element = || Tensor::empty(&[chunks * CHUNK], DType::F32, device);
        Ok(Self {
            totals: (level != StatsLevel::Off).then(per_chunk).transpose()?,
            intended: (level == StatsLevel::Detail).then(per_element).transpose()?,
            achieved: (level == StatsLevel::Detail).then(per_element).transpose()?,
            packing: (level == StatsLevel::Detail && has_packing).then(counts).transpose()?,
        })
    }

    /// Reads the totals back, if there are any. Those of shards are first summed over the ranks.
    pub fn read_totals(&self, is_sharded: bool) -> Result<Option<Vec<f32>>> {
        let Some(own) = &self.totals else { return Ok(None) };
        let all = if is_sharded {
            &sum_to(&ranks::all_gather(own)?, own.shape(), DType::F32)?
        } else {
            own
        };
        all.to_vec().map(Some)
    }
}
