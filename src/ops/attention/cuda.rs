//! Chooses an engine and launches the kernels of `kernels/attention.cuh`.

use bytemuck::{Pod, Zeroable};

use super::hopper::{self, Maps};
use super::sample::Sample;
use super::{Gradients, Problem};
use crate::base::error::require;
use crate::device::{Arg, Gpu, Grid, LaunchOptions, Level, index};
use crate::tensor::random::Mask;
use crate::tensor::tune::tuned;
use crate::{DType, Format, Result, Tensor};

/// The kernels add lengths to each other in 32 bits.
const MAX_LENGTH: usize = 1 << 29;

/// The rows of a gradient that one row of its column sums adds up.
pub(super) const SUMMED_ROWS: usize = 64;

/// The heads that run side by side should stream about this much through L2 between them.
const CACHED_BYTES: usize = 8 << 20;

// These mirror `Heads`, `Attention`, `Schedule` and `Gradients` in `kernels/attention_scores.cuh`.

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Heads {
    address: u64,
    strides: [u64; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    tensors: [Heads; 4],
    mask: Heads,
    mask_key_stride: u64,
    lse: u64,
    largest: u64,
    dropout: Mask,
    group: u32,
    heads: u32,
    queries: u32,
    keys: u32,
    head_size: u32,
    reach: i32,
    scale: f32,
    summed_heads: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Schedule {
    bands: u32,
    all_heads: u32,
    heads_together: u32,
    stages: u32,
    overlaps: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct GradientArguments {
    tensors: [Heads; 4],
    column_sums: [Heads; 3],
    statistics: u64,
}

impl Heads {
    fn of(t: &Tensor) -> Self {
        Self { address: t.address(), strides: std::array::from_fn(|i| t.strides()[i] as u64) }
    }
}

impl Arguments {
    fn of(p: &Problem, summed_heads: usize) -> Result<Self> {
        let (queries, keys) = (p.q.shape()[2], p.k.shape()[2]);
        let longest = queries.max(keys);
        require!(longest <= MAX_LENGTH, "attention", "a length of {longest}; a GPU takes 2^29");
        Ok(Self {
            tensors: [p.q, p.k, p.v, p.out].map(Heads::of),
            mask: p.mask.map_or(Heads::zeroed(), Heads::of),
            mask_key_stride: p.mask.map_or(0, |mask| mask.strides()[3] as u64),
            lse: p.lse.address(),
            largest: p.largest.map_or(0, Tensor::address),
            dropout: p.dropout,
            group: index(p.q.shape()[1] / p.k.shape()[1])?,
            heads: index(p.q.shape()[1])?,
            queries: queries as u32,
            keys: keys as u32,
            head_size: index(p.q.shape()[3])?,
            reach: keys as i32 - if p.causal { queries as i32 } else { 0 },
            scale: p.scale as f32,
            summed_heads: index(summed_heads)?,
        })
    }
}

/// The three kernels, in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Pass {
    Forward,
    Dq,
    Dkv,
}

/// What multiplies the matrices. Each engine has a file of kernels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Engine {
    Fma,
    Mma,
    Hopper,
}

/// The choices for a launch that leave its results as they are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Variant {
    pub warpgroups: usize,
    /// The length of Hopper's ring in shared memory.
    pub stages: usize,
    /// How many heads run side by side, with their longest bands first.
    pub heads_together: usize,
}

impl Engine {
    pub fn portable(gpu: &Gpu, p: &Problem) -> Self {
        let widest = if gpu.is_turing { 128 } else { 256 };
        if p.q.dtype().has_16_bits() && p.q.shape()[3] <= widest { Self::Mma } else { Self::Fma }
    }

    /// The size in the name of the kernels for a head of this size.
    pub fn size(self, head_size: usize) -> usize {
        head_size.next_power_of_two().clamp(64, if self == Self::Fma { 128 } else { 256 })
    }
}

/// How many query heads of a group one block sums into its dk and dv. More of them save memory and
/// a pass over it, but leave fewer and longer blocks. This sets the order of a sum, so it follows
/// from the shape alone.
pub(super) fn summed_heads(p: &Problem) -> usize {
    let [batch, heads, queries] = std::array::from_fn(|axis| p.q.shape()[axis]);
    let group = heads / p.k.shape()[1];
    let bands = batch * heads * p.k.shape()[2].div_ceil(64);
    let pays = |summed: usize| bands / summed >= 1024 || summed * queries <= 256;
    (2..=group).rev().find(|&summed| group.is_multiple_of(summed) && pays(summed)).unwrap_or(1)
}

