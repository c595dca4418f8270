//! A user's closure as an update rule. It makes its own state, and gets whole tensors.

use super::{Update, UpdateRule};
use crate::{Result, Tensor};

impl<F: Fn(Update) -> Result<Tensor> + Send> UpdateRule for F {
    fn stored_name(&self) -> String {
        "custom".into()
    }

    fn update(&self, update: Update) -> Result<Tensor> {
        self(update)
    }
}
