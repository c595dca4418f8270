//! The [`Module`] trait, which gives each parameter a path, and so can freeze, save and load them.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use super::weights::{self, Lazy, Weights};
use crate::base::error::require;
use crate::tensor::Context;
use crate::{Buffer, Error, Parameter, Result, Tensor};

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
        let distinct = distinct(found(self)).filter(|found| !found.is_buffer);
        distinct.map(|found| (found.path, found.parameter)).collect()
    }

    /// Returns every parameter once.
    fn parameters(&self) -> Vec<Parameter> {
        self.named_parameters().into_iter().map(|(_, parameter)| parameter).collect()
    }

    /// Returns the parameters at `path` or below it, or all of them if `path` is empty. It is an error
    /// if there are none.
    fn parameters_at(&self, path: &str) -> Result<Vec<Parameter>> {
        let below = |own: &str| {
            let rest = own.strip_prefix(path);
            path.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        select(self, below, &format!("is at the path {path:?}"))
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

    /// Writes the parameters and buffers to a safetensors file, under their paths.
    fn save_weights(&self, file: &Path) -> Result<()> {
        weights::write(
            file,
            all_of(self)?.into_iter().map(|(path, x)| Lazy::tensor(path, x.stored())),
        )
    }

    /// Reads every parameter and buffer from a safetensors file, in any float dtype. It fails and
    /// changes nothing if a tensor is missing or has the wrong shape, if a parameter is not finite, or if
    /// the file has other tensors.
    fn load_weights(&self, file: &Path) -> Result<()> {
        load(self, file, true).map(drop)
    }

    /// Loads weights as [`Module::load_weights`] does, but returns the missing and unused tensors
    /// and does not fail for them. This is PyTorch's `strict=False`.
    fn load_some_weights(&self, file: &Path) -> Result<Unmatched> {
        load(self, file, false)
    }
}

/// A module whose forward pass takes one tensor and returns one. A [`Sequential`](super::Sequential)
/// can hold it.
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

/// The tensors that only one of a module and a file of weights has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unmatched {
    /// The paths in the module that the file lacks. Those parameters keep their values.
    pub missing: Vec<String>,
    /// The tensors in the file that the module has no place for.
    pub unused: Vec<String>,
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
    let all = || found(module).filter(|found| !found.is_buffer);
    let matching = distinct(all().filter(|found| wanted(&found.path)));
    let matching: Vec<_> = matching.map(|found| found.parameter).collect();
    let some = || all().take(4).map(|found| found.path).collect::<Vec<_>>();
    require!(!matching.is_empty(), "module", "no parameter {how}; paths begin {:?}", some());
    Ok(matching)
}

fn load(module: &(impl Module + ?Sized), file: &Path, strict: bool) -> Result<Unmatched> {
    let mut weights = Weights::open(file, [file.into()], "")?;
    let mut read = BTreeMap::<u64, (Tensor, Parameter)>::new();
    // A tied parameter may be stored under any of its paths.
    for Found { path, parameter, is_buffer } in found(module) {
        if !weights.left.contains_key(&path) {
            continue;
        }
        // PyTorch's batch norm also stores a count of batches, which is not needed here.
        if let Some(layer) = path.strip_suffix("running_mean") {
            weights.left.remove(&format!("{layer}num_batches_tracked"));
        }
        let take = if is_buffer { Weights::take_any } else { Weights::take };
        let old = parameter.value();
        let value = take(&mut weights, &path, old.shape(), old.dtype())?;
        if let Some((twin, _)) = read.get(&parameter.id())
            && twin.to_bytes()? != value.to_bytes()?
        {
            let reason = format!("{path} differs from the tensor that it is tied to");
            return Err(Error::file(file, reason));
        }
        read.insert(parameter.id(), (value, parameter));
    }
    let absent = distinct(found(module)).filter(|found| !read.contains_key(&found.parameter.id()));
    let missing: Vec<_> = absent.map(|found| found.path).collect();
    let unused: Vec<_> = weights.left.into_keys().collect();
    if strict && !(missing.is_empty() && unused.is_empty()) {
        let reason = format!("missing tensors: {missing:?}; unused tensors: {unused:?}");
        return Err(Error::file(file, reason));
    }
    read.values().try_for_each(|(value, parameter)| parameter.set(value))?;
    Ok(Unmatched { missing, unused })
}

/// A parameter or a buffer that a [`Visitor`] was shown.
struct Found {
    path: String,
    parameter: Parameter,
    is_buffer: bool,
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

/// Implements [`Module`](crate::nn::Module) for a struct, from a list of all its fields.
///
/// First list the fields that hold parameters. `field: "name"` gives a field another name in paths.
/// Then list the other fields after a semicolon.
///
/// ```
/// use halfstep::nn::{Linear, Module};
///
/// struct Mlp {
///     hidden: Vec<Linear>,
///     head: Linear,
///     dropout: f64,
/// }
/// halfstep::impl_module!(Mlp { hidden, head: "classifier"; dropout });
///
/// let layer = || Linear::new(2, 2, halfstep::Device::Cpu);
/// let mlp = Mlp { hidden: vec![layer()?], head: layer()?, dropout: 0.1 };
/// let paths: Vec<_> = mlp.named_parameters().into_iter().map(|(path, _)| path).collect();
/// assert_eq!(paths, ["hidden.0.weight", "hidden.0.bias", "classifier.weight", "classifier.bias"]);
/// # Ok::<(), halfstep::Error>(())
/// ```
///
/// Leaving a field out is a compile error, so no parameter goes untrained or unsaved by mistake:
///
/// ```compile_fail
/// use halfstep::nn::Linear;
///
/// struct Pair {
///     first: Linear,
///     second: Linear,
/// }
/// halfstep::impl_module!(Pair { first });
/// ```
#[macro_export]
macro_rules! impl_module {
    ($type:ty { $($field:ident $(: $name:literal)?),* $(,)? $(; $($other:ident),* $(,)?)? }) => {
        impl $crate::nn::Module for $type {
            fn visit(&self, _visitor: &mut $crate::nn::Visitor) {
                // This closure never runs. Unlike a pattern, a struct literal makes the compiler
                // name a missing field.
                #[allow(unreachable_code, clippy::diverging_sub_expression)]
                let _ = || Self { $($field: unreachable!(),)* $($($other: unreachable!(),)*)? };
                $(_visitor.field([$($name,)? stringify!($field)][0], &self.$field);)*
            }
        }
    };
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

impl<M: Module + ?Sized> Module for Box<M> {
    fn visit(&self, visitor: &mut Visitor) {
        (**self).visit(visitor);
    }
}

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
