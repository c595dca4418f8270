//! Where the time and the memory of some work went.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Value, json};

use crate::device::Memory;
use crate::lab::{Bound, Roofline, paths::Paths};
use crate::nn::Module;
use crate::tensor::record::Record;
use crate::{Device, Launch, Phase, Result, disk};

/// Each printed table has at most this many rows.
const MOST_ROWS: usize = 20;

/// What [`profile`] saw. It prints as tables, and serializes without its trace.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// The time from the start of the work to its end.
    pub seconds: f64,
    /// The time spent in kernels.
    pub kernel_seconds: f64,
    /// The time spent [waiting for data](crate::data::loading).
    pub data_seconds: f64,
    /// A row for each kernel, with the longest first.
    pub kernels: Vec<Row>,
    /// A row for each module. A kernel counts for the module that its op [belongs
    /// to](crate::nn::module_scope), so a tied output head counts for its embedding.
    pub modules: Vec<Row>,
    /// A row for each phase of the step.
    pub phases: Vec<Row>,
    /// The peak memory on the device.
    pub memory: Peaks,
    /// The peak rates of the device on which most of the time was spent.
    pub roofline: Roofline,
    #[serde(skip)]
    start: Instant,
    /// Each launch, with the path of its module.
    #[serde(skip)]
    launches: Vec<(Launch, String)>,
    #[serde(skip)]
    waits: Vec<(Instant, Duration)>,
}

/// The totals for a group of kernel launches.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// The name of the kernel, the module or the phase.
    pub name: String,
    /// The number of launches.
    pub launches: usize,
    /// The time that the launches took.
    pub seconds: f64,
    /// The number of floating-point operations.
    pub flops: usize,
    /// The bytes of the kernels' inputs and outputs.
    pub bytes: usize,
    /// The resource that would limit these kernels if they ran at the device's peak rates.
    pub bound: Bound,
    /// The least possible time divided by the measured time. It can exceed 1 if the data was in a
    /// cache.
    pub roofline: f64,
}

/// The most bytes of each kind that were live at once.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Peaks {
    /// The bytes of the weights, including their 16-bit copies.
    pub weights: usize,
    /// The bytes of the weights' gradients.
    pub gradients: usize,
    /// The bytes of the optimizer's state.
    pub optimizer: usize,
    /// The bytes of the activations, including their gradients and the batches.
    pub activations: usize,
    /// The peak of all kinds together. It is less than the sum of the other peaks, because
    /// activations are freed as gradients are made.
    pub total: usize,
}

/// Runs `body`, and sums up the kernels that it launched from this thread. `model` supplies the
/// modules' names. Inside `body`, a [`Captured`](crate::optim::Captured) step runs without its CUDA
/// graph.
///
/// ```
/// use halfstep::nn::{Layer, Linear};
/// use halfstep::{Device, Tensor, lab};
///
/// let model = Linear::new(16, 4, Device::Cpu)?.without_bias();
/// let x = Tensor::randn(&[8, 16], Device::Cpu)?;
/// let (_, profile) = lab::profile(&model, || model.forward(&x))?;
/// println!("{profile}");
/// assert_eq!(profile.kernels[0].name, "matmul");
/// assert_eq!(profile.kernels[0].flops, 2 * 8 * 16 * 4);
/// # Ok::<(), halfstep::Error>(())
/// ```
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
        let seconds = total(group.clone());
        let (least, bound) = roofline.floor(group.clone());
        let flops = group.iter().map(|launch| launch.flops).sum();
        let bytes = group.iter().map(|launch| launch.bytes).sum();
        Row { name, launches: group.len(), seconds, flops, bytes, bound, roofline: least / seconds }
    };
    let mut rows: Vec<_> = groups.into_iter().map(row).collect();
    rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    rows
}

impl Profile {
    /// Writes a trace in Chrome's format, which <https://ui.perfetto.dev> opens. It has tracks for
    /// phases, modules, kernels and waits for data, and a graph of each kind of memory.
    pub fn write_trace(&self, file: impl AsRef<Path>) -> Result<()> {
        // Times are whole nanoseconds, so that neighboring spans never seem to overlap.
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let span = |track: usize, name: &str, start: Instant, time: Duration, args: Value| {
            json!({
                "ph": "X", "pid": 1, "tid": track, "name": name,
                "ts": micros(start - self.start), "dur": micros(time), "args": args
            })
        };
        let mut events = Vec::new();
        for (track, name) in (1..).zip(["phase", "module", "kernel", "waiting for data"]) {
            let args = json!({ "name": name });
            events.push(
                json!({ "ph": "M", "pid": 1, "tid": track, "name": "thread_name", "args": args }),
            );
        }
        let mut launches: Vec<_> = self.launches.iter().collect();
        launches.sort_by_key(|(launch, _)| launch.start);
        for phase in launches.chunk_by(|a, b| a.0.phase == b.0.phase) {
            let modules = phase.chunk_by(|a, b| a.1 == b.1).map(|run| (2, run[0].1.clone(), run));
            for (track, name, run) in modules.chain([(1, phase[0].0.phase.to_string(), phase)]) {
                let (first, _) = run[0];
                let (last, _) = run[run.len() - 1];
                let time = last.start + last.time - first.start;
                events.push(span(track, &name, first.start, time, json!({})));
            }
        }
        for (launch, module) in launches {
            let args = json!({ "module": module, "flops": launch.flops, "bytes": launch.bytes });
            events.push(span(3, launch.name, launch.start, launch.time, args));
            let memory = launch.memory;
            let name = format!("bytes on {}", launch.device);
            let args = json!({
                "weights": memory.weights,
                "gradients": memory.gradients,
                "optimizer": memory.optimizer,
                "activations": memory.activations(),
            });
            let ts = micros(launch.start - self.start);
            events.push(json!({ "ph": "C", "pid": 1, "name": name, "ts": ts, "args": args }));
        }
        for &(start, time) in &self.waits {
            events.push(span(4, "data", start, time, json!({})));
        }
        disk::write(file, json!({ "traceEvents": events }).to_string())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:.2} ms in all: {:.2} ms in kernels, and {:.2} ms waiting for data",
            self.seconds * 1e3,
            self.kernel_seconds * 1e3,
            self.data_seconds * 1e3
        )?;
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
                writeln!(
                    f,
                    "{:<width$}  {:>8} {:>10.3} {:>5.1}% {:>9.1} {:>8.1} {:>8.0}%  {}",
                    name(row),
                    row.launches,
                    row.seconds * 1e3,
                    100.0 * row.seconds / self.kernel_seconds,
                    row.flops as f64 / row.seconds / 1e9,
                    row.bytes as f64 / row.seconds / 1e9,
                    100.0 * row.roofline,
                    row.bound
                )?;
            }
            if !rest.is_empty() {
                let ms: f64 = rest.iter().map(|row| row.seconds * 1e3).sum();
                writeln!(f, "and {} more, in {ms:.3} ms", rest.len())?;
            }
        }
        let megabytes = |bytes| bytes as f64 / 1e6;
        writeln!(
            f,
            "\npeak MB: {:.1} weights, {:.1} gradients, {:.1} optimizer, {:.1} activations; {:.1} at once",
            megabytes(self.memory.weights),
            megabytes(self.memory.gradients),
            megabytes(self.memory.optimizer),
            megabytes(self.memory.activations),
            megabytes(self.memory.total)
        )?;
        write!(f, "roofline: {}", self.roofline)
    }
}
