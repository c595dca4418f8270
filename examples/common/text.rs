//! A text as characters, cut into windows for a language model.

use std::collections::BTreeSet;

use halfstep::models::LanguageModel;
use halfstep::{Device, Result, Tensor, no_grad};

pub const CONTEXT: usize = 64;
const BATCH: usize = 12;

pub struct Text {
    /// By id.
    pub characters: Vec<char>,
    pub tokens: Vec<i64>,
    /// Where the last tenth begins, which is kept for validation.
    split: usize,
}

impl Text {
    /// Reads a file, or takes the command's built-in text.
    pub fn read(path: Option<&str>) -> crate::common::Outcome<Self> {
        let bytes = match path {
            Some(path) => std::fs::read(path).map_err(|error| format!("{path}: {error}"))?,
            None => include_bytes!("../../assets/corpus.txt").into(),
        };
        // A byte order mark overrides UTF-8.
        let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
        let (text, name) = (text.replace("\r\n", "\n"), path.unwrap_or_default());
        let characters: Vec<char> = text.chars().collect::<BTreeSet<_>>().into_iter().collect();
        let tokens: Vec<i64> =
            text.chars().map(|c| characters.partition_point(|&x| x < c) as i64).collect();
        if malformed {
            return Err(format!("{name} is not text in {}", encoding.name()).into());
        } else if tokens.len() <= 10 * CONTEXT {
            return Err(format!("{name} needs more than {} characters", 10 * CONTEXT).into());
        }
        Ok(Self { characters, split: tokens.len() * 9 / 10, tokens })
    }

    /// The ids and the targets of the windows at `starts`.
    fn windows(&self, starts: &[usize], device: Device) -> Result<[Tensor; 2]> {
        let rows: Vec<i64> =
            starts.iter().flat_map(|&at| &self.tokens[at..=at + CONTEXT]).copied().collect();
        let rows = Tensor::from_slice(&rows, &[starts.len(), CONTEXT + 1], device)?;
        Ok([rows.narrow(1, 0, CONTEXT)?, rows.narrow(1, 1, CONTEXT)?])
    }

    /// Windows from halfstep's own random stream, so that a seed fixes them.
    pub fn batch(&self, device: Device) -> Result<[Tensor; 2]> {
        let places = Tensor::rand(&[BATCH], Device::Cpu)?.to_vec::<f64>()?;
        let start = |place: f64| (place * (self.split - CONTEXT) as f64) as usize;
        self.windows(&places.into_iter().map(start).collect::<Vec<_>>(), device)
    }

    pub fn validation_loss(&self, model: &impl LanguageModel) -> Result<f64> {
        let starts: Vec<usize> =
            (self.split..self.tokens.len() - CONTEXT).step_by(CONTEXT).collect();
        let mut total = 0.0;
        for starts in starts.chunks(BATCH) {
            let [ids, targets] = self.windows(starts, model.device())?;
            total += no_grad(|| model.loss(&ids, &targets))?.item()? * starts.len() as f64;
        }
        Ok(total / starts.len() as f64)
    }
}
