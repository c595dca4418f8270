//! Checking a run's settings and data, and filling in every default, before any weight is made.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use halfstep::checkpoint::Checkpoint;
use halfstep::memory::{self, Memory, Savings};
use halfstep::models::{Config, GptConfig, LlamaConfig, weights_checksum};
use halfstep::optim::Captured;
use halfstep::text::{Batches, Pretrained, Reader, TokenizerFiles};
use halfstep::{Device, Launch, LossScale, ranks, record_launches};
use serde_json::json;

use super::flags::{Arch, Flags, Preset, UpdateRule};
use super::previous::{self, Previous, Settings};
use super::{MemoryPlanner, together};
use crate::folder::{self, Folder};
use crate::inputs;

/// Without `--val-data`, this share of the data is held out by default.
const VAL_FRACTION: f64 = 0.1;

pub struct Plan {
    pub flags: Flags,
    /// Everything that defines the run, for comparison among ranks and with a run that is resumed.
    pub settings: Settings,
    pub previous: Previous,
    /// The folder of `--from`.
    pub base: Option<PathBuf>,
    /// The name by which the saved adapter finds the weights in that folder.
    pub base_name: String,
    pub config: Config,
    pub batches: Arc<Batches>,
    pub device: Device,
    pub savings: Savings,
    /// The memory at the peak of a dry run.
    pub needs: Memory,
}

impl Plan {
    /// Whether the recipe's products are emulated. Those of a packed model are on every device.
    pub fn is_simulated(&self) -> bool {
        let recipe = self.flags.precision();
        self.device.simulates(recipe) || recipe.is_simulated() && self.config.bits().is_some()
    }

    /// Makes the plan. It fails on all ranks if it fails on any, or if the ranks' settings differ.
    pub fn new(mut flags: Flags) -> Result<Self> {
        together(check_flags(&flags))?;
        let previous = Previous::read(flags.out.as_deref().filter(|_| flags.resume))?;
        flags.reader.is_legacy |= previous.is_legacy();
        flags.has_old_tuning |= previous.has_old_tuning();
        flags.reader.is_raw |= flags.prompts.raw || previous.was_raw(&flags);
        let mut plan = together(Self::alone(flags, previous, false).and_then(Self::fitted))?;
        plan.settings = together(plan.settings())?;
        let kind = if plan.device == Device::Cpu { "cpu" } else { "cuda" };
        let settings = plan.settings.iter().map(|(name, x)| (&**name, &**x));
        ranks::require_same(settings.chain([("--device", kind)]))?;
        // The ranks need not compare this, since it follows from settings whose differences are
        // clearer.
        let rows = "the global batch (--batch × --accumulate × ranks)";
        plan.settings.insert(rows.into(), plan.flags.batch_config().global_batch().to_string());
        if plan.previous.is_binding(&plan.flags) {
            together(plan.previous.require_same(&plan.settings))?;
        }
        Ok(plan)
    }

    /// Makes the plan of a run that will only be tried in dry runs. Its model needs no weights, and
    /// need not fit this device.
    pub fn dry(flags: Flags) -> Result<Self> {
        check_flags(&flags)?;
        let mut plan = Self::alone(flags, Previous::default(), true)?;
        plan.memory_planner().check_size()?;
        plan.savings = plan.memory_planner().asked_savings();
        Ok(plan)
    }

    /// Caps the device at `--memory`, and chooses the savings with which the run fits it.
    fn fitted(mut self) -> Result<Self> {
        if let Some(cap) = self.flags.memory {
            self.device.limit_memory(cap.min(self.device.memory()?.limit))?;
        }
        (self.savings, self.needs) = self.memory_planner().plan()?;
        Ok(self)
    }

