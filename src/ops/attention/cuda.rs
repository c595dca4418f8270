//! Launches the kernels of `kernels/attention.cuh`.

use bytemuck::{NoUninit, Pod, Zeroable};

use super::hopper::{self, Maps};
use super::variant::AttentionKernel::{self, Dkv, Dq, Forward};
use super::variant::Backend::{self, Fma, Hopper, Mma};
use super::variant::Variant;
use super::{Gradients, Problem, Reach};
use crate::base::error::require;
use crate::device::{Arg, Gpu, Grid, LaunchOptions, Level, index};
use crate::tensor::random::Mask;
use crate::{DType, Result, Tensor};

/// The kernels add lengths to each other in 32 bits.
const MAX_LENGTH: usize = 1 << 29;

/// The number of rows of a gradient that one row of its column sums adds up.
pub(super) const SUMMED_ROWS: usize = 64;

/// The heads that run side by side should together stream about this many bytes through L2.
const CACHED_BYTES: usize = 8 << 20;

// These structs mirror those in `kernels/attention_scores.cuh`.

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Heads {
    address: u64,
    strides: [u64; 3],
}

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Arguments {
    tensors: [Heads; 4],
    mask: Heads,
    mask_key_stride: u64,
    lse: u64,
    largest: u64,
    bounds: u64,
    dropout: Mask,
    group: u32,
    heads: u32,
    queries: u32,
    keys: u32,
    head_size: u32,
    reach: i32,
    scale: f32,
    summed_heads: u32,
    window: u32,
    is_banded: u32,
}

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Schedule {
    bands: u32,
    all_heads: u32,
    heads_together: u32,
    stages: u32,
    overlaps: u32,
}

#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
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
        let [_, heads, queries, head_size] = p.q.dims()?;
        let [_, key_heads, keys, _] = p.k.dims()?;
        let longest = queries.max(keys);
        require!(longest <= MAX_LENGTH, "attention", "a length of {longest}; a GPU takes 2^29");
        let Reach { causal, window, ref sequences } = *p.reach;
        Ok(Self {
            tensors: [p.q, p.k, p.v, p.out].map(Heads::of),
            mask: p.mask.map_or(Heads::zeroed(), Heads::of),
            mask_key_stride: p.mask.map_or(0, |mask| mask.strides()[3] as u64),
            lse: p.lse.address(),
            largest: p.largest.map_or(0, Tensor::address),
            bounds: sequences.as_ref().map_or(0, |sequences| sequences.bounds.address()),
            dropout: p.dropout,
            group: index(heads / key_heads)?,
            heads: index(heads)?,
            queries: queries as u32,
            keys: keys as u32,
            head_size: index(head_size)?,
            reach: keys as i32 - if causal { queries as i32 } else { 0 },
            scale: p.scale as f32,
            summed_heads: index(summed_heads)?,
            window: window.unwrap_or(queries + keys) as u32,
            is_banded: (window.is_some() || sequences.is_some()).into(),
        })
    }
}

/// Chooses how many query heads of a group one block sums into its dk and dv. More of them save
/// memory and a pass over it, but leave fewer and longer blocks. This sets the order of a sum, so
/// it follows from the shape alone.
pub(super) fn summed_heads(p: &Problem) -> usize {
    let &[batch, heads, queries, _] = p.q.shape() else { unreachable!("four axes") };
    let group = heads / p.k.shape()[1];
    let bands = batch * heads * p.k.shape()[2].div_ceil(64);
    let pays = |summed: usize| bands / summed >= 1024 || summed * queries <= 256;
    (2..=group).rev().find(|&summed| group.is_multiple_of(summed) && pays(summed)).unwrap_or(1)
}

/// Allocates the two numbers that the dq kernel leaves for the dkv kernel, for each query.
pub(super) fn empty_statistics(q: &Tensor) -> Result<Tensor> {
    let [batch, heads, queries, _] = q.dims()?;
    q.new_empty(&[batch, heads, 2 * queries.next_multiple_of(64)], DType::F32)
}

/// One kernel with its tensors.
pub(super) struct Launch<'a> {
    pub gpu: &'a Gpu,
    pub kernel: AttentionKernel,
    pub problem: &'a Problem<'a>,
    /// The backward kernels take the gradients and the statistics.
    pub backward: Option<(&'a Gradients<'a>, &'a Tensor)>,
    /// Hopper's kernel runs if there are tensor maps, and the portable one otherwise.
    pub maps: Option<&'a Maps>,
}

