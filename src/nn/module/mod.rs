//! The [`Module`] trait, which gives each parameter a path, and so can freeze, save and load them.

mod copy;
mod impl_module;
mod state_dict;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

pub use copy::TryClone;
pub use impl_module::{NoModule, Unlisted};
pub use state_dict::{StateDict, Unmatched};

use super::writing::{self, Lazy, with_whole};
use crate::base::error::require;
use crate::base::words::first_few;
use crate::tensor::{Context, paths};
use crate::{Buffer, Device, Error, Parameter, Result, Tensor};

/// A type that holds parameters, like PyTorch's `nn.Module`. Implement it with
/// [`impl_module!`](crate::impl_module).
///
/// A parameter's path is the names of the fields that lead to it, joined by dots.
///
/// ```
/// use halfstep::Device;
/// use halfstep::nn::{Linear, Module};
///
/// let layers = vec![Linear::new(4, 8, Device::Cpu)?, Linear::new(8, 2, Device::Cpu)?];
/// assert_eq!(layers.named_parameters()[2].0, "1.weight");
/// layers.freeze("0")?;
/// assert_eq!(layers.parameters().iter().filter(|x| x.is_frozen()).count(), 2);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub trait Module {
    /// Shows `visitor` each field that holds parameters or buffers.
    fn visit(&self, visitor: &mut Visitor);

    /// Returns every parameter with its path, including frozen ones. A tied parameter appears once,
    /// under its first path.
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let distinct = distinct(found(self)).inspect(Found::remember_path);
        distinct
            .filter(|found| !found.is_buffer)
            .map(|found| (found.path, found.parameter))
            .collect()
    }

    /// Returns every parameter once.
    fn parameters(&self) -> Vec<Parameter> {
        self.named_parameters().into_iter().map(|(_, parameter)| parameter).collect()
    }

    /// Returns every buffer once, with its path.
    fn named_buffers(&self) -> Vec<(String, Buffer)> {
        let buffers = distinct(found(self).filter(|found| found.is_buffer));
        buffers.map(|found| (found.path, Buffer(found.parameter))).collect()
    }

    /// Returns every buffer once.
    fn buffers(&self) -> Vec<Buffer> {
        self.named_buffers().into_iter().map(|(_, buffer)| buffer).collect()
    }

    /// Returns the parameters at `path` or below it, or all of them if `path` is empty. It is an error
    /// if there are none.
    fn parameters_at(&self, path: &str) -> Result<Vec<Parameter>> {
        select(self, |own| is_at(own, path), &format!("is at the path {path:?}"))
    }

    /// Returns the parameters whose paths contain `text`. It is an error if there are none.
    fn parameters_matching(&self, text: &str) -> Result<Vec<Parameter>> {
        select(self, |path| path.contains(text), &format!("has {text:?} in its path"))
    }

    /// [Freezes](Parameter::set_frozen) the parameters [at a path](Module::parameters_at). A frozen
    /// [`BatchNorm`](super::BatchNorm) uses its running statistics and keeps them. Dropout and your own
    /// buffers go on as before, unless that part runs in [`eval_mode`](crate::eval_mode).
    fn freeze(&self, path: &str) -> Result<()> {
        self.parameters_at(path)
            .map(|all| all.iter().for_each(|parameter| parameter.set_frozen(true)))
    }

    /// Undoes [`Module::freeze`].
    fn unfreeze(&self, path: &str) -> Result<()> {
        self.parameters_at(path)
            .map(|all| all.iter().for_each(|parameter| parameter.set_frozen(false)))
    }

    /// Returns a copy with parameters and buffers of its own, where `clone` would share them. The
    /// module must be `Clone`. Weights that are tied stay tied within the copy, and frozen ones stay frozen.
    ///
    /// ```
    /// use halfstep::nn::{Linear, Module};
    ///
    /// let model = Linear::new(4, 2, halfstep::Device::Cpu)?;
    /// let reference = model.deep_copy()?;
    /// reference.freeze("")?;
    /// assert!(!model.weight.is_frozen());
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    fn deep_copy(&self) -> Result<Self>
    where
        Self: TryClone,
    {
        copy::deep_copy(self)
    }

    /// Moves the parameters and buffers to `device`, in place, or fails and moves none. Make optimizers
    /// afterwards: one that has already run refuses to go on.
    fn to_device(&self, device: Device) -> Result<()> {
        copy::to_device(self, device)
    }

    /// Writes the parameters and buffers to a safetensors file, under their paths.
    ///
    /// On a `&dyn Module`, call the methods that take a file as `(&module).save_weights(file)`.
    fn save_weights(&self, file: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        let all = all_of(self)?;
        with_whole(&self.parameters(), |whole| {
            let tensors = all.into_iter().map(|(path, x)| Lazy::parameter(path, x, whole));
            writing::write(file.as_ref(), tensors.collect())
        })
    }

    /// Reads every parameter and buffer from a safetensors file, as [`StateDict::load`] does. Use a
    /// [`StateDict`] to rename or skip tensors.
    fn load_weights(&self, file: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        StateDict::open(file)?.load(self).map(drop)
    }

    /// Loads weights as [`Module::load_weights`] does, but returns the missing and unused tensors
    /// and does not fail for them, unless no tensor matches. This is PyTorch's `strict=False`.
    fn load_some_weights(&self, file: impl AsRef<Path>) -> Result<Unmatched>
    where
        Self: Sized,
    {
        StateDict::open(file)?.load_some(self)
    }
}

