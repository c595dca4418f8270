//! The observer that collects what rounding does to each tensor of a watched step.
//!
//! A kernel rounds its result as it stores it, so the value before rounding never exists in memory.
//! To see that value, the collector has each op with a 16-bit result run again with FP32 outputs.
//! The second result is only counted, and never used by the model.

use std::collections::HashMap;

use crate::tensor::Context;
use crate::tensor::observer::{
    self, Detail, InputGradient, Observer, OpBackward, OpForward, Site, Statistic,
};
use crate::tensor::reduce::sum_to;
use crate::tensor::round::{Round, RoundingStats};
use crate::{DType, Phase, Result, Tensor};

/// Readings of [tapped](tap) tensors have this in place of an op's name.
pub(super) const TAP: &str = "tap";

/// Says which tensor of which module a reading is about.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Location {
    pub module: Option<u64>,
    pub phase: Phase,
    pub op: &'static str,
    pub tensor: String,
}

impl From<Site<'_>> for Location {
    fn from(Site { phase, op, tensor }: Site) -> Self {
        Self { module: Context::read(|context| context.module), phase, op, tensor: tensor.into() }
    }
}

/// What was seen in a watched step, in the order of the passes.
#[derive(Default)]
pub(super) struct Collector {
    pub roundings: Vec<(Location, RoundingStats)>,
    pub statistics: Vec<(Location, Statistic)>,
    /// The names of tapped tensors, by the id of their node.
    taps: HashMap<u64, Vec<String>>,
}

impl Collector {
    /// Counts what storing `before` in `dtype` does to it.
    fn count(&mut self, site: Site, dtype: DType, before: &Tensor) -> Result<()> {
        self.on_rounding(site, &|| Round::to_dtype(dtype).stats(before))
    }
}

impl Observer for Collector {
    /// A pass that is recomputed has been seen before, so it is not counted again.
    fn wants(&self, detail: Detail) -> bool {
        detail == Detail::Values && Context::read(|context| context.phase) != Phase::Recompute
    }

    fn on_rounding(
        &mut self,
        site: Site,
        measure: &dyn Fn() -> Result<RoundingStats>,
    ) -> Result<()> {
        if self.wants(Detail::Values) {
            self.roundings.push((site.into(), measure()?));
        }
        Ok(())
    }

    fn on_statistic(&mut self, op: &'static str, statistic: &Statistic) {
        let site = Site { phase: Phase::Forward, op, tensor: "output" };
        self.statistics.push((site.into(), statistic.clone()));
    }

    fn on_tap(&mut self, node: u64, name: &str) {
        self.taps.entry(node).or_default().push(name.into());
    }

    fn on_op(
        &mut self,
        &OpForward { name, operands, output, unrounded, .. }: &OpForward,
    ) -> Result<()> {
        let is_view = operands.iter().any(|x| x.shares_storage(output));
        if is_view || output.dtype().wide() != DType::F32 || output.owner().is_some() {
            return Ok(());
        }
        // If the op cannot run in FP32, its rounded result is counted instead.
        let wide = output.dtype().has_16_bits().then(unrounded).and_then(Result::ok);
        let site = Site { phase: Phase::Forward, op: name, tensor: "output" };
        self.count(site, output.dtype(), wide.as_ref().unwrap_or(output))
    }

    fn on_gradient(&mut self, node: u64, gradient: &Tensor, _: bool) -> Result<()> {
        for tensor in &self.taps.remove(&node).unwrap_or_default() {
            self.count(
                Site { phase: Phase::Backward, op: TAP, tensor },
                gradient.dtype(),
                gradient,
            )?;
        }
        Ok(())
    }

    /// Counts the gradients of activations. Those of weights are read from the optimizer.
    fn on_backward(&mut self, op: &OpBackward) -> Result<()> {
        let counted =
            op.inputs.iter().filter(|InputGradient { returned, dtype, is_weight, .. }| {
                let is_passed_on = returned.shares_storage(op.grad) && returned.dtype() == *dtype;
                !is_weight && !is_passed_on && dtype.wide() == DType::F32
            });
        let rounded = counted.clone().filter(|input| input.returned.dtype().has_16_bits());
        let rounded: Vec<_> = rounded.map(|input| input.index).collect();
        let wide = if rounded.is_empty() {
            Vec::new()
        } else {
            (op.unrounded)(&rounded).unwrap_or_default()
        };
        for InputGradient { index, dtype, returned, total, .. } in counted {
            let wide =
                wide.get(*index).filter(|_| rounded.contains(index)).and_then(Option::as_ref);
            let before = sum_to(wide.unwrap_or(returned), total.shape(), DType::F32)?;
            let site = Site { phase: Phase::Backward, op: op.name, tensor: "input gradient" };
            self.count(site, returned.dtype().min(*dtype), &before)?;
        }
        Ok(())
    }
}

/// Shows `x` to the watcher under a name of your choice, and its gradient too. It changes nothing,
/// and does nothing in a step that is not [watched](crate::lab::Run::watch).
pub fn tap(name: &str, x: &Tensor) -> Result<()> {
    if let Some(node) = &x.node {
        observer::notify(|observer| observer.on_tap(node.id, name));
    }
    let site = Site { phase: Phase::Forward, op: TAP, tensor: name };
    Round::to_dtype(x.dtype()).report(site, || x.cast(DType::F32))
}
