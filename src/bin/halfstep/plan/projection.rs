//! `plan --ranks`: projects a run onto several ranks, from one rank's step and the cost of a ring.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use halfstep::optim::Captured;
use halfstep::{DType, Phase, memory};
use serde::Serialize;

use crate::train::{self, Plan, UpdateRule};

/// One of the optimizer's gradient buckets is full once it has this many elements.
const BUCKET: usize = 1 << 21;
/// With sharded weights, a bucket is full at one in so many of the model's elements, or at the limit.
const SHARDED_BUCKETS: usize = 48;
const MAX_SHARDED_BUCKET: usize = 1 << 25;

#[derive(clap::Args)]
#[command(next_help_heading = "Projection")]
pub struct Flags {
    /// Project the run onto up to this many ranks, each with this --batch, and say what fits in the --memory of each
    #[arg(long, value_name = "N", value_parser = train::size, requires = "bandwidth")]
    pub ranks: Option<usize>,
    /// What each rank's link carries in one direction, as in 25GB/s or 100Gbit/s
    #[arg(long, value_name = "RATE", value_parser = rate, requires = "ranks")]
    bandwidth: Option<f64>,
    /// The microseconds of one hop
    #[arg(long, value_name = "US", default_value_t = 10.0, value_parser = latency)]
    latency: f64,
    /// The TFLOP/s that each card sustains. With this, no step runs here [default: this device's speed]
    #[arg(long, value_name = "RATE", value_parser = tflops, requires = "ranks")]
    pub tflops: Option<f64>,
}

fn latency(word: &str) -> Result<f64> {
    let microseconds = train::not_negative(word)?;
    ensure!(microseconds <= 1e9, "expected at most 1e9 microseconds");
    Ok(microseconds)
}

fn tflops(word: &str) -> Result<f64> {
    let rate = train::positive(word)?;
    ensure!((1e-6..=1e9).contains(&rate), "expected a rate from 1e-6 to 1e9");
    Ok(rate)
}

/// Parses a rate as bytes per second. `Gb/s` and `Gbps` count bits, as network cards do.
fn rate(word: &str) -> Result<f64> {
    let word = word.trim();
    let size = ["/s", "/S", "ps"].iter().find_map(|end| word.strip_suffix(end)).unwrap_or(word);
    let bits = size.strip_suffix("bit").or_else(|| size.strip_suffix('b'));
    ensure!(
        bits.is_none() || size.ends_with("bit") || size.contains(char::is_uppercase),
        "that could be bits or bytes; write Gbit/s or GB/s"
    );
    let count = bits.unwrap_or(size).parse().ok().filter(|&ByteSize(count)| count > 0);
    let count = count.context("expected a rate above 0, such as 25GB/s or 100Gbit/s")?;
    Ok(count.0 as f64 / if bits.is_some() { 8.0 } else { 1.0 })
}

/// The times of one rank's step without any communication, in seconds.
#[derive(Clone, Copy)]
pub struct Step {
    pub total: f64,
    /// The time of all micro-batches' forward passes.
    pub forward: f64,
    /// The same for their backward passes, with what those recompute.
    pub backward: f64,
    /// The share of the blocks that are recomputed.
    pub recomputed: f64,
}

impl Step {
    /// Makes a step of `plan` from the `seconds` that each phase takes.
    pub fn new(plan: &Plan, total: f64, seconds: impl Fn(Phase) -> f64) -> Self {
        Self {
            total,
            forward: seconds(Phase::Forward),
            backward: seconds(Phase::Backward) + seconds(Phase::Recompute),
            recomputed: plan.savings.recomputed as f64 / plan.config.layers() as f64,
        }
    }

    /// Returns this step as it would be if another share of the blocks were recomputed.
    pub fn recomputing(self, recomputed: f64) -> Self {
        let more = (recomputed - self.recomputed) * self.forward;
        Self { total: self.total + more, backward: self.backward + more, recomputed, ..self }
    }
}

/// What the ranks split among themselves.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    Plain,
    Shard,
    ShardWeights,
}

/// A run on one rank, which can be projected onto more.
pub struct Projector<'a> {
    flags: &'a Flags,
    pub plan: &'a Plan,
    pub step: Step,
    /// The number of elements in each parameter.
    parameters: Vec<usize>,
    /// The same for those that are not frozen.
    trainable: Vec<usize>,
    optimizer_bytes: usize,
}

/// Some reduce-scatters or all-gathers of the same tensors. An all-reduce is one of each.
struct Transfer<'a> {
    times: f64,
    /// The number of elements in each tensor.
    tensors: &'a [usize],
    dtype: DType,
}

/// Counts the buckets that tensors of these sizes fill. A tensor is never divided among buckets.
fn buckets(tensors: &[usize], capacity: usize) -> f64 {
    let mut count = 0.0;
    let mut room = 0;
    for &len in tensors.iter().rev() {
        if room == 0 {
            count += 1.0;
            room = capacity;
        }
        room = room.saturating_sub(len);
    }
    count
}

#[derive(Serialize)]
pub struct Row {
    ranks: usize,
    /// The bytes that each rank sends in a step.
    pub sent_bytes: u64,
    communication_ms: f64,
    /// The part of the communication that the passes do not hide.
    pub exposed_ms: f64,
    pub step_ms: f64,
    pub tokens_per_s: f64,
    efficiency: f64,
    optimizer_bytes: usize,
}

