//! Noticing that an optimizer's parameters have moved away from its state.

use super::Optimizer;
use crate::{Error, Result};

impl Optimizer {
    /// Fails if the parameters have [moved](crate::nn::Module::to_device) since this optimizer put any
    /// state on their device.
    pub(super) fn require_unmoved(&self) -> Result<()> {
        let Ok(now) = self.device() else { return Ok(()) };
        let moment = self.groups.params().iter().find_map(|param| param.tensors().next());
        let history = self.amax_history.get().map(|history| &history.state);
        let state = [self.scaler.state_if_made(), moment, history];
        let Some(left) = state.into_iter().flatten().find(|x| x.device() != now) else {
            return Ok(());
        };
        let reason = format!(
            "the parameters have moved to {now}, but the optimizer's state is on {}; make the \
             optimizer after to_device, and carry its state over in a checkpoint",
            left.device()
        );
        Err(Error::op("optimizer", reason))
    }
}