/// A module whose forward pass takes one tensor and returns one. A [`Sequential`](super::Sequential)
/// can hold it. A `Vec` or an array of layers is a layer too, which runs them in turn.
pub trait Layer: Module {
    /// Runs the layer.
    fn forward(&self, x: &Tensor) -> Result<Tensor>;

    /// Runs the layer, and [recomputes](crate::recompute) its activations in the backward pass.
    fn forward_recomputed(&self, x: &Tensor) -> Result<Tensor>
    where
        Self: Clone + Send + 'static,
    {
        let layer = self.clone();
        crate::recompute(x, move |x| layer.forward(x))
    }
}

/// Runs `body` with its ops counted as part of `module`, in profiles, in the watcher's readings and for
/// [`keep_fp32`](crate::optim::Optimizer::keep_fp32).
///
/// An op that reads a parameter always belongs to that parameter's module. Outside any scope, every
/// other op belongs to the module of its first input that has one. So a scope is only needed for an op
/// whose first input comes from elsewhere, such as a residual sum. A `module` that has modules inside it
/// stands for the one that holds its first parameter.
///
/// ```
/// use halfstep::nn::{Layer, Linear, module_scope};
/// use halfstep::{Device, Tensor};
///
/// let layer = Linear::new(8, 8, Device::Cpu)?;
/// let x = Tensor::randn(&[4, 8], Device::Cpu)?;
/// let y = module_scope(&layer, || &x + layer.forward(&x)?)?;
/// assert_eq!(y.shape(), [4, 8]);
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn module_scope<R>(module: &(impl Module + ?Sized), body: impl FnOnce() -> R) -> R {
    let context = Context::current();
    let first = found(module).next().map(|found| found.parameter.id());
    Context { module: first.or(context.module), ..context }.enter(body)
}

/// Gives each parameter and buffer the path by which errors name it.
pub fn name_parameters(module: &(impl Module + ?Sized)) {
    distinct(found(module)).for_each(|found| found.remember_path());
}

/// Adds to an op's `error` that it arose in the layer with this `index` in `list`, unless it already
/// names something in that layer.
fn in_layer(mut error: Error, list: &(impl Module + ?Sized), index: usize) -> Error {
    let own_path = |found: Found| {
        let path = found.parameter.stored().path()?;
        path.strip_suffix(&found.path).map(String::from)
    };
    if let Error::Op { reason, .. } = &mut error {
        let path = format!("{}{index}", found(list).find_map(own_path).unwrap_or_default());
        if ![format!("({path}."), format!("in layer {path}.")].iter().any(|x| reason.contains(x)) {
            reason.push_str(&format!(", in layer {path}"));
        }
    }
    error
}

