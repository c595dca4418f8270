//! What a run says before its first step, and its `summary.json`.

use anyhow::Result;
use halfstep::lab::Finding;
use halfstep::ranks;
use serde_json::{Value, json};

use super::{Ending, Setup, Totals, earlier};
use crate::hardware;

/// Says what is about to be trained, and how.
pub fn announce(setup: &Setup) -> Result<()> {
    let Setup { flags, model, batches, savings, carrier, .. } = setup;
    let (device, config, precision) = (model.device(), model.config(), flags.precision());
    let of = flags.lora.map(|_| format!("{} of ", setup.learnt())).unwrap_or_default();
    let parameters = config.parameter_count();
    say!(
        "Training {of}{parameters} parameters in {precision} on {device} ({})",
        device.describe()?
    );
    if let Some(carrier) = carrier {
        let (ranks, rows) = (ranks::count(), batches.rows());
        say!("Ranks: {ranks}, with {rows} rows a step in all. Gradients go through {carrier}");
    }
    let (corpus, steps) = (&batches.corpus, flags.steps());
    let records = match corpus.records {
        0 => String::new(),
        1 => "1 record of ".into(),
        count => format!("{count} records of "),
    };
    let epochs = f64::from(steps) / batches.steps_per_epoch();
    let places = if epochs < 1.0 { 3 } else { 1 };
    say!(
        "The data has {records}{} tokens, and the run takes {epochs:.places$} epochs over it",
        corpus.tokens.len
    );
    batches.warning.as_ref().inspect(|warning| say!("warning: {warning}"));
    if flags.val_fraction > 0.0 && batches.held_out.len() == 0 {
        say!("At this --val-fraction, it is too short to keep any for validation");
    }
    let held_out = batches.held_out.iter().next().map(|row| corpus.tokens.files_from(row.start));
    if let Some([first, ..]) = held_out.as_deref() {
        say!(
            "warning: none of the data from {first} on is trained on, since the tail is kept for validation; put it earlier, or lower --val-fraction"
        );
    }
    if flags.memory.is_some() {
        let and = if savings.optimizer {
            format!(", and the optimizer and {} blocks are offloaded", savings.offloaded)
        } else {
            String::new()
        };
        let (recomputed, layers) = (savings.recomputed, config.layers());
        say!("To fit --memory, {recomputed} of {layers} blocks are recomputed{and}");
    }
    Ok(())
}

pub fn of(setup: &Setup, totals: &Totals, findings: &[Finding], ending: &Ending) -> Result<Value> {
    let device = setup.model.device();
    let memory = device.memory()?;
    let mut summary = json!({
        "status": ending.status(),
        "error": ending.error.as_ref().map(|error| format!("{error:#}")),
        "parameters": setup.model.config().parameter_count() as u64,
        "findings": findings,
        "steps": totals.steps,
        "skipped_steps": totals.skipped,
        "loss": totals.loss,
        "val_loss": totals.val_loss,
        "val_tokens": totals.val_tokens,
        "records": setup.batches.corpus.records,
        "epochs": f64::from(totals.steps) / setup.batches.steps_per_epoch(),
        "tokens_per_s": totals.tokens as f64 / totals.seconds,
        "peak_bytes": totals.peak_bytes,
        "reserved_bytes": memory.reserved,
        "saved_bytes": totals.saved_bytes,
        "optimizer_bytes": setup.optimizer.state_bytes(),
        "ranks": ranks::count(),
        "each_rank": ending.each_rank,
        "carrier": setup.carrier,
        "savings": setup.savings,
        "settings": setup.flags,
        "fixed_settings": earlier::fixed(&setup.settings),
    });
    for (key, value) in hardware::description(device)?.as_object().into_iter().flatten() {
        summary[key] = value.clone();
    }
    Ok(summary)
}
