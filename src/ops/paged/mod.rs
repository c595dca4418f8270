//! Paged attention: a KV cache that is stored in blocks, and the attention of new tokens to it.

mod cpu;
mod cuda;

use crate::base::error::require;
use crate::base::shape::Layout;
use crate::tensor::launch::Kernel;
use crate::{DType, Device, Result, Tensor};

const NAME: &str = "paged_attention";
/// The number of tokens in a block. On average, a sequence leaves less than half a block unused.
const BLOCK: usize = 8;
/// A block table has room for at least this many blocks of each sequence, and doubles from there,
/// so that its shape seldom changes.
const MIN_TABLE_BLOCKS: usize = 16;

/// The keys and values of one sequence in every layer. The cache takes blocks of 8 tokens from the
/// device's pool as it grows, and gives them back when it is dropped. [`Paged`] has an example.
#[derive(Debug)]
pub struct KvCache {
    spec: CacheSpec,
    /// Each block is `[layers, 2, BLOCK, heads × stride]`, and nothing else refers to it.
    blocks: Vec<Tensor>,
    tokens: usize,
}

/// The shape, dtype and device of a cache. `size` is the size of a head.
#[derive(Clone, Copy, Debug, PartialEq)]
struct CacheSpec {
    layers: usize,
    heads: usize,
    size: usize,
    dtype: DType,
    device: Device,
}

impl CacheSpec {
    /// The number of elements from one head of a block to the next. A GPU pads each head to whole
    /// vectors.
    fn stride(self) -> usize {
        let multiple = if self.device == Device::Cpu { 1 } else { cuda::VECTOR };
        self.size.div_ceil(multiple).saturating_mul(multiple)
    }
}

impl KvCache {
    /// Makes an empty cache for the given numbers of layers, of key and value heads, and of
    /// elements in a head.
    pub fn new([layers, heads, size]: [usize; 3], dtype: DType, device: Device) -> Self {
        Self {
            spec: CacheSpec { layers, heads, size, dtype, device },
            blocks: Vec::new(),
            tokens: 0,
        }
    }

    /// The number of tokens in the cache.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Forgets all but the first `tokens` tokens.
    pub(crate) fn truncate(&mut self, tokens: usize) {
        self.tokens = self.tokens.min(tokens);
        self.blocks.truncate(self.tokens.div_ceil(BLOCK));
    }

    /// The bytes that the cache's blocks take.
    pub fn bytes(&self) -> usize {
        self.blocks.first().map_or(0, |x| self.blocks.len() * x.len() * x.dtype().size())
    }

    /// The bytes of the cache's blocks that hold tokens.
    pub(crate) fn used_bytes(&self) -> usize {
        self.bytes() / (self.blocks.len().max(1) * BLOCK) * self.tokens
    }
}

/// One forward pass of new tokens that follow the tokens in some caches.
///
/// Its tensors are `[tokens, heads, head size]`, with each sequence's new tokens together. No
/// gradient flows through it.
///
/// ```
/// use halfstep::ops::{KvCache, Paged};
/// use halfstep::{DType, Device, Tensor};
///
/// let mut cache = KvCache::new([1, 2, 8], DType::F32, Device::Cpu);
/// for _ in 0..3 {
///     let x = Tensor::randn(&[1, 2, 8], Device::Cpu)?;
///     let mut pass = Paged::new([&mut cache], 1)?;
///     pass.store(0, &x, &x)?;
///     assert_eq!(pass.attend(0, &x, 0.35)?.shape(), x.shape());
/// }
/// assert_eq!(cache.tokens(), 3);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Debug)]
pub struct Paged<'a> {
    caches: Vec<&'a mut KvCache>,
    spec: CacheSpec,
    /// The number of new tokens in each sequence.
    new: usize,
    /// The block table, which a GPU reads. It has a row for each cache, with the cache's length and
    /// the addresses of its blocks.
    table: Tensor,
}

impl<'a> Paged<'a> {
    /// Makes room for `new` more tokens in each cache. If that fails, their lengths stay as they
    /// were.
    pub fn new(caches: impl IntoIterator<Item = &'a mut KvCache>, new: usize) -> Result<Self> {
        Self::with_table_on(None, caches, new)
    }

    /// Does what [`Paged::new`] does, but leaves the [table](Paged::table) on the CPU. The caller
    /// uploads it, and gives the copy to [`Paged::with_table`] before any other use.
    pub(crate) fn without_upload(
        caches: impl IntoIterator<Item = &'a mut KvCache>,
        new: usize,
    ) -> Result<Self> {
        Self::with_table_on(Some(Device::Cpu), caches, new)
    }

    pub(crate) fn table(&self) -> &Tensor {
        &self.table
    }

    pub(crate) fn with_table(self, table: &Tensor) -> Self {
        Self { table: table.clone(), ..self }
    }

    /// The dtype of the keys and values.
    pub(crate) fn dtype(&self) -> DType {
        self.spec.dtype
    }

