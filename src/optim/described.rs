//! What a report says about an optimizer.

use super::Optimizer;

impl Optimizer {
    /// Lists the settings by the names that `train`'s flags have. A setting of the groups has a
    /// value for each group.
    pub(crate) fn describe(&self) -> [(&'static str, serde_json::Value); 6] {
        let rules = || self.groups.rules().iter();
        [
            ("optimizer", rules().map(|rule| rule.inner.description()).collect()),
            ("lr", rules().map(|rule| rule.lr).collect()),
            ("weight_decay", rules().map(|rule| rule.weight_decay).collect()),
            ("warmup", self.schedule.warmup.into()),
            ("clip", self.clip_norm.into()),
            ("keep_fp32", self.kept_in_fp32().into()),
        ]
    }

    fn kept_in_fp32(&self) -> Option<String> {
        let count = self.groups.indices_in_fp32().len();
        (count > 0).then(|| crate::base::words::plural(count, "tensor"))
    }
}
