//! Telling an output head from the embedding whose weights it shares.
//!
//! A module is known by its parameters, so the ops of both have the embedding's path. A finding that
//! gave only that path would send its reader to the wrong end of the model.

use std::collections::HashSet;

use crate::tensor::Context;
use crate::tensor::observer::OpForward;

/// Follows a forward pass, and notes the ops of a tied head. The head begins where an embedding's
/// table meets an activation, and it ends at the next op that reads a parameter.
#[derive(Default)]
pub struct TiedHead {
    /// The modules in which ids have been looked up.
    embeddings: HashSet<Option<u64>>,
    is_running: bool,
    /// The module and the name of each op of the head.
    pub ops: HashSet<(Option<u64>, &'static str)>,
}

impl TiedHead {
    pub fn follow(&mut self, op: &OpForward) {
        let module = Context::read(|context| context.module);
        if op.inputs.iter().any(|x| x.owner().is_some()) {
            let mut others = op.inputs.iter().filter(|x| x.owner().is_none());
            self.is_running = others.clone().any(|x| x.dtype().is_float());
            // A lookup reads its table and integer ids, and nothing else.
            if !self.is_running && others.next().is_some() {
                self.embeddings.insert(module);
            }
        }
        self.is_running &= self.embeddings.contains(&module);
        if self.is_running {
            self.ops.insert((module, op.name));
        }
    }
}
