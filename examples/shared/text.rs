//! A text as characters, cut into windows for a language model.

use halfstep::models::LanguageModel;
use halfstep::text::{Corpus, Reader};
use halfstep::{Device, Result, Tensor, no_grad};

pub const CONTEXT: usize = 64;

pub struct Text {
    pub corpus: Corpus,
    /// The number of windows in a batch.
    pub batch_size: usize,
    /// Validation reads one window in this many.
    pub validation_stride: usize,
    /// The index at which the last tenth begins. That tenth is kept for validation.
    split: usize,
}

impl Text {
    /// Reads a file, or takes the command's built-in text.
    pub fn read(path: Option<&str>) -> crate::common::Outcome<Self> {
        let built_in = include_str!("../../assets/corpus.txt");
        let corpus = match path {
            Some(path) => Reader::default().read(&[path], |_| ())?,
            None => Reader::default().read_str("the built-in text", built_in)?,
        };
        if corpus.tokens() <= 10 * CONTEXT {
            return Err(format!("{} needs more than {} tokens", corpus.name, 10 * CONTEXT).into());
        }
        Ok(Self { batch_size: 12, validation_stride: 1, split: corpus.tokens() * 9 / 10, corpus })
    }

    /// Draws the ids and targets of a batch from halfstep's own random stream, so a seed fixes them.
    pub fn batch(&self, device: Device) -> Result<[Tensor; 2]> {
        let places = Tensor::rand(&[self.batch_size], Device::Cpu)?.to_vec::<f64>()?;
        let start = |place: f64| (place * (self.split - CONTEXT) as f64) as usize;
        self.corpus.windows(&Vec::from_iter(places.into_iter().map(start)), CONTEXT, device)
    }

    /// Computes the mean loss over the whole windows in the last tenth.
    pub fn validation_loss(&self, model: &impl LanguageModel) -> Result<f64> {
        let starts: Vec<usize> = (self.split..self.corpus.tokens() - CONTEXT)
            .step_by(CONTEXT * self.validation_stride)
            .collect();
        let mut total = 0.0;
        for starts in starts.chunks(self.batch_size) {
            let [ids, targets] = self.corpus.windows(starts, CONTEXT, model.device())?;
            total += no_grad(|| model.loss(&ids, &targets))?.item()? * starts.len() as f64;
        }
        Ok(total / starts.len() as f64)
    }
}
