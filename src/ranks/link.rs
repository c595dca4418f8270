//! The one thread that talks to the other ranks, so that backward goes on meanwhile.
//!
//! Before each call the ranks swap a small header that says which call it is. So a rank that has ended, or that is
//! at another place in its program, is an error with a name, and never a hang or a mix of unrelated bytes.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::carrier::Carrier;
use super::launcher::within;
use crate::tensor::observer::Wait;
use crate::{Device, Error, Result};

/// Collectives of bytes. Each ends the whole job if it takes longer than its limit.
pub(super) trait Transport {
    /// An all-gather for which the others may be long in coming, so it leaves the core to compute.
    fn meet(&self, own: &[u64], all: &mut [u64], has_limit: bool);
    fn all_gather(&self, own: &[u64], all: &mut [u64]);
    /// Part r of `parts` goes to rank r, and part r of `received` comes from it.
    fn all_to_all(&self, parts: &[u64], received: &mut [u64]);
    fn broadcast(&self, bytes: &mut [u8]);
    fn host(&self) -> String;
}

pub(super) type Opener = Box<dyn FnOnce(Duration) -> Result<(Box<dyn Transport>, Place)> + Send>;

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub rank: usize,
    pub count: usize,
    pub local_rank: usize,
    pub local_count: usize,
    /// The ranks that may run on the same cores as this one, itself included.
    pub sharing_cores: usize,
}

/// The transport of a single rank.
pub(super) struct Alone;

impl Alone {
    pub fn open(_: Duration) -> Result<(Box<dyn Transport>, Place)> {
        let place = Place { rank: 0, count: 1, local_rank: 0, local_count: 1, sharing_cores: 1 };
        Ok((Box::new(Self), place))
    }
}

impl Transport for Alone {
    fn meet(&self, own: &[u64], all: &mut [u64], _: bool) {
        all.copy_from_slice(own);
    }

    fn all_gather(&self, own: &[u64], all: &mut [u64]) {
        all.copy_from_slice(own);
    }

    fn all_to_all(&self, parts: &[u64], received: &mut [u64]) {
        received.copy_from_slice(parts);
    }

    fn broadcast(&self, _: &mut [u8]) {}

