//! Launches the FP8 matmuls of Hopper and Ada, and says which GPUs have them.

use bytemuck::NoUninit;

use super::super::cuda::Launch;
use super::super::gemm::{Epilogue, Fp8Factors, Gemm};
use super::super::hopper;
use super::super::plan::{Plan, Variant};
use super::Scales;
use super::quantizer::{Pass, Request};
use crate::device::{Gpu, Grid, Level};
use crate::tensor::round::Round;
use crate::tensor::tune::same_bits;
use crate::{Accumulator, DType, Device, Error, Format, Group, Precision, Result, Rounding};
use crate::{Scale, Scaling, Tensor};

/// Ada has one kernel.
const ADA: Variant = Variant::Portable { size: 128, stages: 3 };

/// This struct mirrors `Fp8Gemm` in `kernels/fp8.cuh`.
#[repr(C)]
#[derive(Clone, Copy, NoUninit)]
struct Fp8Arguments {
    scales: [Scales; 2],
    is_e5m2: [u32; 2],
}

impl Device {
    /// Whether this device emulates any of the recipe's formats with FP32 numbers, in its products,
    /// its weights or its moments. Such a run shows what the recipe does to the loss, but not its
    /// speed or its memory. Hopper and Ada GPUs do not emulate the four `fp8-` presets.
    ///
    /// ```
    /// use halfstep::{Device, Precision};
    ///
    /// assert!(Device::Cpu.simulates(Precision::FP8_BLOCK));
    /// assert!(!Device::Cpu.simulates(Precision::BF16));
    /// assert!(Device::Cpu.simulates("bf16+weights=fp8e4m3".parse()?));
    /// assert!(!Device::Cpu.simulates("bf16-kahan+moments=4bit".parse()?));
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn simulates(self, precision: Precision) -> bool {
        // A GPU that does not open fails at its first use, with the reason.
        let is_real = || precision.wide_attention && self.runs_in_fp8(precision).unwrap_or(false);
        precision.is_simulated() && !is_real() || precision.emulates_storage()
    }

    /// Whether this device runs the recipe's linear layers on FP8 tensor cores.
    pub(crate) fn runs_in_fp8(self, recipe: Precision) -> Result<bool> {
        let has_scales = recipe.roundings().iter().all(|x| x.groups().is_some());
        let has_kernel = recipe.is_fp8() && has_scales && recipe.wide == Format::BF16;
        let Some(gpu) = self.gpu()?.filter(|_| has_kernel) else { return Ok(false) };
        Ok(gpu.has_ada_fp8() || gpu.trusts("hopper_matmul_fp8", || trial(self, gpu))?)
    }
}

impl Fp8Factors<'_> {
    pub(in super::super) fn plan(&self, gpu: &Gpu, shape: [usize; 3]) -> Plan {
        // Only the narrow tile has the registers for a scale in each column of each block.
        let is_narrow = gpu.has_ada_fp8() || matches!(self.b.rounding.group(), Group::Block(_));
        Plan::for_fp8(shape, if is_narrow { 128 } else { 256 }, gpu.multiprocessors)
    }
}

/// Whether the FP8 kernels can run this epilogue. If not, the kernel that joins split-K does.
pub(in super::super) fn has_epilogue(epilogue: Epilogue, out: &Tensor) -> bool {
    let &[_, m, n] = out.shape() else { return false };
    // TMA cannot read rows that a broadcast repeats.
    let has_own_rows = epilogue.tensor().is_none_or(|x| m == 1 || x.strides()[1] >= n);
    has_own_rows
        && (out.dtype() == DType::BF16 || matches!(epilogue, Epilogue::Store | Epilogue::Add(_)))
}

pub(in super::super) fn variants(gpu: &Gpu, launch: &Launch) -> Vec<Variant> {
    if gpu.has_ada_fp8() {
        return vec![ADA];
    }
    let fused = !matches!(launch.gemm.epilogue, Epilogue::Store);
    launch.plan.hopper_variants(fused, gpu.level() >= Level::Clusters)
}

/// Runs `variant`, on at most `max_blocks` blocks if it is Hopper's.
pub(in super::super) fn run(
    gpu: &Gpu,
    launch: &Launch,
    factors: Fp8Factors,
    variant: Variant,
    max_blocks: usize,
) -> Result<()> {
    let both = [factors.a, factors.b];
    let fp8 = Fp8Arguments {
        scales: both.map(|x| x.layout()),
        is_e5m2: both.map(|x| x.is_e5m2().into()),
    };
    let next = Pass::arguments(factors.next);
    if variant == ADA {
        // The kernel asserts this size as it compiles.
        let blocks = [launch.plan.tiles(ADA), 1, 1];
        let grid = Grid { blocks, threads: 256, shared_bytes: 96 << 10 };
        let name = "ada_matmul_fp8";
        return gpu.launch(name, name, grid, &[&launch.arguments()?, &fp8, &next]);
    }
    match hopper::launch_on(gpu, launch, variant, max_blocks, &[&fp8, &next])? {
        true => Ok(()),
        false => Err(Error::Cuda("to describe a tensor to the copy engine".into())),
    }
}

/// Checks both of Hopper's tiles against the portable BF16 kernel. The inputs are small integers and
/// the scales are powers of two, so both must be exact. The sizes are ragged and one cluster does
/// all the work, so that its pipeline and its loop over tiles both wrap around.
fn trial(device: Device, gpu: &Gpu) -> Result<bool> {
    let [m, n, k] = [137, 267, 267];
    let integers = |rows: usize| {
        let value = |i: usize| ((i * i % 1009 % 7) as f32 - 3.0) * [1.0, 2.0, 4.0][i / 100 % 3];
        let values = Vec::from_iter((0..rows * k).map(value));
        Tensor::from_slice(&values, &[1, rows, k], device)?.cast(DType::BF16)?.aligned()
    };
    let quantized = |x: &Tensor, format, group| {
        let round =
            Round::new(Rounding::to(format).scaled_by(Scaling::new(group, Scale::PowerOfTwo)));
        Request::by_rows(round, x)
    };
    let x = integers(m)?;
    let y = integers(n)?;
    let empty = || Tensor::empty_aligned(&[1, m, n], DType::BF16, device);
    let plan = Plan { part_depth: k, ..Plan::new([1, m, n, k], gpu.multiprocessors) };
    let want = empty()?;
    Launch { gemm: Gemm::new(&x, &y.t()?), plan, out: &want }.run_portable(gpu, 64, 4)?;
    let a = &quantized(&x, Format::FP8_E5M2, Group::Block(128))?;
    let mut same = true;
    for (width, group) in [(256, Group::Tile(128)), (128, Group::Block(128))] {
        let b = &quantized(&y, Format::FP8_E4M3, group)?;
        let factors = Fp8Factors { a, b, accumulator: Accumulator::Native, next: None };
        let out = empty()?;
        let variant = Variant::Hopper { width, cluster: 2, band: 16 };
        factors
            .with_gemm(|gemm| run(gpu, &Launch { gemm, plan, out: &out }, factors, variant, 1))?;
        same &= same_bits(gpu, std::slice::from_ref(&want), &[out])?;
    }
    // The next trial may be given the same memory, and must not find the right answer there.
    want.spoil().and(Ok(same))
}
