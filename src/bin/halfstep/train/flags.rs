//! The settings of `train`, from its flags and its TOML file.

use std::collections::{BTreeSet, HashSet};

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, CommandFactory, Parser, ValueEnum};
use halfstep::text::{Columns, Reader, read_to_string};
use halfstep::{DType, LossScale, Precision};
use serde::{Serialize, Serializer};
use toml::Value;

use crate::{hardware, prompts};

const MAX_TOML_MIB: u32 = 16;
pub const STEPS: u32 = 2000;
/// The flags that take a list of files. Each may repeat, and a shell's pattern may follow it.
pub const FILE_LISTS: [&str; 2] = ["data", "val-data"];

#[derive(Clone, Parser, Serialize)]
#[command(args_override_self = true, allow_negative_numbers = true)]
// A flag that names no heading of its own goes under this one.
#[command(next_help_heading = "Training", mut_args = switch)]
pub struct Flags {
    /// A TOML file whose keys are these flags' names. A flag overrides its key
    #[arg(value_name = "RUN.toml", help_heading = None)]
    #[serde(skip)]
    file: Option<PathBuf>,

    /// The family of a model to train from scratch [default: gpt2]
    #[arg(long, ignore_case = true, help_heading = "Model")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arch: Option<Arch>,
    /// The size of a model to train from scratch [default: tiny]
    #[arg(long, ignore_case = true, help_heading = "Model")]
    pub model: Option<Preset>,
    /// Blocks, in place of the preset's
    #[arg(long, value_parser = size, help_heading = "Model")]
    pub layers: Option<usize>,
    /// Attention heads, in place of the preset's
    #[arg(long, value_parser = size, help_heading = "Model")]
    pub heads: Option<usize>,
    /// The width, in place of the preset's
    #[arg(long, value_parser = size, help_heading = "Model")]
    pub width: Option<usize>,
    /// Normalize each head's queries and keys in a GPT-2, which bounds the attention logits
    #[arg(long, help_heading = "Model")]
    pub qk_layernorm: bool,
    /// The tokenizer of a model from scratch: a folder, a tokenizer.json, or a name on the hub [default: the data's characters]
    #[arg(long, value_name = "DIR|FILE|HUB_ID", help_heading = "Model")]
    #[serde(serialize_with = "path", skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<PathBuf>,
    /// Start from a published or a trained model: a Hugging Face folder, an adapter, a run, one of its checkpoints, or a name on the hub
    #[arg(long, value_name = "DIR|HUB_ID", help_heading = "Model")]
    #[serde(serialize_with = "path")]
    pub from: Option<PathBuf>,
    /// Freeze the model of --from, and train adapters of this rank on its blocks' linear layers
    #[arg(long, value_name = "RANK", value_parser = size, help_heading = "Model")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lora: Option<usize>,
    /// Scale each adapter's update by this over the rank [default: 32 on records with prompts or turns, and otherwise the rank]
    #[arg(long, value_name = "ALPHA", value_parser = positive, help_heading = "Model")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lora_alpha: Option<f64>,
    /// The layers that get adapters, by the ends of their paths, as in q_proj,v_proj [default: all linear layers of the blocks]
    #[arg(long, value_name = "NAME,…", value_parser = names, help_heading = "Model")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lora_targets: Option<BTreeSet<String>>,
    /// The dropout rate [default: 0, or with --from the model's own rates]
    #[arg(long, value_parser = share, help_heading = "Model")]
    pub dropout: Option<f64>,

