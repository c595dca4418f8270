//! Which axis of the logits has the classes. It is the last here and axis 1 in PyTorch, so a ported
//! script must not get the wrong one in silence.

use crate::base::error::require;
use crate::ops::axis;
use crate::{Result, Tensor};

/// Returns `logits` and `targets` with the classes on the last axis. `given` is the axis that the
/// user named.
pub(super) fn classes_last(
    op: &'static str,
    logits: &Tensor,
    targets: &Tensor,
    given: Option<isize>,
) -> Result<[Tensor; 2]> {
    let classes = axis(op, logits, given.unwrap_or(-1))?;
    let last = logits.rank() - 1;
    let is_soft = targets.dtype().is_float() && targets.shape() == logits.shape();
    let fits = |axis: usize| {
        let (before, from) = logits.shape().split_at(axis);
        is_soft || targets.shape() == [before, &from[1..]].concat()
    };
    if given.is_none() && last >= 2 && fits(1) {
        require!(
            fits(last),
            op,
            "the targets {targets:?} fit {logits:?} only if the classes are on axis 1, and not on \
             the last: use CrossEntropy::new().class_axis(1)"
        );
        // A language model's [batch, length, classes] may be square, so for its ids three axes are refused
        // only if the classes look moved to axis 1 by a transposition.
        let is_transposed = logits.strides()[1] == 1 && logits.strides()[last] > 1;
        let is_suspect =
            last > 2 || is_soft || is_transposed && logits.shape()[1].min(logits.shape()[last]) > 1;
        let is_moot = logits.shape()[1] == 1 && logits.shape()[last] == 1;
        require!(
            !is_suspect || is_moot,
            op,
            "the classes of {logits:?} could be on axis 1, as in PyTorch, or on the last: say \
             which with CrossEntropy::new().class_axis(1) or class_axis(-1)"
        );
    }
    require!(
        fits(classes),
        op,
        "the targets {targets:?} do not fit the rows of {logits:?}, whose classes are on axis {classes}"
    );
    require!(
        is_soft || !targets.dtype().is_float(),
        op,
        "targets must be integers, or probabilities in the shape of {logits:?}, not {targets:?}"
    );
    require!(
        logits.device() == targets.device(),
        op,
        "the inputs are on different devices: {logits:?} and {targets:?}"
    );
    if classes == last {
        return Ok([logits.clone(), targets.clone()]);
    }
    let order =
        Vec::from_iter((0..=last).filter(|&i| i != classes).chain([classes]).map(|i| i as isize));
    let targets = if is_soft { targets.permute(&order)? } else { targets.clone() };
    Ok([logits.permute(&order)?, targets])
}
