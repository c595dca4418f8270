//! The arguments of the GPU's matmul kernels, and the launch of the portable ones.

use bytemuck::NoUninit;

use super::fp8::Fp8;
use super::fp8::quantizer::Request;
use super::gemm::{Epilogue, Fp8Factors, Gemm};
use super::layout::Order;
use super::plan::{Plan, Variant};
use super::windows::{self, Windows};
use crate::device::{Arg, Gpu, Grid, index};
use crate::tensor::round::Round;
use crate::{DType, Format, Result, Tensor};

/// The number of rows that one row of partial column sums adds up. It mirrors `SUMMED_ROWS` in
/// `kernels/gemm.cuh`.
pub(super) const SUMMED_ROWS: usize = 16;

/// A stack of matrices. It mirrors `Batch` in `kernels/gemm.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Batch {
    address: u64,
    stride: u64,
    batch_stride: u64,
}

impl Batch {
    fn of(t: &Tensor) -> Self {
        let (Order::Rows(stride) | Order::Columns(stride)) = Order::of(t);
        Self { address: t.address(), stride: stride as u64, batch_stride: t.strides()[0] as u64 }
    }

    fn of_rows(t: &Tensor) -> Self {
        Self { stride: t.strides()[1] as u64, ..Self::of(t) }
    }
}

/// This struct mirrors `Gemm` in `kernels/gemm.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
pub(super) struct Arguments {
    a: Batch,
    b: Batch,
    out: Batch,
    other: Batch,
    bias: u64,
    column_sums: u64,
    sizes: [u32; 3],
    parts: u32,
    part_depth: u32,
    out_is_f32: u32,
    epilogue: u32,
    activation: u32,
    pub band: u32,
    stages: u32,
}

/// This struct mirrors `Convolution` in `kernels/conv.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Convolution(Arguments, windows::Arguments);

/// This struct mirrors `GroupedGemm` in `kernels/grouped.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct GroupedArguments {
    gemm: Arguments,
    ends: u64,
    groups: u64,
}

/// One launch of a matmul kernel. With split-K, `out` has a matrix for each part of each product.
pub(super) struct Launch<'a> {
    pub gemm: Gemm<'a>,
    pub plan: Plan,
    pub out: &'a Tensor,
}

