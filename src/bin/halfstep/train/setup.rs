//! Everything before step 1: defaults, checks of the input, the model and its optimizer.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use halfstep::memory::{self, Memory, Savings};
use halfstep::models::{Config, GptConfig, LanguageModel};
use halfstep::optim::{AdamW, Captured, Optimizer, Schedule};
use halfstep::{Device, Launch, LossScale, ranks, record_launches};
use serde_json::{Value, json};

use super::batches::Batches;
use super::budget::Budget;
use super::flags::{Curve, Flags, Preset};
use super::folder::Folder;
use super::team;
use crate::data::{Corpus, Files, Tokens};
use crate::source::{self, Source};

pub struct Setup {
    /// With every default filled in.
    pub flags: Flags,
    /// What the run is made of, by the names that messages use.
    pub settings: BTreeMap<String, String>,
    pub model: Box<dyn LanguageModel>,
    pub optimizer: Optimizer,
    pub batches: Arc<Batches>,
    pub files: Files,
    pub eval_every: u32,
    pub sample: usize,
    pub savings: Savings,
    /// At the peak of a dry run.
    pub needs: Memory,
    pub has_graph: bool,
    /// Of the gradients between ranks.
    pub carrier: Option<String>,
}

/// Settings and data that have been checked, before any weight is made.
pub struct Plan {
    flags: Flags,
    settings: BTreeMap<String, String>,
    /// The folder of `--from`.
    base: Option<PathBuf>,
    config: Config,
    batches: Batches,
    files: Files,
    device: Device,
    savings: Savings,
    needs: Memory,
}

/// Flags that each rank may have its own of, or that something else stands for.
const OWN: [&str; 12] = [
    "tensorboard",
    "sample",
    "recompute",
    "offload",
    "memory",
    "data",
    "from",
    "model",
    "layers",
    "heads",
    "width",
    "qk_layernorm",
];

/// Of a model folder's weights.
fn checksum(folder: &Path) -> std::io::Result<u32> {
    let mut files =
        folder.read_dir()?.map(|file| Ok(file?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|end| end == "safetensors"));
    files.sort();
    let mut sum = crc32c::Crc32cWriter::new(std::io::sink());
    for path in files {
        std::io::copy(&mut std::fs::File::open(path)?, &mut sum)?;
    }
    Ok(sum.crc32c())
}

impl Plan {
    /// It fails on all ranks if it does on any, or if they differ.
    pub fn new(flags: Flags) -> Result<Self> {
        let resumed = flags.out.as_deref().filter(|_| flags.resume && flags.data.is_none());
        let text = super::folder::kept_text(resumed)?;
        let mut plan = team::together(Self::alone(flags, text.as_deref()))?;
        plan.settings = team::together(plan.settings())?;
        let kind = if plan.device == Device::Cpu { "cpu" } else { "cuda" };
        let settings = plan.settings.iter().map(|(name, x)| (&**name, &**x));
        ranks::require_same(settings.chain([("--device", kind)]))?;
        Ok(plan)
    }

    /// Lists the kernels of a warm step by a dry run, which runs none and takes no memory.
    pub fn launches(&self) -> Result<(Device, Vec<Launch>)> {
        let Self { flags, config, batches, device, savings, .. } = self;
        let mut launches = Vec::new();
        memory::needs(*device, || {
            let mut model = config.create(*device)?;
            model.set_savings(*savings);
            let mut optimizer = optimizer(&*model, flags, *savings)?;
            let mut captured = Captured::new(super::loss(&*model, flags));
            // The first step also makes the moments and the 16-bit copies of the weights.
            for step in 0..2 {
                let batch = batches.step(step)?;
                launches = record_launches(|| captured.step(&mut optimizer, &batch))?.1;
            }
            Ok(())
        })?;
        Ok((*device, launches))
    }

