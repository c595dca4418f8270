//! Tunes DistilBERT on padded batches, to tell good reviews from bad ones. The reviews come from
//! templates, some of which negate. Those that are held out use only nouns and adjectives that tuning
//! never saw, so the model can get them right only from what it knew before.

mod common;

use std::path::Path;

use halfstep::data::Dataset;
use halfstep::nn::{
    Embedding, Layer, LayerNorm, Linear, Module, StateDict, TransformerEncoderLayer,
};
use halfstep::ops::{self, Activation, Attention};
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::text::{Tokenizer, hub};
use halfstep::{Device, Result, Tensor, eval_mode, no_grad};

pub const MODEL: &str = "distilbert/distilbert-base-uncased";
const WIDTH: usize = 768;
const STEPS: usize = 60;

/// Parts of the published names, and what they are called here.
const RENAMES: [(&str, &str); 8] = [
    ("distilbert.embeddings.", ""),
    ("distilbert.transformer.layer", "layers"),
    ("LayerNorm", "norm"),
    ("attention.out_lin", "self_attn.out_proj"),
    ("sa_layer_norm", "norm1"),
    ("output_layer_norm", "norm2"),
    ("ffn.lin1", "linear1"),
    ("ffn.lin2", "linear2"),
];

pub struct Classifier {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    norm: LayerNorm,
    layers: Vec<TransformerEncoderLayer>,
    pre_classifier: Linear,
    classifier: Linear,
}
halfstep::impl_module!(Classifier {
    word_embeddings,
    position_embeddings,
    norm,
    layers,
    pre_classifier,
    classifier
});

impl Classifier {
    pub fn pretrained(folder: &Path, device: Device) -> Result<Self> {
        let layer = |_| {
            let layer = TransformerEncoderLayer::new(WIDTH, 12, 4 * WIDTH, device)?;
            Ok(layer.activation(Activation::Gelu).epsilon(1e-12))
        };
        let mut model = Self {
            word_embeddings: Embedding::new(30522, WIDTH, device)?,
            position_embeddings: Embedding::new(512, WIDTH, device)?,
            norm: LayerNorm::new(WIDTH, device)?,
            layers: (0..6).map(layer).collect::<Result<_>>()?,
            pre_classifier: Linear::new(WIDTH, WIDTH, device)?,
            classifier: Linear::new(WIDTH, 2, device)?,
        };
        model.norm.epsilon = 1e-12;
        let rename =
            |name: &str| RENAMES.iter().fold(name.into(), |x: String, (a, b)| x.replace(a, b));
        let mut weights = StateDict::open(folder.join("model.safetensors"))?.rename(rename)?;
        // The file has three projections where the layer has one.
        for i in 0..6 {
            for kind in ["weight", "bias"] {
                let part = |x| weights.get(&format!("layers.{i}.attention.{x}_lin.{kind}"));
                let joined = ops::cat(&[part("q")?, part("k")?, part("v")?], 0)?;
                weights.insert(&format!("layers.{i}.self_attn.in_proj_{kind}"), &joined)?;
            }
        }
        println!("new: {:?}", weights.load_some(&model)?.missing);
        Ok(model)
    }

    pub fn forward(&self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let positions = self.position_embeddings.weight.value().narrow(0, 0, ids.shape()[1])?;
        let x = (self.word_embeddings.forward(ids)? + positions)?;
        let mut x = self.norm.forward(&x)?.dropout(0.1)?;
        for layer in &self.layers {
            x = layer.forward_with(&x, &Attention::new().key_padding(mask))?;
        }
        let pooled = self.pre_classifier.forward(&x.select(1, 0)?)?.relu()?;
        self.classifier.forward(&pooled.dropout(0.2)?)
    }
}

/// Each template takes a noun and an adjective, and has 1 if it negates the adjective.
const TEMPLATES: [(&str, i64); 4] = [
    ("The NOUN was WORD.", 0),
    ("We all thought that the NOUN was really WORD.", 0),
    ("The NOUN was not WORD.", 1),
    ("To be honest, the NOUN was not WORD at all.", 1),
];
/// The nouns, the bad adjectives and the good ones.
const TRAINING: [&str; 3] = [
    "film meal hotel book concert service",
    "bad awful boring poor terrible dull unpleasant weak disappointing ugly",
    "good great fun lovely excellent pleasant amazing nice impressive beautiful",
];
const HELD_OUT: [&str; 3] = [
    "play trip lecture",
    "dreadful horrible tedious lousy miserable",
    "wonderful superb enjoyable fantastic delightful",
];

fn reviews(words: [&str; 3], tokenizer: &Tokenizer, device: Device) -> Result<Dataset<3>> {
    let mut texts = Vec::new();
    let mut labels = Vec::new();
    for (template, negates) in TEMPLATES {
        for noun in words[0].split(' ') {
            for (is_good, adjectives) in [(0, words[1]), (1, words[2])] {
                for adjective in adjectives.split(' ') {
                    texts.push(template.replace("NOUN", noun).replace("WORD", adjective));
                    labels.push(is_good ^ negates);
                }
            }
        }
    }
    let [ids, mask] = tokenizer.encode_batch(&texts, 512, device)?;
    Dataset::new([ids, mask, Tensor::from_slice(&labels, &[labels.len()], device)?])
}

fn main() -> common::Outcome {
    let common::Flags { precision, device, .. } = common::flags()?;
    let folder = hub::fetch(MODEL, |_| ())?;
    let tokenizer = Tokenizer::open(&folder)?;
    let training = reviews(TRAINING, &tokenizer, device)?;
    let [ids, mask, labels] = reviews(HELD_OUT, &tokenizer, device)?.tensors()?;
    halfstep::seed(1);
    let model = Classifier::pretrained(&folder, device)?;
    model.freeze("word_embeddings")?;
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-4))
        .schedule(Schedule::cosine(STEPS as u64).warmup(6))
        .clip_norm(1.0)
        .precision(precision);

    let batches = (0..).flat_map(|epoch| training.shuffled(epoch).batches(16));
    for (step, batch) in (1..=STEPS).zip(batches) {
        let [ids, mask, labels] = batch?;
        let loss =
            optimizer.autocast(|| ops::cross_entropy(&model.forward(&ids, &mask)?, &labels))?;
        optimizer.backward(&loss)?;
        optimizer.step()?;
        if step % 10 == 0 {
            println!("step {step}: loss {:.4}", loss.item()?);
        }
    }

    let logits = optimizer.autocast(|| eval_mode(|| no_grad(|| model.forward(&ids, &mask))))?;
    let accuracy = 100.0 * logits.argmax(1)?.eq(labels)?.mean(..)?.item()?;
    println!("{precision} on {device}, accuracy on unseen words: {accuracy:.2}%");
    Ok(())
}
