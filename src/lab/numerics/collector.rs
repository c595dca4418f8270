//! The observer that collects what rounding does to each tensor of a watched step.
//!
//! A kernel rounds its result as it stores it, so the value before rounding never exists in memory.
//! To see that value, the collector has each op with a 16-bit result run again with FP32 outputs.
//! The second result is only counted, and never used by the model.

use std::collections::HashMap;

use super::reading::{Kind, TAP};
use super::tied_head::TiedHead;
use crate::tensor::Context;
use crate::tensor::observer::{
    self, Detail, InputGradient, Observer, OpBackward, OpForward, Site, Statistic,
};
use crate::tensor::reduce::sum_to;
use crate::tensor::round::{Round, RoundingStats};
use crate::{DType, Phase, Result, Tensor};

/// Says which tensor of which module was seen.
pub struct Location {
    pub module: Option<u64>,
    pub kind: Kind,
    /// The tensor's role in its op, or the name of a tap.
    pub tensor: String,
}

impl From<Site<'_>> for Location {
    fn from(Site { phase, op, tensor }: Site) -> Self {
        let tensor = tensor.into();
        match op {
            TAP => Self { module: None, kind: Kind::Tap(phase), tensor },
            _ => Self {
                module: Context::read(|context| context.module),
                kind: Kind::Op(phase, op),
                tensor,
            },
        }
    }
}

/// What was seen in a watched step, in the order of the passes.
#[derive(Default)]
pub struct Collector {
    pub roundings: Vec<(Location, RoundingStats)>,
    pub statistics: Vec<(Location, Statistic)>,
    pub head: TiedHead,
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

    fn on_op(&mut self, op: &OpForward) -> Result<()> {
        self.head.follow(op);
        let OpForward { name, operands, output, unrounded, .. } = *op;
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

    /// Counts the gradients of activations. The watcher reads the gradients of weights from the
    /// optimizer.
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

/// Shows `x` and its gradient to the watcher under a name of your choice. It changes no value, and
/// does nothing in a step that is not [watched](crate::lab::Run::watch).
///
/// ```
/// use halfstep::lab::{Run, tap};
/// use halfstep::nn::{Layer, Linear, Module};
/// use halfstep::optim::{Optimizer, Sgd};
/// use halfstep::{Device, Tensor};
///
/// let model = Linear::new(4, 4, Device::Cpu)?;
/// let x = Tensor::randn(&[8, 4], Device::Cpu)?;
/// let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.1));
/// let mut run = Run::new("tapped").watch(1);
/// run.step(&model, &mut optimizer, |optimizer| {
///     let hidden = model.forward(&x)?.relu()?;
///     tap("hidden", &hidden)?;
///     optimizer.backward(&hidden.sum(..)?)?;
///     optimizer.step()
/// })?;
/// let tapped = run.readings().iter().filter(|reading| reading.module == "hidden");
/// assert!(tapped.map(|reading| &reading.tensor).eq(["value", "gradient"]));
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn tap(name: &str, x: &Tensor) -> Result<()> {
    if let Some(node) = &x.node {
        observer::notify(|observer| observer.on_tap(node.id, name));
    }
    let site = Site { phase: Phase::Forward, op: TAP, tensor: name };
    Round::to_dtype(x.dtype()).report(site, || x.cast(DType::F32))
}
