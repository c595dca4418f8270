//! The experts' weights, which a model holds as stacks and a Hugging Face folder has one by one.
//!
//! The stack `mlp.experts.up_proj.weight` is `[experts, outputs, inputs]`, and a folder calls its
//! matrices `mlp.experts.N.up_proj.weight`. Checkpoints and packed folders store the stack as it is.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use crate::nn::weights::{Weights, Window};
use crate::nn::writing::Lazy;
use crate::tensor::{Context, map};
use crate::{DType, Device, Result, Tensor};

const EXPERTS: &str = ".experts.";

/// Turns the name of a stack, or the path of its layer, into that of one expert.
pub fn expert_name(stack: &str, expert: usize) -> String {
    stack.replacen(EXPERTS, &format!("{EXPERTS}{expert}."), 1)
}

/// Undoes [`expert_name`], and leaves any other name as it is.
#[cfg(feature = "text")]
pub fn stack_name(name: &str) -> String {
    let parts = name.split_once(EXPERTS).and_then(|(parent, x)| Some((parent, x.split_once('.')?)));
    match parts {
        Some((parent, (expert, own))) if expert.parse::<usize>().is_ok() => {
            format!("{parent}{EXPERTS}{own}")
        }
        _ => name.into(),
    }
}

/// How a folder stores a tensor.
enum Stored {
    AsItIs,
    /// The tensor is a stack, and each matrix has a name of its own.
    Apart(Vec<String>),
    /// The tensor is a stack inside the one with this name, as `transformers` 5 holds it. That one
    /// has so many `parts` along its rows, of which this is number `part`.
    Fused {
        name: String,
        part: usize,
        parts: usize,
    },
}

impl Stored {
    fn of(weights: &Weights, name: &str, shape: &[usize]) -> Self {
        let has = |name: &str| weights.shape(name).is_some();
        let Some((parent, own)) =
            name.split_once(EXPERTS).filter(|_| shape.len() == 3 && !has(name))
        else {
            return Self::AsItIs;
        };
        let fused = match own {
            "gate_proj.weight" => Some(("gate_up_proj", 0, 2)),
            "up_proj.weight" => Some(("gate_up_proj", 1, 2)),
            "down_proj.weight" => Some(("down_proj", 0, 1)),
            _ => None,
        };
        match fused.map(|(own, part, parts)| (format!("{parent}{EXPERTS}{own}"), part, parts)) {
            Some((name, part, parts)) if has(&name) => Self::Fused { name, part, parts },
            _ => Self::Apart((0..shape[0]).map(|expert| expert_name(name, expert)).collect()),
        }
    }
}

/// Reads the tensor at `path` to the CPU as [`Weights::fitted`] does, in whichever way it is stored.
/// With `rows`, it reads only that range of the first axis.
pub fn read(
    weights: &Weights,
    path: &str,
    shape: &[usize],
    dtype: DType,
    rows: Option<Range<usize>>,
) -> Result<Tensor> {
    let read = |name: &str, shape: &[usize], window: &Window| {
        weights.fitted(weights.key(name), shape, dtype, window)
    };
    let experts = || rows.clone().unwrap_or(0..shape[0]);
    Context::internal().enter(|| match Stored::of(weights, path, shape) {
        Stored::AsItIs => read(path, shape, rows.as_slice()),
        Stored::Apart(names) => {
            // A config with wrong sizes fails here, before the stack is allocated.
            let fits = |name: &String| weights.require_fit(weights.key(name), &shape[1..], dtype);
            names.iter().try_for_each(fits)?;
            let stack = Tensor::empty(&[experts().len(), shape[1], shape[2]], dtype, Device::Cpu)?;
            for (index, name) in names[experts()].iter().enumerate() {
                map::copy(&read(name, &shape[1..], &[])?, &stack.select(0, index)?)?;
            }
            Ok(stack)
        }
        Stored::Fused { name, part, parts } => {
            let window = [experts(), part * shape[1]..(part + 1) * shape[1]];
            read(&name, &[shape[0], parts * shape[1], shape[2]], &window)
        }
    })
}

/// [Reads](read) the tensor at `path`, whose values must be finite, and counts all of it as used.
pub fn take(
    weights: &mut Weights,
    path: &str,
    shape: &[usize],
    dtype: DType,
    rows: Option<Range<usize>>,
) -> Result<Tensor> {
    let tensor = read(weights, path, shape, dtype, rows)?;
    weights.require_finite(weights.key(path), &tensor)?;
    let used = match Stored::of(weights, path, shape) {
        Stored::AsItIs => vec![path.into()],
        Stored::Apart(names) => names,
        Stored::Fused { name, part, parts } => Vec::from_iter((part + 1 == parts).then_some(name)),
    };
    for name in &used {
        weights.left.remove(weights.key(name));
    }
    Ok(tensor)
}

/// Splits `tensor` into a tensor for each expert if it is a stack. The stack is computed when the first
/// of those is written, and freed after the last.
pub fn split(tensor: Lazy) -> Vec<Lazy> {
    let Lazy { name, dtype, shape, value } = tensor;
    let [experts, rows, columns] = shape[..] else {
        return vec![Lazy { name, dtype, shape, value }];
    };
    // The cell has the stack, and the number of its matrices that are yet to be written.
    let shared = Rc::new((value, RefCell::new(None)));
    let matrix = |expert| {
        let shared = shared.clone();
        let value = Box::new(move || {
            let (compute, cell) = &*shared;
            let (stack, left) = cell.take().map_or_else(|| compute().map(|x| (x, experts)), Ok)?;
            cell.replace((left > 1).then(|| (stack.clone(), left - 1)));
            stack.reshaped(&[experts, rows, columns])?.select(0, expert)?.dense(dtype)
        });
        Lazy { name: expert_name(&name, expert), dtype, shape: vec![rows, columns], value }
    };
    (0..experts).map(matrix).collect()
}
