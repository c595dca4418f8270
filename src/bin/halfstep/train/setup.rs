//! Everything before step 1: defaults, checks of the input, the model and its optimizer.

use anyhow::{Context, Result, ensure};
use halfstep::models::{Config, GptConfig, LanguageModel};
use halfstep::optim::{AdamW, Optimizer, Schedule};
use halfstep::{Device, LossScale};

use super::batches::Batches;
use super::corpus::Corpus;
use super::flags::{Curve, Flags, Preset, Recompute};
use super::folder::Folder;
use super::tokenizer::Files;

pub struct Setup {
    /// With every default filled in.
    pub flags: Flags,
    pub model: Box<dyn LanguageModel>,
    pub optimizer: Optimizer,
    pub batches: Batches,
    pub files: Files,
    pub eval_every: u32,
    pub sample: usize,
}

/// Settings and data that have been checked, before any weight is made.
pub struct Plan {
    flags: Flags,
    config: Config,
    batches: Batches,
    files: Files,
}

impl Plan {
    pub fn new(mut flags: Flags) -> Result<Self> {
        flags.out.as_deref().map_or(Ok(()), Folder::check_free)?;
        let has_scale = flags.precision().to_string().contains("loss-scale");
        ensure!(
            !has_scale || flags.loss_scale.is_none(),
            "--loss-scale is given, but {} has its own",
            flags.precision()
        );
        let (mut config, corpus, batch) = match flags.from {
            Some(_) => pretrained(&mut flags)?,
            None => from_scratch(&mut flags)?,
        };
        config.set_dropout(flags.dropout);
        config.check()?;
        corpus.check_ids(config.vocabulary())?;
        let (batch, context) = (
            *flags.batch.get_or_insert(batch),
            *flags.context.get_or_insert(config.context().min(256)),
        );
        ensure!(
            context <= config.context(),
            "--context {context} is past the model's {} positions",
            config.context()
        );
        let batches = Batches::new(corpus.tokens, batch, context, &flags).context(corpus.name)?;

        Ok(Self { flags, config, batches, files: corpus.files })
    }
}

impl Setup {
    pub fn new(flags: Flags) -> Result<Self> {
        let Plan { mut flags, config, batches, files } = Plan::new(flags)?;
        let device = flags.hardware.open()?;
        device.require(*flags.precision.get_or_insert(device.default_precision()))?;
        device.reset_peaks()?;
        check_memory(&config, &batches, &flags, device)?;
        halfstep::seed(flags.seed);
        let mut model = match &flags.from {
            Some(folder) => config.load(folder, device)?,
            None => config.create(device)?,
        };
        model.set_recompute(flags.recompute == Recompute::All);
        let optimizer = optimizer(&*model, &mut flags)?;
        let eval_every = *flags.eval_every.get_or_insert((flags.steps / 10).max(1));
        let large = config.parameter_count() > 10_000_000;
        let sample = usize::from(*flags.sample.get_or_insert(if large { 40 } else { 200 }));
        Ok(Self { flags, model, optimizer, batches, files, eval_every, sample })
    }
}

/// The model's settings, the data and the default batch, for a run from scratch.
fn from_scratch(flags: &mut Flags) -> Result<(Config, Corpus, usize)> {
    let corpus = Corpus::read(flags.data.as_deref(), None)?;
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
    Ok((Config::Gpt(config), corpus, batch))
}

/// The same for a run with `--from`.
fn pretrained(flags: &mut Flags) -> Result<(Config, Corpus, usize)> {
    let folder = flags.from.as_deref().context("--from is not set")?;
    let reshaped = flags.model.is_some()
        || flags.qk_layernorm
        || flags.layers.or(flags.heads).or(flags.width).is_some();
    ensure!(
        !reshaped,
        "--from sets the model's shape; leave out --model, --layers, --heads, --width and --qk-layernorm"
    );
    let name = folder.display();
    ensure!(
        folder.is_dir(),
        "{name}: there is no such model folder; one on the hub must be downloaded first"
    );
    let is_run = !folder.join("config.json").exists() && folder.join("model").is_dir();
    ensure!(!is_run, "{name} has no config.json; did you mean {}?", folder.join("model").display());
    Ok((Config::read(folder)?, Corpus::read(flags.data.as_deref(), Some(folder))?, 4))
}

/// Refuses at once what cannot fit, from a lower bound. A near miss fails in step 1 instead.
fn check_memory(config: &Config, batches: &Batches, flags: &Flags, device: Device) -> Result<()> {
    let [layers, width, hidden] = config.shape().map(|n| n as f64);
    let [vocabulary, batch, context, size] =
        [config.vocabulary(), batches.batch, batches.context, flags.precision().dtype().size()]
            .map(|n| n as f64);
    let parameters = config.parameter_count() as f64;
    // A GPT-2 block saves two FP32 residual streams, and in the run's precision both norms' outputs,
    // Q, K, V, attention's output and the MLP's two wide tensors. A Llama's saves more.
    let block = 8.0 * width + size * (6.0 * width + 2.0 * hidden);
    let blocks = match flags.recompute {
        Recompute::All => block + (layers - 1.0) * 4.0 * width,
        Recompute::None => layers * block,
    };
    let activations = batch * context * (blocks + size * vocabulary);
    // The weights and two moments are always there; the gradients come as the activations go.
    let weights = flags.precision().weights.rounding().map_or(4, |x| x.format.dtype().size());
    let kept = (weights + 2 * flags.precision().moments.format.dtype().size()) as f64;
    let needed = kept * parameters + activations.max(4.0 * parameters);
    let (limit, gib) = (device.memory()?.limit as f64, f64::from(1 << 30));
    ensure!(
        needed <= limit,
        "the model is too large for memory: {parameters} parameters and {:.2} GiB of activations need \
         at least {:.2} GiB, and {device} has {:.2} GiB free. Choose a smaller model, or for the \
         activations a smaller --batch or --context, or --recompute all",
        activations / gib,
        needed / gib,
        limit / gib,
    );
    Ok(())
}

fn optimizer(model: &dyn LanguageModel, flags: &mut Flags) -> Result<Optimizer> {
    let schedule = match flags.schedule {
        Curve::Cosine => Schedule::cosine(flags.steps.into()),
        Curve::Constant => Schedule::constant(),
    };
    let lr = *flags.lr.get_or_insert(if flags.from.is_some() { 5e-5 } else { 1e-3 });
    let rule = AdamW::new(lr).betas(flags.betas.0, flags.betas.1).weight_decay(flags.weight_decay);
    let mut optimizer = Optimizer::new(model.parameters(), rule)
        .schedule(schedule.warmup((*flags.warmup.get_or_insert(flags.steps / 20)).into()))
        .clip_norm(flags.clip)
        .precision(flags.precision());
    if let Some(scale) = flags.loss_scale {
        optimizer = optimizer.loss_scale(scale);
    }
    flags.loss_scale.get_or_insert(flags.precision().loss_scale.unwrap_or(LossScale::Static(1.0)));
    // A sweep needs a value that stands for no module.
    for path in
        flags.keep_fp32.iter().map(|path| path.trim()).filter(|path| !["", "none"].contains(path))
    {
        optimizer = optimizer.keep_fp32(model.parameters_matching(path).context("--keep-fp32")?);
    }
    optimizer.check()?;
    Ok(optimizer)
}