    pub fn memory_planner(&self) -> MemoryPlanner<'_> {
        let Self { config, flags, device, batches, .. } = self;
        MemoryPlanner { config, flags, device: *device, batches }
    }

    /// Lists the kernels of a warm step by a dry run, which runs none and takes no memory.
    pub fn launches(&self) -> Result<Vec<Launch>> {
        let Self { flags, config, batches, device, savings, .. } = self;
        let mut launches = Vec::new();
        memory::needs(*device, || {
            let mut model = config.create(*device)?;
            model.set_savings(*savings);
            let mut optimizer = flags.optimizer(&*model, *savings)?;
            let mut captured = Captured::new(flags.loss(&*model));
            // The second step is the one that counts, since the first also creates the moments and
            // the 16-bit weights.
            for step in 0..2 {
                let batch = batches.packed_step(step, *device)?;
                launches = record_launches(|| captured.step(&mut optimizer, &batch))?.1;
            }
            Ok(())
        })?;
        Ok(launches)
    }

    /// Returns the settings that identify the model of `--from`, whose weights are in `base`.
    fn base_settings(&self, from: &Path, base: &Path) -> Result<Settings> {
        let is_run = base != from && from.exists() || !base.join("config.json").exists();
        let starts_adapters = self.flags.lora.is_some() && !self.previous.is_binding(&self.flags);
        let checksum = (starts_adapters || !is_run).then(|| weights_checksum(base)).transpose()?;
        let checksum = checksum.map(|checksum| format!("{checksum:08x}"));
        let name = match checksum.as_ref().filter(|_| !is_run) {
            Some(checksum) => format!("weights with the checksum {checksum}"),
            None => run_name(from),
        };
        // A resumed run goes on with the frozen weights in its checkpoint, whatever `base` has become.
        let at_start = match starts_adapters {
            true => checksum,
            false => self.previous.settings.get(previous::BASE_CHECKSUM).cloned(),
        };
        let mut settings = Settings::from([("--from".into(), name)]);
        settings.extend(at_start.map(|checksum| (previous::BASE_CHECKSUM.into(), checksum)));
        Ok(settings)
    }

    fn settings(&self) -> Result<Settings> {
        let mut all = previous::of_flags(&json!(self.flags));
        all.extend(self.config.settings());
        all.insert("--layers".into(), self.config.layers().to_string());
        all.insert("--width".into(), self.config.width().to_string());
        all.insert("--data".into(), self.batches.corpus.fingerprint());
        if !self.flags.val_data.is_empty() {
            all.insert("--val-data".into(), self.batches.held_out_corpus.fingerprint());
        }
        if self.flags.keep_best {
            let tokens = self.flags.validation_tokens(&self.batches, true);
            let tokens = tokens.min(self.batches.held_out_tokens());
            all.insert("--val-tokens, which --keep-best compares,".into(), tokens.to_string());
        }
        if let Some((from, base)) = self.flags.from.as_ref().zip(self.base.as_ref()) {
            all.extend(self.base_settings(from, base)?);
        }
        let Reader { is_legacy, is_raw, .. } = self.flags.reader;
        if self.batches.corpus.tokenizer_files.has_chat_template() && !is_raw && !is_legacy {
            all.insert(previous::TURNS.into(), "a user's turn".into());
        }
        if !is_legacy {
            let is_new = self.flags.from.is_some() && !self.flags.has_old_tuning;
            all.insert(previous::VERSION.into(), if is_new { "3" } else { "2" }.into());
        }
        Ok(all)
    }

    fn alone(mut flags: Flags, previous: Previous, is_dry: bool) -> Result<Self> {
        flags.hardware.choose()?;
        let source = flags
            .from
            .as_deref()
            .map(|from| open_base(from, &flags, &previous, is_dry))
            .transpose()?;
        let mut reader = flags.reader.clone();
        reader.columns = flags.columns.clone().unwrap_or_default();
        let chosen = flags.tokenizer.as_deref().map(inputs::tokenizer).transpose()?;
        let vocabulary =
            chosen.as_ref().map(TokenizerFiles::load).transpose()?.map(|x| x.vocabulary());
        reader.tokenizer = source.as_ref().map(|source| source.tokenizer_files.clone()).or(chosen);
        // A dry run takes the built-in text as characters if the folder has only a `config.json`.
        reader.tokenizer.take_if(|files| is_dry && flags.data.is_empty() && files.load().is_err());
        flags.prompts.apply(&mut reader)?;
        let (corpus, held_out) = if flags.data.is_empty() {
            reader.is_estimate = false;
            (reader.read_str("the built-in text", previous.built_in_text())?.into(), None)
        } else {
            inputs::corpora(reader, &flags.data, &flags.val_data)?
        };
        let both = || [&corpus].into_iter().chain(&held_out);
        let mut config = match &source {
            Some(source) => source.config.clone(),
            None => {
                let in_data = both().map(|corpus| corpus.vocabulary()).fold(0, usize::max);
                from_scratch(&mut flags, vocabulary, in_data)?
            }
        };
        if flags.from.is_none() || flags.reader.is_legacy {
            flags.dropout.get_or_insert(0.0);
        }
        match flags.dropout {
            Some(rate) => config.set_dropout(rate),
            None => config.use_own_dropout()?,
        }
        config.check()?;
        both().try_for_each(|corpus| corpus.check_vocabulary(config.vocabulary()))?;
        flags.batch.get_or_insert(4);
        if flags.optimizer == UpdateRule::Muon {
            flags.momentum.get_or_insert(0.95);
        }
        flags.fill_context(&config, &corpus)?;
        flags.fill_lora(&mut config, &corpus)?;
        flags.val_fraction.get_or_insert(if held_out.is_some() { 0.0 } else { VAL_FRACTION });
        let batches = Arc::new(match held_out {
            Some(held_out) => Batches::with_validation(corpus, held_out, flags.batch_config())?,
            None => Batches::new(corpus, flags.batch_config())?,
        });
        ensure!(
            !flags.keep_best || batches.held_out_tokens() > 0,
            "--keep-best needs data to validate on; give --val-data, or raise --val-fraction"
        );

        let device = flags.hardware.open()?;
        let precision = *flags.precision.get_or_insert(device.default_precision());
        device.require(precision)?;
        if flags.lora.is_some() {
            config.freeze_in(precision);
        }
        flags.loss_scale.get_or_insert(precision.loss_scale.unwrap_or(LossScale::Static(1.0)));
        flags.fill_rate(&config, &batches);
        flags.fill_length(&batches, &previous)?;
        let (base, base_name) = source.map(|source| (source.folder, source.base_name)).unzip();
        let base_name = base_name.unwrap_or_default();
        let settings = Settings::new();
        Ok(Self {
            flags,
            settings,
            previous,
            base,
            base_name,
            config,
            batches,
            device,
            savings: Savings::NONE,
            needs: Memory::default(),
        })
    }
}

