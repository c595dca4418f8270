//! How a product is divided over a GPU: the parts of split-K, and the variants that could run it.
//!
//! The parts decide the order of each sum, so they follow from the shape and the number of
//! multiprocessors alone. Every variant gives the same bits, so the tuner may choose among them.
//! Both choices start from one rough model of an H100's time, which no GPU has calibrated.

/// The length of one step along k in 16 bits. A part of split-K is a whole number of steps.
const STEP: usize = 64;
/// A shorter part of k would spend most of its time on filling its pipeline and storing its sums.
const MIN_PART: usize = 256;
/// Hopper's tiles have this many rows.
pub(super) const HEIGHT: usize = 128;

/// The sizes of a batched product, and the GPU that is to compute it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Split-K cuts k into parts of this depth, of which the last may be shorter.
    pub part_depth: usize,
    pub multiprocessors: usize,
    /// If the operands are in FP8, this is the widest tile that can take their scales.
    pub fp8_width: Option<usize>,
    /// Whether the kernels are a convolution's, which have narrower tiles on Hopper.
    pub is_convolution: bool,
}

/// A kernel with its launch parameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Variant {
    /// The portable kernel for square tiles of this size, with a pipeline of so many stages.
    Portable { size: usize, stages: usize },
    /// Hopper's kernel for tiles of this width, in clusters of one or two blocks. Blocks go down
    /// `band` tiles before they move right.
    Hopper { width: usize, cluster: usize, band: usize },
}

impl Variant {
    /// The rows and columns of a block's tile, and the blocks in a cluster.
    fn tile(self) -> [usize; 3] {
        match self {
            Self::Portable { size, .. } => [size, size, 1],
            Self::Hopper { width, cluster, .. } => [HEIGHT, width, cluster],
        }
    }

    /// Lists Hopper's variants in clusters of up to `max_blocks`, and the portable variant for
    /// small products.
    fn on_hopper(max_blocks: usize) -> impl Iterator<Item = Self> {
        let clustered =
            |cluster| [256, 192, 128, 64].map(|width| Self::Hopper { width, cluster, band: 16 });
        (1..=max_blocks).rev().flat_map(clustered).chain([Self::Portable { size: 64, stages: 4 }])
    }
}

impl Plan {
    /// Chooses the parts for a product of `[batch, m, k]` and `[batch, k, n]`.
    pub fn new(sizes: [usize; 4], multiprocessors: usize) -> Self {
        Self::unsplit(sizes, multiprocessors).split()
    }

    /// Makes the plan that has one part.
    pub fn unsplit([batch, m, n, k]: [usize; 4], multiprocessors: usize) -> Self {
        Self {
            batch,
            m,
            n,
            k,
            part_depth: k,
            multiprocessors,
            fp8_width: None,
            is_convolution: false,
        }
    }

    /// Chooses the parts for a convolution. It has one part unless it `may_split`.
    pub fn for_convolution(sizes: [usize; 4], may_split: bool, multiprocessors: usize) -> Self {
        let plan = Self { is_convolution: true, ..Self::unsplit(sizes, multiprocessors) };
        if may_split { plan.split() } else { plan }
    }

    /// Chooses the parts for one product in FP8, whose tiles are at most `width` wide.
    pub fn for_fp8([m, n, k]: [usize; 3], width: usize, multiprocessors: usize) -> Self {
        Self { fp8_width: Some(width), ..Self::unsplit([1, m, n, k], multiprocessors) }.split()
    }

    fn split(self) -> Self {
        let Self { batch, m, n, k, multiprocessors, .. } = self;
        if batch * m * n >= 8 * multiprocessors * HEIGHT * 256 {
            return self;
        }
        let step = self.step();
        let split = |parts| Self { part_depth: k.div_ceil(parts).next_multiple_of(step), ..self };
        let plans = (2..=multiprocessors.min(k / (MIN_PART * step / STEP))).map(split);
        let cost = |plan: &Self| plan.on_hopper(2).map(|x| plan.cost(x, false)).min();
        [self].into_iter().chain(plans).min_by_key(cost).unwrap_or(self)
    }

    /// The length of a step along k. In FP8 a step is twice as long, for the same bytes and time.
    fn step(&self) -> usize {
        if self.fp8_width.is_some() { 2 * STEP } else { STEP }
    }

    /// Lists those of [Hopper's variants](Variant::on_hopper) that exist for these operands.
    fn on_hopper(&self, max_blocks: usize) -> impl Iterator<Item = Variant> {
        Variant::on_hopper(max_blocks).filter(|variant| {
            let [_, width, _] = variant.tile();
            let missing = if self.is_convolution { 192 } else { 64 };
            !matches!(*variant, Variant::Hopper { width, .. } if width == missing)
                && self.fp8_width.is_none_or(|widest| width == 128 || width == widest)
        })
    }

    pub fn parts(&self) -> usize {
        self.k.div_ceil(self.part_depth)
    }

    /// The number of tiles, including those that only fill up a cluster.
    pub fn tiles(&self, variant: Variant) -> usize {
        let [height, width, cluster] = variant.tile();
        let down = self.m.div_ceil(height).next_multiple_of(cluster);
        self.batch * self.parts() * down * self.n.div_ceil(width)
    }

