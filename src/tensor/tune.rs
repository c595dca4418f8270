//! Chooses among the variants of a kernel by timing them, without changing a bit of any result.
//!
//! The first time that a GPU meets a problem, every variant runs on random inputs. One that gives
//! other bits than the built-in choice is left out, and the fastest of the rest is remembered.

use std::fmt::Debug;
use std::io::Write;
use std::time::Instant;

use super::{Context, Tensor};
use crate::device::{Gpu, Graph, Grid, Timestamp, TuneMode, is_dry};
use crate::{DType, Device, Error, Result};

/// Mirrors `THREADS` in `kernels/tune.cu`.
const THREADS: usize = 256;
/// A variant must beat the best so far by this factor, so that noise decides nothing.
const MARGIN: f64 = 1.01;
/// A launch of at least this many seconds is timed well enough by running it once.
const LONG: f64 = 0.02;

/// Returns the variant to use for `problem`, a text that names the kernel and all that its speed
/// depends on. The first of `variants` is the built-in choice.
///
/// `prepare` makes [random](Tensor::noise) inputs of the problem's shape, and returns a function
/// that runs a variant on them and gives all its outputs.
pub(crate) fn tuned<V, Run>(
    gpu: &Gpu,
    problem: &str,
    variants: &[V],
    prepare: impl FnOnce() -> Result<Run> + Send,
) -> Result<V>
where
    V: Copy + Debug + Send + Sync,
    Run: Fn(V) -> Result<Vec<Tensor>>,
{
    let tuner = &gpu.tuner;
    if variants.len() == 1
        || tuner.mode == TuneMode::Off
        || is_dry()
        || Context::read(|context| context.tuning)
    {
        return Ok(variants[0]);
    }
    let problem = &format!("{problem} on {} kernels", gpu.level());
    let names = || variants.iter().map(|variant| format!("{variant:?}"));
    if let Some(index) = tuner.recall(problem).and_then(|known| names().position(|x| x == known)) {
        return Ok(variants[index]);
    }
    if !tuner.has_time() {
        return Ok(variants[0]);
    }
    // A variant must not be blamed for a fault in earlier work, nor be timed along with that work.
    gpu.synchronize()?;
    let start = Instant::now();
    let names: Vec<_> = names().collect();
    let choice = gpu.aside(|| {
        let choose = || {
            let run = prepare()?;
            Benchmark { gpu, problem, names: &names, run: &|index| run(variants[index]) }.choose()
        };
        Context { tuning: true, ..Context::current() }.enter(choose)
    });
    // If the inputs did not fit in memory, the built-in choice is used, and is not stored on disk.
    let had_room = !matches!(choice, Err(Error::OutOfMemory { .. }));
    let index = if had_room { choice? } else { 0 };
    tuner.remember(problem, &names[index], start.elapsed(), had_room);
    Ok(variants[index])
}

/// The variants of one problem, which are known by their indices in `names`.
struct Benchmark<'a> {
    gpu: &'a Gpu,
    problem: &'a str,
    names: &'a [String],
    run: &'a dyn Fn(usize) -> Result<Vec<Tensor>>,
}

