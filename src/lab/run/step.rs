//! Taking one step of a run: timing it, watching it, and applying the diagnosis to it.

use std::time::{Duration, Instant};

use super::Run;
use super::files::NUMERICS_LOG;
use crate::base::error::require;
use crate::base::random::RngState;
use crate::checkpoint::contents::{from_json, to_json};
use crate::lab::Outcome;
use crate::lab::numerics::collector::Collector;
use crate::lab::numerics::diagnosis::waits::slowest;
use crate::lab::numerics::harm::{ErrorMeter, with_ranking};
use crate::lab::numerics::replay::{Replay, Work};
use crate::lab::numerics::watcher::{StepReadings, WatchedStep};
use crate::lab::paths::Paths;
use crate::nn::Module;
use crate::optim::{Optimizer, StatsLevel, Step};
use crate::tensor::Context;
use crate::tensor::observer::{Wait, observe};
use crate::{Error, Result, ranks};

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Run {
    /// Takes one training step. `work` must run all its forward and backward passes, and then call
    /// [`Optimizer::step`] once on the optimizer that it is given. `model` supplies the modules'
    /// names.
    ///
    /// To inspect a step, the run calls `work` again with the same random state and an optimizer
    /// that collects gradients without updating the weights. Buffers do not change in such a
    /// replay. So fetch the batch outside `work`, and let `work` change nothing else.
    pub fn step(
        &mut self,
        model: &(impl Module + ?Sized),
        optimizer: &mut Optimizer,
        mut work: impl FnMut(&mut Optimizer) -> Result<Step>,
    ) -> Result<Step> {
        let paths = &|| Paths::of(model);
        if self.is_outside_dry_run() {
            return Self::new("").watch(self.watch.min(1)).take_step(paths, optimizer, &mut work);
        }
        self.diagnosis.reopen();
        self.closing_loss = None;
        let known = self.findings().len();
        let result = self.take_step(paths, optimizer, &mut work);
        self.announce(known);
        result.inspect_err(|error| self.fail(error))
    }

    /// Records the facts that the run can find out by itself, as it meets a recipe.
    fn describe_step(&mut self, paths: &Paths, optimizer: &Optimizer) -> Result<()> {
        let device = optimizer.device()?;
        let recipe = optimizer.recipe();
        let random = RngState::current();
        let [parameters, trainable] = paths.sizes();
        let Outcome { setup, simulated, steps, .. } = &mut self.outcome;
        *simulated |= device.simulates(recipe);
        setup.fill("parameters", parameters);
        if trainable < parameters {
            setup.fill("trainable", trainable);
        }
        setup.fill("precision", recipe.to_string());
        optimizer.describe().into_iter().for_each(|(name, value)| setup.fill(name, value));
        setup.fill("seed", random.seed);
        if *steps == 0 {
            setup.fill("draws_before_step_1", random.offset);
        }
        setup.fill("ranks", ranks::count());
        setup.fill("device", device.to_string());
        setup.fill("hardware", device.describe()?);
        Ok(())
    }

    /// Runs the step, records its metrics, and applies the rules of the diagnosis to it.
    fn take_step(
        &mut self,
        paths: &dyn Fn() -> Paths,
        optimizer: &mut Optimizer,
        work: &mut Work,
    ) -> Result<Step> {
        self.flush()?;
        let whole = "the closure must hold the whole step: each backward pass, and then the step";
        require!(optimizer.is_idle(), "step", "{whole}");
        require!(
            self.outcome.folder.is_some() || !self.tensorboard,
            "step",
            "a run needs a folder to write TensorBoard's event files; call Run::in_folder"
        );
        optimizer.check()?;
        optimizer.apply_recipe()?;
        if self.outcome.precision != Some(optimizer.recipe()) {
            self.describe_step(&paths(), optimizer)?;
        }
        let number = self.outcome.steps + 1;
        let context = &Context::current();
        let pool = optimizer.device()?.pool()?;
        let is_watched = self.watch > 0 && (number - 1).is_multiple_of(self.watch);
        let start = Instant::now();
        let earlier_wait = Wait::Data.take();
        pool.take_recent_peak();

        // The FP32 replay comes first, because the real step changes the weights.
        let exact =
            is_watched.then(|| Replay { optimizer, context, work }.run(None, &[])).transpose()?;
        optimizer.start_report(match self.watch {
            _ if self.examination.as_ref().is_some_and(|x| x.needs_updates(number)) => {
                StatsLevel::Detail
            }
            0 => StatsLevel::Off,
            _ if is_watched => StatsLevel::Detail,
            _ => StatsLevel::Totals,
        });
        let (step, collector) = if is_watched {
            observe(|| work(optimizer))
        } else {
            (work(optimizer), Collector::default())
        };
        self.outcome.simulated |= optimizer.emulates();
        let report = optimizer.take_report();
        let updates = &report.updates.unwrap_or_default();
        let step = step.inspect_err(|_| optimizer.drop_gradients())?;
        require!(optimizer.is_idle(), "step", "{whole}");
        let cost = if is_watched { &mut self.watched_cost } else { &mut self.plain_cost };
        cost.step_ms.record(number, milliseconds(start.elapsed()));
        cost.peak_bytes = pool.take_recent_peak().max(cost.peak_bytes);

        let health = optimizer.check();
        self.diagnosis.step = number;
        self.outcome.steps = number;
        self.outcome.precision = Some(optimizer.recipe());
        self.outcome.skipped_steps += u64::from(step.skipped);
        let step_ms = milliseconds(start.elapsed() + earlier_wait);
        let data_ms = milliseconds(earlier_wait + Wait::Data.take());
        self.diagnosis.check_data_wait(data_ms, step_ms);
        self.record("loss", step.loss);
        self.record("grad_norm", step.grad_norm);
        self.record("lr", step.lr);
        self.record("loss_scale", step.loss_scale);
        self.record("skipped", step.skipped.into());
        self.record("step_ms", step_ms);
        self.record("data_ms", data_ms);
        if let Some(comm) = report.comm {
            // The slowest rank waits for no other, so its wait is communication alone.
            let (_, comm_ms, wait_ms) = slowest(&comm.blocked);
            self.record("comm_ms", comm_ms + comm.after);
            self.record("wait_ms", wait_ms);
            self.diagnosis.check_ranks(&comm, step_ms);
        }

        self.diagnosis.check_finite(
            &step,
            health.is_err(),
            Replay { optimizer, context, work },
            paths,
        )?;
        self.diagnosis.check_autocast(optimizer);
        self.diagnosis.check_loss(step.loss);
        if self.watch > 0 && !step.skipped {
            self.diagnosis.check_updates(&mut self.movements, updates, paths);
        }
        if let Some((_, exact)) = exact {
            let watched =
                WatchedStep { number, step: &step, paths: paths(), collector, updates, exact };
            let watched = Context::internal().enter(|| watched.read(&mut self.movements))?;
            // The report draws the latest watched step, until one has led to a finding.
            if self.findings().is_empty() || self.outcome.tensors.is_empty() {
                self.outcome.tensors = from_json(to_json(&watched.readings)?)?;
            }
            let paths = &paths();
            let mut rank = || {
                let replay = Replay { optimizer, context, work: &mut *work };
                ErrorMeter::new(replay, paths, step.loss_scale).ok()??.rank().ok()
            };
            let recipe = optimizer.recipe();
            with_ranking(optimizer, &mut rank, |rank| {
                self.diagnosis.check_readings(&step, recipe, &watched, paths, rank);
            })?;
            self.record_readings(number, watched)?;
        }
        if let Some(examination) = &mut self.examination {
            examination.after_step(&step, updates, Replay { optimizer, context, work }, paths)?;
        }
        self.has_given_up = matches!(health, Err(Error::Diverged(_)));
        if self.has_given_up
            && let Some(reason) = self.divergence()
        {
            self.diverge(&reason);
        }
        Ok(step)
    }

    fn record_readings(&mut self, number: u64, watched: StepReadings) -> Result<()> {
        self.outcome.heatmap.add(number, &watched);
        watched.metrics.iter().for_each(|(name, value)| self.outcome.record(name, number, *value));
        self.readings = watched.readings;
        let Some(files) = &mut self.files else { return Ok(()) };
        if self.tensorboard {
            files.events()?.scalars(number, &watched.metrics)?;
            files.events()?.histograms(number, &self.readings)?;
        }
        files.append(NUMERICS_LOG, &self.readings)
    }
}