    /// The variants that are worth timing on Hopper, with the likely fastest first. An epilogue is
    /// `fused` if it does more than store.
    pub fn hopper_variants(&self, fused: bool, has_clusters: bool) -> Vec<Variant> {
        let max_blocks = if has_clusters && self.multiprocessors > 1 { 2 } else { 1 };
        let mut variants: Vec<_> = self.on_hopper(max_blocks).collect();
        variants.sort_by_cached_key(|&variant| self.cost(variant, fused));
        let limit = 2 * self.cost(variants[0], fused).1;
        variants.retain(|&variant| self.cost(variant, fused).1 <= limit);
        // A taller band reads a wide `b` from memory fewer times, and a shorter band does so for an
        // `a` with a long k.
        let has_many_bands = self.m > 16 * HEIGHT && self.n > 2048;
        for variant in variants.clone().into_iter().take(if has_many_bands { 2 } else { 0 }) {
            if let Variant::Hopper { width, cluster, .. } = variant {
                variants.extend([8, 32].map(|band| Variant::Hopper { width, cluster, band }));
            }
        }
        variants
    }

    /// The portable variants, with the built-in choice first. `stages` lists the pipeline lengths
    /// to try.
    pub fn portable_variants(&self, stages: &[usize]) -> Vec<Variant> {
        // The large tile reads half as many bytes for each multiply-add, but there must be enough
        // tiles to keep half of the GPU busy.
        let large = self.tiles(Variant::Portable { size: 128, stages: 0 });
        let sizes: &[usize] = match large {
            _ if self.m.min(self.n) <= 64 => &[64],
            0..64 => &[64, 128],
            64..1024 => &[128, 64],
            _ => &[128],
        };
        let of_size = |&size| stages.iter().map(move |&stages| Variant::Portable { size, stages });
        sizes.iter().flat_map(of_size).collect()
    }

    /// Returns the key by which variants are ranked. Its first part says whether a large product
    /// would leave a fifth of the GPU idle, and its second is the estimated number of cycles.
    fn cost(&self, variant: Variant, fused: bool) -> (bool, usize) {
        let [height, width, cluster] = variant.tile();
        let tiles = self.tiles(variant);
        let busy = tiles.min(self.multiprocessors);
        let is_large = self.batch as f64 * self.m as f64 * self.n as f64 * self.k as f64 > 4e9;
        // A multiprocessor does about 1,700 multiply-adds a cycle. It reads up to 64 bytes a cycle
        // from L2, and all multiprocessors together read up to 4,750.
        let bytes = 2 * STEP * (height + width / cluster);
        let step = (height * width * STEP / 1700).max(bytes / 64).max(bytes * busy / 4750);
        let products = self.part_depth.div_ceil(self.step()) * step;
        let parts = self.parts();
        let epilogue = height * width / if fused && parts == 1 { 6 } else { 16 };
        let waves = tiles.div_ceil(self.multiprocessors);
        // Only in the wider tiles, and in FP8, do the tensor cores wait for the epilogue.
        let cycles = match width {
            ..=128 if self.fp8_width.is_none() => waves * products.max(epilogue) + 2 * epilogue,
            _ => waves * (products + epilogue),
        };
        // Adding up the parts takes a launch, and for each part a trip to memory that overlaps with
        // the others.
        let sums = self.batch * self.m * self.n;
        let join = if parts > 1 { 5000 + parts * (200 + 4 * sums / 1500) } else { 0 };
        (is_large && 5 * busy < 4 * self.multiprocessors, cycles + join)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of multiprocessors that are busy, over all waves of the built-in choice.
    fn fill(plan: &Plan) -> f64 {
        let tiles = plan.tiles(plan.hopper_variants(false, true)[0]);
        tiles as f64 / tiles.next_multiple_of(plan.multiprocessors) as f64
    }

    #[test]
    fn the_weight_gradients_of_gpt2_fill_their_waves() {
        for multiprocessors in [108, 114, 132] {
            for [m, n] in [[768, 768], [768, 2304], [768, 3072], [3072, 768]] {
                let plan = Plan::new([1, m, n, 65536], multiprocessors);
                // The share is rounded, since 108 tiles on 114 multiprocessors are 94.7%.
                let percent = (100.0 * fill(&plan)).round();
                assert!(percent >= 95.0, "{plan:?} fills {percent}%");
            }
        }
    }

    #[test]
    fn any_long_depth_is_split_into_parts_that_cover_it() {
        for shape in [[1, 768, 768, 19700], [1, 512, 768, 50257], [3, 64, 9, 50177]] {
            let plan = Plan::new(shape, 132);
            assert!(plan.parts() > 1 && plan.part_depth.is_multiple_of(STEP), "{plan:?}");
            // The last shape is so small that adding up more parts would cost more than they save.
            let least = if plan.m < HEIGHT { 0.5 } else { 0.8 };
            assert!(fill(&plan) > least, "{plan:?} fills {}", fill(&plan));
        }
        for shape in [[1, 8192, 8192, 8192], [1, 50257, 768, 4096], [1, 128, 128, 300]] {
            assert_eq!(Plan::new(shape, 132).parts(), 1);
        }
    }

    #[test]
    fn the_tile_suits_the_product() {
        let tile = |shape, fused| Plan::new(shape, 132).hopper_variants(fused, true)[0].tile();
        assert_eq!(tile([1, 8448, 8192, 8192], false), [128, 256, 2]);
        // Here the widest tile would leave half of its last wave idle.
        assert_eq!(tile([1, 8192, 8192, 8192], false), [128, 192, 2]);
        assert_eq!(tile([1, 65536, 3072, 768], true), [128, 128, 2]);
        assert_eq!(tile([1, 4096, 768, 50257], false), [128, 192, 2]);
        assert_eq!(tile([1, 100, 768, 768], false), [64, 64, 1]);
    }
}