    fn with_table_on(
        table_device: Option<Device>,
        caches: impl IntoIterator<Item = &'a mut KvCache>,
        new: usize,
    ) -> Result<Self> {
        let mut caches: Vec<_> = caches.into_iter().collect();
        require!(!caches.is_empty(), NAME, "there is no cache");
        require!((1..1 << 31).contains(&new), NAME, "a pass cannot add {new} tokens");
        let spec @ CacheSpec { layers, heads, size, dtype, device } = caches[0].spec;
        require!(
            caches.iter().all(|x| x.spec == spec),
            NAME,
            "the caches differ in shape, dtype or device"
        );
        let usable = dtype.wide() == DType::F32 && layers.min(heads).min(size) > 0;
        require!(usable, NAME, "a cache cannot be {dtype}[{layers}, {heads}, {size}]");
        for cache in &mut caches {
            while cache.blocks.len() * BLOCK < cache.tokens + new {
                let shape = [layers, 2, BLOCK, heads.saturating_mul(spec.stride())];
                cache.blocks.push(Tensor::empty(&shape, dtype, device)?);
            }
        }
        let longest = caches.iter().map(|cache| cache.blocks.len()).max().unwrap_or(0);
        let width = 1 + longest.next_power_of_two().max(MIN_TABLE_BLOCKS);
        let mut table = Vec::new();
        for cache in &caches {
            table.push((cache.tokens + new) as i64);
            table.extend(cache.blocks.iter().map(|block| block.address() as i64));
            table.resize(table.len().next_multiple_of(width), 0);
        }
        let table =
            Tensor::from_slice(&table, &[caches.len(), width], table_device.unwrap_or(device))?;
        caches.iter_mut().for_each(|cache| cache.tokens += new);
        Ok(Self { caches, spec, new, table })
    }

    /// The position of each new token in its sequence.
    pub fn positions(&self) -> Vec<usize> {
        self.caches.iter().flat_map(|cache| cache.tokens - self.new..cache.tokens).collect()
    }

    /// Stores the keys and values of the new tokens for one layer.
    pub fn store(&mut self, layer: usize, k: &Tensor, v: &Tensor) -> Result<()> {
        let checked = |x| self.checked(layer, x, |heads| heads == self.spec.heads);
        let k = &checked(k)?;
        let v = &checked(v)?;
        // The inputs stand for the outputs too, since as many bytes are written to the blocks.
        Kernel { name: "paged_store", inputs: &[k, v], outputs: &[k, v], flops: 0 }
            .launch(|| cpu::store(self, layer, k, v), |gpu| cuda::store(gpu, self, layer, k, v))
    }

    /// Attends from each new token to itself and all the tokens before it, which must have been
    /// stored. Each key and value head serves a group of neighboring query heads. No result depends
    /// on the other sequences.
    pub fn attend(&self, layer: usize, q: &Tensor, scale: f64) -> Result<Tensor> {
        self.attend_within(None, layer, q, scale)
    }

    /// Does what [`Paged::attend`] does, but with a `window` each token sees only that many tokens,
    /// itself among them. The blocks before its window are not read.
    pub fn attend_within(
        &self,
        window: Option<usize>,
        layer: usize,
        q: &Tensor,
        scale: f64,
    ) -> Result<Tensor> {
        let window = window.unwrap_or(usize::MAX);
        require!(window > 0, NAME, "a window must hold at least 1 key");
        let q = &self.checked(layer, q, |heads| heads.is_multiple_of(self.spec.heads))?;
        let out = q.empty_like(q.dtype())?;
        let scale = scale as f32;
        let cached: usize = self.caches.iter().map(|cache| cache.tokens.min(window)).sum();
        let flops = 4 * q.len() / self.caches.len() * cached;
        // This view is never read. It stands for all the keys and values in the count of bytes.
        let shape = [cached, 2, self.spec.heads, self.spec.size];
        let counted = self.caches[0].blocks[0].view(Layout::contiguous(&shape));
        Kernel { name: NAME, inputs: &[q, &counted], outputs: &[&out], flops }.launch(
            || cpu::attend(self, layer, window, q, scale, &out),
            |gpu| cuda::attend(gpu, self, layer, window, q, scale, &out),
        )?;
        Ok(out)
    }

    /// Checks queries, keys or values, whose number of heads must satisfy `fits`, and lays them out
    /// for the kernels.
    fn checked(&self, layer: usize, x: &Tensor, fits: impl Fn(usize) -> bool) -> Result<Tensor> {
        let CacheSpec { layers, heads, size, device, .. } = self.spec;
        let tokens = self.caches.len() * self.new;
        require!(layer < layers, NAME, "there is no layer {layer} among {layers}");
        require!(x.node.is_none(), NAME, "it has no gradient; run the model inside no_grad");
        let fits =
            matches!(*x.shape(), [n, own, width] if n == tokens && width == size && fits(own));
        require!(
            fits && x.dtype().wide() == DType::F32 && x.device() == device,
            NAME,
            "{x:?} does not fit {tokens} tokens of {heads} heads of {size} on {device}"
        );
        // A GPU reads a slice of a fused projection in place, without a copy.
        let is_usable = x.is_cuda() && x.strides()[2] == 1;
        if is_usable { Ok(x.clone()) } else { x.to_contiguous() }
    }
}
