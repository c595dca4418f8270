//! `halfstep plan`: the time, the memory and the cost of a run, from a few of its steps.

mod projection;
mod strategies;

use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use halfstep::check::Machine;
use halfstep::lab::{self, Bound, Profile, Run};
use halfstep::optim::Captured;
use halfstep::{Device, Launch, Phase};
use projection::{Projector, Step};
use serde_json::{Value, json};

use crate::streams::plural;
use crate::train::{self, Plan, TrainState, quiet_run};
use crate::{Failure, hardware};

/// The steps that run first, to fill the pool, create the optimizer's moments and record the graph.
const WARM_UP: u32 = 2;
/// After the warm-up, steps are timed for this long. At least three are timed.
const TIMED: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(mut_args = train::hiding(&["sample", "tensorboard", "out", "resume", "checkpoint_every"]))]
pub struct Flags {
    /// What the machine, or with --ranks each card, costs an hour, in any currency
    #[arg(long, value_parser = train::not_negative)]
    price: Option<f64>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    projection: projection::Flags,
    #[command(flatten)]
    pub train: train::Flags,
}

/// What is known of one rank's step.
struct Estimate {
    report: Value,
    /// The report as a table, if the step was measured.
    text: String,
    step: Step,
    /// Where the step's time comes from, as the end of a sentence.
    basis: String,
}

pub fn run(mut flags: Flags) -> Result<(), Failure> {
    flags.train.out = None;
    flags.train.resume = false;
    flags.train.reader.is_estimate = true;
    let Some(ranks) = flags.projection.ranks else {
        let Estimate { mut report, text, .. } = measured(flags.train, flags.price, Duration::ZERO)?;
        report["projection"] = Value::Null;
        show!("{}", if flags.json { format!("{report:#}") } else { text });
        return Ok(());
    };
    let start = Instant::now();
    let plan = Plan::dry(flags.train.clone())?;
    let reading = start.elapsed();
    let limit = flags.train.memory.unwrap_or(plan.device.memory()?.limit);
    let here = flags.projection.tflops.is_none().then(|| runnable(&plan, flags.train));
    let Estimate { mut report, text, step, basis } = match here.transpose()?.flatten() {
        Some(train) => measured(train, flags.price, reading)?,
        None => unmeasured(&plan, flags.projection.tflops)?,
    };
    let projector = Projector::new(&flags.projection, &plan, step)?;
    let rows = projector.rows(ranks);
    let verdicts = strategies::judge(&projector, ranks, limit, flags.price)?;
    if flags.json {
        report["projection"] = json!(rows);
        report["projected_from"] = basis.into();
        report["card_bytes"] = limit.into();
        report["strategies"] = json!(verdicts);
        show!("{report:#}");
    } else {
        let gap = if text.is_empty() { "" } else { "\n\n" };
        show!(
            "{text}{gap}This is a projection, not a measurement: the cost of a ring, and {basis}."
        );
        show!("{}\n", projection::table(&rows));
        let cards = format!("{} of {}", plural(ranks, "card"), ByteSize(limit as u64));
        show!("Projected onto {cards}, for {}:", plural(plan.flags.steps(), "step"));
        show!("{}", strategies::table(&verdicts));
    }
    Ok(())
}

/// Returns the flags with which this device can take a step of the run, if there are any. Among ranks
/// `--memory` is the size of their cards, so it is dropped if one rank alone would need more.
fn runnable(plan: &Plan, mut flags: train::Flags) -> Result<Option<train::Flags>> {
    let planner = plan.memory_planner();
    let limit = plan.device.memory()?.limit;
    if let Some(cap) = flags.memory
        && planner.needs_among(1, planner.max_savings())?.reserved <= cap.min(limit)
    {
        return Ok(Some(flags));
    }
    flags.memory = None;
    Ok((planner.needs_among(1, plan.savings)?.reserved <= limit).then_some(flags))
}