    fn settings(&self) -> Result<BTreeMap<String, String>> {
        let (Value::Object(flags), Value::Object(model)) =
            (json!(self.flags), self.config.to_json())
        else {
            unreachable!("both are structs")
        };
        let flags = flags.iter().filter(|(key, _)| !OWN.contains(&key.as_str()));
        let flags =
            flags.map(|(key, value)| (format!("--{}", key.replace('_', "-")), value.to_string()));
        let model =
            model.iter().map(|(key, value)| (format!("the model's {key}"), value.to_string()));
        let mut all = BTreeMap::from_iter(flags.chain(model));
        let Tokens { len, checksum: sum, .. } = *self.batches.tokens;
        all.insert("--layers".into(), self.config.layers().to_string());
        all.insert("--width".into(), self.config.width().to_string());
        all.insert("--data".into(), format!("{len} tokens with the checksum {sum:08x}"));
        if let Some(base) = &self.base {
            let sum = checksum(base)?;
            all.insert("--from".into(), format!("weights with the checksum {sum:08x}"));
        }
        Ok(all)
    }

    fn alone(mut flags: Flags, kept_text: Option<&str>) -> Result<Self> {
        ensure!(
            !flags.resume || flags.out.is_some(),
            "--resume needs --out, the folder of the run"
        );
        Folder::check_free(flags.out.as_deref(), flags.resume)?;
        let has_scale = flags.precision().to_string().contains("loss-scale");
        ensure!(
            !has_scale || flags.loss_scale.is_none(),
            "--loss-scale is given, but {} has its own",
            flags.precision()
        );
        ensure!(
            flags.lora.is_none() || flags.from.is_some(),
            "--lora needs --from, the model to adapt"
        );
        let reshaped = flags.model.is_some()
            || flags.qk_layernorm
            || flags.layers.or(flags.heads).or(flags.width).is_some();
        ensure!(
            !reshaped || flags.from.is_none(),
            "--from sets the model's shape; leave out --model, --layers, --heads, --width and --qk-layernorm"
        );
        flags.hardware.choose()?;
        let base = flags.from.as_deref().map(Source::open).transpose()?;
        let adapted = base.as_ref().map(|source| pretrained(&flags, source)).transpose()?;
        let from = base.as_ref().map(|source| &*source.folder);
        let corpus = match &flags.data {
            Some(path) => Corpus::read(path, from),
            None => Corpus::built_in(kept_text, from),
        }?;
        let (mut config, batch) = adapted.unwrap_or_else(|| from_scratch(&mut flags, &corpus));
        config.set_dropout(flags.dropout);
        config.check()?;
        corpus.check_ids(config.vocabulary())?;
        let batch = *flags.batch.get_or_insert(batch);
        let context = *flags.context.insert(source::context(flags.context, &config)?);
        let batches = Batches::new(corpus.tokens, batch, context, &flags).context(corpus.name)?;

        let device = flags.hardware.open()?;
        if let Some(cap) = flags.memory {
            device.limit_memory(cap.min(device.memory()?.limit))?;
        }
        let precision = *flags.precision.get_or_insert(device.default_precision());
        device.require(precision)?;
        if let Some(rank) = flags.lora {
            config.set_lora(rank);
            config.freeze_in(precision);
        }
        flags.loss_scale.get_or_insert(precision.loss_scale.unwrap_or(LossScale::Static(1.0)));
        flags.lr.get_or_insert(if flags.from.is_some() { 5e-5 } else { 1e-3 });
        flags.warmup.get_or_insert(flags.steps / 20);
        let (savings, needs) = Budget { config: &config, flags: &flags, device }.settle()?;
        Ok(Self {
            flags,
            settings: BTreeMap::new(),
            base: base.map(|source| source.folder),
            config,
            batches,
            files: corpus.files,
            device,
            savings,
            needs,
        })
    }
}