impl Launch<'_> {
    pub fn arguments(&self) -> Result<Arguments> {
        let Self { gemm, plan, out } = self;
        // The numbers are those of `EpilogueKind` in `kernels/gemm.cuh`.
        let (epilogue, activation) = match gemm.epilogue {
            Epilogue::Store => (0, 0),
            Epilogue::Add(_) => (1, 0),
            Epilogue::Activate(activation, _) => (2, activation as u32),
            Epilogue::Multiply(_) => (3, 0),
        };
        Ok(Arguments {
            a: Batch::of(gemm.a),
            b: Batch::of(gemm.b),
            out: Batch::of_rows(out),
            other: Batch::of_rows(gemm.epilogue.tensor().unwrap_or(out)),
            bias: gemm.bias.map_or(0, Tensor::address),
            column_sums: gemm.column_sums.map_or(0, Tensor::address),
            sizes: [index(plan.m)?, index(plan.n)?, index(plan.k)?],
            parts: index(plan.parts())?,
            part_depth: index(plan.part_depth)?,
            out_is_f32: (out.dtype() == DType::F32).into(),
            epilogue,
            activation,
            band: 8,
            stages: 0,
        })
    }

    /// Returns the problem as a kernel takes it, which is `arguments` with any windows.
    pub fn problem(&self, arguments: Arguments) -> Result<Box<dyn Arg>> {
        Ok(match &self.gemm.windows {
            Some(windows) => Box::new(Convolution(arguments, windows.arguments()?)),
            None => Box::new(arguments),
        })
    }

    /// Whether the rows of the result are scattered, so that TMA cannot store them.
    pub fn scatters(&self) -> bool {
        self.gemm.windows.is_some_and(|windows| windows.pitch.is_some())
    }

    /// Whether the operands are in TF32 or 16 bits. Plain FP32 uses the FMA units instead.
    pub fn uses_tensor_cores(&self) -> bool {
        self.gemm.tf32 || self.gemm.a.dtype() != DType::F32
    }

    /// The format of the operands, as the kernels' files name it.
    pub fn format(&self) -> String {
        if self.gemm.fp8.is_some() {
            return "fp8".into();
        }
        format!("{}{}", if self.gemm.tf32 { "t" } else { "" }, self.gemm.a.dtype())
    }

    /// The letters in a kernel's name that say whether each operand is row-major or column-major.
    pub fn orders(&self) -> String {
        let letter = |x| if let Order::Rows(_) = Order::of(x) { "r" } else { "c" };
        [self.gemm.a, self.gemm.b].map(letter).concat()
    }

    /// Names the code path that this launch takes, whatever its sizes: the orders and the epilogue.
    pub fn kind(&self) -> String {
        let sums = if self.gemm.column_sums.is_some() { " with column sums" } else { "" };
        let operands = match self.gemm.fp8 {
            Some(Fp8Factors { a, b, .. }) => format!("{} by {}", a.rounding, b.rounding),
            None => self.orders(),
        };
        let epilogue = if self.scatters() { "scatter".into() } else { self.gemm.epilogue.name() };
        format!("{operands}, {epilogue} in {}{sums}", self.out.dtype())
    }

    /// The lengths of pipeline that suit the portable kernels on `gpu`, with the likely best first.
    pub fn stages(&self, gpu: &Gpu) -> &'static [usize] {
        // Two blocks should fit on a multiprocessor, and the driver keeps 1 KiB for each.
        match gpu.shared_bytes_per_multiprocessor >> 10 {
            _ if gpu.is_turing() || !self.uses_tensor_cores() => &[2],
            130.. => &[4, 3],
            _ => &[3, 4],
        }
    }

    /// Runs the portable kernel for square tiles of `size`, with a pipeline of `stages`.
    pub fn run_portable(&self, gpu: &Gpu, size: usize, stages: usize) -> Result<()> {
        let grid = self.portable_grid(size, stages);
        let file = format!("{}_{}", self.gemm.family(), self.format());
        let problem = self.problem(Arguments { stages: stages as u32, ..self.arguments()? })?;
        gpu.launch(&file, &format!("{file}_{size}_{}", self.orders()), grid, &[&*problem])
    }

    fn portable_grid(&self, size: usize, stages: usize) -> Grid {
        // The kernels assert these sizes as they compile. The FP32 kernels ignore `stages`.
        let (threads, shared_bytes) = match size {
            _ if self.uses_tensor_cores() => (128, stages * (16 << 10)),
            128 => (256, 33 << 10),
            _ => (256, 34 << 10),
        };
        let tiles = self.plan.tiles(Variant::Portable { size, stages });
        Grid { blocks: [tiles, 1, 1], threads, shared_bytes }
    }

    /// Adds up the `parts` of split-K, and applies the bias and the epilogue to the totals.
    pub fn reduce_parts(&self, gpu: &Gpu, parts: &Tensor) -> Result<()> {
        let Plan { batch, m, n, .. } = self.plan;
        let mut arguments = Arguments { a: Batch::of_rows(parts), ..self.arguments()? };
        arguments.sizes[2] = arguments.parts;
        arguments.parts = 1;
        // The tile and the threads mirror `kernels/matmul_join.cu`.
        let grid = Grid::over(batch * m.div_ceil(16) * n.div_ceil(128), 1, 64);
        let dtype = if self.gemm.fp8.is_some() { self.out.dtype() } else { self.gemm.a.dtype() };
        let name = format!("matmul_join_{dtype}");
        gpu.launch("matmul_join", &name, grid, &[&arguments])
    }
}

/// Launches the kernel of `kernels/grouped.cuh` for operands of these `orders`. The groups, which end
/// at `ends`, divide k if `a` is column-major, and otherwise they divide m.
pub(super) fn multiply_groups(
    gpu: &Gpu,
    gemm: Gemm,
    ends: &Tensor,
    orders: &str,
    out: &Tensor,
) -> Result<()> {
    gpu.require(if gemm.tf32 { Format::TF32 } else { Format::of(gemm.dtype()) })?;
    let [batch, m, n] = out.dims()?;
    let groups = ends.len();
    let divides_k = orders.starts_with('c');
    let plan = Plan::unsplit([batch, m, n, gemm.b.shape()[1].max(1)], gpu.multiprocessors);
    let launch = Launch { gemm, plan, out };
    // The large tile is faster if the average group fills it. Both tiles give the same bits.
    let rows = if divides_k { m } else { m / groups };
    let size = if gemm.dtype().has_16_bits() && rows.min(n) >= 128 { 128 } else { 64 };
    let stages = launch.stages(gpu)[0];
    let mut grid = launch.portable_grid(size, stages);
    if !divides_k {
        grid.blocks[0] = (m / size + groups) * n.div_ceil(size);
    }
    // An operand with one matrix serves every group.
    let shared = |x: &Tensor| {
        let batch = Batch::of(x);
        if x.shape()[0] == 1 { Batch { batch_stride: 0, ..batch } } else { batch }
    };
    let stages = stages as u32;
    let gemm = Arguments { a: shared(gemm.a), b: shared(gemm.b), stages, ..launch.arguments()? };
    let arguments = GroupedArguments { gemm, ends: ends.address(), groups: groups as u64 };
    let file = if launch.uses_tensor_cores() { "grouped_mma" } else { "grouped_fma" };
    gpu.launch(file, &format!("grouped_{}_{size}_{orders}", launch.format()), grid, &[&arguments])
}