/// Names a base model that is a run or a checkpoint. Its weights cannot identify it, because a run
/// goes on and deletes its old checkpoints.
fn run_name(from: &Path) -> String {
    format!("the run or checkpoint {}", from.components().collect::<PathBuf>().display())
}

/// Opens the model of `--from`. If that was a checkpoint that has since been deleted, a resumed
/// run's own checkpoint stands in for it.
fn open_base(from: &Path, flags: &Flags, previous: &Previous, is_dry: bool) -> Result<Pretrained> {
    let was_run =
        previous.has_checkpoint && previous.settings.get("--from") == Some(&run_name(from));
    let own = flags.out.as_ref().filter(|_| was_run && !from.exists());
    let own =
        own.map(Checkpoint::all).transpose()?.into_iter().flatten().find(|x| x.verify().is_ok());
    let from = own.as_ref().map_or(from, |checkpoint| &checkpoint.path);
    let base = match is_dry {
        true => inputs::reporting(|on_event| Pretrained::open_without_weights(from, on_event))?,
        false => inputs::model(from)?,
    };
    ensure!(
        base.config.bits().is_none() || flags.lora.is_some() || base.adapter.is_some(),
        "{} is quantized, so only adapters can be trained on it; add --lora 8",
        base.folder.display()
    );
    let width = base.config.width();
    ensure!(flags.lora <= Some(width), "--lora is past the model's width of {width}");
    Ok(base)
}

