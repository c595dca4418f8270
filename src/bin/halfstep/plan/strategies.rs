//! Which of plain ranks, `--shard` and `--shard-weights` fits a run into each rank's card.

use anyhow::Result;
use bytesize::ByteSize;
use halfstep::Error;
use halfstep::memory::Memory;
use serde::Serialize;

use super::projection::{Projector, Row, Strategy};
use crate::train::{MemoryPlanner, Plan};

/// What one strategy would make of the run.
#[derive(Serialize)]
pub struct Verdict {
    strategy: Strategy,
    fits: bool,
    /// The reason why the run cannot use this strategy at all.
    refusal: Option<String>,
    #[serde(flatten)]
    figures: Option<Figures>,
}

#[derive(Serialize)]
struct Figures {
    /// Whether the figures are those with `--recompute all`, which the run has or needs.
    recomputes: bool,
    /// The memory that each rank needs.
    needed_bytes: usize,
    total_s: f64,
    cost: Option<f64>,
    #[serde(flatten)]
    row: Row,
}

/// Judges each strategy by a dry run on so many `ranks`, whose tensors may take `limit` bytes each.
/// Each rank costs `price` an hour.
pub fn judge(
    projector: &Projector,
    ranks: usize,
    limit: usize,
    price: Option<f64>,
) -> Result<Vec<Verdict>> {
    let verdict = |strategy| match needs(projector.plan, strategy, ranks, limit) {
        Ok((recomputes, memory)) => {
            let step = projector.step.recomputing(recomputes.into());
            let row = projector.row(ranks, strategy, step);
            let total_s = row.step_ms / 1e3 * f64::from(projector.plan.flags.steps());
            let cost = price.map(|price| price * ranks as f64 * total_s / 3600.0);
            let figures = Figures { recomputes, needed_bytes: memory.reserved, total_s, cost, row };
            let fits = memory.reserved <= limit;
            Ok(Verdict { strategy, fits, refusal: None, figures: Some(figures) })
        }
        Err(error @ (Error::Setting(_) | Error::Op { .. })) if strategy != Strategy::Plain => {
            Ok(Verdict { strategy, fits: false, refusal: Some(error.to_string()), figures: None })
        }
        Err(error) => Err(error.into()),
    };
    [Strategy::Plain, Strategy::Shard, Strategy::ShardWeights].into_iter().map(verdict).collect()
}

/// Returns the memory of each rank, and whether that is with all blocks recomputed. They are if the
/// flags say so, or if the run is otherwise past the `limit`.
fn needs(
    plan: &Plan,
    strategy: Strategy,
    ranks: usize,
    limit: usize,
) -> halfstep::Result<(bool, Memory)> {
    let mut flags = plan.flags.clone();
    flags.shard = strategy == Strategy::Shard;
    flags.shard_weights = strategy == Strategy::ShardWeights;
    let planner = MemoryPlanner { flags: &flags, ..plan.memory_planner() };
    let mut savings = planner.asked_savings();
    let memory = planner.needs_among(ranks, savings)?;
    if savings.recomputed > 0 || memory.reserved <= limit {
        return Ok((savings.recomputed > 0, memory));
    }
    savings.recomputed = plan.config.layers();
    Ok((true, planner.needs_among(ranks, savings)?))
}

pub fn table(verdicts: &[Verdict]) -> String {
    let heading = "strategy         fits                  memory a rank  sent a step     step ms  not hidden    tokens/s      total";
    verdicts.iter().fold(heading.into(), |table, verdict| {
        let name = match verdict.strategy {
            Strategy::Plain => "plain ranks",
            Strategy::Shard => "--shard",
            Strategy::ShardWeights => "--shard-weights",
        };
        let Some(Figures { recomputes, needed_bytes, total_s, cost, row }) = &verdict.figures else {
            let refusal = verdict.refusal.as_deref().unwrap_or_default();
            return format!("{table}\n{name:<15}  no: {refusal}");
        };
        let [needed, sent] = [*needed_bytes as u64, row.sent_bytes].map(|x| ByteSize(x).to_string());
        if !verdict.fits {
            return format!("{table}\n{name:<15}  no, even recomputing  {needed:>13}");
        }
        let fits = if *recomputes { "with --recompute all" } else { "yes" };
        let Row { step_ms, exposed_ms, tokens_per_s, .. } = row;
        let total = super::duration(*total_s);
        let cost = cost.map(|cost| format!(", costing {}", super::money(cost))).unwrap_or_default();
        format!(
            "{table}\n{name:<15}  {fits:<20}  {needed:>13}  {sent:>11}  {step_ms:>10.2}  {exposed_ms:>10.2}  {tokens_per_s:>10.0}  {total:>9}{cost}"
        )
    })
}