    /// Text, records in JSON, CSV or Parquet, or tokens in .bin or .npy. Several files, or a folder's, are read in order [default: a built-in text]
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    #[serde(serialize_with = "paths")]
    pub data: Vec<PathBuf>,
    /// Data to validate on, in place of --val-fraction. It may repeat
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    #[serde(serialize_with = "paths", skip_serializing_if = "Vec::is_empty")]
    pub val_data: Vec<PathBuf>,
    /// The share at the end that is kept for validation; 0 for none [default: 0.1]
    #[arg(long, value_parser = share, help_heading = "Data")]
    pub val_fraction: Option<f64>,
    /// The most held-out tokens that the last validation reads [default: 131072, or a tenth of the tokens trained if that is more]
    #[arg(long, value_name = "N|all", value_parser = count_or_all, help_heading = "Data")]
    #[serde(serialize_with = "limit")]
    pub val_tokens: Option<usize>,
    /// The columns that hold a record's parts, as in prompt=question,completion=answer or text=body
    #[arg(long, value_name = "PART=COLUMN,…", help_heading = "Data")]
    #[serde(serialize_with = "name", skip_serializing_if = "Option::is_none")]
    pub columns: Option<Columns>,
    /// Where each row starts
    #[arg(long, default_value = "random", ignore_case = true, help_heading = "Data")]
    pub order: Order,
    /// Rows per micro-batch, on each rank [default: the preset's, or 4 with --from]
    #[arg(long, value_parser = size, help_heading = "Data")]
    pub batch: Option<usize>,
    /// Tokens per row [default: the preset's, or with --from the model's up to 256, or up to 1024 on records with prompts or turns]
    #[arg(long, value_parser = size, help_heading = "Data")]
    pub context: Option<usize>,
    /// Micro-batches per step
    #[arg(long, default_value_t = 1, value_parser = size, help_heading = "Data")]
    pub accumulate: usize,

    /// The recipe: fp32, tf32, bf16, fp16, fp16-unscaled, fp16-pure, bf16-pure, bf16-stochastic,
    /// bf16-kahan, fp8, fp8-tensor, fp8-delayed, fp8-row, fp8-block, mxfp8, mxfp6, mxfp4, nvfp4, int8,
    /// bitnet, eXmY or fixedB.F. Changes may follow, as in bf16+moments=8bit [default: bf16, or fp16
    /// on a GPU without it]
    #[arg(long)]
    #[serde(serialize_with = "name")]
    pub precision: Option<Precision>,
    /// dynamic, or a positive number [default: dynamic for fp16 and fp16-pure, and otherwise 1]
    #[arg(long)]
    #[serde(serialize_with = "scale")]
    pub loss_scale: Option<LossScale>,
    /// Keep the modules whose path contains this in FP32. It may repeat
    #[arg(long, value_name = "PATH", value_delimiter = ',')]
    pub keep_fp32: Vec<String>,
    /// Add this multiple of log²Z to the training loss, to keep the logits near 0
    #[arg(long, default_value_t = 0.0, value_parser = share)]
    pub z_loss: f64,
    /// Steps, skipped ones included [default: 2000, or with --from on records three epochs, and more for adapters on few records]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pub steps: Option<u32>,
    /// Passes over the training data, in place of --steps
    #[arg(long, value_name = "N", value_parser = positive)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epochs: Option<f64>,
    /// The update rule. Muon takes the blocks' matrices, and leaves the other parameters to AdamW
    #[arg(long, default_value = "adamw", ignore_case = true)]
    #[serde(skip_serializing_if = "UpdateRule::is_default")]
    pub optimizer: UpdateRule,
    /// The full learning rate [default: 1e-3, or 5e-5 with --from and without --lora, or 2e-3 for a small model's adapters on few records]
    #[arg(long, value_parser = positive)]
    pub lr: Option<f64>,
    /// What the rate does after the warm-up. The cosine falls to a tenth
    #[arg(long, default_value = "cosine", ignore_case = true)]
    pub schedule: Curve,
    /// Updates over which the rate rises [default: a twentieth of the steps]
    #[arg(long)]
    pub warmup: Option<u32>,
    /// AdamW's decay of the first and second moments
    #[arg(long, value_name = "A,B", default_value = "0.9,0.99", value_parser = betas)]
    pub betas: (f64, f64),
    /// Muon's decay of its momentum. A short run gains from a lower one [default: 0.95]
    #[arg(long, value_parser = share)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub momentum: Option<f64>,
    /// The decay of parameters with two or more axes
    #[arg(long, default_value_t = 0.1, value_parser = not_negative)]
    pub weight_decay: f64,
    /// The most that the gradient's norm may be; 0 for no limit
    #[arg(long, default_value_t = 1.0, value_parser = not_negative)]
    pub clip: f64,
    /// The seed of the weights, the batches and dropout
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Which blocks recompute their activations in the backward pass, to save memory
    #[arg(long, default_value = "none", ignore_case = true, help_heading = "Memory")]
    pub recompute: Recompute,
    /// Keep the optimizer's state and the saved activations in the host's memory. It needs a GPU
    #[arg(long, help_heading = "Memory")]
    pub offload: bool,
    /// Cap the device's memory, as in 2GiB or 500MB, and recompute or offload as little as fits
    #[arg(long, value_name = "SIZE", value_parser = bytes, help_heading = "Memory")]
    pub memory: Option<usize>,