impl Setup {
    pub fn new(flags: Flags) -> Result<Self> {
        let Plan { mut flags, settings, base, config, batches, files, device, savings, needs } =
            Plan::new(flags)?;
        device.reset_peaks()?;
        halfstep::seed(flags.seed);
        let model = match &base {
            Some(folder) => config.load(folder, device),
            None => config.create(device),
        };
        let mut model = team::together(model.map_err(Into::into))?;
        model.set_savings(savings);
        let optimizer = optimizer(&*model, &flags, savings)?;
        let eval_every = *flags.eval_every.get_or_insert((flags.steps / 10).max(1));
        let large = config.parameter_count() > 10_000_000;
        let sample = usize::from(*flags.sample.get_or_insert(if large { 40 } else { 200 }));
        // A graph keeps a step's memory, and then validation or a watched step needs as much again.
        let has_graph = !savings.optimizer && needs.reserved <= device.memory()?.limit / 5 * 2;
        Ok(Self {
            flags,
            settings,
            model,
            optimizer,
            batches: Arc::new(batches),
            files,
            eval_every,
            sample,
            savings,
            needs,
            has_graph,
            carrier: ranks::carrier(device)?,
        })
    }

    /// How many of the model's numbers are not frozen.
    pub fn learnt(&self) -> usize {
        self.model.parameters().iter().filter(|x| !x.is_frozen()).map(|x| x.value().len()).sum()
    }
}

/// The model's settings and the default batch, for a run from scratch.
fn from_scratch(flags: &mut Flags, corpus: &Corpus) -> (Config, usize) {
    let (layers, heads, width, context, batch, vocabulary) =
        match flags.model.get_or_insert(Preset::Tiny) {
            Preset::Tiny => (4, 4, 128, 64, 12, corpus.vocabulary()),
            Preset::Small => (6, 6, 384, 256, 8, corpus.vocabulary()),
            Preset::Gpt2 => (12, 12, 768, 1024, 4, 50257),
        };
    let mut config = GptConfig::new(
        vocabulary,
        *flags.context.get_or_insert(context),
        *flags.layers.get_or_insert(layers),
        *flags.heads.get_or_insert(heads),
        *flags.width.get_or_insert(width),
    );
    config.qk_layernorm = flags.qk_layernorm;
    (Config::Gpt(config), batch)
}

/// The same for a run with `--from`.
fn pretrained(flags: &Flags, Source { folder, config }: &Source) -> Result<(Config, usize)> {
    let (name, width) = (folder.display(), config.width());
    ensure!(
        config.bits().is_none() || flags.lora.is_some(),
        "{name} is quantized, so only adapters can be trained on it; add --lora 8"
    );
    ensure!(flags.lora <= Some(width), "--lora is past the model's width of {width}");
    Ok((config.clone(), 4))
}

/// For flags whose defaults have been filled in.
pub fn optimizer(
    model: &dyn LanguageModel,
    flags: &Flags,
    savings: Savings,
) -> halfstep::Result<Optimizer> {
    let schedule = match flags.schedule {
        Curve::Cosine => Schedule::cosine(flags.steps.into()),
        Curve::Constant => Schedule::constant(),
    };
    let rule = AdamW::new(flags.lr.unwrap_or_default())
        .betas(flags.betas.0, flags.betas.1)
        .weight_decay(flags.weight_decay);
    let mut optimizer = Optimizer::new(model.parameters(), rule)
        .schedule(schedule.warmup(flags.warmup.unwrap_or_default().into()))
        .clip_norm(flags.clip)
        .precision(flags.precision())
        .offload(savings.optimizer)
        .shard(flags.shard)
        .reduce_dtype(flags.reduce_dtype.dtype());
    if let Some(scale) = flags.loss_scale
        && (scale != LossScale::Static(1.0) || flags.precision().loss_scale.is_some())
    {
        optimizer = optimizer.loss_scale(scale);
    }
    // A sweep needs a value that stands for no module.
    let kept = flags.keep_fp32.iter().map(|path| path.trim());
    for path in kept.filter(|path| !["", "none"].contains(path)) {
        optimizer = optimizer.keep_fp32(model.parameters_matching(path)?);
    }
    optimizer.check().map(|()| optimizer)
}