/// Projects the step from a dry run, at so many `tflops` or else at this device's peak rates.
fn unmeasured(plan: &Plan, tflops: Option<f64>) -> Result<Estimate> {
    let launches = plan.launches()?;
    let roofline = tflops.is_none().then(|| lab::Roofline::of(plan.device)).transpose()?;
    let rate = tflops.unwrap_or_default();
    let seconds = |launches: Vec<&Launch>| match roofline {
        Some(roofline) => roofline.floor(launches).0,
        None => launches.iter().map(|launch| launch.flops as f64).sum::<f64>() / (rate * 1e12),
    };
    let speed = match roofline {
        Some(_) => format!(
            "the peak rates of {}, which cannot hold the run; give --tflops for other cards",
            plan.device
        ),
        None => format!("{rate} TFLOP/s a card"),
    };
    let in_phase = |phase| seconds(launches.iter().filter(|x| x.phase == phase).collect());
    let parameters = plan.config.parameter_count() as u64;
    Ok(Estimate {
        report: json!({ "parameters": parameters, "settings": plan.flags }),
        text: String::new(),
        step: Step::new(plan, seconds(launches.iter().collect()), in_phase),
        basis: format!("a dry run of {parameters} parameters at {speed}"),
    })
}

/// Takes a few steps on this device. `reading` is the time that the data took, if it has been read.
fn measured(
    flags: train::Flags,
    price: Option<f64>,
    reading: Duration,
) -> Result<Estimate, Failure> {
    // The roofline is measured first, so that its buffers do not count against the model's memory.
    lab::Roofline::of(flags.hardware.open()?)?;
    let start = Instant::now();
    let mut state = TrainState::new(Plan::new(flags)?)?;
    let starting = reading + start.elapsed();
    let (report, step) = measure(&mut state, starting, price).map_err(Failure::Run)?;
    let text = format!("{}\n\n{}", Machine::of(state.plan.device)?, table(&report));
    Ok(Estimate { report, text, step, basis: "one rank's step".into() })
}

fn measure(
    state: &mut TrainState,
    starting: Duration,
    price: Option<f64>,
) -> Result<(Value, Step)> {
    let TrainState { plan, model, optimizer, graphs, .. } = state;
    let Plan { ref flags, ref config, ref batches, device, savings, needs, .. } = *plan;
    let steps = f64::from(flags.steps());
    let mut captured = Captured::new(flags.loss(&**model)).graphs(*graphs);
    let mut ahead = batches.prefetch_packed(0..u32::MAX.into(), device)?;
    let mut step = |run: &mut Run| {
        let start = Instant::now();
        let batch = ahead.next().expect("the batches have no end")?;
        run.step(&**model, optimizer, |optimizer| captured.step(optimizer, &batch))
            .map(|_| start.elapsed().as_secs_f64())
    };
    let warming: f64 = (0..WARM_UP).map(|_| step(&mut quiet_run(0))).sum::<Result<_, _>>()?;
    let mut run = quiet_run(0);
    let start = Instant::now();
    let mut count = 0;
    while count < 3 || start.elapsed() < TIMED && count < flags.steps() {
        step(&mut run)?;
        count += 1;
    }
    // Packed steps differ in their tokens, so the timed ones are scaled to an average one.
    let tokens: u64 = (WARM_UP..WARM_UP + count).map(|step| batches.tokens_in(step.into())).sum();
    let each = start.elapsed().as_secs_f64() * batches.tokens_per_step() / tokens as f64;
    let waits = run.finish()?.curve("data_ms");
    let waiting = waits.iter().map(|x| x.1).sum::<f64>() / 1e3 / waits.len() as f64;
    let watching = match flags.watch {
        0 => 0.0,
        every => (step(&mut quiet_run(1))? - each).max(0.0) * (steps / every as f64).ceil(),
    };
    // The steps that ran may not include the fullest one.
    let may_grow = flags.watch > 0 || batches.is_packed();
    let peak = device.memory()?.peak.max(if may_grow { needs.peak } else { 0 });
    // A graph would hold its memory beside that of the profiled step.
    let batch = ahead.next().expect("the batches have no end")?;
    drop((captured, ahead));
    let mut plain = Captured::new(flags.loss(&**model));
    let (_, profile) = lab::profile(&**model, || plain.step(optimizer, &batch))?;

    let earlier = flags.validation_tokens(batches, false);
    let last = flags.validation_tokens(batches, true);
    let start = Instant::now();
    let rows = batches.validation(earlier);
    let mut timed = 0;
    let goes_on = |done| {
        let goes_on = done < 2 || start.elapsed() < TIMED / 3;
        timed += usize::from(goes_on);
        Ok(goes_on)
    };
    optimizer.autocast(|| rows.score_while(&**model, goes_on))?;
    let held_out = batches.held_out_tokens() as f64 * batches.held_out_corpus.scale;
    // A run that validates between its steps also does so before the first.
    let earlier_count = (flags.steps() - 1).checked_div(flags.eval_every.unwrap_or_default());
    let validated = f64::from(earlier_count.map_or(0, |count| count + 1))
        * held_out.min(earlier as f64)
        + held_out.min(last as f64);
    let validating =
        start.elapsed().as_secs_f64() / rows.positions(timed).max(1) as f64 * validated;
    let total = (starting + batches.corpus.time_saved).as_secs_f64()
        + (warming - f64::from(WARM_UP) * each).max(0.0)
        + steps * each
        + watching
        + validating;

    let shares = shares(&profile, device, each, waiting);
    let planner = plan.memory_planner();
    let figures = json!({
        "parameters": config.parameter_count() as u64,
        "step_ms": 1e3 * each,
        "tokens_per_s": batches.tokens_per_step() / each,
        "total_s": total,
        "validation_s": validating,
        "cost": price.map(|price| price * total / 3600.0),
        "peak_bytes": peak,
        "limit_bytes": device.memory()?.limit,
        "bottleneck": shares.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(cause, _)| cause),
        "shares": Value::from_iter(shares),
        "largest_batch": planner.largest_batch(savings),
        "largest_batch_with_savings": planner.largest_batch(planner.max_savings()),
        "savings": savings,
        "settings": flags,
    });

    let seconds = |phase: Phase| {
        let rows = profile.phases.iter().filter(|row| row.name == phase.to_string());
        rows.map(|row| row.seconds).sum()
    };
    Ok((hardware::described(figures, device)?, Step::new(plan, each, seconds)))
}

