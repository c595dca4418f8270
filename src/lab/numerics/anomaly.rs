//! The observer that traces a value which is not finite back to the op that made it.
//!
//! The first such value in a pass need not be the one that matters, since a mask holds −∞ on purpose.
//! So blame passes from an op's inputs to its result, and only the blame that reaches the loss or a
//! weight's gradient counts.

use std::collections::HashMap;

use super::tied_head::TiedHead;
use crate::tensor::Context;
use crate::tensor::observer::{Detail, Observer, OpBackward, OpForward, observe};
use crate::{Phase, Result, Tensor};

/// The place where a value first was not finite.
#[derive(Clone, Copy)]
pub struct NonFiniteSource {
    pub module: Option<u64>,
    pub op: &'static str,
    /// This is [`Phase::Data`] for an input that no op made, and [`Phase::Optimizer`] for a weight.
    pub phase: Phase,
    /// Whether the op belongs to an output head that shares the weights of `module`.
    pub is_tied_head: bool,
}

#[derive(Default)]
struct AnomalyTracer {
    /// For the id of each storage that is not finite, this has the time at which it was written and
    /// the source that is to blame.
    blame: HashMap<usize, (usize, NonFiniteSource)>,
    /// The time is the number of results so far that were not finite.
    time: usize,
    /// The source of the first loss that was not finite.
    loss_source: Option<NonFiniteSource>,
    /// The source of the first result of a backward pass that was not finite.
    gradient_source: Option<NonFiniteSource>,
    head: TiedHead,
}

impl NonFiniteSource {
    /// Runs `body`, and finds the source of its first loss or gradient that is not finite.
    pub fn of(body: impl FnOnce() -> Result<()>) -> Result<Option<Self>> {
        let (result, tracer) = observe::<AnomalyTracer, _>(body);
        result.map(|()| tracer.loss_source.or(tracer.gradient_source))
    }
}

/// How badly a tensor fails to be finite, from the mildest case to the worst.
#[derive(PartialEq, Eq, PartialOrd, Ord, Clone, Copy)]
enum Severity {
    /// The tensor has −∞ alone, which may come from a mask.
    NegativeInfinity,
    /// The tensor has NaN or +∞.
    Worse,
}

/// Returns `None` for a tensor that is finite.
fn severity(x: &Tensor) -> Result<Option<Severity>> {
    if x.is_empty() || !x.dtype().is_float() {
        return Ok(None);
    }
    let [least, greatest] = x.ends()?;
    let greatest = greatest.item()?;
    if greatest.is_nan() || greatest == f64::INFINITY {
        return Ok(Some(Severity::Worse));
    }
    Ok((!least.item()?.is_finite()).then_some(Severity::NegativeInfinity))
}

impl AnomalyTracer {
    /// If `result` is not finite, this blames the source of the worst and latest input that is not
    /// finite. If all the inputs are finite, it blames the op itself.
    fn follow(
        &mut self,
        phase: Phase,
        op: &'static str,
        inputs: &[&Tensor],
        result: &Tensor,
    ) -> Result<()> {
        if severity(result)?.is_none() {
            return Ok(());
        }
        let module = Context::read(|context| context.module);
        let is_tied_head = self.head.ops.contains(&(module, op));
        let own = NonFiniteSource { module, op, phase, is_tied_head };
        let mut candidates = Vec::new();
        for x in inputs {
            let Some(severity) = severity(x)? else { continue };
            let untraced = match x.owner() {
                Some(_) => NonFiniteSource {
                    module: x.owner(),
                    op: "update",
                    phase: Phase::Optimizer,
                    ..own
                },
                None if phase == Phase::Forward => NonFiniteSource { phase: Phase::Data, ..own },
                None => own,
            };
            // A weight was written before the step, even if an op has since viewed or gathered it.
            let traced = self.blame.get(&x.storage_id()).filter(|_| x.owner().is_none());
            let (time, source) = traced.copied().unwrap_or((0, untraced));
            candidates.push(((severity, time), source));
        }
        let worst = candidates.into_iter().max_by_key(|(rank, _)| *rank);
        self.time += 1;
        self.blame
            .insert(result.storage_id(), (self.time, worst.map_or(own, |(_, source)| source)));
        Ok(())
    }

    fn source(&self, x: &Tensor) -> Result<Option<NonFiniteSource>> {
        Ok(severity(x)?.and(self.blame.get(&x.storage_id())).map(|(_, source)| *source))
    }
}

impl Observer for AnomalyTracer {
    fn wants(&self, detail: Detail) -> bool {
        detail == Detail::Values
    }

    fn on_op(&mut self, op: &OpForward) -> Result<()> {
        self.head.follow(op);
        self.follow(Phase::Forward, op.name, op.inputs, op.output)
    }

    fn on_backward(&mut self, op: &OpBackward) -> Result<()> {
        op.inputs.iter().try_for_each(|input| {
            let terms: Vec<_> = input.earlier.iter().chain([op.grad]).collect();
            self.follow(Phase::Backward, op.name, &terms, &input.total)
        })
    }

    fn on_loss(&mut self, loss: &Tensor) -> Result<()> {
        self.loss_source = self.loss_source.or(self.source(loss)?);
        Ok(())
    }

    fn on_gradient(&mut self, _: u64, gradient: &Tensor, is_target: bool) -> Result<()> {
        if is_target {
            self.gradient_source = self.gradient_source.or(self.source(gradient)?);
        }
        Ok(())
    }
}