    fn host(&self) -> String {
        "this machine".into()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Call {
    Leave,
    Values,
    Broadcast,
    Sum,
    Gather,
}

const DOINGS: [&str; 5] = [
    "has ended",
    "is sharing values",
    "is reading from rank 0",
    "is summing gradients",
    "is gathering a tensor",
];

/// What the link's thread holds.
pub(super) struct World {
    pub transport: Box<dyn Transport>,
    pub place: Place,
    pub timeout: Duration,
    /// A signal that any rank had caught by the latest call, or 0.
    pub signal: u8,
    pub carriers: HashMap<Device, Carrier>,
    pub scratch: [Vec<u64>; 2],
    /// After this no call is made but to leave.
    broken: Option<String>,
}

impl World {
    fn headers(&mut self, own: [u64; 3], has_limit: bool) -> Vec<[u64; 4]> {
        let own = [own[0], own[1], own[2], super::SIGNALS[0].load(Relaxed).into()];
        let mut all = vec![[0; 4]; self.place.count];
        self.transport.meet(&own, all.as_flattened_mut(), has_limit);
        self.signal = all.iter().map(|header| header[3] as u8).max().unwrap_or(0);
        all
    }

    /// Waits until all ranks are at this `call` with the same `mark`, and gives each one's `len`.
    pub fn meet(&mut self, call: Call, mark: u64, len: usize) -> Result<Vec<usize>> {
        if let Some(why) = &self.broken {
            return Err(Error::ranks(why));
        }
        let all = self.headers([call as u64, mark, len as u64], true);
        let ended = all.iter().position(|header| header[0] == Call::Leave as u64);
        let doing = |rank: usize| DOINGS.get(all[rank][0] as usize).unwrap_or(&"is lost");
        let why = match (ended, all.iter().position(|header| header[..2] != all[0][..2])) {
            (Some(rank), _) => format!("rank {rank} has ended, so the others cannot go on"),
            (_, Some(rank)) if all[rank][0] == all[0][0] && call != Call::Values => {
                format!("ranks 0 and {rank} have different parameters, or train different ones")
            }
            (_, Some(rank)) if all[rank][0] == all[0][0] => {
                format!(
                    "the ranks are out of step: ranks 0 and {rank} are sharing different things"
                )
            }
            (_, Some(rank)) => format!(
                "the ranks are out of step: rank 0 {}, and rank {rank} {}",
                doing(0),
                doing(rank)
            ),
            _ => return Ok(all.iter().map(|header| header[2] as usize).collect()),
        };
        Err(Error::ranks(self.broken.insert(why)))
    }

    /// After a failure in the middle of a call, which the other ranks may not share.
    pub fn break_off(&mut self, why: &Error) {
        self.broken.get_or_insert_with(|| why.to_string());
    }

    pub fn gather(&mut self, bytes: &[u8], mark: u64) -> Result<Vec<Vec<u8>>> {
        let lens = self.meet(Call::Values, mark, bytes.len())?;
        let words = lens.iter().max().map_or(0, |len| len / 8) + 1;
        let (mut own, mut all) = (vec![0u64; words], vec![0; words * lens.len()]);
        bytemuck::cast_slice_mut(&mut own)[..bytes.len()].copy_from_slice(bytes);
        self.transport.all_gather(&own, &mut all);
        let each = all.chunks(words).zip(lens);
        Ok(each.map(|(words, len)| bytemuck::cast_slice(words)[..len].to_vec()).collect())
    }

    /// Fails the call that any other rank is at, and waits for all to end, since a launcher kills the rest when one
    /// exits. Rank 0 may have long work of its own left, so this has no limit until a call has failed.
    fn leave(&mut self) {
        let (header, mut has_failed) = ([Call::Leave as u64, 0, 0], self.broken.is_some());
        while self.headers(header, has_failed).iter().any(|other| other[0] != header[0]) {
            has_failed = true;
        }
    }
}

type Job = Box<dyn FnOnce(&mut World) + Send>;

pub(super) struct Link {
    pub place: Place,
    /// The name of each rank's machine.
    pub hosts: Vec<String>,
    thread: Mutex<Option<(Sender<Job>, JoinHandle<()>)>>,
}

/// The result of a job, once it is there.
pub(super) struct Reply<T>(Receiver<Result<T>>);

impl<T> Reply<T> {
    pub fn wait(self) -> Result<T> {
        let (start, reply) = (Instant::now(), self.0.recv());
        Wait::OtherRanks.update(|total| *total += start.elapsed());
        reply.map_err(|_| Error::ranks("the link to the other ranks has closed"))?
    }
}

impl Link {
    pub fn start(open: Opener, timeout: Duration) -> Result<Self> {
        let ((opened, place), (jobs, queue)) = (channel(), channel::<Job>());
        let serve = move || {
            let (transport, place) = match within(timeout, "the others to start", || open(timeout))
            {
                Ok(both) => both,
                Err(error) => return drop(opened.send(Err(error))),
            };

            let (signal, carriers, scratch, broken) = Default::default();
            let mut world = World { transport, place, timeout, signal, carriers, scratch, broken };
            let hosts = world.gather(world.transport.host().as_bytes(), 0);
            _ = opened.send(hosts.map(|hosts| (place, hosts)));
            queue.iter().for_each(|job| job(&mut world));
        };
        // NCCL and MPI count on the stack of a C thread, which is four times Rust's.
        let thread =
            thread::Builder::new().name("halfstep-ranks".into()).stack_size(8 << 20).spawn(serve);
        let thread = Mutex::new(Some((jobs, thread.map_err(Error::ranks)?)));
        let (place, hosts) = Reply(place).wait()?;
        let hosts = hosts.iter().map(|name| String::from_utf8_lossy(name).into()).collect();
        Ok(Self { place, hosts, thread })
    }

    /// Jobs run in the order in which they are given. What one owns is dropped before its reply comes.
    pub fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut World) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let (sender, reply) = channel();
        if let Some((jobs, _)) = &*self.thread.lock() {
            _ = jobs.send(Box::new(move |world| _ = sender.send(job(world))));
        }
        Reply(reply)
    }

    pub fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut World) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit(job).wait()
    }

    pub fn leave(&self) {
        _ = self.run(|world| {
            world.leave();
            Ok(())
        });
        let Some((jobs, thread)) = self.thread.lock().take() else { return };
        drop(jobs);
        // Every rank's work is done, so a transport that does not close is no reason to stay.
        poll(Duration::ZERO, Duration::from_secs(10), || thread.is_finished());
    }
}

/// Calls `is_done` until it says so, or until `limit` has passed, and says which. It stays awake for `alert`, and then
/// sleeps between calls.
pub(super) fn poll(alert: Duration, limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !is_done() {
        match start.elapsed() {
            waited if waited > limit => return false,
            waited if waited < alert => thread::yield_now(),
            waited => thread::sleep((waited / 16).min(Duration::from_millis(2))),
        }
    }
    true
}
