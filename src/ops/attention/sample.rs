//! Attention on random inputs, for the tuner and for the trial of Hopper's kernels.

use super::cuda::{self, Launch, Pass, Variant};
use super::{Gradients, Problem, hopper, position_major};
use crate::device::Gpu;
use crate::{DType, Device, Error, Result, Tensor};

/// The inputs, and what each of the passes so far has written.
#[derive(Clone)]
pub(super) struct Sample {
    /// Q, K, V and the output's gradient.
    inputs: [Tensor; 4],
    /// The heads of the gradients of K and V.
    gradient_heads: usize,
    causal: bool,
    /// The output and `lse`.
    forward: Vec<Tensor>,
    /// The gradient of Q, its column sums and the statistics.
    by_query: Vec<Tensor>,
    /// The gradients of K and V, and their column sums.
    by_key: Vec<Tensor>,
}

impl Sample {
    /// `shapes` are those of Q and K.
    pub fn new(
        shapes: [[usize; 4]; 2],
        summed_heads: usize,
        causal: bool,
        dtype: DType,
        device: Device,
    ) -> Result<Self> {
        let noise = |[batch, heads, length, size]: [usize; 4], seed| {
            Tensor::noise(&[batch, length, heads, size], dtype, device, seed)?
                .transpose(1, 2)?
                .aligned()
        };
        let [q, k] = shapes;
        let inputs = [noise(q, 0)?, noise(k, 1)?, noise(k, 2)?, noise(q, 3)?];
        let (forward, by_query, by_key) = Default::default();
        Ok(Self { inputs, gradient_heads: q[1] / summed_heads, causal, forward, by_query, by_key })
    }

    /// The results of a pass that has run.
    pub fn results(&self, pass: Pass) -> Vec<Tensor> {
        // The kernels write column sums only in 16 bits.
        let has_sums = self.inputs[0].dtype().has_16_bits();
        match pass {
            Pass::Forward => self.forward.clone(),
            Pass::Dq => self.by_query[..if has_sums { 2 } else { 1 }].to_vec(),
            Pass::Dkv => self.by_key[..if has_sums { 4 } else { 2 }].to_vec(),
        }
    }

    fn empty_results(&self, pass: Pass) -> Result<Vec<Tensor>> {
        let [q, k, ..] = &self.inputs;
        let [batch, heads, queries, size] = q.dims()?;
        let wide = |shape: &[usize]| Tensor::empty(shape, DType::F32, q.device());
        let (heads, rows) =
            if pass == Pass::Dkv { (self.gradient_heads, k.shape()[2]) } else { (heads, queries) };
        let result = || position_major(&[batch, heads, rows, size], q);
        let sums = || wide(&[batch, heads, rows.div_ceil(cuda::SUMMED_ROWS), size]);
        Ok(match pass {
            Pass::Forward => vec![result()?, wide(&[batch, heads, queries])?],
            Pass::Dq => vec![result()?, sums()?, cuda::empty_statistics(q)?],
            Pass::Dkv => vec![result()?, result()?, sums()?, sums()?],
        })
    }

    /// Runs a pass into new tensors, in `variant` or else in the built-in one. The passes before it
    /// must have run.
    pub fn after(
        &self,
        gpu: &Gpu,
        pass: Pass,
        on_hopper: bool,
        variant: Option<Variant>,
    ) -> Result<Self> {
        let mut next = self.clone();
        *match pass {
            Pass::Forward => &mut next.forward,
            Pass::Dq => &mut next.by_query,
            Pass::Dkv => &mut next.by_key,
        } = self.empty_results(pass)?;

        let [q, k, v, dout] = &next.inputs;
        let problem = &Problem {
            q,
            k,
            v,
            out: &next.forward[0],
            lse: &next.forward[1],
            largest: None,
            mask: None,
            causal: self.causal,
            scale: 0.25,
            dropout: bytemuck::Zeroable::zeroed(),
        };
        // A refusal must fail a trial, which would otherwise compare the portable kernel to itself.
        let refused = || Error::Cuda("to describe its tensors to the copy engine".into());
        let maps = on_hopper.then(|| hopper::maps(gpu, problem, dout).ok_or_else(refused));
        let maps = maps.transpose()?;
        let run = |backward: Option<(&Gradients, &Tensor)>| {
            let launch = Launch { gpu, pass, problem, backward, maps: maps.as_ref() };
            launch.run(variant.unwrap_or_else(|| launch.variants()[0]))
        };
        if let [dq, dq_sums, statistics] = &next.by_query[..] {
            // The dq kernel does not touch the other gradients, so dq's tensors stand in for them.
            let [dk, dv, dk_sums, dv_sums] = match &next.by_key[..] {
                [dk, dv, dk_sums, dv_sums] => [dk, dv, dk_sums, dv_sums],
                _ => [dq, dq, dq_sums, dq_sums],
            };
            let sums = [dq_sums, dk_sums, dv_sums].map(Tensor::clone);
            let column_sums = Some(&sums);
            run(Some((&Gradients { out: dout, q: dq, k: dk, v: dv, column_sums }, statistics)))?;
        } else {
            run(None)?;
        }
        Ok(next)
    }
}