    /// Keep and update on each rank only its part of the optimizer's state and of the summed gradients
    #[arg(long, help_heading = "Ranks")]
    pub shard: bool,
    /// As --shard, and each rank holds only its part of the weights, which are gathered as they are used
    #[arg(long, help_heading = "Ranks")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shard_weights: bool,
    /// The format in which gradients go between ranks
    #[arg(long, default_value = "fp32", ignore_case = true, help_heading = "Ranks")]
    pub reduce_dtype: ReduceDtype,

    /// Steps between validations; 0 for only at the end [default: a tenth of the steps]
    #[arg(long, help_heading = "Output")]
    pub eval_every: Option<u32>,
    /// Save the weights of the step with the lowest validation loss, in place of the last step's
    #[arg(long, help_heading = "Output")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_best: bool,
    /// The format of the weights in model/ [default: fp32]
    #[arg(long, ignore_case = true, help_heading = "Output")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub save_dtype: Option<SaveDtype>,
    /// Steps between checkpoints; 0 for only at the end [default: every ten minutes]
    #[arg(long, value_name = "N", help_heading = "Output")]
    pub checkpoint_every: Option<u32>,
    /// Go on from the newest whole checkpoint in --out, or start if there is none
    #[arg(long, help_heading = "Output")]
    pub resume: bool,
    /// Record what rounding does to each tensor at steps 1, N + 1, …; 0 for never
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Output")]
    pub watch: u64,
    /// Also write event files for TensorBoard
    #[arg(long, help_heading = "Output")]
    pub tensorboard: bool,
    /// Tokens of text to generate at the end, in answer to a held-out prompt if the data has prompts [default: 200, or 40 past 10 million parameters]
    #[arg(long, help_heading = "Output")]
    pub sample: Option<u16>,
    /// The run's folder, which must not hold an earlier run [default: a new one under runs/]
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    #[serde(skip)]
    pub out: Option<PathBuf>,

    #[command(flatten)]
    #[serde(flatten)]
    pub prompts: prompts::Flags,

    #[command(flatten)]
    #[serde(skip)]
    pub hardware: hardware::Flags,

    /// How the data is read. [`Plan`](super::Plan) adds the tokenizer.
    #[arg(skip)]
    #[serde(skip)]
    pub reader: Reader,
    /// Whether this run is part of a sweep. Its folder has then been checked, and it needs no
    /// checkpoint at its end.
    #[arg(skip)]
    #[serde(skip)]
    pub is_trial: bool,
    /// Whether the run, or its sweep, began to tune a model under the second version of the defaults.
    #[arg(skip)]
    #[serde(skip)]
    pub has_old_tuning: bool,
}

/// Defines an enum whose variants, in lower case, are the values of a flag and of its JSON key.
macro_rules! choice {
    ($name:ident $variants:tt) => {
        #[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
        #[serde(rename_all = "lowercase")]
        pub enum $name $variants
    };
}

choice!(Arch { Gpt2, Llama, Qwen3 });
choice!(Preset { Tiny, Small, Gpt2 });
choice!(Order { Random, Sequential });
choice!(UpdateRule { Adamw, Muon });
choice!(Curve { Cosine, Constant });
choice!(Recompute { None, All });
choice!(ReduceDtype { Fp32, Bf16 });
choice!(SaveDtype { Fp32, Bf16, Fp16 });

impl UpdateRule {
    /// Whether this is the rule of the runs that were stored before there was a choice.
    fn is_default(&self) -> bool {
        *self == Self::Adamw
    }
}

impl ReduceDtype {
    pub fn dtype(self) -> DType {
        if self == Self::Bf16 { DType::BF16 } else { DType::F32 }
    }
}

