//! Naming the module of a parameter, and so of the ops that read it.

use std::collections::HashMap;

use crate::nn::Module;

/// A model's parameters by id. A tied one has its first path.
pub(super) struct Paths(HashMap<u64, String>);

impl Paths {
    pub fn of(model: &(impl Module + ?Sized)) -> Self {
        let named = model.named_parameters().into_iter();
        Self(named.map(|(path, parameter)| (parameter.id(), path)).collect())
    }

    /// The module, and the parameter's name in it. One that is a field of the model itself counts as
    /// a module.
    pub fn split(&self, owner: Option<u64>) -> (&str, &str) {
        match owner.and_then(|id| self.0.get(&id)).map(String::as_str) {
            Some("") => ("(model)", "weight"),
            Some(path) => path.rsplit_once('.').unwrap_or((path, "weight")),
            None => ("(other)", "weight"),
        }
    }

    pub fn module(&self, owner: Option<u64>) -> &str {
        self.split(owner).0
    }
}
