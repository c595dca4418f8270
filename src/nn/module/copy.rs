//! Copying a module, and moving it to another device.

use super::{Module, distinct, found, name_parameters};
use crate::autograd::redirect::{redirected, to_copies};
use crate::base::error::require;
use crate::base::words::first_few;
use crate::{Device, Result};

/// A type that is `Clone`, or a boxed language model, which can be cloned only if it is built in.
#[diagnostic::on_unimplemented(
    message = "`{Self}` must be `Clone` to be copied",
    note = "add `#[derive(Clone)]` to the struct"
)]
pub trait TryClone: Sized {
    /// Returns a clone, which shares the parameters.
    fn try_clone(&self) -> Result<Self>;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> TryClone for T {
    fn try_clone(&self) -> Result<Self> {
        Ok(self.clone())
    }
}

/// Implements [`Module::deep_copy`].
pub(super) fn deep_copy<M: Module + TryClone>(module: &M) -> Result<M> {
    let copies = to_copies(distinct(found(module)).map(|found| found.parameter).collect())?;
    let copy = redirected(&copies, || module.try_clone())?;

    let shared = distinct(found(&copy)).filter(|found| copies.contains_key(&found.parameter.id()));
    let shared = Vec::from_iter(shared.map(|found| found.path));
    require!(
        shared.is_empty(),
        "deep_copy",
        "the copy would share {} with the original; hold that module by value or in a Box, and not \
         by a reference, an Arc or an Rc",
        first_few(&shared)
    );
    name_parameters(&copy);
    Ok(copy)
}

/// Implements [`Module::to_device`].
pub(super) fn to_device(module: &(impl Module + ?Sized), device: Device) -> Result<()> {
    // Every tensor is copied before any is replaced, so that a failure leaves the module as it was.
    let mut moved = Vec::new();
    for found in distinct(found(module)) {
        let value = found.parameter.local();
        if value.device() != device {
            moved.push((found.parameter, value.moved(device)?));
        }
    }
    moved.into_iter().for_each(|(parameter, value)| parameter.replace(value));
    Ok(())
}
