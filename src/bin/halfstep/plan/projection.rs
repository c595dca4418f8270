//! `plan --ranks`: projects a run onto several ranks, from one rank's step and a ring all-reduce.

use bytesize::ByteSize;
use serde::Serialize;

use crate::train;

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
fn rate(word: &str) -> Result<f64, &'static str> {
    let word = word.trim();
    let size = ["/s", "/S", "ps"].iter().find_map(|end| word.strip_suffix(end)).unwrap_or(word);
    let bits = size.strip_suffix("bit").or_else(|| size.strip_suffix('b'));
    if bits.is_some() && !size.ends_with("bit") && !size.contains(char::is_uppercase) {
        return Err("that could be bits or bytes; write Gbit/s or GB/s");
    }
    let count = bits.unwrap_or(size).parse().ok().filter(|&ByteSize(count)| count > 0);
    let count = count.ok_or("expected a rate above 0, such as 25GB/s or 100Gbit/s")?;
    Ok(count.0 as f64 / if bits.is_some() { 8.0 } else { 1.0 })
}

/// What was measured on one rank.
pub struct Measured {
    pub step_s: f64,
    /// The time of the last micro-batch's backward pass, during which gradients can be reduced.
    pub backward_s: f64,
    pub tokens: f64,
    pub trainable: f64,
    /// The bytes that one element of a gradient takes between ranks.
    pub reduce_bytes: f64,
    pub optimizer_bytes: usize,
    pub shards: bool,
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
    pub fn project(&self, one: &Measured) -> Option<Vec<Row>> {
        let (most, bandwidth) = self.ranks.zip(self.bandwidth)?;
        let buckets = (one.trainable / BUCKET).ceil().max(1.0);
        let row = |ranks: usize| {
            let hops = ranks as f64 - 1.0;
            // This is the time of a reduce-scatter or an all-gather. An all-reduce is one of each.
            let ring = |size: f64| {
                hops * (one.trainable * size / ranks as f64 / bandwidth
                    + buckets * self.latency / 1e6)
            };
            let (during, after) = if one.shards {
                (ring(one.reduce_bytes), ring(4.0))
            } else {
                (2.0 * ring(one.reduce_bytes), 0.0)
            };
            // The first bucket cannot start until backward has filled it, nor the last until
            // backward ends.
            let hidden = during.min(one.backward_s) * (buckets - 1.0) / buckets;
            let step_s = one.step_s + during - hidden + after;
            Row {
                ranks,
                communication_ms: 1e3 * (during + after),
                exposed_ms: 1e3 * (during - hidden + after),
                step_ms: 1e3 * step_s,
                tokens_per_s: ranks as f64 * one.tokens / step_s,
                efficiency: one.step_s / step_s,
                optimizer_bytes: one.optimizer_bytes / if one.shards { ranks } else { 1 },
            }
        };
        let powers = (0..).map(|power| 1 << power).take_while(|&ranks| ranks < most);
        Some(powers.chain([most]).map(row).collect())
    }
}

pub fn table(rows: &[Row]) -> String {
    let mut lines = vec![
        "This is a projection, not a measurement: one rank's step, and the cost of a ring all-reduce.".to_owned(),
        "ranks     step ms  communication ms  not hidden    tokens/s  efficiency  optimizer a rank".to_owned(),
    ];
    lines.extend(rows.iter().map(|x| {
        format!(
            "{:>5}  {:>10.2}  {:>16.2}  {:>10.2}  {:>10.0}  {:>9.0}%  {:>16}",
            x.ranks,
            x.step_ms,
            x.communication_ms,
            x.exposed_ms,
            x.tokens_per_s,
            100.0 * x.efficiency,
            ByteSize(x.optimizer_bytes as u64).to_string()
        )
    }));
    lines.join("\n")
}
