//! Where a model's parameters come from: fresh values, or a folder. A model is built one way for
//! both, so nothing is ever drawn at random in place of a missing weight.

use crate::nn::weights::Weights;
use crate::nn::{Embedding, Init, Linear};
use crate::{DType, Device, Error, Parameter, Result};

const HEAD: &str = "lm_head";

pub(super) struct Builder {
    weights: Option<Weights>,
    device: Device,
}

impl Builder {
    pub fn fresh(device: Device) -> Self {
        Self { weights: None, device }
    }

    pub fn loading(weights: Weights, device: Device) -> Self {
        Self { weights: Some(weights), device }
    }

    pub fn parameter(
        &mut self,
        path: &str,
        name: &str,
        shape: &[usize],
        init: Init,
    ) -> Result<Parameter> {
        match &mut self.weights {
            Some(weights) => Parameter::new(
                &weights.take(&format!("{path}.{name}"), shape, DType::F32)?.moved(self.device)?,
            ),
            None => init.parameter(shape, self.device),
        }
    }

    /// The token embedding at `path`, and the output head. A tied table may be stored under either
    /// of its names, or under both.
    pub fn tables(
        &mut self,
        path: &str,
        shape: [usize; 2],
        tied: bool,
    ) -> Result<(Embedding, Linear)> {
        let stored = |path| {
            self.weights
                .as_ref()
                .is_some_and(|all| all.left.contains_key(&format!("{path}.weight")))
        };
        let paths = match (tied, stored(path), stored(HEAD)) {
            (true, false, true) => vec![HEAD],
            (true, _, false) => vec![path],
            _ => vec![path, HEAD],
        };
        let tables =
            paths.iter().map(|path| self.parameter(path, "weight", &shape, Init::Normal(0.02)));
        let tables = tables.collect::<Result<Vec<_>>>()?;
        if let (true, [tokens, head], Some(weights)) = (tied, &tables[..], &self.weights)
            && tokens.value().ne(head.value())?.max(..)?.item()? != 0.0
        {
            return Err(Error::file(
                &weights.source,
                format!("tie_word_embeddings is true, but {path} and {HEAD} differ"),
            ));
        }
        Ok((
            Embedding { weight: tables[0].clone() },
            Linear { weight: tables[usize::from(!tied)].clone(), bias: None },
        ))
    }

    /// Fails if a stored tensor was not used.
    pub fn finish(self) -> Result<()> {
        let Some(Weights { source, left, .. }) = &self.weights else { return Ok(()) };
        match left.keys().next() {
            Some(name) => {
                Err(Error::file(source, format!("config.json has no place for the tensor {name}")))
            }
            None => Ok(()),
        }
    }
}
