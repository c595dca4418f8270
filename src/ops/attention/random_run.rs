//! Attention on random inputs, for the tuner and for the trial of Hopper's kernels.

use super::cuda::{self, Launch};
use super::variant::AttentionKernel::{self, Dkv, Dq, Forward};
use super::variant::Variant;
use super::{Gradients, Problem, Reach, hopper, position_major};
use crate::device::Gpu;
use crate::{DType, Device, Error, Result, Tensor};

/// Random inputs, with what the kernels that have run on them have written.
#[derive(Clone)]
pub(super) struct RandomRun {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dout: Tensor,
    /// The number of heads in the gradients of K and V.
    gradient_heads: usize,
    reach: Reach,
    /// What each [`AttentionKernel`] has written, as `empty_results` lists it.
    written: [Vec<Tensor>; 3],
}

impl RandomRun {
    pub fn new(
        q_shape: [usize; 4],
        k_shape: [usize; 4],
        summed_heads: usize,
        reach: Reach,
        dtype: DType,
        device: Device,
    ) -> Result<Self> {
        let noise = |[batch, heads, length, size]: [usize; 4], seed| {
            Tensor::noise(&[batch, length, heads, size], dtype, device, seed)?
                .transpose(1, 2)?
                .aligned()
        };
        Ok(Self {
            q: noise(q_shape, 0)?,
            k: noise(k_shape, 1)?,
            v: noise(k_shape, 2)?,
            dout: noise(q_shape, 3)?,
            gradient_heads: q_shape[1] / summed_heads,
            reach,
            written: Default::default(),
        })
    }

    /// Returns the results of a kernel that has run.
    pub fn results(&self, kernel: AttentionKernel) -> Vec<Tensor> {
        // The kernels write column sums only in 16 bits.
        let has_sums = self.q.dtype().has_16_bits();
        let count = match kernel {
            Forward => 2,
            Dq => 1 + usize::from(has_sums),
            Dkv => 2 + 2 * usize::from(has_sums),
        };
        self.written[kernel as usize][..count].to_vec()
    }

    /// Allocates what a kernel writes. The forward kernel writes the output and `lse`. The dq
    /// kernel writes dq, its column sums and the statistics. The dkv kernel writes dk, dv and their
    /// sums.
    fn empty_results(&self, kernel: AttentionKernel) -> Result<Vec<Tensor>> {
        let Self { q, k, .. } = self;
        let [batch, heads, queries, size] = q.dims()?;
        let wide = |shape: &[usize]| q.new_empty(shape, DType::F32);
        let (heads, rows) =
            if kernel == Dkv { (self.gradient_heads, k.shape()[2]) } else { (heads, queries) };
        let result = || position_major(&[batch, heads, rows, size], q);
        let sums = || wide(&[batch, heads, rows.div_ceil(cuda::SUMMED_ROWS), size]);
        Ok(match kernel {
            Forward => vec![result()?, wide(&[batch, heads, queries])?],
            Dq => vec![result()?, sums()?, cuda::empty_statistics(q)?],
            Dkv => vec![result()?, result()?, sums()?, sums()?],
        })
    }

    /// Runs `kernel` into new tensors, in `variant` or else in the built-in one. The kernels before
    /// it must have run.
    pub fn after(
        &self,
        gpu: &Gpu,
        kernel: AttentionKernel,
        on_hopper: bool,
        variant: Option<Variant>,
    ) -> Result<Self> {
        let mut next = self.clone();
        next.written[kernel as usize] = self.empty_results(kernel)?;
        let [forward, by_query, by_key] = &next.written;

        let Self { q, k, v, dout, .. } = self;
        let problem = &Problem {
            q,
            k,
            v,
            out: &forward[0],
            lse: &forward[1],
            largest: None,
            mask: None,
            reach: &self.reach,
            scale: 0.25,
            dropout: bytemuck::Zeroable::zeroed(),
        };
        // If the tensors cannot be mapped, the trial must fail. It would otherwise compare the
        // portable kernel with itself.
        let refused = || Error::Cuda("to describe its tensors to the copy engine".into());
        let maps = on_hopper.then(|| hopper::maps(gpu, problem, dout).ok_or_else(refused));
        let maps = maps.transpose()?;
        let mut launch = Launch { gpu, kernel, problem, backward: None, maps: maps.as_ref() };
        let sums;
        let gradients;
        if let [dq, dq_sums, statistics] = &by_query[..] {
            // The dq kernel does not touch the other gradients, so dq's tensors stand in for them.
            let [dk, dv, dk_sums, dv_sums] = match &by_key[..] {
                [dk, dv, dk_sums, dv_sums] => [dk, dv, dk_sums, dv_sums],
                _ => [dq, dq, dq_sums, dq_sums],
            };
            sums = [dq_sums, dk_sums, dv_sums].map(Tensor::clone);
            gradients = Gradients { out: dout, q: dq, k: dk, v: dv, column_sums: Some(&sums) };
            launch.backward = Some((&gradients, statistics));
        }
        launch.run(variant.unwrap_or_else(|| launch.variants()[0]))?;
        Ok(next)
    }
}
