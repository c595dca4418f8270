//! The named tensors of a safetensors file, and loading them into a module.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::io::Write;
use std::path::Path;

use super::{Found, Module, found, is_at, name_parameters};
use crate::base::words::{first_few, plural, printable};
use crate::nn::weights::Weights;
use crate::{Error, Parameter, Result, Tensor, disk};

/// Tensors by name, like PyTorch's state dict. It reads and writes safetensors files, and loads into a
/// module whose paths or sizes differ from the file's.
///
/// ```
/// use halfstep::nn::{Linear, Module, Sequential, StateDict};
/// use halfstep::Device::Cpu;
///
/// # let folder = tempfile::tempdir()?;
/// # let file = folder.path().join("model.safetensors");
/// let with_classes = |classes| -> halfstep::Result<_> {
///     Ok(Sequential::new().then(Linear::new(4, 8, Cpu)?).then(Linear::new(8, classes, Cpu)?))
/// };
/// vec![with_classes(1000)?].save_weights(&file)?;
///
/// let weights = StateDict::open(&file)?.rename_prefix("0.", "")?;
/// assert_eq!(weights.get("1.weight")?.shape(), [1000, 8]);
/// let unmatched = weights.skip("1").load(&with_classes(10)?)?;
/// assert_eq!(unmatched.skipped, ["1.bias", "1.weight"]);
/// # Ok::<(), halfstep::Error>(())
/// ```
#[must_use]
pub struct StateDict {
    weights: Weights,
    /// What [`StateDict::skip`] was given.
    skips: Vec<String>,
    skips_other_sizes: bool,
}

/// The tensors that a load left out. Parameters and buffers among them keep their values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unmatched {
    /// The paths in the module that the file lacks.
    pub missing: Vec<String>,
    /// The tensors in the file that the module has no place for.
    pub unused: Vec<String>,
    /// The tensors of either that were skipped, by [path](StateDict::skip) or for their
    /// [size](StateDict::skip_other_sizes).
    pub skipped: Vec<String>,
}

/// Shows how many tensors there are of each kind, and the first few names.
impl fmt::Display for Unmatched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds =
            [("missing", &self.missing), ("unused", &self.unused), ("skipped", &self.skipped)];
        let parts = kinds.iter().filter(|(_, names)| !names.is_empty()).map(|(kind, names)| {
            format!("{} ({})", plural(names.len(), &format!("{kind} tensor")), first_few(names))
        });
        let parts = Vec::from_iter(parts);
        if parts.is_empty() {
            f.write_str("every tensor matched")
        } else {
            f.write_str(&parts.join(", "))
        }
    }
}

impl fmt::Debug for StateDict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shapes = self.weights.left.iter().map(|(name, (_, info))| (name, &info.shape));
        f.debug_map().entries(shapes).finish()
    }
}

impl Default for StateDict {
    fn default() -> Self {
        Self::new()
    }
}

impl StateDict {
    /// Makes an empty dictionary.
    pub fn new() -> Self {
        Self::of(Weights::new("the state dict".as_ref(), ""))
    }

    /// Opens a safetensors file. It is mapped into memory, and a tensor is read only when it is used.
    pub fn open(file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        Weights::open(file, [file.into()], "").map(Self::of)
    }

    fn of(weights: Weights) -> Self {
        Self { weights, skips: Vec::new(), skips_other_sizes: false }
    }

    /// The names of the tensors, sorted.
    pub fn names(&self) -> Vec<String> {
        self.weights.left.keys().cloned().collect()
    }