/// Returns the share of a step's time that goes to each cause.
fn shares(profile: &Profile, device: Device, each: f64, waiting: f64) -> [(&'static str, f64); 4] {
    let bound_by = |bound| {
        let kernels = profile.kernels.iter().filter(|row| row.bound == bound);
        kernels.fold(0.0, |sum, row| sum + row.seconds)
    };
    // On the CPU the profiled step is like any other. On a GPU it runs without a graph, so only the
    // time of its kernels is meaningful.
    let whole = match device {
        Device::Cpu => profile.seconds + waiting,
        _ => each.max(profile.kernel_seconds + waiting),
    };
    let causes = [
        ("arithmetic", bound_by(Bound::Arithmetic)),
        ("memory bandwidth", bound_by(Bound::Memory)),
        ("data", waiting),
        ("launches", (whole - profile.kernel_seconds - waiting).max(0.0)),
    ];
    causes.map(|(cause, seconds)| (cause, seconds / whole))
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.1} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

fn money(amount: f64) -> String {
    format!("{amount:.*}", if amount < 1.0 { 4 } else { 2 })
}

fn table(report: &Value) -> String {
    let number = |key: &str| report[key].as_f64().unwrap_or_default();
    let [peak, limit] = ["peak_bytes", "limit_bytes"].map(|key| ByteSize(number(key) as u64));
    let shares = report["shares"].as_object().into_iter().flatten();
    let shares: Vec<_> = shares
        .map(|(cause, x)| format!("{cause} {:.0}%", 100.0 * x.as_f64().unwrap_or_default()))
        .collect();
    let savings =
        if report["device"] == "cpu" { "--recompute all" } else { "--recompute all --offload" };
    let step = number("step_ms");
    let rate = number("tokens_per_s");
    let total = duration(number("total_s"));
    let validation = duration(number("validation_s"));
    let steps = plural(&report["settings"]["steps"], "step");
    let bottleneck = report["bottleneck"].as_str().unwrap_or_default();
    let largest = &report["largest_batch"];
    let with_savings = &report["largest_batch_with_savings"];
    let cost = report["cost"].as_f64();
    format!(
        "step           {step:.2} ms, {rate:.0} tokens/s\n\
         total          {total} for {steps}, of which validation takes {validation}\n\
         peak memory    {peak} of {limit}\n\
         bottleneck     {bottleneck} ({})\n\
         largest batch  {largest}, or {with_savings} with {savings}{}",
        shares.join(", "),
        cost.map_or("".into(), |x| format!("\ncost           {}", money(x)))
    )
}
