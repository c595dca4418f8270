//! The CPU's worker threads.
//!
//! A small model's step is hundreds of kernels of under a millisecond, and waking a sleeping thread
//! takes a good part of that. So the caller works too, and workers stay awake between kernels.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Error, Result};

/// How long a worker waits awake for the next kernel.
const SPIN_TIME: Duration = Duration::from_micros(500);

static THREADS: LazyLock<AtomicUsize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from).into());

/// The worker threads. The caller whose job they are running holds this lock.
static WORKERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
/// The job that the workers are running, or null.
static JOB: AtomicPtr<Job<'static>> = AtomicPtr::new(std::ptr::null_mut());
static JOBS_POSTED: AtomicUsize = AtomicUsize::new(0);
/// The number of workers that may hold the pointer in `JOB`.
static INSIDE: AtomicUsize = AtomicUsize::new(0);

/// The number of threads that CPU kernels use: by default, the cores that the process may use.
pub fn threads() -> usize {
    THREADS.load(Relaxed)
}

/// Sets the number of threads that CPU kernels use. It changes no bit of any result.
pub fn set_threads(count: usize) -> Result<()> {
    if !(1..=1024).contains(&count) {
        return Err(Error::Setting(format!("threads must be from 1 to 1024, not {count}")));
    }
    THREADS.store(count, Relaxed);
    Ok(())
}

/// The tasks that one thread takes, one after another.
type Tasks<'a> = &'a mut dyn Iterator<Item = usize>;

/// A counter with a cache line to itself, so that a thread that counts does not slow the others.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

struct Job<'a> {
    body: &'a (dyn Fn(Tasks) + Sync),
    count: usize,
    /// The number of tasks that have been taken from each thread's share.
    taken: &'a [Counter],
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    /// Works through this thread's share, and then helps with the others'. A thread thus gets the
    /// same part of a tensor in kernel after kernel, and finds it in its own cache.
    fn work(&self, worker_index: usize) {
        let shares = self.taken.len();
        let mut tasks = (0..shares).map(|i| (worker_index + i) % shares).flat_map(|share| {
            let tasks = share * self.count / shares..(share + 1) * self.count / shares;
            std::iter::from_fn(move || tasks.clone().nth(self.taken[share].0.fetch_add(1, Relaxed)))
        });
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.body)(&mut tasks))) {
            *self.panic.lock() = Some(panic);
        }
    }
}

/// Waits a few microseconds for `is_ready`, and only then lets other threads have the core. A call
/// to the system takes as long as a small kernel of decoding does.
fn pause(is_ready: impl Fn() -> bool) {
    for _ in 0..256 {
        if is_ready() {
            return;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
}

/// The loop of a worker thread.
fn serve(worker_index: usize) {
    let mut seen = 0;
    let mut idle_since = Instant::now();
    loop {
        let posted = JOBS_POSTED.load(SeqCst);
        if posted != seen && worker_index < threads() {
            INSIDE.fetch_add(1, SeqCst);
            // SAFETY: a job's owner nulls the pointer, and then waits until nobody is inside.
            if let Some(job) = unsafe { JOB.load(SeqCst).as_ref() } {
                job.work(worker_index);
            }
            INSIDE.fetch_sub(1, SeqCst);
            seen = posted;
            idle_since = Instant::now();
        } else if idle_since.elapsed() < SPIN_TIME {
            pause(|| JOBS_POSTED.load(Relaxed) != posted);
        } else {
            thread::park();
        }
    }
}

/// Runs `body` on a new thread, which has a default context and no observers, and waits for it.
pub(crate) fn on_own_thread<R: Send>(body: impl FnOnce() -> R + Send) -> R {
    thread::scope(|scope| scope.spawn(body).join()).unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs `task(0)` to `task(count - 1)`, each once, on all threads. While the workers have another
/// job, as in a nested call, the caller runs them alone.
pub(crate) fn parallel(count: usize, task: impl Fn(usize) + Sync) {
    share_out(count, &|tasks| tasks.for_each(&task));
}

/// Does what [`parallel`] does, but calls `body` once on each thread, with the tasks that the thread
/// takes. So the thread can keep something from one task for the next.
pub(crate) fn parallel_shares(count: usize, body: impl Fn(Tasks) + Sync) {
    share_out(count, &body);
}

/// This function is not generic, so that it is compiled once for all kernels.
fn share_out(count: usize, body: &(dyn Fn(Tasks) + Sync)) {
    let shares = threads().min(count);
    let Some(mut workers) = (shares > 1).then(|| WORKERS.try_lock()).flatten() else {
        return body(&mut (0..count));
    };
    for worker_index in workers.len() + 1..shares {
        // If the system grants no more threads, the others take the missing ones' shares.
        let Ok(worker) = thread::Builder::new().spawn(move || serve(worker_index)) else { break };
        workers.push(worker.thread().clone());
    }
    let taken: smallvec::SmallVec<[_; 8]> = (0..shares).map(|_| Counter::default()).collect();
    let job = Job { body, count, taken: &taken, panic: Mutex::new(None) };
    JOB.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
    JOBS_POSTED.fetch_add(1, SeqCst);
    workers.iter().take(shares - 1).for_each(Thread::unpark);
    job.work(0);
    JOB.store(std::ptr::null_mut(), SeqCst);
    while INSIDE.load(SeqCst) != 0 {
        pause(|| INSIDE.load(Relaxed) == 0);
    }
    if let Some(panic) = job.panic.into_inner() {
        resume_unwind(panic);
    }
}

/// Runs `task` on consecutive ranges of `0..count`, on all threads. A range holds as many items
/// of `size` elements as are worth handing to another thread.
pub(crate) fn parallel_ranges(count: usize, size: usize, task: impl Fn(Range<usize>) + Sync) {
    const TASK_ELEMENTS: usize = 8192;
    let step = TASK_ELEMENTS.div_ceil(size.max(1));
    parallel(count.div_ceil(step), |i| task(i * step..count.min((i + 1) * step)));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_in_nested_and_concurrent_jobs() {
        let caller = || {
            for count in 0..100 {
                let runs: Vec<_> = (0..3 * count).map(|_| AtomicUsize::new(0)).collect();
                parallel(count, |i| parallel(3, |j| _ = runs[3 * i + j].fetch_add(1, Relaxed)));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| [(); 3].map(|()| _ = scope.spawn(caller)));
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_caller() {
        assert!(catch_unwind(|| parallel(64, |i| assert_ne!(i, 63))).is_err());
    }
}
