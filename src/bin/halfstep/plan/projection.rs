//! `plan --ranks`: projects a run onto several ranks, from one rank's step and the cost of a ring.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use halfstep::Phase;
use halfstep::lab::Roofline;
use serde::Serialize;

use crate::train::{self, Plan};

/// The number of elements in one of the optimizer's gradient buckets.
const BUCKET: f64 = (1 << 21) as f64;
/// Sharded weights travel in this many buckets, unless those would have more elements than the limit.
const SHARDED_BUCKETS: f64 = 48.0;
const MAX_SHARDED_BUCKET: f64 = (1 << 25) as f64;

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
    #[arg(long, value_name = "US", default_value_t = 10.0, value_parser = train::not_negative)]
    latency: f64,
    /// The TFLOP/s that each card sustains. With this, no step runs here [default: this device's speed]
    #[arg(long, value_name = "RATE", value_parser = train::positive, requires = "ranks")]
    pub tflops: Option<f64>,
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
    pub flags: &'a Flags,
    pub plan: &'a Plan,
    pub step: Step,
    /// The number of parameters that are not frozen.
    pub trainable: usize,
    pub optimizer_bytes: usize,
}

#[derive(Serialize)]
pub struct Row {
    ranks: usize,
    /// The bytes that each rank sends in a step.
    pub sent_bytes: u64,
    pub communication_ms: f64,
    /// The part of the communication that the passes do not hide.
    pub exposed_ms: f64,
    pub step_ms: f64,
    pub tokens_per_s: f64,
    efficiency: f64,
    optimizer_bytes: usize,
}

impl Flags {
    /// Projects one rank's step from a dry run, and says where its speed came from.
    pub fn unmeasured_step(&self, plan: &Plan) -> Result<(Step, String)> {
        let launches = plan.launches()?;
        let roofline = self.tflops.is_none().then(|| Roofline::of(plan.device)).transpose()?;
        let tflops = self.tflops.unwrap_or_default();
        let seconds = |phase: Option<Phase>| {
            let own = launches.iter().filter(|launch| phase.is_none_or(|x| x == launch.phase));
            match roofline {
                Some(roofline) => roofline.floor(own).0,
                None => own.map(|launch| launch.flops as f64).sum::<f64>() / (tflops * 1e12),
            }
        };
        let speed = match roofline {
            Some(_) => format!(
                "the peak rates of {}, which cannot hold the run; give --tflops for other cards",
                plan.device
            ),
            None => format!("{tflops} TFLOP/s a card"),
        };
        Ok((Step::new(plan, seconds(None), |phase| seconds(Some(phase))), speed))
    }
}

impl Projector<'_> {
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

    /// Projects `step` onto so many ranks.
    pub fn row(&self, ranks: usize, strategy: Strategy, step: Step) -> Row {
        let Plan { flags, config, batches, .. } = self.plan;
        let parameters = config.parameter_count() as f64;
        let trainable = self.trainable as f64;
        let passes = flags.accumulate as f64;
        let recipe = flags.precision();
        let bucket = match strategy {
            Strategy::ShardWeights => (parameters / SHARDED_BUCKETS).min(MAX_SHARDED_BUCKET),
            _ => BUCKET,
        };
        let buckets = |elements: f64| (elements / bucket).ceil().max(1.0);
        // Each of these is so many reduce-scatters or all-gathers, of so many elements of some size.
        let gradients = |times| (times, trainable, flags.reduce_dtype.dtype().size());
        let weight_size = if recipe.is_simulated() { 4 } else { recipe.dtype().size() };
        let weights = |times| (times, parameters, weight_size);
        // Each group of transfers comes with the time of the work that it may hide behind.
        let groups = match strategy {
            Strategy::Plain => vec![(vec![gradients(2.0)], step.backward / passes)],
            Strategy::Shard => vec![
                (vec![gradients(1.0)], step.backward / passes),
                (vec![(1.0, trainable, 4)], 0.0),
            ],
            Strategy::ShardWeights => vec![
                (vec![weights(passes)], step.forward),
                (vec![weights(passes * (1.0 + step.recomputed)), gradients(passes)], step.backward),
            ],
        };
        let hops = ranks as f64 - 1.0;
        let bandwidth = self.flags.bandwidth.unwrap_or(f64::INFINITY);
        let mut sent = 0.0;
        let mut communication = 0.0;
        let mut exposed = 0.0;
        for (transfers, beside) in groups {
            let mut seconds = 0.0;
            let mut count: f64 = 1.0;
            for (times, elements, size) in transfers {
                let bytes = times * hops * elements * size as f64 / ranks as f64;
                sent += bytes;
                seconds +=
                    bytes / bandwidth + times * hops * buckets(elements) * self.flags.latency / 1e6;
                count = count.max(buckets(elements));
            }
            communication += seconds;
            // One bucket is never hidden: the first weights of a pass, or its last gradients.
            exposed += seconds - seconds.min(beside) * (count - 1.0) / count;
        }
        let total = step.total + exposed;
        Row {
            ranks,
            sent_bytes: sent as u64,
            communication_ms: 1e3 * communication,
            exposed_ms: 1e3 * exposed,
            step_ms: 1e3 * total,
            tokens_per_s: ranks as f64 * batches.tokens_per_step() / total,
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
