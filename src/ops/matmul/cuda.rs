//! Runs a product on a GPU: it splits k if that fills the card, and launches the tuner's variant.

use bytemuck::NoUninit;

use super::hopper;
use super::plan::{Plan, Variant};
use super::product::{Order, Product, Then};
use crate::device::{Gpu, Grid, Level, index};
use crate::tensor::launch::{Kernel, KernelKind};
use crate::tensor::tune::tuned;
use crate::{DType, Format, Result, Tensor};

/// Mirrors `SUMMED_ROWS` in `kernels/product.cuh`.
pub(super) const SUMMED_ROWS: usize = 16;

/// Mirrors `Batch` in `kernels/product.cuh`.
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

/// Mirrors `Product` in `kernels/product.cuh`.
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
    then: u32,
    activation: u32,
    pub band: u32,
    stages: u32,
}

/// One launch of a matmul kernel. With split-K, `out` has a matrix for each part of each product.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub product: Product<'a>,
    pub plan: Plan,
    pub out: &'a Tensor,
}

impl Job<'_> {
    pub fn arguments(&self) -> Result<Arguments> {
        let Self { product, plan, out } = self;
        let (then, activation) = product.then.code();
        Ok(Arguments {
            a: Batch::of(product.a),
            b: Batch::of(product.b),
            out: Batch::of_rows(out),
            other: Batch::of_rows(product.then.tensor().unwrap_or(out)),
            bias: product.bias.map_or(0, Tensor::address),
            column_sums: product.column_sums.map_or(0, Tensor::address),
            sizes: [index(plan.m)?, index(plan.n)?, index(plan.k)?],
            parts: index(plan.parts())?,
            part_depth: index(plan.part_depth)?,
            out_is_f32: (out.dtype() == DType::F32).into(),
            then,
            activation,
            band: 8,
            stages: 0,
        })
    }

    /// The format of the factors, as the kernels' files name it.
    pub fn format(&self) -> String {
        format!("{}{}", if self.product.tf32 { "t" } else { "" }, self.product.a.dtype())
    }

    /// The letters that kernel names have for the orders of the factors.
    pub fn orders(&self) -> String {
        let letter = |x| if let Order::Rows(_) = Order::of(x) { "r" } else { "c" };
        [self.product.a, self.product.b].map(letter).concat()
    }

    /// Names the code that this job runs, whatever its sizes: the orders and the epilogue.
    pub fn kind(&self) -> String {
        let sums = if self.product.column_sums.is_some() { " with column sums" } else { "" };
        format!("{}, {} in {}{sums}", self.orders(), self.product.then.name(), self.out.dtype())
    }

    /// Runs the variant that the tuner chooses.
    fn run(&self, gpu: &Gpu) -> Result<()> {
        let Plan { batch, m, n, k, .. } = self.plan;
        let problem = format!("matmul {} {batch}x{m}x{n}x{k} {}", self.format(), self.kind());
        let variant = tuned(gpu, &problem, &self.variants(gpu), || {
            let inputs = Inputs::like(self, self.plan)?;
            Ok(move |variant| inputs.run(self, |job| job.launch(gpu, variant)))
        })?;
        self.launch(gpu, variant)
    }

    fn variants(&self, gpu: &Gpu) -> Vec<Variant> {
        if gpu.is_hopper() && hopper::takes(self) {
            let fused = !matches!(self.product.then, Then::Store);
            return self.plan.hopper_variants(fused, gpu.level() >= Level::Clusters);
        }
        // Two blocks should fit a multiprocessor, and the driver keeps 1 KiB for each.
        self.plan.portable_variants(match gpu.shared_bytes_per_multiprocessor >> 10 {
            _ if gpu.is_turing || self.format() == "f32" => &[2],
            130.. => &[4, 3],
            _ => &[3, 4],
        })
    }

    pub fn launch(&self, gpu: &Gpu, variant: Variant) -> Result<()> {
        let Variant::Portable { size, stages } = variant else {
            if hopper::launch(gpu, self, variant)? {
                return Ok(());
            }
            return self.launch(gpu, self.plan.portable_variants(&[4])[0]);
        };
        let format = self.format();
        // The kernels assert these sizes as they compile. Those for f32 have rings of their own.
        let (threads, shared_bytes) = match size {
            128 if format == "f32" => (256, 33 << 10),
            _ if format == "f32" => (256, 34 << 10),
            _ => (128, stages * (16 << 10)),
        };
        let grid = Grid { blocks: [self.plan.tiles(variant), 1, 1], threads, shared_bytes };
        let file = format!("matmul_{format}");
        let arguments = Arguments { stages: stages as u32, ..self.arguments()? };
        gpu.launch(&file, &format!("{file}_{size}_{}", self.orders()), grid, &[&arguments])
    }
}

/// Random inputs for a job, on which variants are compared and timed.
pub(super) struct Inputs {
    plan: Plan,
    a: Tensor,
    b: Tensor,
    bias: Tensor,
    other: Option<Tensor>,
}