/// Whether `path` is `parent` or lies below it. Every path lies below the empty one.
fn is_at(path: &str, parent: &str) -> bool {
    let rest = path.strip_prefix(parent);
    parent.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Returns every parameter and buffer once, with its path. It is an error if two have the same path.
pub fn all_of(module: &(impl Module + ?Sized)) -> Result<Vec<(String, Parameter)>> {
    let all: Vec<_> = distinct(found(module)).map(|found| (found.path, found.parameter)).collect();
    let mut paths = HashSet::new();
    for (path, _) in &all {
        require!(paths.insert(path), "module", "two parameters have the path {path:?}");
    }
    Ok(all)
}

/// Returns the path and the id of every parameter. A tied parameter comes once for each of its paths.
pub fn all_paths(module: &(impl Module + ?Sized)) -> impl Iterator<Item = (String, u64)> {
    found(module).map(|found| (found.path, found.parameter.id()))
}

/// Returns the parameters whose paths are `wanted`. `how` words that condition for the error.
fn select(
    module: &(impl Module + ?Sized),
    wanted: impl Fn(&str) -> bool,
    how: &str,
) -> Result<Vec<Parameter>> {
    name_parameters(module);
    let all = || found(module).filter(|found| !found.is_buffer);
    let matching = distinct(all().filter(|found| wanted(&found.path)));
    let matching: Vec<_> = matching.map(|found| found.parameter).collect();
    let some = || first_few(&Vec::from_iter(all().map(|found| found.path)));
    require!(!matching.is_empty(), "module", "no parameter {how}; the paths are {}", some());
    Ok(matching)
}

/// A parameter or a buffer that a [`Visitor`] was shown.
struct Found {
    path: String,
    parameter: Parameter,
    is_buffer: bool,
}

impl Found {
    fn remember_path(&self) {
        paths::remember(self.parameter.id(), &self.path);
    }
}

/// Visits `module`. A tied parameter comes once for each of its paths.
fn found(module: &(impl Module + ?Sized)) -> impl Iterator<Item = Found> {
    let mut visitor = Visitor { path: Vec::new(), found: Vec::new() };
    module.visit(&mut visitor);
    visitor.found.into_iter()
}

/// Keeps only the first path of each tied parameter.
fn distinct(found: impl Iterator<Item = Found>) -> impl Iterator<Item = Found> {
    let mut seen = HashSet::new();
    found.filter(move |found| seen.insert(found.parameter.id()))
}

/// Collects the parameters and buffers that [`Module::visit`] shows it, with their paths.
pub struct Visitor {
    path: Vec<String>,
    found: Vec<Found>,
}

debug_with!([] Visitor);

impl Visitor {
    /// Visits a parameter, a buffer, a module, or an `Option`, `Box`, array or `Vec` of them.
    pub fn field(&mut self, name: &str, field: &(impl Module + ?Sized)) {
        self.path.push(name.to_owned());
        field.visit(self);
        self.path.pop();
    }

    fn leaf(&mut self, parameter: &Parameter, is_buffer: bool) {
        let path = self.path.join(".");
        self.found.push(Found { path, parameter: parameter.clone(), is_buffer });
    }
}

impl Module for Parameter {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.leaf(self, false);
    }
}

impl Module for Buffer {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.leaf(&self.0, true);
    }
}

impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().for_each(|module| module.visit(visitor));
    }
}

/// Makes each of these pointers to a module `M` a module too.
macro_rules! impl_for_pointers {
    ($($pointer:ty),*) => {$(
        impl<M: Module + ?Sized> Module for $pointer {
            fn visit(&self, visitor: &mut Visitor) {
                (**self).visit(visitor);
            }
        }
    )*};
}
impl_for_pointers!(&M, Box<M>, Arc<M>);

impl<L: Layer + ?Sized> Layer for Box<L> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        (**self).forward(x)
    }
}

impl<M: Module> Module for [M] {
    fn visit(&self, visitor: &mut Visitor) {
        self.iter().enumerate().for_each(|(i, module)| visitor.field(&i.to_string(), module));
    }
}

impl<M: Module, const N: usize> Module for [M; N] {
    fn visit(&self, visitor: &mut Visitor) {
        self[..].visit(visitor);
    }
}

impl<M: Module> Module for Vec<M> {
    fn visit(&self, visitor: &mut Visitor) {
        self[..].visit(visitor);
    }
}

impl<L: Layer> Layer for [L] {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.iter().enumerate().try_fold(x.clone(), |x, (i, layer)| {
            layer.forward(&x).map_err(|error| in_layer(error, self, i))
        })
    }
}

impl<L: Layer, const N: usize> Layer for [L; N] {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self[..].forward(x)
    }
}

impl<L: Layer> Layer for Vec<L> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self[..].forward(x)
    }
}