/// Makes the checks that need only the flags and the folder of `--out`.
fn check_flags(flags: &Flags) -> Result<()> {
    ensure!(!flags.resume || flags.out.is_some(), "--resume needs --out, the folder of the run");
    let resumes = |out: &Path| flags.resume && folder::holds_run(out);
    Folder::check_free(flags.out.as_deref().filter(|out| !flags.is_trial && !resumes(out)))?;
    ensure!(
        !flags.precision().has_own_loss_scale() || flags.loss_scale.is_none(),
        "--loss-scale is given, but {} has its own",
        flags.precision()
    );
    ensure!(
        flags.lora.is_none() || flags.from.is_some(),
        "--lora needs --from, the model to adapt"
    );
    ensure!(
        flags.momentum.is_none() || flags.optimizer == UpdateRule::Muon,
        "--momentum needs --optimizer muon; AdamW's is the first of --betas"
    );
    ensure!(flags.steps.is_none() || flags.epochs.is_none(), "give --steps or --epochs, not both");
    let has_val_data = !flags.val_data.is_empty();
    ensure!(
        !has_val_data || flags.val_fraction.is_none(),
        "give --val-fraction or --val-data, not both"
    );
    ensure!(
        !has_val_data || !flags.data.is_empty(),
        "--val-data needs --data, the data to train on"
    );
    ensure!(
        flags.tokenizer.is_none() || flags.from.is_none(),
        "--tokenizer is for a model from scratch, and the model of --from has its own"
    );
    ensure!(flags.columns.is_none() || !flags.data.is_empty(), "--columns needs --data");
    let reshaped = flags.arch.is_some()
        || flags.model.is_some()
        || flags.qk_layernorm
        || flags.layers.or(flags.heads).or(flags.width).is_some();
    ensure!(
        !reshaped || flags.from.is_none(),
        "--from sets the model's shape; leave out --arch, --model, --layers, --heads, --width and --qk-layernorm"
    );
    ensure!(
        !flags.qk_layernorm || flags.arch.is_none_or(|arch| arch == Arch::Gpt2),
        "--qk-layernorm is for --arch gpt2; leave it out, and take --arch qwen3 for a Llama that normalizes its queries and keys"
    );
    Ok(())
}

/// Returns the config of a new model, and fills in the flags that its preset decides. Its vocabulary
/// is that of the `chosen` tokenizer, or else the preset's or the one `in_data`.
fn from_scratch(flags: &mut Flags, chosen: Option<usize>, in_data: usize) -> Result<Config> {
    let (preset, batch) = match flags.model.get_or_insert(Preset::Tiny) {
        Preset::Tiny => (GptConfig::new(in_data, 64, 4, 4, 128), 12),
        Preset::Small => (GptConfig::new(in_data, 256, 6, 6, 384), 8),
        Preset::Gpt2 => (GptConfig::new(50257, 1024, 12, 12, 768), 4),
    };
    flags.batch.get_or_insert(batch);
    let vocabulary = chosen.unwrap_or(preset.vocabulary);
    let context = *flags.context.get_or_insert(preset.context);
    let layers = *flags.layers.get_or_insert(preset.layers);
    let heads = *flags.heads.get_or_insert(preset.heads);
    let width = *flags.width.get_or_insert(preset.width);
    let mut config = match flags.arch.unwrap_or(Arch::Gpt2) {
        Arch::Gpt2 => {
            let mut config = GptConfig::new(vocabulary, context, layers, heads, width);
            config.qk_layernorm = flags.qk_layernorm;
            return Ok(Config::Gpt(config));
        }
        Arch::Llama => LlamaConfig::new(vocabulary, context, layers, heads, width),
        Arch::Qwen3 => LlamaConfig::qwen3(vocabulary, context, layers, heads, width),
    };
    ensure!(
        width.is_multiple_of(2 * heads),
        "--width {width} must be an even multiple of --heads {heads}, since rotary embeddings rotate a head's elements in pairs"
    );
    // With a tied head, and an MLP that is 8/3 as wide as the stream, the model has about as many
    // parameters as the GPT-2. The MLP is widened to the multiple that tensor cores take in FP8.
    config.tied = true;
    config.intermediate_size = config.intermediate_size.next_multiple_of(16);
    Ok(Config::Llama(config))
}
