//! The one thread that talks to the other ranks, so that backward can go on in the meantime.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use super::backend::Topology;
use super::launcher::Launch;
use super::process_group::ProcessGroup;
use super::timeout::{every, poll};
use crate::tensor::observer::Wait;
use crate::{Error, Result};

type Job = Box<dyn FnOnce(&mut ProcessGroup) + Send>;

/// A handle to the thread that owns the [`ProcessGroup`].
pub struct CommThread {
    pub topology: Topology,
    /// The name of each rank's machine.
    pub hosts: Vec<String>,
    /// How long a rank waits for the others.
    timeout: Duration,
    /// The thread's queue. `None` tells the thread to stop.
    jobs: Sender<Option<Job>>,
    thread: JoinHandle<()>,
}

/// The future result of a job.
pub struct Reply<T>(Receiver<Result<T>>);

impl<T> Reply<T> {
    /// Blocks until the job is done. The time counts as waiting for other ranks.
    pub fn wait(self) -> Result<T> {
        let start = Instant::now();
        let reply = self.0.recv();
        Wait::OtherRanks.update(|total| *total += start.elapsed());
        reply.map_err(|_| Error::ranks("the connection to the other ranks has closed"))?
    }
}

impl CommThread {
    /// Starts the thread, and waits until it has reached all other ranks.
    pub fn start(launch: Option<Launch>, timeout: Duration) -> Result<Self> {
        let (sender, joined) = channel();
        let (jobs, queue) = channel::<Option<Job>>();
        let serve = move || match ProcessGroup::join(launch, timeout) {
            Ok(mut group) => {
                _ = sender.send(group.hosts().map(|hosts| (group.topology, hosts)));
                queue.iter().map_while(|job| job).for_each(|job| job(&mut group));
            }
            Err(error) => _ = sender.send(Err(error)),
        };
        // NCCL and MPI expect the stack of a C thread, which is four times as large as Rust's.
        let builder = Builder::new().name("halfstep-ranks".into()).stack_size(8 << 20);
        let thread = builder.spawn(serve).map_err(Error::ranks)?;
        let (topology, hosts) = Reply(joined).wait()?;
        Ok(Self { topology, hosts, timeout, jobs, thread })
    }

    /// Queues a job. Jobs run in order, and whatever a job owns is dropped before its reply
    /// arrives.
    pub fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut ProcessGroup) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let (sender, reply) = channel();
        _ = self.jobs.send(Some(Box::new(move |group| _ = sender.send(job(group)))));
        Reply(reply)
    }

    /// Runs `work`, and meanwhile keeps the other ranks from giving up on this one.
    pub fn while_busy<R>(&self, work: impl FnOnce() -> R) -> R {
        every(self.timeout / 4, || drop(self.submit(ProcessGroup::say_busy)), work)
    }

    /// Waits until all ranks have ended, and then stops the thread.
    pub fn leave(&self) {
        // This runs at exit, when the thread-local to which `Reply::wait` adds its time is gone.
        _ = self.submit(ProcessGroup::leave).0.recv();
        _ = self.jobs.send(None);
        // Every rank's work is done, so the process exits even if the backend does not close in
        // time.
        poll(Duration::ZERO, Duration::from_secs(10), || self.thread.is_finished().then_some(()));
    }
}
