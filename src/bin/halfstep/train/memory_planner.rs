//! Finding by dry runs how much memory a run needs, and what it must recompute or offload to fit.

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use halfstep::memory::{self, Memory, Savings};
use halfstep::models::Config;
use halfstep::optim::{Captured, Optimizer};
use halfstep::text::{Batches, PackedBatch};
use halfstep::{DType, Device, Tensor, eval_mode, no_grad};

use super::best::BestWeights;
use super::flags::{Flags, Recompute};

pub struct MemoryPlanner<'a> {
    pub config: &'a Config,
    pub flags: &'a Flags,
    pub device: Device,
    pub batches: &'a Batches,
}

impl MemoryPlanner<'_> {
    /// Returns savings that apply to all blocks or to none. Offloading includes the optimizer's
    /// state.
    fn savings(&self, recompute: bool, offload: bool) -> Savings {
        let blocks = |all| if all { self.config.layers() } else { 0 };
        let mut savings = Savings::NONE;
        savings.recomputed = blocks(recompute);
        savings.offloaded = blocks(offload);
        savings.optimizer = offload;
        savings
    }

    /// Returns the savings that the flags ask for.
    pub fn asked_savings(&self) -> Savings {
        self.savings(self.flags.recompute == Recompute::All, self.flags.offload)
    }

    /// Returns all the savings that the device supports.
    pub fn max_savings(&self) -> Savings {
        self.savings(true, self.device != Device::Cpu)
    }

    /// Does everything that takes memory in a run: plain steps, watched steps and validation.
    fn dry_run(&self, savings: Savings, batch: usize) -> halfstep::Result<()> {
        let Self { config, flags, device, batches } = *self;
        let mut model = flags.built(|| config.create(device))?;
        model.set_savings(savings);
        let mut optimizer = flags.optimizer(&*model, savings)?;
        let _best = flags.keep_best.then(|| BestWeights::new(&*model)).transpose()?;
        let shape = batches.largest_shape(batch, flags.steps().into(), device);
        let micro = || self.zeros(shape, batches.is_packed());
        // Further micro-batches need memory only for their ids, so one tensor stands in for them.
        let taken = flags.accumulate.min(2);
        let each = memory::needs(device, || micro().map(drop))?;
        let others = (Batches::PREFETCHED + 1) * flags.accumulate - taken;
        let _others = Tensor::zeros(&[others, each.reserved], DType::U8, device)?;
        let step = (0..taken).map(|_| micro()).collect::<halfstep::Result<Vec<_>>>()?;
        let mut captured = Captured::new(flags.loss(&*model));
        let mut run = super::quiet_run(flags.watch.min(1));
        // Validation takes the shapes of the steps, unless it has records or a file of its own.
        let held_out = batches.largest_held_out_shape(batch, device);
        let is_larger = held_out.iter().product::<usize>() > shape.iter().product();
        let validate = |optimizer: &Optimizer| {
            let own = is_larger.then(|| self.zeros(held_out, held_out[0] == 1)).transpose()?;
            let loss = || flags.loss(&*model)(own.as_ref().unwrap_or(&step[0]));
            optimizer.autocast(|| no_grad(|| eval_mode(loss))).map(drop)
        };
        for _ in 0..2 {
            // After several forward passes in a row, the last block prefetches the first sharded weights.
            for _ in 0..if flags.shard_weights { 3 } else { 0 } {
                validate(&optimizer)?;
            }
            run.step(&*model, &mut optimizer, |optimizer| captured.step(optimizer, &step))?;
        }
        validate(&optimizer)
    }

    /// Makes a micro-batch whose ids have this shape, and in which every target counts.
    fn zeros(&self, shape: [usize; 2], is_packed: bool) -> halfstep::Result<PackedBatch> {
        let integers = |shape: &[usize]| Tensor::zeros(shape, DType::I64, self.device);
        let weights = usize::from(self.flags.accumulate * halfstep::ranks::count() > 1);
        let weight = Tensor::zeros(&[weights], DType::F32, self.device)?;
        let [positions, places, targets]: [&[usize]; 3] =
            if is_packed { [&shape, &shape[1..], &shape[1..]] } else { [&[0], &[0], &shape] };
        Ok([integers(&shape)?, integers(positions)?, integers(places)?, integers(targets)?, weight])
    }

    fn needs(&self, savings: Savings, batch: usize) -> Result<Memory> {
        Ok(memory::needs(self.device, || self.dry_run(savings, batch))?)
    }

    /// Returns the memory that the run would need on each of so many ranks.
    pub fn needs_among(&self, ranks: usize, savings: Savings) -> halfstep::Result<Memory> {
        let batch = self.flags.batch.unwrap_or(1);
        memory::needs_among(ranks, self.device, || self.dry_run(savings, batch))
    }

    /// Fails if the model is too large even for a dry run, whose counts of bytes could overflow.
    pub fn check_size(&self) -> Result<()> {
        let parameters = self.config.parameter_count();
        ensure!(
            parameters < 1 << 40,
            "the model is too large for memory: it has {parameters} parameters, and {} has {}",
            self.device,
            ByteSize(self.device.memory()?.limit as u64)
        );
        Ok(())
    }

    fn fits(&self, savings: Savings, batch: usize) -> bool {
        let limit = self.device.memory().map_or(0, |memory| memory.limit);
        self.needs(savings, batch).is_ok_and(|memory| memory.reserved <= limit)
    }

    /// Finds the largest `--batch` that fits the device's limit, which may be 0.
    pub fn largest_batch(&self, savings: Savings) -> usize {
        let mut good = 0;
        let mut bad = 1;
        while bad <= 1 << 24 && self.fits(savings, bad) {
            good = bad;
            bad *= 2;
        }
        while bad - good > 1 && good < 1 << 24 {
            let middle = good.midpoint(bad);
            *if self.fits(savings, middle) { &mut good } else { &mut bad } = middle;
        }
        good
    }

    /// Finds the `--batch` and `--accumulate` that give the same step in the fewest micro-batches
    /// that fit.
    fn split(&self, savings: Savings) -> Option<(usize, usize)> {
        let batch = self.flags.batch.unwrap_or(1);
        let fits = |&(rows, accumulate): &(usize, usize)| {
            let mut flags = self.flags.clone();
            flags.accumulate = accumulate;
            MemoryPlanner { flags: &flags, ..*self }.fits(savings, rows)
        };
        let smaller = (1..=self.largest_batch(savings).min(batch)).rev();
        let divisors = smaller.filter(|&rows| batch.is_multiple_of(rows));
        divisors.map(|rows| (rows, self.flags.accumulate * (batch / rows))).find(fits)
    }

    /// Chooses the savings to run with, and returns the memory that the run then needs. If the run
    /// cannot fit, the error suggests flags that would.
    pub fn plan(&self) -> Result<(Savings, Memory)> {
        let Self { config, flags, device, .. } = *self;
        let limit = device.memory()?.limit;
        let batch = flags.batch.unwrap_or(1);
        self.check_size()?;
        let asked = self.asked_savings();
        let needs = self.needs(asked, batch)?;
        if needs.reserved <= limit {
            return Ok((asked, needs));
        }
        let is_capped = flags.memory.is_some();
        let most = self.max_savings();
        let least = self.needs(most, batch)?;
        let fit = || memory::fit(device, limit, asked, config.layers(), |x| self.dry_run(x, batch));
        let fitted = (least.reserved <= limit).then(fit).transpose()?;
        if let Some(fitted) = fitted.filter(|_| is_capped) {
            return Ok(fitted);
        }
        let all = if most.optimizer { "--recompute all --offload" } else { "--recompute all" };
        let mut cures = Vec::new();
        if fitted.is_some() {
            cures.push(format!("--memory {}KiB", limit / 1024));
        } else if is_capped {
            cures.push(format!("--memory {}KiB", least.reserved.div_ceil(1024)));
        }
        let first = if is_capped { most } else { asked };
        for (savings, with) in [(first, ""), (most, &format!(" {all}"))] {
            if let Some((rows, accumulate)) = self.split(savings) {
                cures.push(format!("--batch {rows} --accumulate {accumulate}{with}"));
                break;
            }
        }
        let cures = if cures.is_empty() {
            "Choose a smaller model or --context".into()
        } else {
            format!("These would fit: {}", cures.join("; or "))
        };
        let needs = if is_capped { least } else { needs };
        let with = if is_capped { &format!("even with {all} ") } else { "" };
        bail!(
            "the run is too large for memory: {with}it needs {} on {device}, where the limit is {}. Its tensors take {needs}. {cures}",
            ByteSize(needs.reserved as u64),
            ByteSize(limit as u64)
        )
    }
}
