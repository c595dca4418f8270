//! Naming a model's parameters.

use std::collections::HashSet;

use crate::Parameter;

/// Anything that holds parameters. Modules clone cheaply, and clones share their parameters.
///
/// ```
/// use halfstep::nn::{Linear, Module, Visitor};
///
/// struct Mlp {
///     layers: Vec<Linear>,
/// }
///
/// impl Module for Mlp {
///     fn visit(&self, visitor: &mut Visitor) {
///         visitor.field("layers", &self.layers);
///     }
/// }
///
/// let mlp = Mlp { layers: vec![Linear::new(2, 3, halfstep::Device::Cpu)?] };
/// assert_eq!(mlp.named_parameters()[1].0, "layers.0.bias");
/// # Ok::<(), halfstep::Error>(())
/// ```
pub trait Module {
    /// Shows `visitor` each field that holds parameters.
    fn visit(&self, visitor: &mut Visitor);

    /// Every parameter with its path. A tied one appears once, under its first path.
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let mut visitor = Visitor { path: Vec::new(), seen: HashSet::new(), found: Vec::new() };
        self.visit(&mut visitor);
        visitor.found
    }

    /// Every parameter, once.
    fn parameters(&self) -> Vec<Parameter> {
        self.named_parameters().into_iter().map(|(_, parameter)| parameter).collect()
    }
}

/// Collects the parameters that [`Module::visit`] shows it.
pub struct Visitor {
    path: Vec<String>,
    seen: HashSet<u64>,
    found: Vec<(String, Parameter)>,
}

impl Visitor {
    /// Visits a parameter, a module, or an `Option` or `Vec` of them, under `name`.
    pub fn field(&mut self, name: &str, field: &impl Module) {
        self.path.push(name.to_owned());
        field.visit(self);
        self.path.pop();
    }
}

impl Module for Parameter {
    fn visit(&self, visitor: &mut Visitor) {
        if visitor.seen.insert(self.id()) {
            visitor.found.push((visitor.path.join("."), self.clone()));
        }
    }
}

impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().for_each(|module| module.visit(visitor));
    }
}

impl<M: Module> Module for Vec<M> {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().enumerate().for_each(|(i, module)| visitor.field(&i.to_string(), module));
    }
}
