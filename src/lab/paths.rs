//! Naming the module of a parameter, and so of the ops that read it.

use std::collections::{BTreeMap, HashSet};

use crate::Parameter;
use crate::nn::Module;

/// A model's parameters by id. A tied one has its first path.
pub(super) struct Paths(BTreeMap<u64, (String, Parameter)>);

impl Paths {
    pub fn of(model: &(impl Module + ?Sized)) -> Self {
        let named = model.named_parameters().into_iter();
        Self(named.map(|(path, parameter)| (parameter.id(), (path, parameter))).collect())
    }

    /// The module, and the parameter's name in it. One that is a field of the model itself counts as
    /// a module.
    pub fn split(&self, owner: Option<u64>) -> (&str, &str) {
        match owner.and_then(|id| self.0.get(&id)).map(|(path, _)| path.as_str()) {
            Some("") => ("(model)", "weight"),
            Some(path) => path.rsplit_once('.').unwrap_or((path, "weight")),
            None => ("(other)", "weight"),
        }
    }

    pub fn module(&self, owner: Option<u64>) -> &str {
        self.split(owner).0
    }

    /// In the order in which they were made.
    pub fn modules(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        let all = self.0.keys().map(|&id| self.module(Some(id)));
        all.filter(|&module| seen.insert(module)).collect()
    }

    pub fn parameters(&self, modules: &[&str]) -> Vec<Parameter> {
        let chosen = self.0.iter().filter(|&(&id, _)| modules.contains(&self.module(Some(id))));
        chosen.map(|(_, (_, parameter))| parameter.clone()).collect()
    }
}
