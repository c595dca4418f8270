//! The names of a model's modules, which the core knows only by the ids of their parameters.

use std::collections::{BTreeMap, HashSet};

use crate::Parameter;
use crate::nn::Module;

/// A model's parameters and their paths, by id. A tied parameter has only its first path.
pub struct Paths(BTreeMap<u64, (String, Parameter)>);

impl Paths {
    pub fn of(model: &(impl Module + ?Sized)) -> Self {
        let named = model.named_parameters().into_iter();
        Self(named.map(|(path, parameter)| (parameter.id(), (path, parameter))).collect())
    }

    /// Returns the path of a parameter's module, and the parameter's name in that module. A
    /// parameter that is a field of the model itself counts as a module.
    pub fn split(&self, id: Option<u64>) -> (&str, &str) {
        match id.and_then(|id| self.0.get(&id)).map(|(path, _)| path.as_str()) {
            Some("") => ("(model)", "weight"),
            Some(path) => path.rsplit_once('.').unwrap_or((path, "weight")),
            None => ("(other)", "weight"),
        }
    }

    pub fn module(&self, id: Option<u64>) -> &str {
        self.split(id).0
    }

    /// Returns the paths of the modules, in the order in which their parameters were made.
    pub fn modules(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        let all = self.0.keys().map(|&id| self.module(Some(id)));
        all.filter(|&module| seen.insert(module)).collect()
    }

    /// Counts the values in all the parameters, and in those that are not frozen.
    pub fn sizes(&self) -> [usize; 2] {
        let all = || self.0.values().map(|(_, parameter)| parameter);
        let size = |parameter: &Parameter| parameter.value().len();
        [all().map(size).sum(), all().filter(|x| !x.is_frozen()).map(size).sum()]
    }

    /// Returns the parameters that belong to any of `modules`.
    pub fn parameters(&self, modules: &[&str]) -> Vec<Parameter> {
        let chosen = self.0.iter().filter(|&(&id, _)| modules.contains(&self.module(Some(id))));
        chosen.map(|(_, (_, parameter))| parameter.clone()).collect()
    }
}