impl Benchmark<'_> {
    fn choose(&self) -> Result<usize> {
        let drawn = self.gpu.tuner.mode.draw(self.problem, self.names.len());
        if drawn == Some(0) {
            return Ok(0);
        }
        let want = &(self.run)(0)?;
        if let Some(index) = drawn {
            return Ok(self.admit(index, want)?.map_or(0, |_| index));
        }
        let Some(first) = self.admit(0, want)? else { return Ok(0) };
        let time = |index, once| match first < LONG {
            true => self.time_in_graph(want[0].device(), index, first),
            false => Ok(once),
        };
        let mut best = 0;
        let mut least = time(0, first)?;
        for index in 1..self.names.len() {
            let Some(once) = self.admit(index, want)? else { continue };
            let seconds = time(index, once)?;
            if seconds * MARGIN < least {
                best = index;
                least = seconds;
            }
        }
        Ok(best)
    }

    /// Runs a variant once, and returns its seconds if it gives the bits of `want`.
    fn admit(&self, index: usize, want: &[Tensor]) -> Result<Option<f64>> {
        let Self { problem, names, .. } = self;
        let fault = match timed(want[0].device(), || (self.run)(index)) {
            Ok((got, seconds)) if same_bits(self.gpu, want, &got)? => return Ok(Some(seconds)),
            Ok(_) => format!("gives other bits than {}", names[0]),
            // A launch that was refused leaves the GPU as it was, while a trap spoils its context.
            Err(error @ (Error::Cuda(_) | Error::Setting(_))) if self.gpu.synchronize().is_ok() => {
                format!("cannot run ({error})")
            }
            Err(error) => return Err(error),
        };
        _ = writeln!(
            std::io::stderr(),
            "warning: for {problem}, {} {fault}, so the tuner leaves it out",
            names[index]
        );
        Ok(None)
    }

    /// Times launches in a graph, since the host could not issue short ones fast enough. `roughly`
    /// is the seconds that one launch may take.
    fn time_in_graph(&self, device: Device, index: usize, roughly: f64) -> Result<f64> {
        let count = (4e-4 / roughly).clamp(1.0, 16.0) as usize;
        let repeat = || (0..count).try_for_each(|_| (self.run)(index).map(drop));
        let gpu = device.gpu()?.ok_or_else(|| Error::op("tune", "the outputs are on the CPU"))?;
        let graph = Graph::record(gpu, repeat)?.1.ok();
        let mut least = f64::INFINITY;
        for _ in 0..3 {
            least =
                least.min(timed(device, || graph.as_ref().map_or_else(repeat, Graph::launch))?.1);
        }
        drop(graph);
        // These runs left the right answer in memory that the next variant will be given.
        (self.run)(index)?.iter().try_for_each(Tensor::spoil)?;
        Ok(least)
    }
}

fn timed<R>(device: Device, work: impl FnOnce() -> Result<R>) -> Result<(R, f64)> {
    let before = Timestamp::now(device)?;
    let result = work()?;
    Ok((result, Timestamp::now(device)?.since(&before)?))
}

/// Says whether two lists of outputs have the same bits, and then [spoils](Tensor::spoil) `got`.
pub(crate) fn same_bits(gpu: &Gpu, want: &[Tensor], got: &[Tensor]) -> Result<bool> {
    let differs = Tensor::zeros(&[], DType::I32, want[0].device())?;
    let dense = |x: &Tensor| match x.layout.is_contiguous() && x.layout.offset == 0 {
        true => Ok(x.detach()),
        false => x.copied(x.dtype()),
    };
    for (want, got) in want.iter().zip(got).filter(|(want, _)| !want.is_empty()) {
        let bytes = want.len() * want.dtype().size();
        let want = dense(want)?;
        let got = dense(got)?;
        let grid = Grid::over(bytes, 16 * THREADS, THREADS);
        gpu.launch(
            "tune",
            "compare_bytes",
            grid,
            &[&want.address(), &got.address(), &(bytes as u64), &differs.address()],
        )?;
    }
    got.iter().try_for_each(Tensor::spoil)?;
    Ok(differs.to_bytes()? == [0; 4])
}

impl Tensor {
    /// Makes random numbers from −1 to 1 on a GPU. They depend on `seed`, and not on the random stream.
    pub(crate) fn noise(shape: &[usize], dtype: DType, device: Device, seed: u32) -> Result<Self> {
        let x = Self::empty(shape, dtype, device)?;
        x.fill_with_noise(seed).map(|()| x)
    }

    /// Overwrites this contiguous tensor of floats with [noise](Tensor::noise).
    pub(crate) fn fill_with_noise(&self, seed: u32) -> Result<()> {
        let Some(gpu) = self.device().gpu()?.filter(|_| !self.is_empty()) else { return Ok(()) };
        let grid = Grid::over(self.len(), 4 * THREADS, THREADS);
        gpu.launch("tune", "noise", grid, &[&self.array(), &(self.len() as u64), &u64::from(seed)])
    }

    /// Overwrites an output that is about to be freed. Its memory is likely to be the next
    /// variant's output, and a variant that fails to write there must not find the right answer.
    pub(crate) fn spoil(&self) -> Result<()> {
        if self.dtype().is_float() { self.whole().fill_with_noise(0) } else { Ok(()) }
    }
}
