//! The names of a model's modules, which the core knows only by the ids of their parameters.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::Parameter;
use crate::nn::{Module, all_paths};

/// A model's parameters and their paths, by id. A tied parameter has only its first path.
pub struct Paths {
    parameters: BTreeMap<u64, (String, Parameter)>,
    /// For the path of a module with a tied parameter, this has its other path if that names a head.
    heads: HashMap<String, String>,
}

impl Paths {
    pub fn of(model: &(impl Module + ?Sized)) -> Self {
        let named = model.named_parameters().into_iter();
        let parameters = named.map(|(path, parameter)| (parameter.id(), (path, parameter)));
        let mut paths = Self { parameters: parameters.collect(), heads: HashMap::new() };
        for (path, id) in all_paths(model) {
            let other = path.rsplit_once('.').map_or(&*path, |(module, _)| module);
            if other.contains("head") && !paths.module(Some(id)).contains("head") {
                paths.heads.insert(paths.module(Some(id)).into(), other.into());
            }
        }
        paths
    }

    /// Returns the name by which a user knows the module at `path`. For an embedding that is tied to
    /// the output head, that is the head's path, since the head has the products.
    pub fn name<'a>(&'a self, path: &'a str) -> &'a str {
        self.heads.get(path).map_or(path, String::as_str)
    }

    /// Returns the path of a parameter's module, and the parameter's name in that module. A
    /// parameter that is a field of the model itself counts as a module.
    pub fn split(&self, id: Option<u64>) -> (&str, &str) {
        match id.and_then(|id| self.parameters.get(&id)).map(|(path, _)| path.as_str()) {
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
        let all = self.parameters.keys().map(|&id| self.module(Some(id)));
        all.filter(|&module| seen.insert(module)).collect()
    }

    /// Counts the values in all the parameters, and in those that are not frozen.
    pub fn sizes(&self) -> [usize; 2] {
        let all = || self.parameters.values().map(|(_, parameter)| parameter);
        let size = |parameter: &Parameter| parameter.stored().len();
        [all().map(size).sum(), all().filter(|x| !x.is_frozen()).map(size).sum()]
    }

    /// Returns the parameters that belong to any of `modules`, which are paths or names.
    pub fn parameters(&self, modules: &[&str]) -> Vec<Parameter> {
        let is_chosen = |path| modules.contains(&path) || modules.contains(&self.name(path));
        let chosen = self.parameters.iter().filter(|&(&id, _)| is_chosen(self.module(Some(id))));
        chosen.map(|(_, (_, parameter))| parameter.clone()).collect()
    }
}
