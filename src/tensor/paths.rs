//! The paths of parameters in their models, by which errors name a weight.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::Tensor;
use super::weight::Weight;
use crate::Error;

/// The path of each live parameter that has one, by its id.
static PATHS: Mutex<BTreeMap<u64, String>> = Mutex::new(BTreeMap::new());

/// Notes that the parameter with this id was met at `path`. A path with fewer parts than the known one
/// is only that of a module inside the model, and is ignored.
pub(crate) fn remember(id: u64, path: &str) {
    let parts = |path: &str| path.split_terminator('.').count();
    let mut paths = PATHS.lock();
    let known = paths.get(&id).map_or("", String::as_str);
    if known != path && parts(path) >= parts(known) {
        paths.insert(id, path.into());
    }
}

impl Tensor {
    /// The path of the parameter whose value this is, if that is known.
    pub(crate) fn path(&self) -> Option<String> {
        PATHS.lock().get(&self.owner()?).cloned()
    }

    /// Adds this weight's path to the `error` of an op that read it, unless the error has it already.
    /// A message that shows the weight itself needs no such call.
    pub(crate) fn blame(&self, mut error: Error) -> Error {
        if let (Error::Op { reason, .. }, Some(path)) = (&mut error, self.path()) {
            let module = path.rsplit_once('.').map_or(&*path, |(module, _)| module);
            if !reason.contains(&format!("({module}")) {
                reason.push_str(&format!(" ({path})"));
            }
        }
        error
    }
}

impl Drop for Weight {
    fn drop(&mut self) {
        if let Some(id) = self.tensor.owner() {
            PATHS.lock().remove(&id);
        }
    }
}
