//! What models offer beyond [`LanguageModel`], whose methods cannot be generic since it is used as `dyn`.

use std::path::Path;

use super::{Gpt, LanguageModel, Llama};
use crate::nn::TryClone;
use crate::{DType, Error, Result};

/// Defines methods that take a folder as a string too. A call finds them before the trait's own.
macro_rules! savers {
    ($self:ident: $receiver:ty => $model:expr) => {
        /// Does what [`LanguageModel::save`] does, with the folder as a string or a path.
        pub fn save($self: $receiver, folder: impl AsRef<Path>) -> Result<()> {
            LanguageModel::save($model, folder.as_ref())
        }

        /// Does what [`LanguageModel::save_as`] does, with the folder as a string or a path.
        pub fn save_as($self: $receiver, folder: impl AsRef<Path>, dtype: DType) -> Result<()> {
            LanguageModel::save_as($model, folder.as_ref(), dtype)
        }

        /// Does what [`LanguageModel::save_adapters`] does, with the folder as a string or a path.
        pub fn save_adapters($self: $receiver, folder: impl AsRef<Path>, base: &str) -> Result<()> {
            LanguageModel::save_adapters($model, folder.as_ref(), base)
        }
    };
}

impl Gpt {
    savers!(self: &Self => self);
}

impl Llama {
    savers!(self: &Self => self);
}

// With the receiver `&Self`, a call could not tell these methods from the trait's.
#[allow(clippy::borrowed_box)]
impl dyn LanguageModel + '_ {
    savers!(self: &Box<Self> => &**self);
}

impl TryClone for Box<dyn LanguageModel> {
    fn try_clone(&self) -> Result<Self> {
        let reason = "a language model of your own must be copied before it is boxed";
        self.boxed_clone().ok_or_else(|| Error::op("deep_copy", reason))
    }
}
