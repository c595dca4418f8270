//! A module that runs layers one after another.

use std::sync::Arc;

use super::module::name_parameters;
use super::{Layer, Module, Visitor};
use crate::autograd::redirect::{self, Targets, redirected};
use crate::tensor::Context;
use crate::{Result, Tensor};

/// Layers and functions that run one after another. The path of each is its index, from 0,
/// unless it is [named](Sequential::named).
/// Clones share the layers' weights, and a [deep copy](Module::deep_copy) has its own.
///
/// ```
/// use halfstep::nn::{Dropout, Layer, Linear, Sequential};
/// use halfstep::{Device, Tensor};
///
/// let model = Sequential::new()
///     .then(Linear::new(4, 16, Device::Cpu)?)
///     .map(Tensor::relu)
///     .then(Dropout::new(0.1))
///     .then(Linear::new(16, 2, Device::Cpu)?);
/// assert_eq!(model.forward(&Tensor::randn(&[8, 4], Device::Cpu)?)?.shape(), [8, 2]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Sequential(Vec<Entry>);

/// A layer need not be `Clone`. So a deep copy shares it, and redirects its parameters to copies.
struct Entry {
    name: String,
    layer: Arc<dyn Layer + Send + Sync>,
    copies: Option<Targets>,
}

impl Sequential {
    /// Makes an empty sequence.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a layer.
    pub fn then(self, layer: impl Layer + Send + Sync + 'static) -> Self {
        let index = self.0.len().to_string();
        self.named(&index, layer)
    }

    /// Appends a layer whose path is `name`, as PyTorch's `add_module` does.
    ///
    /// ```
    /// use halfstep::nn::{Linear, Module, Sequential};
    ///
    /// let model = Sequential::new().named("head", Linear::new(4, 2, halfstep::Device::Cpu)?);
    /// assert_eq!(model.named_parameters()[0].0, "head.weight");
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    pub fn named(mut self, name: &str, layer: impl Layer + Send + Sync + 'static) -> Self {
        self.0.push(Entry { name: name.to_owned(), layer: Arc::new(layer), copies: None });
        name_parameters(&self);
        self
    }

    /// Appends a function. Parameters that it captures are not part of this module, so they are
    /// not saved or copied with it. A backward pass fails unless they are frozen or in an optimizer.
    pub fn map(self, function: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        struct Function<F>(F);
        impl<F> Module for Function<F> {
            fn visit(&self, _: &mut Visitor) {}
        }
        impl<F: Fn(&Tensor) -> Result<Tensor>> Layer for Function<F> {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let y = Context { in_closure: true, ..Context::current() }.enter(|| self.0(x))?;
                crate::autograd::redirect::require_unshared().map(|()| y)
            }
        }
        self.then(Function(function))
    }
}

impl std::fmt::Debug for Sequential {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.named_parameters()).finish()
    }
}

impl Module for Sequential {
    fn visit(&self, visitor: &mut Visitor) {
        self.0.iter().for_each(|entry| visitor.field(&entry.name, entry));
    }
}

impl Layer for Sequential {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

impl Entry {
    fn with_own_parameters<R>(&self, body: impl FnOnce() -> R) -> R {
        match &self.copies {
            Some(copies) => redirected(copies, body),
            None => body(),
        }
    }
}

/// A clone keeps the parameters that the layer has at that moment, which in a deep copy are new ones.
impl Clone for Entry {
    fn clone(&self) -> Self {
        let copies = self.with_own_parameters(redirect::current);
        Self { name: self.name.clone(), layer: self.layer.clone(), copies }
    }
}

impl Module for Entry {
    fn visit(&self, visitor: &mut Visitor) {
        self.with_own_parameters(|| self.layer.visit(visitor));
    }
}

impl Layer for Entry {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.with_own_parameters(|| self.layer.forward(x))
    }
}