impl Inputs {
    /// Makes inputs of the sizes in `plan`, with the dtypes and orders that `like` has.
    pub fn like(like: &Job, plan: Plan) -> Result<Self> {
        let Plan { batch, m, n, k, .. } = plan;
        let device = like.out.device();
        // The padding at the end of each row is random too, so that reading it shows.
        let matrices = |rows, columns, dtype, seed| {
            let all = Tensor::empty_aligned(&[batch, rows, columns], dtype, device)?;
            all.whole().fill_with_noise(seed).map(|()| all)
        };
        let factor = |like: &Tensor, rows, columns, seed| match Order::of(like) {
            Order::Rows(_) => matrices(rows, columns, like.dtype(), seed),
            Order::Columns(_) => matrices(columns, rows, like.dtype(), seed)?.t(),
        };
        let reads_other = matches!(like.product.then, Then::Add(_) | Then::Times(_));
        Ok(Self {
            plan,
            a: factor(like.product.a, m, k, 1)?,
            b: factor(like.product.b, k, n, 2)?,
            bias: Tensor::noise(&[n], DType::F32, device, 3)?,
            other: reads_other.then(|| matrices(m, n, like.out.dtype(), 4)).transpose()?,
        })
    }

    /// Has `launch` compute a job with these inputs and the epilogue of `like`, and returns all
    /// of its outputs.
    pub fn run(&self, like: &Job, launch: impl FnOnce(&Job) -> Result<()>) -> Result<Vec<Tensor>> {
        let Plan { batch, m, n, .. } = self.plan;
        let device = like.out.device();
        let empty =
            || Tensor::empty_aligned(&[batch * self.plan.parts(), m, n], like.out.dtype(), device);
        let out = empty()?;
        let slopes = matches!(like.product.then, Then::Activate(..)).then(empty).transpose()?;
        let column_sums = like.product.column_sums.map(|_| empty_column_sums(&out)).transpose()?;
        let other = self.other.as_ref().or(slopes.as_ref()).unwrap_or(&out);
        let product = Product {
            a: &self.a,
            b: &self.b,
            bias: like.product.bias.and(Some(&self.bias)),
            then: like.product.then.with(other),
            column_sums: column_sums.as_ref(),
            tf32: like.product.tf32,
        };
        launch(&Job { product, plan: self.plan, out: &out })?;
        Ok([out].into_iter().chain(slopes).chain(column_sums).collect())
    }
}

/// Allocates the partial column sums of `out`, which is one matrix.
pub(super) fn empty_column_sums(out: &Tensor) -> Result<Tensor> {
    let [_, m, n] = out.dims()?;
    Tensor::empty(&[m.div_ceil(SUMMED_ROWS), n], DType::F32, out.device())
}

/// Fills `out`, which is not empty.
pub(super) fn write(gpu: &Gpu, product: Product, out: &Tensor) -> Result<()> {
    gpu.require(if product.tf32 { Format::TF32 } else { Format::of(product.a.dtype()) })?;
    let [batch, m, n] = out.dims()?;
    let plan = Plan::new([batch, m, n, product.a.shape()[2]], gpu.multiprocessors);
    let flops = 2 * out.len() * plan.k;
    let job = Job { product, plan, out };
    let (mut inputs, outputs) = product.epilogue_tensors(out);
    if plan.parts() == 1 {
        inputs.splice(..0, [product.a, product.b]);
        let kernel = Kernel { name: "matmul", inputs: &inputs, outputs: &outputs, flops };
        return kernel.launch_as(KernelKind::Matmul, || (), |gpu| job.run(gpu));
    }
    let parts = &Tensor::empty_aligned(&[batch * plan.parts(), m, n], DType::F32, out.device())?;
    let plain = Product { bias: None, then: Then::Store, column_sums: None, ..product };
    Kernel { name: "matmul", inputs: &[product.a, product.b], outputs: &[parts], flops }
        .launch_as(
            KernelKind::Matmul,
            || (),
            |gpu| Job { product: plain, plan, out: parts }.run(gpu),
        )?;
    inputs.push(parts);
    Kernel { name: "sum", inputs: &inputs, outputs: &outputs, flops: parts.len() }
        .launch(|| (), |gpu| join(gpu, &job, parts))
}

/// Adds up the parts of split-K, and runs the job's epilogue on the totals.
fn join(gpu: &Gpu, job: &Job, parts: &Tensor) -> Result<()> {
    let Plan { batch, m, n, .. } = job.plan;
    let mut arguments = Arguments { a: Batch::of_rows(parts), ..job.arguments()? };
    arguments.sizes[2] = arguments.parts;
    arguments.parts = 1;
    // The tile and the threads mirror `kernels/matmul_join.cu`.
    let grid = Grid::over(batch * m.div_ceil(16) * n.div_ceil(128), 1, 64);
    let name = format!("matmul_join_{}", job.product.a.dtype());
    gpu.launch("matmul_join", &name, grid, &[&arguments])
}
