//! Tracing a value that is not finite back to the op that made it.
//!
//! The first such value in a pass need not be the one that matters: a mask is −∞ on purpose. So
//! blame passes from an op's inputs to its result, and only that which reaches the loss or a
//! weight's gradient counts.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::tensor::launch::ORIGIN;
use crate::{Phase, Result, Tensor, scoped};

/// Where a value first was not finite.
#[derive(Clone, Copy)]
pub(crate) struct Culprit {
    pub owner: Option<u64>,
    pub op: &'static str,
    /// [`Phase::Data`] for an input that no op made, and [`Phase::Optimizer`] for a weight.
    pub phase: Phase,
}

#[derive(Default)]
pub(crate) struct Trail {
    /// By storage: the number of the op that left it not finite, and who is to blame.
    blame: HashMap<usize, (usize, Culprit)>,
    ops: usize,
    /// Of the first loss that was not finite, and of the first such result of a backward pass.
    verdicts: [Option<Culprit>; 2],
}

thread_local!(static TRAIL: RefCell<Option<Trail>> = RefCell::default());

impl Culprit {
    /// Runs `body`, and gives the culprit of the first loss or gradient that is not finite.
    pub fn of(body: impl FnOnce() -> Result<()>) -> Result<Option<Self>> {
        let (result, trail) = scoped::with(&TRAIL, Some(Trail::default()), body);
        result.map(|()| trail.and_then(|Trail { verdicts: [loss, grad], .. }| loss.or(grad)))
    }
}

pub(super) fn is_on() -> bool {
    TRAIL.with_borrow(Option::is_some)
}

/// `None` for a finite tensor, and otherwise whether it has worse than the −∞ of a mask.
fn harm(x: &Tensor) -> Result<Option<bool>> {
    if x.is_empty() || !x.dtype().is_float() {
        return Ok(None);
    }
    let [least, greatest] = x.ends()?.map(|end| end.item());
    let (least, greatest) = (least?, greatest?);
    let worse = greatest.is_nan() || greatest == f64::INFINITY;
    Ok((worse || !least.is_finite()).then_some(worse))
}

/// Passes blame from an op's inputs to its result, or lays it on the op.
pub(super) fn follow(phase: Phase, op: &'static str, from: &[&Tensor], to: &Tensor) -> Result<()> {
    if !is_on() || harm(to)?.is_none() {
        return Ok(());
    }
    let harms = from.iter().map(|x| harm(x)).collect::<Result<Vec<_>>>()?;
    TRAIL.with_borrow_mut(|trail| {
        let Some(Trail { blame, ops, .. }) = trail else { return };
        let own = Culprit { owner: ORIGIN.get().owner, op, phase };
        let suspects = from.iter().zip(harms).filter_map(|(x, harm)| {
            let unknown = match x.owner() {
                Some(_) => Culprit { owner: x.owner(), op: "update", phase: Phase::Optimizer },
                None if phase == Phase::Forward => Culprit { phase: Phase::Data, ..own },
                None => own,
            };
            let (when, culprit) = blame.get(&x.storage_id()).copied().unwrap_or((0, unknown));
            Some(((harm?, when), culprit))
        });
        let culprit = suspects.max_by_key(|suspect| suspect.0).map_or(own, |suspect| suspect.1);
        *ops += 1;
        blame.insert(to.storage_id(), (*ops, culprit));
    });
    Ok(())
}

/// Holds `x`, the loss of a forward pass or a result of a backward one, against its culprit.
pub(super) fn judge(phase: Phase, x: &Tensor) -> Result<()> {
    if is_on() && harm(x)?.is_some() {
        TRAIL.with_borrow_mut(|trail| {
            let Some(Trail { blame, verdicts, .. }) = trail else { return };
            let verdict = &mut verdicts[usize::from(phase == Phase::Backward)];
            *verdict = verdict.or(blame.get(&x.storage_id()).map(|blame| blame.1));
        });
    }
    Ok(())
}
