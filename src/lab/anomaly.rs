//! The observer that traces a value which is not finite back to the op that made it.
//!
//! The first such value in a pass need not be the one that matters, since a mask holds −∞ on purpose.
//! So blame passes from an op's inputs to its result, and only the blame that reaches the loss or a
//! weight's gradient counts.

use std::collections::HashMap;

use crate::tensor::Context;
use crate::tensor::observer::{Detail, Observer, OpBackward, OpForward, observe};
use crate::{Phase, Result, Tensor};

/// The place where a value first was not finite.
#[derive(Clone, Copy)]
pub(super) struct NonFiniteSource {
    pub module: Option<u64>,
    pub op: &'static str,
    /// This is [`Phase::Data`] for an input that no op made, and [`Phase::Optimizer`] for a weight.
    pub phase: Phase,
}

#[derive(Default)]
struct AnomalyTracer {
    /// For the id of each storage that is not finite, this has the time at which it was written and
    /// the source that is to blame.
    blame: HashMap<usize, (usize, NonFiniteSource)>,
    /// The time is the number of results so far that were not finite.
    time: usize,
    /// The source of the first loss that was not finite.
    of_loss: Option<NonFiniteSource>,
    /// The source of the first result of a backward pass that was not finite.
    of_gradient: Option<NonFiniteSource>,
}

impl NonFiniteSource {
    /// Runs `body`, and finds the source of its first loss or gradient that is not finite.
    pub fn of(body: impl FnOnce() -> Result<()>) -> Result<Option<Self>> {
        let (result, tracer) = observe::<AnomalyTracer, _>(body);
        result.map(|()| tracer.of_loss.or(tracer.of_gradient))
    }
}

/// How badly a tensor fails to be finite.
#[derive(PartialEq, Eq, PartialOrd, Ord, Clone, Copy)]
enum Harm {
    /// It has −∞ alone, which may come from a mask.
    NegativeInfinity,
    /// It has NaN or +∞.
    Worse,
}

fn harm(x: &Tensor) -> Result<Option<Harm>> {
    if x.is_empty() || !x.dtype().is_float() {
        return Ok(None);
    }
    let [least, greatest] = x.ends()?;
    let greatest = greatest.item()?;
    if greatest.is_nan() || greatest == f64::INFINITY {
        return Ok(Some(Harm::Worse));
    }
    Ok((!least.item()?.is_finite()).then_some(Harm::NegativeInfinity))
}

impl AnomalyTracer {
    /// If `result` is not finite, blames the source of its worst and latest input, or else the op itself.
    fn follow(
        &mut self,
        phase: Phase,
        op: &'static str,
        inputs: &[&Tensor],
        result: &Tensor,
    ) -> Result<()> {
        if harm(result)?.is_none() {
            return Ok(());
        }
        let own = NonFiniteSource { module: Context::read(|context| context.module), op, phase };
        let mut suspects = Vec::new();
        for x in inputs {
            let Some(harm) = harm(x)? else { continue };
            let untraced = match x.owner() {
                Some(_) => {
                    NonFiniteSource { module: x.owner(), op: "update", phase: Phase::Optimizer }
                }
                None if phase == Phase::Forward => NonFiniteSource { phase: Phase::Data, ..own },
                None => own,
            };
            let (time, source) = self.blame.get(&x.storage_id()).copied().unwrap_or((0, untraced));
            suspects.push(((harm, time), source));
        }
        let worst = suspects.into_iter().max_by_key(|(rank, _)| *rank);
        self.time += 1;
        self.blame
            .insert(result.storage_id(), (self.time, worst.map_or(own, |(_, source)| source)));
        Ok(())
    }

    fn source(&self, x: &Tensor) -> Result<Option<NonFiniteSource>> {
        Ok(harm(x)?.and(self.blame.get(&x.storage_id())).map(|(_, source)| *source))
    }
}

impl Observer for AnomalyTracer {
    fn wants(&self, detail: Detail) -> bool {
        detail == Detail::Values
    }

    fn on_op(&mut self, op: &OpForward) -> Result<()> {
        self.follow(Phase::Forward, op.name, op.inputs, op.output)
    }

    fn on_backward(&mut self, op: &OpBackward) -> Result<()> {
        op.inputs.iter().try_for_each(|input| {
            let terms: Vec<_> = input.earlier.iter().chain([op.grad]).collect();
            self.follow(Phase::Backward, op.name, &terms, &input.total)
        })
    }

    fn on_loss(&mut self, loss: &Tensor) -> Result<()> {
        self.of_loss = self.of_loss.or(self.source(loss)?);
        Ok(())
    }

    fn on_gradient(&mut self, _: u64, gradient: &Tensor, is_target: bool) -> Result<()> {
        if is_target {
            self.of_gradient = self.of_gradient.or(self.source(gradient)?);
        }
        Ok(())
    }
}
