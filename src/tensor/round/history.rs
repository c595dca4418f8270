//! The amax of past steps, from which delayed scaling takes its scales.

use std::collections::HashMap;

use crate::{Device, Precision, Result, Tensor};

/// The amax of the X, the W and the G of each matrix, in the latest steps. Kernels write it in place
/// on its device, so a CUDA graph can hold a step that uses it.
pub(crate) struct AmaxHistory {
    /// The place of each matrix, by the id of its parameter.
    pub places: HashMap<u64, usize>,
    /// This tensor is `[1 + steps, matrices, 3]`. Its first row has the amax from which this step's
    /// scales come. The second has what this step has seen so far, and earlier steps follow.
    pub state: Tensor,
}

/// One tensor's entries in an [`AmaxHistory`].
#[derive(Clone)]
pub(crate) struct Delayed {
    /// The amax from which the scale comes. It does not change during a step.
    pub past: Tensor,
    /// The largest amax of this step. It is `None` in a pass that must leave no trace.
    pub seen: Option<Tensor>,
}

impl AmaxHistory {
    /// Makes a history for the parameters with these ids, in which every scale is 1.
    pub fn new(ids: impl Iterator<Item = u64>, recipe: Precision, device: Device) -> Result<Self> {
        let places = HashMap::from_iter(ids.zip(0..));
        let shape = [1 + recipe.amax_history, places.len(), 3];
        let mut values = recipe.roundings().map(|x| x.format.max()).repeat(places.len());
        values.resize(shape.iter().product(), 0.0);
        let state = Tensor::from_slice(&values, &shape, device)?;
        Ok(Self { places, state })
    }

    /// The entries of a module's X, W or G, for which `factor` is 0, 1 or 2.
    pub fn entries(&self, module: u64, factor: usize, records: bool) -> Option<Delayed> {
        let place = *self.places.get(&module)?;
        let entry = |row| {
            self.state
                .view(self.state.layout.narrow(0, row, 1).narrow(1, place, 1).narrow(2, factor, 1))
        };
        Some(Delayed { past: entry(0), seen: records.then(|| entry(1)) })
    }
}
