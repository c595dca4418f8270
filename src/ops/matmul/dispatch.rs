//! Runs a [`Gemm`] on its device. This file decides on split-K, and asks the tuner for a kernel.

use super::cuda::{self, Launch, RandomInputs};
use super::gemm::{Epilogue, Fp8Factors, Gemm};
use super::layout::operand;
use super::plan::{Plan, Variant};
use super::{cpu, fp8, hopper};
use crate::device::{Gpu, Level};
use crate::tensor::host::with_real;
use crate::tensor::launch::{Kernel, KernelKind};
use crate::tensor::map::ADD;
use crate::tensor::reduce::{ReduceOp, reduce};
use crate::tensor::tune::tuned;
use crate::{DType, Format, Result, Tensor};

impl<'a> Gemm<'a> {
    /// Computes the result in `dtype`, which is that of the operands or of the accumulators.
    pub fn run(self, dtype: DType) -> Result<Tensor> {
        let [batch, m, k] = self.a.dims()?;
        let n = self.b.shape()[2];
        // A GPU splits k later, in `write`.
        let parts = if self.a.is_cuda() || self.fp8.is_some() { 1 } else { cpu_parts([m, n, k]) };
        match self.epilogue {
            _ if batch != 1 || parts == 1 || self.bias.is_some() => {}
            Epilogue::Store => return self.split_k(parts, dtype),
            Epilogue::Add(x) => {
                return ADD.to(dtype, [x, &self.split_k(parts, dtype.wide())?]);
            }
            _ => {}
        }
        let out = Tensor::empty_aligned(&[batch, m, n], dtype, self.a.device())?;
        self.write(&out).map(|()| out)
    }

    /// Computes the result, which is one matrix, times an activation's `derivative`. If a bias
    /// needs the column sums of that, a GPU [leaves them](Tensor::keep_column_sums) with it.
    pub fn run_times(self, derivative: &'a Tensor, needs_column_sums: bool) -> Result<Tensor> {
        let dtype = derivative.dtype();
        let can_sum = derivative.is_cuda()
            && dtype == self.dtype()
            && derivative.shape()[2].is_multiple_of(8);
        let sums = (needs_column_sums && can_sum)
            .then(|| cuda::empty_column_sums(derivative))
            .transpose()?;
        let epilogue = Epilogue::Multiply(derivative);
        let out = Gemm { epilogue, column_sums: sums.as_ref(), ..self }.run(dtype)?;
        sums.inspect(|sums| out.keep_column_sums(sums));
        Ok(out)
    }

    /// Writes the result to `out`, which has aligned rows.
    pub fn write(self, out: &Tensor) -> Result<()> {
        let [batch, m, n] = out.dims()?;
        let k = self.b.shape()[1];
        if k == 0 {
            let zeros = |shape: &[usize]| Tensor::zeros(shape, self.a.dtype(), out.device());
            return Gemm { a: &zeros(&[batch, m, 1])?, b: &zeros(&[batch, 1, n])?, ..self }
                .write(out);
        }
        let gemm = Gemm { a: &operand(self.a)?, b: &operand(self.b)?, ..self };
        let flops = 2 * out.len() * k;
        let mut inputs = Vec::new();
        let mut outputs = vec![out];
        match gemm.epilogue {
            Epilogue::Store => {}
            Epilogue::Add(x) | Epilogue::Multiply(x) => inputs.push(x),
            Epilogue::Activate(_, derivative) => outputs.push(derivative),
        }
        outputs.extend(gemm.column_sums);

        let gpu = out.device().gpu()?.filter(|_| !out.is_empty());
        if let Some(gpu) = gpu {
            gpu.require(if gemm.tf32 { Format::TF32 } else { Format::of(gemm.dtype()) })?;
        }
        // Only a GPU has a plan.
        let plan = gpu.map(|gpu| match (gemm.fp8, gemm.windows) {
            (Some(factors), _) => factors.plan(gpu, [m, n, k]),
            (_, Some(windows)) => {
                // The kernel that adds up parts knows neither scattered rows nor a group's bias.
                let may_split = windows.pitch.is_none() && (batch == 1 || gemm.bias.is_none());
                Plan::for_convolution([batch, m, n, k], may_split, gpu.multiprocessors)
            }
            _ if gemm.may_split => Plan::new([batch, m, n, k], gpu.multiprocessors),
            _ => Plan::unsplit([batch, m, n, k], gpu.multiprocessors),
        });
        let name = gemm.family();
        let next = gemm.fp8.and_then(|factors| factors.next);
        let has_epilogue = gemm.fp8.is_none() || fp8::cuda::has_epilogue(gemm.epilogue, out);
        let Some(plan) = plan.filter(|plan| plan.parts() > 1 || !has_epilogue) else {
            inputs.splice(..0, [gemm.a, gemm.b]);
            outputs.extend(next.into_iter().flat_map(|pass| pass.outputs()));
            return Kernel { name, inputs: &inputs, outputs: &outputs, flops }.launch_as(
                KernelKind::Matmul,
                || match gemm.fp8 {
                    Some(factors) => fp8::cpu::multiply(&gemm, factors, out),
                    None => with_real!(out.dtype(), cpu::multiply(&gemm, out)),
                },
                |gpu| plan.map_or(Ok(()), |plan| Launch { gemm, plan, out }.run_tuned(gpu)),
            );
        };

        // With split-K, one kernel writes the sums of each part, and a second adds them up.
        let parts =
            &Tensor::empty_aligned(&[batch * plan.parts(), m, n], DType::F32, out.device())?;
        let fp8 = gemm.fp8.map(|factors| Fp8Factors { next: None, ..factors });
        let plain = Gemm { bias: None, epilogue: Epilogue::Store, column_sums: None, fp8, ..gemm };
        Kernel { name, inputs: &[gemm.a, gemm.b], outputs: &[parts], flops }.launch_as(
            KernelKind::Matmul,
            || (),
            |gpu| Launch { gemm: plain, plan, out: parts }.run_tuned(gpu),
        )?;
        inputs.push(parts);
        Kernel { name: "sum", inputs: &inputs, outputs: &outputs, flops: parts.len() }
            .launch(|| (), |gpu| Launch { gemm, plan, out }.reduce_parts(gpu, parts))?;
        next.map_or(Ok(()), |pass| pass.clone().run(out).map(drop))
    }

