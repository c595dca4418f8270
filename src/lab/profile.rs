//! Where the time and the memory of some work went.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::paths::Paths;
use super::{Bound, Roofline};
use crate::device::Memory;
use crate::nn::Module;
use crate::tensor::record::Record;
use crate::{Device, Launch, Phase, Result};

/// Tables print this many rows.
const MOST_ROWS: usize = 20;

/// What [`profile`] saw. It prints as tables, and serializes without its trace.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// From start to end.
    pub seconds: f64,
    /// Of that, in kernels.
    pub kernel_seconds: f64,
    /// Of that, in [waits for data](crate::data::loading).
    pub data_seconds: f64,
    /// By kernel, longest first.
    pub kernels: Vec<Row>,
    /// By the module whose parameters a kernel's op read, or else the latest op before it.
    pub modules: Vec<Row>,
    /// By phase.
    pub phases: Vec<Row>,
    /// Bytes on the device.
    pub memory: Peaks,
    /// Of the device on which most of the time went.
    pub roofline: Roofline,
    #[serde(skip)]
    pub(super) start: Instant,
    /// Each with its module.
    #[serde(skip)]
    pub(super) launches: Vec<(Launch, String)>,
    #[serde(skip)]
    pub(super) waits: Vec<(Instant, Duration)>,
}

/// Some kernels together.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// Of the kernel, the module or the phase.
    pub name: String,
    /// How many ran.
    pub launches: usize,
    /// Their time.
    pub seconds: f64,
    /// Their operations.
    pub flops: usize,
    /// The bytes of their inputs and outputs.
    pub bytes: usize,
    /// What would limit them at best.
    pub bound: Bound,
    /// Their least possible time, as a share of their time. Data in a cache can take it past 1.
    pub roofline: f64,
}

/// The most bytes of each kind that were live at once.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Peaks {
    /// With their 16-bit copies.
    pub weights: usize,
    /// Of the weights.
    pub gradients: usize,
    /// Its moments.
    pub optimizer: usize,
    /// With their gradients, and data.
    pub activations: usize,
    /// Less than the sum of the rest, since gradients come as activations go.
    pub total: usize,
}

/// Runs `body`, and sums up the kernels that it launched from this thread. `model` names their
/// modules. A [`Captured`](crate::optim::Captured) step runs uncaptured meanwhile.
pub fn profile<R>(
    model: &(impl Module + ?Sized),
    body: impl FnOnce() -> Result<R>,
) -> Result<(R, Profile)> {
    let start = Instant::now();
    let ((result, end), Record { launches, waits, .. }) =
        Record::of(|| Ok((body()?, Instant::now())))?;
    let ends = launches.iter().map(|launch| launch.start + launch.time);
    let seconds = (ends.fold(end, Instant::max) - start).as_secs_f64();

    let time_on = |device| total(launches.iter().filter(|launch| launch.device == device));
    let gpu = launches.iter().map(|launch| launch.device).find(|&device| device != Device::Cpu);
    let device = gpu.filter(|&gpu| time_on(gpu) >= time_on(Device::Cpu)).unwrap_or(Device::Cpu);
    let peak = |kind: fn(&Memory) -> usize| {
        let here = launches.iter().filter(|launch| launch.device == device);
        here.map(|launch| kind(&launch.memory)).max().unwrap_or(0)
    };
    let memory = Peaks {
        weights: peak(|memory| memory.weights),
        gradients: peak(|memory| memory.gradients),
        optimizer: peak(|memory| memory.optimizer),
        activations: peak(Memory::activations),
        total: peak(|memory| memory.live),
    };

    let paths = Paths::of(model);
    let module = |launch: &Launch| match launch.phase {
        Phase::Data => "(data)",
        Phase::Optimizer => "(optimizer)",
        _ => paths.module(launch.module),
    };
    let roofline = Roofline::of(device)?;
    let profile = Profile {
        seconds,
        kernel_seconds: total(&launches),
        data_seconds: waits.iter().fold(0.0, |sum, wait| sum + wait.1.as_secs_f64()),
        kernels: rows(&launches, &roofline, |launch| launch.name.into()),
        modules: rows(&launches, &roofline, |launch| module(launch).into()),
        phases: rows(&launches, &roofline, |launch| launch.phase.to_string()),
        memory,
        roofline,
        start,
        launches: launches.iter().map(|launch| (launch.clone(), module(launch).into())).collect(),
        waits,
    };
    Ok((result, profile))
}

fn total<'a>(launches: impl IntoIterator<Item = &'a Launch>) -> f64 {
    launches.into_iter().map(|launch| launch.time).sum::<Duration>().as_secs_f64()
}

fn rows(launches: &[Launch], roofline: &Roofline, name: impl Fn(&Launch) -> String) -> Vec<Row> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    launches.iter().for_each(|launch| groups.entry(name(launch)).or_default().push(launch));
    let row = |(name, group): (String, Vec<&Launch>)| {
        let (seconds, (least, bound)) = (total(group.clone()), roofline.floor(group.clone()));
        let flops = group.iter().map(|launch| launch.flops).sum();
        let bytes = group.iter().map(|launch| launch.bytes).sum();
        Row { name, launches: group.len(), seconds, flops, bytes, bound, roofline: least / seconds }
    };
    let mut rows: Vec<_> = groups.into_iter().map(row).collect();
    rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    rows
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [all, kernels, data] =
            [self.seconds, self.kernel_seconds, self.data_seconds].map(|s| s * 1e3);
        writeln!(f, "{all:.2} ms: {kernels:.2} in kernels, and {data:.2} waiting for data")?;
        for (title, rows) in
            [("phase", &self.phases), ("kernel", &self.kernels), ("module", &self.modules)]
        {
            let (shown, rest) = rows.split_at(rows.len().min(MOST_ROWS));
            let name = |row: &Row| row.name.escape_debug().to_string();
            let width = shown.iter().map(|row| name(row).chars().count()).fold(18, usize::max);
            writeln!(
                f,
                "\n{title:<width$}  launches         ms  share   GFLOP/s     GB/s  roofline  bound"
            )?;
            for row in shown {
                let [gflops, gbytes] = [row.flops, row.bytes].map(|n| n as f64 / row.seconds / 1e9);
                let (ms, share) = (row.seconds * 1e3, 100.0 * row.seconds / self.kernel_seconds);
                write!(f, "{:<width$}  {:>8} {ms:>10.3} {share:>5.1}% ", name(row), row.launches)?;
                let (roofline, bound) = (100.0 * row.roofline, row.bound);
                writeln!(f, "{gflops:>9.1} {gbytes:>8.1} {roofline:>8.0}%  {bound}")?;
            }
            if !rest.is_empty() {
                let ms: f64 = rest.iter().map(|row| row.seconds * 1e3).sum();
                writeln!(f, "and {} more, in {ms:.3} ms", rest.len())?;
            }
        }
        let Peaks { weights, gradients, optimizer, activations, total } = self.memory;
        let [weights, gradients, optimizer, activations, total] =
            [weights, gradients, optimizer, activations, total].map(|bytes| bytes as f64 / 1e6);
        writeln!(
            f,
            "\npeak MB: {weights:.1} weights, {gradients:.1} gradients, {optimizer:.1} optimizer, {activations:.1} activations; {total:.1} at once"
        )?;
        write!(f, "roofline: {}", self.roofline)
    }
}