/// Lets a switch take `=true` or `=false`, so that a file's key or a sweep can also turn it off.
fn switch(flag: Arg) -> Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag;
    }
    let takes_value = flag.action(ArgAction::Set).value_parser(BoolishValueParser::new());
    let optional = takes_value.num_args(0..=1).require_equals(true).value_name("BOOL");
    optional
        .default_value("false")
        .default_missing_value("true")
        .hide_default_value(true)
        .hide_possible_values(true)
}

/// Leaves some of `train`'s flags out of another subcommand's help.
pub fn hiding(ids: &[&str]) -> impl Fn(Arg) -> Arg {
    |flag| if ids.contains(&flag.get_id().as_str()) { flag.hide(true) } else { flag }
}

/// Extracts what clap found wrong, without its advice on usage.
pub fn cause(error: clap::Error) -> anyhow::Error {
    let message = error.to_string();
    anyhow!("{}", message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
}

pub fn size(word: &str) -> Result<usize> {
    let size = word.trim().parse().ok().filter(|size| (1..=1 << 24).contains(size));
    size.context("expected a whole number from 1 to 16777216")
}

fn count_or_all(word: &str) -> Result<usize> {
    let all = word.trim().eq_ignore_ascii_case("all").then_some(usize::MAX);
    let count = word.trim().parse().ok().filter(|&count| count > 0);
    all.or(count).context("expected a whole number above 0, or all")
}

fn bytes(word: &str) -> Result<usize> {
    let size =
        word.trim().parse().ok().and_then(|bytesize::ByteSize(bytes)| usize::try_from(bytes).ok());
    size.filter(|&bytes| bytes > 0).context("expected a size above 0, such as 2GiB or 500MB")
}

fn number(word: &str, allowed: fn(f64) -> bool) -> Option<f64> {
    word.trim().parse().ok().filter(|&x: &f64| x.is_finite() && allowed(x))
}

pub fn positive(word: &str) -> Result<f64> {
    number(word, |x| x > 0.0).context("expected a finite number above 0")
}

pub fn not_negative(word: &str) -> Result<f64> {
    number(word, |x| x >= 0.0).context("expected a finite number, 0 or more")
}

fn share(word: &str) -> Result<f64> {
    number(word, |x| (0.0..1.0).contains(&x))
        .context("expected a number that is at least 0 and below 1")
}

/// Parses a list of layers' names. A sweep's `--set` has to part them with colons.
fn names(words: &str) -> Result<BTreeSet<String>> {
    let names = BTreeSet::from_iter(words.split([',', ':']).map(|name| name.trim().to_owned()));
    ensure!(!names.contains(""), "expected names with commas between them, such as q_proj,v_proj");
    Ok(names)
}

fn betas(words: &str) -> Result<(f64, f64)> {
    let (first, second) =
        words.split_once([',', ':']).context("expected two numbers, such as 0.9,0.99")?;
    Ok((share(first)?, share(second)?))
}

fn name<S: Serializer>(value: &Option<impl ToString>, to: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(ToString::to_string).serialize(to)
}

fn path<S: Serializer>(path: &Option<PathBuf>, to: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(to)
}

/// Serializes one path as a string, and several as a list.
fn paths<S: Serializer>(paths: &[PathBuf], to: S) -> Result<S::Ok, S::Error> {
    match paths {
        [] | [_] => path(&paths.first().cloned(), to),
        _ => to.collect_seq(paths.iter().map(|path| path.to_string_lossy())),
    }
}

fn limit<S: Serializer>(limit: &Option<usize>, to: S) -> Result<S::Ok, S::Error> {
    if *limit == Some(usize::MAX) { "all".serialize(to) } else { limit.serialize(to) }
}

fn scale<S: Serializer>(scale: &Option<LossScale>, to: S) -> Result<S::Ok, S::Error> {
    match scale {
        Some(LossScale::Static(factor)) => factor.serialize(to),
        other => other.map(|_| "dynamic").serialize(to),
    }
}

impl Flags {
    /// Returns the precision. Until the device is known, the default is taken to be BF16.
    pub fn precision(&self) -> Precision {
        self.precision.unwrap_or(Precision::BF16)
    }

    /// Returns the number of steps. Until the data is known, the default is the one for plain text.
    pub fn steps(&self) -> u32 {
        self.steps.unwrap_or(STEPS)
    }

    /// Returns the dtype of the weights in `model/`.
    pub fn save_dtype(&self) -> DType {
        match self.save_dtype {
            Some(SaveDtype::Bf16) => DType::BF16,
            Some(SaveDtype::Fp16) => DType::F16,
            Some(SaveDtype::Fp32) | None => DType::F32,
        }
    }

    /// Whether some settings come from a TOML file.
    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    /// Whether a path that follows a data file is the TOML file of settings, and not more data.
    pub fn is_file(path: &Path) -> bool {
        let is_table = |text: String| text.parse().is_ok_and(|x: toml::Table| !x.is_empty());
        // A pipe cannot be read twice to find out. It is taken for settings, since no pattern gives
        // one.
        let has_settings = |kind: std::fs::Metadata| match kind.is_file() {
            true => read_to_string(path, 1).is_ok_and(is_table),
            false => !kind.is_dir(),
        };
        path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"))
            || path.metadata().is_ok_and(has_settings)
    }

    /// Returns the keys of the TOML file as flags, which go before those of the command line.
    pub fn words_in_file(&self) -> Result<Vec<String>> {
        let Some(path) = &self.file else { return Ok(Vec::new()) };
        let text = read_to_string(path, MAX_TOML_MIB)?;
        let mut words = Self::words_of(&text).with_context(|| path.display().to_string())?;
        // A flag that may repeat would add to the file's values, not replace them. And a flag
        // overrides the key that it stands in place of.
        let overridden = [
            ("--keep-fp32=", !self.keep_fp32.is_empty()),
            ("--data=", !self.data.is_empty()),
            ("--val-data=", !self.val_data.is_empty() || self.val_fraction.is_some()),
            ("--val-fraction=", !self.val_data.is_empty()),
            ("--steps=", self.epochs.is_some()),
            ("--epochs=", self.steps.is_some()),
        ];
        for (flag, is_overridden) in overridden {
            words.retain(|word| !is_overridden || !word.starts_with(flag));
        }
        Ok(words)
    }

    /// Returns the name of the flag that a key stands for.
    pub fn key(key: &str) -> Result<String> {
        let command = Self::command();
        let flag = key.trim().to_lowercase().replace('_', "-");
        let known: Vec<&str> = command.get_arguments().filter_map(Arg::get_long).collect();
        if !known.contains(&flag.as_str()) {
            let likeness = |name: &str| strsim::jaro_winkler(name, &flag);
            let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            bail!("unknown key {key:?}; did you mean {:?}?", nearest.unwrap_or(&""));
        }
        Ok(flag)
    }

    fn words_of(text: &str) -> Result<Vec<String>> {
        let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
            let before =
                &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            anyhow!(
                "line {line} is not TOML ({}); text to train on goes after --data",
                error.message()
            )
        })?;
        let mut words = vec!["train".to_owned()];
        let mut seen = HashSet::new();
        for (key, value) in &table {
            let flag = Self::key(key)?;
            ensure!(seen.insert(flag.clone()), "the key {flag:?} is given twice");
            // A file's name may have a comma, so each gets its own flag.
            let files =
                value.as_array().filter(|_| FILE_LISTS.contains(&&*flag) || flag == "chat-var");
            ensure!(files.is_none_or(|all| !all.is_empty()), "{key} lists no file");
            for value in files.map_or(std::slice::from_ref(value), Vec::as_slice) {
                let value = word(value)
                    .with_context(|| format!("{key} must be a number, a string, true or false"))?;
                words.push(format!("--{flag}={value}"));
            }
        }
        Self::try_parse_from(&words).map_err(cause)?;
        Ok(words.split_off(1))
    }
}

/// Writes a TOML value as it would be given to a flag.
fn word(value: &Value) -> Option<String> {
    match value {
        Value::String(word) => Some(word.clone()),
        Value::Integer(_) | Value::Boolean(_) => Some(value.to_string()),
        Value::Float(number) => Some(number.to_string()),

        Value::Array(items) => Some(items.iter().map(word).collect::<Option<Vec<_>>>()?.join(",")),
        _ => None,
    }
}