    /// Runs split-K on the CPU: it multiplies equal parts of k as a batch, and sums them in order.
    fn split_k(&self, parts: usize, dtype: DType) -> Result<Tensor> {
        let depth = self.a.shape()[2] / parts;
        let cut = |x: &Tensor, axis: usize| {
            let mut layout = x.layout.narrow(axis, 0, depth);
            layout.shape[0] = parts;
            layout.strides[0] = depth * x.strides()[axis];
            x.view(layout)
        };
        let a = cut(&operand(self.a)?, 2);
        let b = cut(&operand(self.b)?, 1);
        let each = Gemm::new(&a, &b).run(a.dtype().wide())?;
        reduce(&each, ReduceOp::Sum(1.0), |axis| axis == 0, dtype)
    }
}

/// Chooses the parts of split-K on the CPU, for a long k where the result has too few tiles to keep
/// the threads busy. The choice decides the result's bits, so it depends on the shape alone.
fn cpu_parts([m, n, k]: [usize; 3]) -> usize {
    let tiles = m.div_ceil(128) * n.div_ceil(128);
    let fits =
        |&parts: &usize| k.is_multiple_of(8 * parts) && k / parts >= 2048 && tiles * parts < 16;
    [2, 4, 8].into_iter().take_while(fits).last().unwrap_or(1)
}

impl Launch<'_> {
    /// Runs the variant that the tuner chooses.
    fn run_tuned(&self, gpu: &Gpu) -> Result<()> {
        let Plan { batch, m, n, k, .. } = self.plan;
        let family = self.gemm.family();
        let problem = format!("{family} {} {batch}x{m}x{n}x{k} {}", self.format(), self.kind());
        let variant = tuned(gpu, &problem, &self.variants(gpu), || {
            let inputs = RandomInputs::like(self, self.plan, self.gemm.windows)?;
            Ok(move |variant| inputs.run(self, |launch| launch.run(gpu, variant)))
        })?;
        self.run(gpu, variant)
    }

    fn variants(&self, gpu: &Gpu) -> Vec<Variant> {
        if self.gemm.fp8.is_some() {
            return fp8::cuda::variants(gpu, self);
        }
        if gpu.is_hopper() && hopper::supports(self) {
            let fused = !matches!(self.gemm.epilogue, Epilogue::Store);
            return self.plan.hopper_variants(fused, gpu.level() >= Level::Clusters);
        }
        self.plan.portable_variants(self.stages(gpu))
    }

    /// Runs `variant`, or a portable kernel if it is Hopper's and cannot take these tensors.
    fn run(&self, gpu: &Gpu, variant: Variant) -> Result<()> {
        if let Some(factors) = self.gemm.fp8 {
            return fp8::cuda::run(gpu, self, factors, variant, gpu.multiprocessors);
        }
        match variant {
            Variant::Portable { size, stages } => self.run_portable(gpu, size, stages),
            _ if hopper::try_run(gpu, self, variant)? => Ok(()),
            _ => self.run(gpu, self.plan.portable_variants(&[4])[0]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_splits_a_long_depth_with_few_tiles() {
        assert_eq!([[16, 9, 50176], [128, 128, 768], [768, 768, 65536]].map(cpu_parts), [8, 1, 1]);
    }
}