/// Random inputs for a launch, on which variants are compared and timed.
pub(super) struct RandomInputs {
    plan: Plan,
    a: Tensor,
    b: Tensor,
    fp8: Option<[Fp8; 2]>,
    windows: Option<Windows>,
    bias: Tensor,
    other: Option<Tensor>,
}

impl RandomInputs {
    /// Makes inputs of the sizes in `plan`, with the dtypes and orders that `like` has. A
    /// convolution needs `windows` of those sizes too.
    pub fn like(like: &Launch, plan: Plan, windows: Option<Windows>) -> Result<Self> {
        let Plan { batch, m, n, k, .. } = plan;
        let device = like.out.device();
        // The padding at the end of each row is random too, so a kernel that reads it gives a wrong
        // result.
        let matrices = |rows, columns, dtype, seed| {
            let all = Tensor::empty_aligned(&[batch, rows, columns], dtype, device)?;
            all.whole().fill_with_noise(seed).map(|()| all)
        };
        let operand = |like: &Tensor, rows, columns, seed| match Order::of(like) {
            Order::Rows(_) => matrices(rows, columns, like.dtype(), seed),
            Order::Columns(_) => matrices(columns, rows, like.dtype(), seed)?.t(),
        };
        let reads_other = matches!(like.gemm.epilogue, Epilogue::Add(_) | Epilogue::Multiply(_));
        let quantized = |like: &Fp8, rows, seed| {
            Request::by_rows(Round::new(like.rounding), &matrices(rows, k, DType::BF16, seed)?)
        };
        let fp8 =
            like.gemm.fp8.map(|x| Result::<_>::Ok([quantized(x.a, m, 1)?, quantized(x.b, n, 2)?]));
        let fp8 = fp8.transpose()?;
        let pixels = |windows: &Windows| {
            let shape = [windows.pixels(), batch, windows.channels];
            let pixels = Tensor::noise(&shape, like.gemm.a.dtype(), device, 1)?.transpose(0, 1)?;
            if windows.is_transposed { pixels.t() } else { Ok(pixels) }
        };
        let [a, b] = match (&fp8, &windows) {
            (Some([a, b]), _) => [a.codes.clone(), b.codes.t()?],
            (_, Some(windows)) => [pixels(windows)?, operand(like.gemm.b, k, n, 2)?],
            _ => [operand(like.gemm.a, m, k, 1)?, operand(like.gemm.b, k, n, 2)?],
        };
        Ok(Self {
            plan,
            a,
            b,
            fp8,
            windows: windows.map(Windows::with_dense_result),
            bias: Tensor::noise(&[batch * n], DType::F32, device, 3)?,
            other: reads_other.then(|| matrices(m, n, like.out.dtype(), 4)).transpose()?,
        })
    }

    /// Calls `launch` with these inputs and the epilogue of `like`, and returns all that it wrote.
    pub fn run(
        &self,
        like: &Launch,
        launch: impl FnOnce(&Launch) -> Result<()>,
    ) -> Result<Vec<Tensor>> {
        let Plan { batch, m, n, .. } = self.plan;
        let shape = [batch * self.plan.parts(), m, n];
        let empty = || Tensor::empty_aligned(&shape, like.out.dtype(), like.out.device());
        let out = empty()?;
        let derivatives =
            matches!(like.gemm.epilogue, Epilogue::Activate(..)).then(empty).transpose()?;
        let column_sums = like.gemm.column_sums.map(|_| empty_column_sums(&out)).transpose()?;
        let other = self.other.as_ref().or(derivatives.as_ref()).unwrap_or(&out);
        let gemm = Gemm {
            a: &self.a,
            b: &self.b,
            bias: like.gemm.bias.and(Some(&self.bias)),
            epilogue: like.gemm.epilogue.with(other),
            column_sums: column_sums.as_ref(),
            tf32: like.gemm.tf32,
            may_split: true,
            is_symmetric: false,
            windows: self.windows,
            fp8: (like.gemm.fp8.zip(self.fp8.as_ref())).map(|(like, [a, b])| Fp8Factors {
                a,
                b,
                next: None,
                ..like
            }),
        };
        launch(&Launch { gemm, plan: self.plan, out: &out })?;
        Ok([out].into_iter().chain(derivatives).chain(column_sums).collect())
    }
}

/// Allocates the partial column sums of `out`, which is one matrix.
pub(super) fn empty_column_sums(out: &Tensor) -> Result<Tensor> {
    let [_, m, n] = out.dims()?;
    out.new_empty(&[m.div_ceil(SUMMED_ROWS), n], DType::F32)
}
