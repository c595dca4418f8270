//! How much memory a run needs, from dry runs, and what it must give up to fit.

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use halfstep::memory::{self, Memory, Savings};
use halfstep::models::Config;
use halfstep::optim::Captured;
use halfstep::{DType, Device, Tensor, eval_mode, no_grad};

use super::flags::{Flags, Recompute};
use super::setup::optimizer;

/// Batches that may be on the device beside a step's own, as they are loaded ahead.
const AHEAD: usize = 2 * super::batches::THREADS + 1;

pub struct Budget<'a> {
    pub config: &'a Config,
    pub flags: &'a Flags,
    pub device: Device,
    /// The positions in each row.
    pub row_len: usize,
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

impl Budget<'_> {
    /// Each is of all blocks or of none, and the optimizer is offloaded with them.
    fn savings(&self, recompute: bool, offload: bool) -> Savings {
        let blocks = |all| if all { self.config.layers() } else { 0 };
        let mut savings = Savings::NONE;
        savings.recomputed = blocks(recompute);
        savings.offloaded = blocks(offload);
        savings.optimizer = offload;
        savings
    }

    /// All that the device can do.
    pub fn most(&self) -> Savings {
        self.savings(true, self.device != Device::Cpu)
    }

    /// All that a run does with memory: plain and watched steps, and validation.
    fn rehearse(&self, savings: Savings, batch: usize) -> halfstep::Result<()> {
        let Self { config, flags, device, row_len } = *self;
        let mut model = config.create(device)?;
        model.set_savings(savings);
        let mut optimizer = optimizer(&*model, flags, savings)?;
        let shape = [batch, row_len];
        let ids = || Tensor::zeros(&shape, DType::I64, device);
        let weights = usize::from(flags.accumulate * halfstep::ranks::count() > 1);
        let micro = || Ok([ids()?, ids()?, Tensor::zeros(&[weights], DType::F32, device)?]);
        // More micro-batches take more room for their ids, and no more for the rest.
        let (taken, each) = (flags.accumulate.min(2), memory::needs(device, || micro().map(drop))?);
        let others = (AHEAD + 1) * flags.accumulate - taken;
        let _others = Tensor::zeros(&[others, each.reserved], DType::U8, device)?;
        let batches = (0..taken).map(|_| micro()).collect::<halfstep::Result<Vec<_>>>()?;
        let mut captured = Captured::new(super::loss(&*model, flags));
        let mut run = super::quiet_run(flags.watch.min(1));
        for _ in 0..2 {
            run.step(&*model, &mut optimizer, |optimizer| captured.step(optimizer, &batches))?;
        }
        optimizer
            .autocast(|| no_grad(|| eval_mode(|| model.loss(&batches[0][0], &batches[0][1]))))
            .map(drop)
    }

    pub fn needs(&self, savings: Savings, batch: usize) -> Result<Memory> {
        Ok(memory::needs(self.device, || self.rehearse(savings, batch))?)
    }

    /// The largest `--batch` that fits the device's limit, which may be 0.
    pub fn largest_batch(&self, savings: Savings) -> Result<usize> {
        let limit = self.device.memory()?.limit;
        let fits = |batch| self.needs(savings, batch).is_ok_and(|memory| memory.reserved <= limit);
        let (mut good, mut bad) = (0, 1);
        while bad <= 1 << 24 && fits(bad) {
            (good, bad) = (bad, 2 * bad);
        }
        while bad - good > 1 && good < 1 << 24 {
            let middle = good.midpoint(bad);
            *if fits(middle) { &mut good } else { &mut bad } = middle;
        }
        Ok(good)
    }

    /// The same step in the fewest micro-batches that fit, as `--batch` and `--accumulate`.
    fn split(&self, savings: Savings, limit: usize) -> Result<Option<(usize, usize)>> {
        let batch = self.flags.batch.unwrap_or(1);
        let fits = |&(rows, accumulate): &(usize, usize)| {
            let mut flags = self.flags.clone();
            flags.accumulate = accumulate;
            let needs = Budget { flags: &flags, ..*self }.needs(savings, rows);
            needs.is_ok_and(|memory| memory.reserved <= limit)
        };
        let smaller = (1..=self.largest_batch(savings)?.min(batch)).rev();
        let divisors = smaller.filter(|&rows| batch.is_multiple_of(rows));
        Ok(divisors.map(|rows| (rows, self.flags.accumulate * (batch / rows))).find(fits))
    }

    /// The savings to run with, and what the run then needs. It refuses one that cannot fit.
    pub fn settle(&self) -> Result<(Savings, Memory)> {
        let Self { config, flags, device, .. } = *self;
        let (limit, batch, parameters) =
            (device.memory()?.limit, flags.batch.unwrap_or(1), config.parameter_count());
        ensure!(
            parameters < 1 << 40,
            "the model is too large for memory: it has {parameters} parameters, and {device} has {}",
            size(limit)
        );
        let asked = self.savings(flags.recompute == Recompute::All, flags.offload);
        let needs = self.needs(asked, batch)?;
        if needs.reserved <= limit {
            return Ok((asked, needs));
        }
        let most = self.most();
        let least = self.needs(most, batch)?;
        let fit =
            || memory::fit(device, limit, asked, config.layers(), |x| self.rehearse(x, batch));
        let fitted = (least.reserved <= limit).then(fit).transpose()?;
        if let Some(fitted) = fitted.filter(|_| flags.memory.is_some()) {
            return Ok(fitted);
        }
        let all = if most.optimizer { "--recompute all --offload" } else { "--recompute all" };
        let mut cures = Vec::new();
        if fitted.is_some() {
            cures.push(format!("--memory {}KiB", limit / 1024));
        } else if flags.memory.is_some() {
            cures.push(format!("--memory {}KiB", least.reserved.div_ceil(1024)));
        }
        let first = if flags.memory.is_some() { most } else { asked };
        for (savings, with) in [(first, String::new()), (most, format!(" {all}"))] {
            if let Some((rows, accumulate)) = self.split(savings, limit)? {
                cures.push(format!("--batch {rows} --accumulate {accumulate}{with}"));
                break;
            }
        }
        let cures = if cures.is_empty() {
            "Choose a smaller model or --context".into()
        } else {
            format!("These would fit: {}", cures.join("; or "))
        };
        let (needs, with) = if flags.memory.is_some() {
            (least, format!("even with {all} "))
        } else {
            (needs, String::new())
        };
        bail!(
            "the run is too large for memory: {with}it needs {} on {device}, where the limit is {}. Its tensors take {needs}. {cures}",
            size(needs.reserved),
            size(limit)
        )
    }
}
