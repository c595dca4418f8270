//! A run's settings and data, checked and with every default filled in, before any weight is made.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use halfstep::checkpoint::Checkpoint;
use halfstep::memory::{self, Memory, Savings};
use halfstep::models::{Config, GptConfig};
use halfstep::optim::Captured;
use halfstep::{Device, Launch, LossScale, ranks, record_launches};
use serde_json::json;

use super::batches::Batches;
use super::budget::Budget;
use super::earlier::{self, Earlier, Settings};
use super::flags::{Flags, Preset, STEPS};
use super::setup::optimizer;
use super::together;
use crate::data::Corpus;
use crate::folder::{self, Folder};
use crate::source::{self, Source};

/// How long a published model is tuned on records: this many epochs, but no fewer steps than it takes to learn anything.
const EPOCHS: f64 = 3.0;
const LEAST_STEPS: u32 = 20;

pub struct Plan {
    pub flags: Flags,
    /// What the run is made of.
    pub settings: Settings,
    pub earlier: Earlier,
    /// The folder of `--from`.
    pub base: Option<PathBuf>,
    pub config: Config,
    pub batches: Batches,
    pub device: Device,
    pub savings: Savings,
    pub needs: Memory,
}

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
    pub fn new(mut flags: Flags) -> Result<Self> {
        together(check_flags(&flags))?;
        let earlier = Earlier::read(flags.out.as_deref().filter(|_| flags.resume))?;
        flags.reading.is_legacy |= earlier.is_legacy();
        let mut plan = together(Self::alone(flags, earlier))?;
        plan.settings = together(plan.settings())?;
        let kind = if plan.device == Device::Cpu { "cpu" } else { "cuda" };
        let settings = plan.settings.iter().map(|(name, x)| (&**name, &**x));
        ranks::require_same(settings.chain([("--device", kind)]))?;
        // It follows from the rest, whose differences are easier to read.
        let rows = "the global batch (--batch × --accumulate × ranks)";
        plan.settings.insert(rows.into(), plan.batches.rows().to_string());
        if plan.earlier.is_binding(&plan.flags) {
            together(plan.earlier.require_same(&plan.settings))?;
        }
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

    fn settings(&self) -> Result<Settings> {
        let mut all = earlier::of_flags(&json!(self.flags));
        all.extend(self.config.settings());
        all.insert("--layers".into(), self.config.layers().to_string());
        all.insert("--width".into(), self.config.width().to_string());
        all.insert("--data".into(), self.batches.corpus.fingerprint());
        if let Some((from, base)) = self.flags.from.as_ref().zip(self.base.as_ref()) {
            let is_run = base != from && from.exists() || !base.join("config.json").exists();
            let by_checksum =
                || checksum(base).map(|sum| format!("weights with the checksum {sum:08x}"));
            all.insert("--from".into(), if is_run { run_name(from) } else { by_checksum()? });
        }
        if !self.flags.reading.is_legacy {
            all.insert(earlier::VERSION.0.into(), earlier::VERSION.1.into());
        }
        Ok(all)
    }

    fn alone(mut flags: Flags, earlier: Earlier) -> Result<Self> {
        flags.hardware.choose()?;
        let source =
            flags.from.as_deref().map(|from| open_base(from, &flags, &earlier)).transpose()?;
        let adapted = source.as_ref().map(|source| pretrained(&flags, source)).transpose()?;
        let base = source.as_ref().and_then(Source::base);
        let corpus = match flags.data.is_empty() {
            true => Corpus::built_in(earlier.text.as_deref(), base),
            false => Corpus::read(&flags.data, base, flags.reading),
        }?;
        let (mut config, batch) = adapted.unwrap_or_else(|| from_scratch(&mut flags, &corpus));
        if flags.from.is_none() || flags.reading.is_legacy {
            flags.dropout.get_or_insert(0.0);
        }
        match flags.dropout {
            Some(rate) => config.set_dropout(rate),
            None => config.use_own_dropout()?,
        }
        config.check()?;
        corpus.check_ids(config.vocabulary())?;
        let batch = *flags.batch.get_or_insert(batch);
        let context = *flags.context.insert(source::context(flags.context, &config)?);
        let name = corpus.name.clone();
        let batches = Batches::new(corpus, batch, context, &flags).context(name)?;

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
        fill_schedule(&mut flags, &batches, &earlier);
        let budget = Budget { config: &config, flags: &flags, device, row_len: batches.row_len };
        let (savings, needs) = budget.settle()?;
        let (base, settings) = (source.map(|source| source.folder), Settings::new());
        Ok(Self { flags, settings, earlier, base, config, batches, device, savings, needs })
    }
}

/// A run goes on and deletes its old checkpoints, so as a base it is known by its name, and not by its weights.
fn run_name(from: &Path) -> String {
    format!("the run or checkpoint {}", from.components().collect::<PathBuf>().display())
}

/// If the base of a resumed run was a checkpoint that is gone, the run's own has all that it needs of it.
fn open_base(from: &Path, flags: &Flags, earlier: &Earlier) -> Result<Source> {
    let was_run = earlier.has_checkpoint && earlier.settings.get("--from") == Some(&run_name(from));
    let own = flags.out.as_ref().filter(|_| was_run && !from.exists());
    let own =
        own.map(Checkpoint::all).transpose()?.into_iter().flatten().find(|x| x.verify().is_ok());
    Source::open(own.as_ref().map_or(from, |checkpoint| &checkpoint.path))
}

/// What can be told from the flags and `--out` alone.
fn check_flags(flags: &Flags) -> Result<()> {
    ensure!(!flags.resume || flags.out.is_some(), "--resume needs --out, the folder of the run");
    let resumes = |out: &Path| flags.resume && folder::holds_run(out);
    Folder::check_free(flags.out.as_deref().filter(|out| !flags.is_trial && !resumes(out)))?;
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
    Ok(())
}

/// Fills in the rate, the length of the run, and what follows from that.
fn fill_schedule(flags: &mut Flags, batches: &Batches, earlier: &Earlier) {
    let (is_tuning, is_legacy) = (flags.from.is_some(), flags.reading.is_legacy);
    // Adapters start from nothing, as a new model does.
    let moves_published_weights = is_tuning && (flags.lora.is_none() || is_legacy);
    flags.lr.get_or_insert(if moves_published_weights { 5e-5 } else { 1e-3 });
    let by_epochs = ((EPOCHS * batches.steps_per_epoch()).ceil() as u32).clamp(LEAST_STEPS, STEPS);
    let has_epochs = is_tuning && batches.corpus.records > 0 && !is_legacy;
    // Only `--steps` extends a finished run.
    flags.steps = flags.steps.or(earlier.finished.filter(|_| !flags.is_trial));
    let steps = *flags.steps.get_or_insert(if has_epochs { by_epochs } else { STEPS });
    // A run that is made longer keeps its warm-up.
    let warmup = earlier.number("--warmup").filter(|_| earlier.is_binding(flags));
    flags.warmup.get_or_insert(warmup.unwrap_or(steps / 20));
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
fn pretrained(flags: &Flags, Source { folder, config, .. }: &Source) -> Result<(Config, usize)> {
    let (name, width) = (folder.display(), config.width());
    ensure!(
        config.bits().is_none() || flags.lora.is_some(),
        "{name} is quantized, so only adapters can be trained on it; add --lora 8"
    );
    ensure!(flags.lora <= Some(width), "--lora is past the model's width of {width}");
    Ok((config.clone(), 4))
}
