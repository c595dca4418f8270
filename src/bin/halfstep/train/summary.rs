//! What a run says before its first step, and its `summary.json`.

use anyhow::{Result, bail};
use halfstep::lab::{Finding, Run};
use halfstep::{Error, ranks};
use serde_json::{Value, json};

use super::{Ending, Plan, TrainState, previous};
use crate::hardware;
use crate::streams::plural;

/// Says what is about to be trained, and how.
pub fn announce(state: &TrainState) -> Result<()> {
    let TrainState { plan: Plan { flags, config, batches, device, savings, .. }, carrier, .. } =
        state;
    let precision = flags.precision();
    let of = flags.lora.map(|_| format!("{} of ", state.trainable())).unwrap_or_default();
    let parameters = config.parameter_count();
    say!(
        "Training {of}{parameters} parameters in {precision} on {device} ({})",
        device.describe()?
    );
    if state.plan.is_simulated() {
        say!(
            "The recipe is simulated here: it rounds as the real one does, but has none of its speed"
        );
    }
    if let Some(carrier) = carrier {
        let rows = plural(flags.batch_config().global_batch(), "row");
        say!(
            "Ranks: {}, with {rows} a step in all. Gradients go through {carrier}",
            ranks::count()
        );
    }
    let mut data = plural(batches.corpus.tokens(), "token");
    if batches.corpus.records > 0 {
        data = format!("{} of {data}", plural(batches.corpus.records, "record"));
    }
    let epochs = f64::from(flags.steps()) / batches.steps_per_epoch();
    let places = if epochs < 1.0 { 3 } else { 1 };
    say!("The data has {data}, and the run takes {epochs:.places$} epochs over it");
    batches.warnings.iter().for_each(|warning| say!("warning: {warning}"));
    if flags.val_fraction > Some(0.0) && batches.held_out_tokens() == 0 {
        say!("At this --val-fraction, the data is too short to keep any for validation");
    }
    if flags.memory.is_some() {
        let offloads =
            format!(", and offloads the optimizer and {}", plural(savings.offloaded, "block"));
        let offloads = if savings.optimizer { &offloads } else { "" };
        let blocks = plural(config.layers(), "block");
        say!("To fit --memory, the run recomputes {} of {blocks}{offloads}", savings.recomputed);
    }
    Ok(())
}

/// Says which step `--keep-best` has kept.
pub fn announce_best(TrainState { totals, .. }: &TrainState) {
    let Some((step, loss)) = totals.best else { return };
    say!("The saved model is that of step {step}, whose val_loss of {loss:.4} was the lowest");
    if let Some(initial) = totals.initial_val_loss.filter(|&initial| initial < loss) {
        say!("warning: the val_loss was lower still before step 1, at {initial:.4}");
    }
}

/// Gives the run the model, the data and the settings that its report states.
pub fn describe(TrainState { plan, .. }: &TrainState, run: &mut Run) -> Result<()> {
    let Plan { flags, config, settings, .. } = plan;
    let mut facts = json!(flags);
    if flags.data.is_empty() {
        facts["data"] = "the built-in text".into();
    }
    let family = settings.get("the model's model_type").map(|name| name.trim_matches('"'));
    facts["architecture"] = family.into();
    facts["parameters"] = json!(config.parameter_count() as u64);
    facts["layers"] = config.layers().into();
    facts["width"] = config.width().into();
    facts["vocabulary"] = config.vocabulary().into();
    facts["data_fingerprint"] = json!(settings.get("--data"));
    facts["from_fingerprint"] = json!(settings.get("--from"));
    facts["defaults_version"] = settings.get(previous::VERSION).map_or("1", String::as_str).into();
    facts["simulated"] = plan.is_simulated().into();
    for (name, value) in facts.as_object().into_iter().flatten() {
        run.describe(name, value)?;
    }
    Ok(())
}

pub fn of(state: &TrainState, findings: &[Finding], ending: &Ending) -> Result<Value> {
    let TrainState { plan, totals, .. } = state;
    let unfinished = if ending.error.is_some() { "failed" } else { "stopped" };
    let summary = json!({
        "status": if ending.has_model { "finished" } else { unfinished },
        "error": ending.error.as_ref().map(|error| format!("{error:#}")),
        "simulated": plan.is_simulated(),
        "parameters": plan.config.parameter_count() as u64,
        "findings": findings,
        "steps": totals.steps,
        "skipped_steps": totals.skipped,
        "loss": totals.loss,
        "val_loss": totals.val_loss,
        "val_tokens": totals.val_tokens,
        "initial_val_loss": totals.initial_val_loss,
        "best_val_loss": totals.best.map(|(_, loss)| loss),
        "model_step": ending.has_model.then(|| state.model_step()),
        "real_token_share": totals.tokens as f64 / (totals.tokens + totals.padding) as f64,
        "records": plan.batches.corpus.records,
        "epochs": f64::from(totals.steps) / plan.batches.steps_per_epoch(),
        "tokens_per_s": totals.tokens as f64 / totals.seconds,
        "peak_bytes": totals.peak_bytes,
        "reserved_bytes": ending.reserved_bytes.unwrap_or(plan.device.memory()?.reserved),
        "saved_bytes": totals.saved_bytes,
        "optimizer_bytes": state.optimizer.state_bytes(),
        "ranks": ranks::count(),
        "each_rank": ending.each_rank,
        "carrier": state.carrier,
        "savings": plan.savings,
        "settings": plan.flags,
        "fixed_settings": previous::fixed(&plan.settings),
    });
    hardware::described(summary, plan.device)
}

/// Gathers a record of each rank. It fails if their weights differ, as after a hardware fault.
pub fn each_rank(TrainState { model, optimizer, totals, .. }: &TrainState) -> Result<Vec<Value>> {
    let mut checksum = 0;
    for parameter in model.parameters().iter().filter(|x| !x.is_frozen()) {
        let values = parameter.value().to_vec::<f32>()?;
        checksum = crc32c::crc32c_append(checksum, bytemuck::cast_slice(&values));
    }
    let all = ranks::gather(&json!({
        "host": sysinfo::System::host_name(),
        "device": model.device().to_string(),
        "threads": halfstep::threads(),
        "peak_bytes": totals.peak_bytes,
        "optimizer_bytes": optimizer.state_bytes(),
        "weights_crc32c": checksum,
    }))?;
    let differs = |rank: &Value| rank["weights_crc32c"] != all[0]["weights_crc32c"];
    if let Some(rank) = all.iter().position(differs) {
        bail!(Error::Ranks(format!("the weights of ranks 0 and {rank} have drifted apart")));
    }
    Ok(all)
}