impl Launch<'_> {
    pub fn backend(&self) -> Backend {
        self.maps.map_or_else(|| Backend::portable(self.gpu, self.problem), |_| Hopper)
    }

    fn size(&self) -> usize {
        self.backend().size(self.problem.q.shape()[3])
    }

    /// The number of rows of scores that a warpgroup (four warps) computes in the kernels' tilings.
    fn warpgroup_rows(&self) -> usize {
        let has_room = match self.backend() {
            Fma => self.kernel != Dkv,
            Mma => self.kernel != Dkv || !self.gpu.is_turing(),
            Hopper => false,
        };
        if has_room && self.size() == 64 { 128 } else { 64 }
    }

    /// How many query heads one block takes.
    pub fn summed_heads(&self) -> usize {
        let by_key = self.backward.filter(|_| self.kernel == Dkv);
        by_key.map_or(1, |(gradients, _)| gradients.q.shape()[1] / gradients.k.shape()[1])
    }

    /// The number of heads that have blocks, and the numbers of rows and columns in each head's
    /// scores.
    fn extent(&self) -> [usize; 3] {
        let q = self.problem.q.shape();
        let keys = self.problem.k.shape()[2];
        let heads = q[0] * q[1] / self.summed_heads();
        if self.kernel == Dkv { [heads, keys, q[2]] } else { [heads, q[2], keys] }
    }

    /// The variants that are worth timing, with the built-in choice first.
    pub fn variants(&self) -> Vec<Variant> {
        let [heads, rows, columns] = self.extent();
        let row_bytes = self.problem.q.shape()[3] * self.problem.q.dtype().size();
        let streamed = 2 * self.summed_heads() * columns * row_bytes;
        // The sets of heads that run together are made equal, so that the last is not a small one
        // that leaves the GPU idle.
        let together = |bytes: usize| heads.div_ceil(heads.div_ceil((bytes / streamed).max(1)));
        let blocks = self.maps.map_or(&[(1, 0)][..], |_| hopper::blocks(self.kernel, self.size()));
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
        // The portable kernels assert these sizes of their tiles as they compile. They are in KiB,
        // for the forward kernel, the forward kernel on Turing, and the backward kernels.
        let (file, tiles) = match (self.backend(), self.problem.q.dtype(), self.size()) {
            (Hopper, _, size) => {
                return ("hopper_attention", hopper::shared_bytes(self.kernel, size, variant));
            }
            (Fma, DType::F32, 64) => ("attention_fma", [48, 48, 40]),
            (Fma, DType::F32, _) => ("attention_fma", [64, 48, 48]),
            (Fma, ..) => ("attention_fma", [32, 24, 24]),
            (Mma, _, 256) => ("attention_mma", [64, 64, 96]),
            (Mma, ..) => ("attention_mma", [48, 48, 48]),
        };
        let kib = match self.kernel {
            Forward => tiles[usize::from(self.gpu.is_turing())],
            Dq => tiles[2],
            // The statistics of a step's queries follow the tiles.
            Dkv => tiles[2] + 1 + usize::from(self.gpu.is_turing()),
        };
        (file, kib << 10)
    }

    pub fn run(&self, variant: Variant) -> Result<()> {
        let p = self.problem;
        let size = self.size();
        let [heads, rows, _] = self.extent();
        let bands = rows.div_ceil(variant.warpgroups * self.warpgroup_rows());
        // A block has no room for more than 128 columns of both dk and dv.
        let width = if self.kernel == Dkv { size.min(128) } else { size };
        let blocks = heads * bands * p.q.shape()[3].div_ceil(width);

        let arguments = Arguments::of(p, self.summed_heads())?;
        // A block reads the bounds of its sequences before it would wait for the previous kernel.
        let overlaps = self.maps.is_some()
            && self.gpu.level() >= Level::Overlap
            && p.reach.sequences.is_none();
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
        let name = format!("{file}_{:?}_{}_{size}", self.kernel, p.q.dtype()).to_lowercase();
        let threads = 128 * variant.warpgroups;
        let grid = Grid { blocks: [blocks, 1, 1], threads, shared_bytes };
        let options = LaunchOptions { overlaps, ..LaunchOptions::PLAIN };
        self.gpu.launch_with(file, &name, grid, options, &all)
    }
}