    /// Reads a tensor to the CPU, in its stored dtype if halfstep has that. Otherwise the values are
    /// widened exactly: booleans to U8, integers to I64, and FP8 to F32.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        self.weights.read(name, &[])
    }

    /// Adds a copy of `tensor`, in place of any tensor of that name.
    pub fn insert(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        self.weights.insert(name, tensor)
    }

    /// Drops a tensor, and returns whether it was there.
    pub fn remove(&mut self, name: &str) -> bool {
        self.weights.left.remove(name).is_some()
    }

    /// Writes every tensor to a safetensors file, in the dtype that it came in.
    pub fn save(&self, file: impl AsRef<Path>) -> Result<()> {
        self.weights.save(file.as_ref())
    }

    /// Gives each tensor the name that `new_name` makes of its present one. It is an error if two get
    /// the same name.
    pub fn rename(mut self, mut new_name: impl FnMut(&str) -> String) -> Result<Self> {
        let mut old_names = BTreeMap::new();
        for (old, tensor) in std::mem::take(&mut self.weights.left) {
            let new = new_name(&old);
            if let Some(other) = old_names.insert(new.clone(), old.clone()) {
                let [other, old, new] = [other, old, new].map(|name| printable(&name));
                return Err(self.error(format!("both {other} and {old} are renamed to {new}")));
            }
            self.weights.left.insert(new, tensor);
        }
        Ok(self)
    }

    /// Replaces `from` with `to` in the names that start with it. It is an error if none does.
    pub fn rename_prefix(self, from: &str, to: &str) -> Result<Self> {
        let names = self.names();
        if !names.iter().any(|name| name.starts_with(from)) {
            let names = first_few(&names);
            return Err(
                self.error(format!("no name starts with {from:?}; the tensors are {names}"))
            );
        }
        self.rename(|name| {
            name.strip_prefix(from).map_or(name.into(), |rest| format!("{to}{rest}"))
        })
    }

    /// Makes a load leave out the tensors at `path` or below it, both the file's and the module's. A
    /// `*` at the end of `path` stands for any text. The load fails if neither has such a tensor.
    pub fn skip(mut self, path: &str) -> Self {
        self.skips.push(path.into());
        self
    }

    /// Makes a load leave out the tensors whose shapes differ from the module's, with a warning on
    /// stderr. This is `ignore_mismatched_sizes` in `transformers`.
    pub fn skip_other_sizes(self) -> Self {
        Self { skips_other_sizes: true, ..self }
    }

    /// Sets the module's parameters and buffers, from tensors of any float dtype, and returns what was
    /// skipped. It fails and changes nothing if any other tensor is missing, unused or of another
    /// shape, if a parameter is not finite, or if no tensor matches.
    pub fn load(&self, module: &(impl Module + ?Sized)) -> Result<Unmatched> {
        self.load_if(module, |unmatched| {
            unmatched.missing.is_empty() && unmatched.unused.is_empty()
        })
    }

    /// Loads as [`StateDict::load`] does, but returns the missing and unused tensors and does not fail
    /// for them. This is PyTorch's `strict=False`.
    pub fn load_some(&self, module: &(impl Module + ?Sized)) -> Result<Unmatched> {
        self.load_if(module, |_| true)
    }

    fn load_if(
        &self,
        module: &(impl Module + ?Sized),
        is_allowed: fn(&Unmatched) -> bool,
    ) -> Result<Unmatched> {
        let all = Vec::from_iter(found(module));
        let Plan { matched, resized, unmatched } = self.plan(&all)?;
        if matched.is_empty() && unmatched != Unmatched::default() {
            let hint = self.prefix_hint(&all, &unmatched);
            return Err(self.error(format!("no tensor matches the model: {unmatched}{hint}")));
        } else if !is_allowed(&unmatched) {
            let hint = self.prefix_hint(&all, &unmatched);
            return Err(self.error(format!("it does not fit the model: {unmatched}{hint}")));
        }
        self.read(&matched)?.iter().try_for_each(|(value, parameter)| parameter.set(value))?;
        name_parameters(module);
        if !resized.is_empty() && disk::is_writable() {
            let source = self.weights.source.display();
            let names = first_few(&resized);
            _ = writeln!(std::io::stderr(), "warning: {source}: skipped for their sizes: {names}");
        }
        Ok(unmatched)
    }

    /// Pairs the module's tensors with the file's, by their names and shapes.
    fn plan<'a>(&self, all: &'a [Found]) -> Result<Plan<'a>> {
        let covers = |skip: &str, path: &str| match skip.strip_suffix('*') {
            Some(start) => path.starts_with(start),
            None => is_at(path, skip),
        };
        let paths = || all.iter().map(|found| &found.path).chain(self.weights.left.keys());
        if let Some(skip) = self.skips.iter().find(|skip| !paths().any(|path| covers(skip, path))) {
            return Err(
                self.error(format!("neither it nor the model has a tensor at {skip:?} to skip"))
            );
        }
        let is_skipped = |path: &&String| self.skips.iter().any(|skip| covers(skip, path));
        let mut skipped = BTreeSet::from_iter(paths().filter(is_skipped));
        let mut unused = BTreeSet::from_iter(self.weights.left.keys());
        let mut matched = Vec::new();
        let mut resized = Vec::new();
        for found in all {
            // PyTorch's batch norm also stores a count of batches, which is not needed here.
            if let Some(layer) = found.path.strip_suffix("running_mean") {
                unused.remove(&format!("{layer}num_batches_tracked"));
            }
            if skipped.contains(&found.path) || !self.weights.left.contains_key(&found.path) {
                continue;
            }
            unused.remove(&found.path);
            if self.skips_other_sizes && !self.fits(&found.path, found) {
                skipped.insert(&found.path);
                resized.push(&found.path);
            } else {
                matched.push(found);
            }
        }
        // A tied parameter needs only one of its paths, and is listed as missing under its first.
        let dealt_with = all.iter().filter(|found| skipped.contains(&found.path));
        let mut seen: HashSet<_> =
            dealt_with.chain(matched.iter().copied()).map(|found| found.parameter.id()).collect();
        let missing = all.iter().filter(|found| seen.insert(found.parameter.id()));
        let unmatched = Unmatched {
            missing: missing.map(|found| found.path.clone()).collect(),
            unused: unused.difference(&skipped).map(|&name| name.clone()).collect(),
            skipped: skipped.into_iter().cloned().collect(),
        };
        Ok(Plan { matched, resized, unmatched })
    }

    /// Reads the new value of each parameter and buffer.
    fn read<'a>(&self, matched: &[&'a Found]) -> Result<Vec<(Tensor, &'a Parameter)>> {
        let mut read = BTreeMap::<u64, (Tensor, &Parameter)>::new();
        for Found { path, parameter, is_buffer } in matched {
            let old = parameter.stored();
            let mut value = self.weights.fitted(path, old.shape(), old.nominal_dtype(), &[])?;
            if !is_buffer {
                // A value that a 16-bit weight cannot hold would become infinite.
                self.weights.require_finite(path, &value.dense(old.dtype())?)?;
            }
            if old.is_sharded() {
                // Each tensor is cut at once, so that no rank holds the whole model.
                value = value.copy_to(value.dtype(), value.device(), true)?;
            }
            if let Some((twin, _)) = read.get(&parameter.id())
                && twin.to_bytes()? != value.to_bytes()?
            {
                return Err(
                    self.error(format!("{path} differs from the tensor that it is tied to"))
                );
            }
            read.insert(parameter.id(), (value, parameter));
        }
        Ok(read.into_values().collect())
    }

    /// Whether there is a tensor `name` with the shape of `found`.
    fn fits(&self, name: &str, found: &Found) -> bool {
        let stored = self.weights.left.get(name);
        stored.is_some_and(|(_, info)| info.shape == found.parameter.stored().shape())
    }

    /// Suggests a change of prefix, if one would match at least half of the missing or of the unused
    /// tensors.
    fn prefix_hint(&self, all: &[Found], Unmatched { missing, unused, .. }: &Unmatched) -> String {
        let missing = HashSet::<&String>::from_iter(missing);
        let missing = Vec::from_iter(all.iter().filter(|found| missing.contains(&found.path)));
        // A few missing paths propose prefixes, each with the unused names that end most like it.
        let mut proposals = BTreeSet::new();
        for found in missing.iter().step_by(missing.len().div_ceil(8).max(1)) {
            let alike = unused.iter().filter(|name| self.fits(name, found));
            let mut pairs = Vec::from_iter(alike.filter_map(|name| prefixes(name, &found.path)));
            pairs.sort_by_key(|(from, to)| (to.len(), from.len()));
            proposals.extend(pairs.into_iter().take(4));
        }
        let count = |(from, to): (&str, &str)| {
            let old_name = |found: &Found| Some(format!("{from}{}", found.path.strip_prefix(to)?));
            let is_matched = |found: &Found| {
                old_name(found).is_some_and(|name| {
                    unused.binary_search(&name).is_ok() && self.fits(&name, found)
                })
            };
            missing.iter().filter(|found| is_matched(found)).count()
        };
        match proposals.into_iter().map(|pair| (count(pair), pair)).max() {
            Some((count, (from, to))) if 2 * count >= missing.len().min(unused.len()) => {
                let from = printable(from);
                format!(
                    "; StateDict's rename_prefix(\"{from}\", {to:?}) would match {count} of them"
                )
            }
            _ => String::new(),
        }
    }

    fn error(&self, reason: String) -> Error {
        Error::file(&self.weights.source, reason)
    }
}

/// What a load will do.
struct Plan<'a> {
    /// The module's tensors that will be set. A tied one may come under several paths.
    matched: Vec<&'a Found>,
    /// The paths that are skipped for their sizes.
    resized: Vec<&'a String>,
    unmatched: Unmatched,
}

/// Returns what is left of two paths without the parts that both end in, if there are such parts.
fn prefixes<'a>(a: &'a str, b: &'a str) -> Option<(&'a str, &'a str)> {
    let shared = a.rsplit('.').zip(b.rsplit('.')).take_while(|(a, b)| a == b);
    let len = shared.map(|(part, _)| part.len() + 1).sum::<usize>().checked_sub(1)?;
    Some((&a[..a.len() - len], &b[..b.len() - len]))
}