/// Room for the two numbers that the dq kernel leaves for each query.
pub(super) fn empty_statistics(q: &Tensor) -> Result<Tensor> {
    let [batch, heads, queries, _] = q.dims()?;
    Tensor::empty(&[batch, heads, 2 * queries.next_multiple_of(64)], DType::F32, q.device())
}

/// One kernel with its tensors.
pub(super) struct Launch<'a> {
    pub gpu: &'a Gpu,
    pub pass: Pass,
    pub problem: &'a Problem<'a>,
    /// In the backward passes, the gradients and the statistics.
    pub backward: Option<(&'a Gradients<'a>, &'a Tensor)>,
    /// With these it is Hopper's kernel, and without them the portable one.
    pub maps: Option<&'a Maps>,
}

impl Launch<'_> {
    fn engine(&self) -> Engine {
        self.maps.map_or_else(|| Engine::portable(self.gpu, self.problem), |_| Engine::Hopper)
    }

    fn size(&self) -> usize {
        self.engine().size(self.problem.q.shape()[3])
    }

    /// The rows of scores that four warps own, as the kernels' tilings have them.
    fn warpgroup_rows(&self) -> usize {
        let has_room = match self.engine() {
            Engine::Fma => self.pass != Pass::Dkv,
            Engine::Mma => self.pass != Pass::Dkv || !self.gpu.is_turing,
            Engine::Hopper => false,
        };
        if has_room && self.size() == 64 { 128 } else { 64 }
    }

    /// How many query heads one block takes.
    fn summed_heads(&self) -> usize {
        let by_key = self.backward.filter(|_| self.pass == Pass::Dkv);
        by_key.map_or(1, |(gradients, _)| gradients.q.shape()[1] / gradients.k.shape()[1])
    }

    /// The heads that have blocks, and the rows and the columns of each one's scores.
    fn extent(&self) -> [usize; 3] {
        let (q, keys) = (self.problem.q.shape(), self.problem.k.shape()[2]);
        let heads = q[0] * q[1] / self.summed_heads();
        if self.pass == Pass::Dkv { [heads, keys, q[2]] } else { [heads, q[2], keys] }
    }

    /// The variants that are worth timing, with the built-in choice first.
    pub fn variants(&self) -> Vec<Variant> {
        let [heads, rows, columns] = self.extent();
        let row_bytes = self.problem.q.shape()[3] * self.problem.q.dtype().size();
        let streamed = 2 * self.summed_heads() * columns * row_bytes;
        // The sets of heads are made equal, so that the last is not a small one with a long tail.
        let together = |bytes: usize| heads.div_ceil(heads.div_ceil((bytes / streamed).max(1)));
        let blocks = self.maps.map_or(&[(1, 0)][..], |_| hopper::blocks(self.pass, self.size()));
        let of_blocks = blocks.iter().map(|&block| (block, CACHED_BYTES));
        let of_orders = [CACHED_BYTES / 4, 4 * CACHED_BYTES].map(|bytes| (blocks[0], bytes));
        let mut variants = Vec::new();
        for ((warpgroups, stages), bytes) in of_blocks.chain(of_orders) {
            let warpgroups = warpgroups.min(rows.div_ceil(64));
            let variant = Variant { warpgroups, stages, heads_together: together(bytes) };
            if !variants.contains(&variant) {
                variants.push(variant);
            }
        }
        variants
    }

    /// The file of the kernel, and the bytes of shared memory that a block takes.
    fn file_and_shared_bytes(&self, variant: Variant) -> (&'static str, usize) {
        // The portable kernels assert these KiB of tiles as they compile: forward, the same on
        // Turing, and backward.
        let (file, tiles) = match (self.engine(), self.problem.q.dtype(), self.size()) {
            (Engine::Hopper, _, size) => {
                return ("hopper_attention", hopper::shared_bytes(self.pass, size, variant));
            }
            (Engine::Fma, DType::F32, 64) => ("attention_fma", [48, 48, 40]),
            (Engine::Fma, DType::F32, _) => ("attention_fma", [64, 48, 48]),
            (Engine::Fma, ..) => ("attention_fma", [32, 24, 24]),
            (Engine::Mma, _, 256) => ("attention_mma", [64, 64, 96]),
            (Engine::Mma, ..) => ("attention_mma", [48, 48, 48]),
        };
        let kib = match self.pass {
            Pass::Forward => tiles[usize::from(self.gpu.is_turing)],
            Pass::Dq => tiles[2],
            // The statistics of a step's queries follow the tiles.
            Pass::Dkv => tiles[2] + 1 + usize::from(self.gpu.is_turing),
        };
        (file, kib << 10)
    }

    pub fn run(&self, variant: Variant) -> Result<()> {
        let (p, size) = (self.problem, self.size());
        let [heads, rows, _] = self.extent();
        let bands = rows.div_ceil(variant.warpgroups * self.warpgroup_rows());
        // A block has no room for more than 128 columns of both dk and dv.
        let width = if self.pass == Pass::Dkv { size.min(128) } else { size };
        let blocks = heads * bands * p.q.shape()[3].div_ceil(width);

        let arguments = Arguments::of(p, self.summed_heads())?;
        let overlaps = self.maps.is_some() && self.gpu.level() >= Level::Overlap;
        let schedule = Schedule {
            bands: index(bands)?,
            all_heads: index(heads)?,
            heads_together: index(variant.heads_together)?,
            stages: index(variant.stages)?,
            overlaps: overlaps.into(),
        };
        let gradients = self.backward.map(|(g, statistics)| GradientArguments {
            tensors: [g.out, g.q, g.k, g.v].map(Heads::of),
            column_sums: g.column_sums.map_or(Zeroable::zeroed(), |x| x.each_ref().map(Heads::of)),
            statistics: statistics.address(),
        });
        let mut all: Vec<&dyn Arg> = vec![&arguments, &schedule];
        all.extend(gradients.as_ref().map(|gradients| gradients as &dyn Arg));
        all.extend(self.maps.map(|maps| maps as &dyn Arg));

        let (file, shared_bytes) = self.file_and_shared_bytes(variant);
        let name = format!("{file}_{:?}_{}_{size}", self.pass, p.q.dtype()).to_lowercase();
        let threads = 128 * variant.warpgroups;
        let grid = Grid { blocks: [blocks, 1, 1], threads, shared_bytes };
        let options = LaunchOptions { overlaps, ..LaunchOptions::PLAIN };
        self.gpu.launch_with(file, &name, grid, options, &all)
    }

    /// Runs the variant that the tuner finds fastest on random tensors of these shapes.
    fn run_tuned(&self) -> Result<()> {
        let Self { gpu, pass, problem: p, .. } = *self;
        let (on_hopper, summed_heads) = (self.maps.is_some(), self.summed_heads());
        let shapes = [p.q.dims()?, p.k.dims()?];
        let (dtype, device, causal) = (p.q.dtype(), p.q.device(), p.causal);
        let engine = self.engine();
        let problem = format!("attention {pass:?} {engine:?} {dtype} {shapes:?} causal={causal}");
        let prepare = move || {
            let mut sample = Sample::new(shapes, summed_heads, causal, dtype, device)?;
            for earlier in [Pass::Forward, Pass::Dq].into_iter().filter(|&other| other < pass) {
                sample = sample.after(gpu, earlier, on_hopper, None)?;
            }
            Ok(move |variant| Ok(sample.after(gpu, pass, on_hopper, Some(variant))?.results(pass)))
        };
        self.run(tuned(gpu, &problem, &self.variants(), prepare)?)
    }
}

pub(super) fn forward(gpu: &Gpu, problem: &Problem) -> Result<()> {
    gpu.require(Format::of(problem.q.dtype()))?;
    let maps = hopper::maps_if_trusted(gpu, problem, problem.q)?;
    Launch { gpu, pass: Pass::Forward, problem, backward: None, maps: maps.as_ref() }.run_tuned()
}

pub(super) fn backward(gpu: &Gpu, problem: &Problem, gradients: &Gradients) -> Result<()> {
    let maps = hopper::maps_if_trusted(gpu, problem, gradients.out)?;
    let statistics = empty_statistics(problem.q)?;
    let backward = Some((gradients, &statistics));
    [Pass::Dq, Pass::Dkv].into_iter().try_for_each(|pass| {
        Launch { gpu, pass, problem, backward, maps: maps.as_ref() }.run_tuned()
    })
}
