//! `plan --ranks`: projects a run onto several ranks, from one rank's step and a ring all-reduce.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Serialize;

use crate::train::{self, TrainState};

/// The number of elements in one of the optimizer's gradient buckets.
const BUCKET: f64 = (1 << 21) as f64;

#[derive(clap::Args)]
#[command(next_help_heading = "Projection")]
pub struct Flags {
    /// Project the run onto up to this many ranks, each with this --batch
    #[arg(long, value_name = "N", value_parser = train::size, requires = "bandwidth")]
    ranks: Option<usize>,
    /// What each rank's link carries in one direction, as in 25GB/s or 100Gbit/s
    #[arg(long, value_name = "RATE", value_parser = rate, requires = "ranks")]
    bandwidth: Option<f64>,
    /// The microseconds of one hop
    #[arg(long, value_name = "US", default_value_t = 10.0, value_parser = train::not_negative)]
    latency: f64,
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

/// What was measured on one rank.
pub struct Measured {
    pub step_s: f64,
    /// The time of the last micro-batch's backward pass, during which gradients can be reduced.
    pub backward_s: f64,
}

#[derive(Serialize)]
pub struct Row {
    ranks: usize,
    communication_ms: f64,
    /// The part of the communication that the backward pass does not hide.
    exposed_ms: f64,
    step_ms: f64,
    tokens_per_s: f64,
    efficiency: f64,
    optimizer_bytes: usize,
}

impl Flags {
    /// Projects the run onto each power of two below `--ranks`, and onto `--ranks` itself.
    pub fn project(&self, state: &TrainState, one: &Measured) -> Option<Vec<Row>> {
        let flags = &state.plan.flags;
        let trainable = state.trainable() as f64;
        let (most, bandwidth) = self.ranks.zip(self.bandwidth)?;
        let buckets = (trainable / BUCKET).ceil().max(1.0);
        let row = |ranks: usize| {
            let hops = ranks as f64 - 1.0;
            // This is the time of a reduce-scatter or an all-gather. An all-reduce is one of each.
            let ring = |size: f64| {
                hops * (trainable * size / ranks as f64 / bandwidth + buckets * self.latency / 1e6)
            };
            let reduce_scatter = ring(flags.reduce_dtype.dtype().size() as f64);
            let during = if flags.shard { reduce_scatter } else { 2.0 * reduce_scatter };
            let after = if flags.shard { ring(4.0) } else { 0.0 };
            // The first bucket cannot start until backward has filled it, nor the last until
            // backward ends.
            let hidden = during.min(one.backward_s) * (buckets - 1.0) / buckets;
            let step_s = one.step_s + during - hidden + after;
            Row {
                ranks,
                communication_ms: 1e3 * (during + after),
                exposed_ms: 1e3 * (during - hidden + after),
                step_ms: 1e3 * step_s,
                tokens_per_s: ranks as f64 * state.plan.batches.tokens_per_step() / step_s,
                efficiency: one.step_s / step_s,
                optimizer_bytes: state.optimizer.state_bytes()
                    / if flags.shard { ranks } else { 1 },
            }
        };
        let powers = (0..).map(|power| 1 << power).take_while(|&ranks| ranks < most);
        Some(powers.chain([most]).map(row).collect())
    }
}

pub fn table(rows: &[Row]) -> String {
    let heading = "This is a projection, not a measurement: one rank's step, and the cost of a ring all-reduce.\n\
        ranks     step ms  communication ms  not hidden    tokens/s  efficiency  optimizer a rank";
    rows.iter().fold(heading.into(), |table, row| {
        let Row { ranks, step_ms, communication_ms, exposed_ms, tokens_per_s, .. } = row;
        format!(
            "{table}\n{ranks:>5}  {step_ms:>10.2}  {communication_ms:>16.2}  {exposed_ms:>10.2}  {tokens_per_s:>10.0}  {:>9.0}%  {:>16}",
            100.0 * row.efficiency,
            ByteSize(row.optimizer_bytes as u64).to_string()
        )
    })
}