impl<'a> Projector<'a> {
    /// Learns the sizes of the model and of the optimizer's state from a dry run.
    pub fn new(flags: &'a Flags, plan: &'a Plan, step: Step) -> Result<Self> {
        let mut parameters = Vec::new();
        let mut trainable = Vec::new();
        let mut optimizer_bytes = 0;
        memory::needs(plan.device, || {
            let model = plan.config.create(plan.device)?;
            for parameter in model.parameters() {
                let len = parameter.value().len();
                parameters.push(len);
                trainable.extend((!parameter.is_frozen()).then_some(len));
            }
            let mut optimizer = plan.flags.optimizer(&*model, plan.savings)?;
            let batch = plan.batches.packed_step(0, plan.device)?;
            Captured::new(plan.flags.loss(&*model)).step(&mut optimizer, &batch)?;
            optimizer_bytes = optimizer.state_bytes();
            Ok(())
        })?;
        Ok(Self { flags, plan, step, parameters, trainable, optimizer_bytes })
    }

    /// Projects the run, as its flags have it, onto each power of two below `most`, and onto `most`.
    pub fn rows(&self, most: usize) -> Vec<Row> {
        let strategy = match &self.plan.flags {
            flags if flags.shard_weights => Strategy::ShardWeights,
            flags if flags.shard => Strategy::Shard,
            _ => Strategy::Plain,
        };
        let powers = (0..).map(|power| 1 << power).take_while(|&ranks| ranks < most);
        powers.chain([most]).map(|ranks| self.row(ranks, strategy, self.step)).collect()
    }

    /// Lists a step's transfers in groups, each with the seconds of work that it may hide behind.
    fn transfers(&self, strategy: Strategy, step: Step) -> Vec<(Vec<Transfer<'_>>, f64)> {
        let flags = &self.plan.flags;
        let passes = flags.accumulate as f64;
        let recipe = flags.precision();
        let compute = if recipe.is_simulated() { DType::F32 } else { recipe.dtype() };
        let trainable = |times, dtype| Transfer { times, tensors: &self.trainable, dtype };
        let gradients = |times| trainable(times, flags.reduce_dtype.dtype());
        let weights = |times| Transfer { times, tensors: &self.parameters, dtype: compute };
        let mut transfers = match strategy {
            Strategy::Plain => vec![(vec![gradients(2.0)], step.backward / passes)],
            Strategy::Shard => vec![
                (vec![gradients(1.0)], step.backward / passes),
                (vec![trainable(1.0, DType::F32)], 0.0),
            ],
            Strategy::ShardWeights => vec![
                (vec![weights(passes)], step.forward),
                (vec![weights(passes * (1.0 + step.recomputed)), gradients(passes)], step.backward),
            ],
        };
        if flags.optimizer == UpdateRule::Muon && !matches!(strategy, Strategy::Plain) {
            transfers.push((vec![trainable(1.0, DType::F32)], 0.0));
        }
        transfers
    }

    /// Projects `step` onto so many ranks.
    pub fn row(&self, ranks: usize, strategy: Strategy, step: Step) -> Row {
        let share = self.parameters.iter().sum::<usize>() / SHARDED_BUCKETS;
        let capacity = match strategy {
            Strategy::ShardWeights => share.min(MAX_SHARDED_BUCKET),
            _ => BUCKET,
        };
        let bandwidth = self.flags.bandwidth.expect("--ranks requires it");
        let mut sent = 0.0;
        let mut communication = 0.0;
        let mut exposed = 0.0;
        for (transfers, beside) in self.transfers(strategy, step) {
            let mut seconds = 0.0;
            let mut most_buckets: f64 = 1.0;
            for Transfer { times, tensors, dtype } in transfers {
                let hops = times * (ranks - 1) as f64;
                let bytes =
                    hops * (tensors.iter().sum::<usize>() * dtype.size()) as f64 / ranks as f64;
                let buckets = buckets(tensors, capacity);
                sent += bytes;
                seconds += bytes / bandwidth + hops * buckets * self.flags.latency / 1e6;
                most_buckets = most_buckets.max(buckets);
            }
            communication += seconds;
            // One bucket is never hidden: the first weights of a pass, or its last gradients.
            exposed += seconds - seconds.min(beside) * (most_buckets - 1.0) / most_buckets;
        }
        let total = step.total + exposed;
        Row {
            ranks,
            sent_bytes: sent as u64,
            communication_ms: 1e3 * communication,
            exposed_ms: 1e3 * exposed,
            step_ms: 1e3 * total,
            tokens_per_s: ranks as f64 * self.plan.batches.tokens_per_step() / total,
            efficiency: step.total / total,
            optimizer_bytes: self.optimizer_bytes
                / if strategy == Strategy::Plain { 1 } else { ranks },
        }
    }
}

pub fn table(rows: &[Row]) -> String {
    let heading =
        "ranks     step ms  communication ms  not hidden    tokens/s  efficiency  optimizer a rank";
    rows.iter().fold(heading.into(), |table, row| {
        let Row { ranks, step_ms, communication_ms, exposed_ms, tokens_per_s, .. } = row;
        format!(
            "{table}\n{ranks:>5}  {step_ms:>10.2}  {communication_ms:>16.2}  {exposed_ms:>10.2}  {tokens_per_s:>10.0}  {:>9.0}%  {:>16}",
            100.0 * row.efficiency,
            ByteSize(row.optimizer_bytes as u64).to_string()
        )
    })
}
