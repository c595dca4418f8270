//! The observer that lists and times a thread's kernel launches.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::observer::{Detail, Launch, Observer, observe};
use crate::device::Timestamp;
use crate::{Device, Result};

/// What a thread did while it was recorded.
#[derive(Default)]
pub(crate) struct Record {
    pub launches: Vec<Launch>,
    /// The timestamps around each launch. They are read at the end, because reading waits for the GPU.
    times: Vec<Rc<[Timestamp; 2]>>,
    /// The start and the length of each wait for data.
    pub waits: Vec<(Instant, Duration)>,
}

impl Observer for Record {
    fn wants(&self, detail: Detail) -> bool {
        detail == Detail::Launches
    }

    fn on_launch(&mut self, launch: &Launch, times: &Rc<[Timestamp; 2]>) {
        self.launches.push(launch.clone());
        self.times.push(times.clone());
    }

    fn on_wait(&mut self, start: Instant, length: Duration) {
        self.waits.push((start, length));
    }
}

impl Record {
    /// Runs `body`, and returns its result with the record of what it did.
    pub fn of<R>(body: impl FnOnce() -> Result<R>) -> Result<(R, Self)> {
        let (result, mut record) = observe::<Self, _>(body);
        let result = result?;
        let between =
            |start, end: &Timestamp| end.since(start).map(|x| Duration::from_secs_f64(x.max(0.0)));
        let mut firsts = Vec::<(Device, &Timestamp)>::new();
        for (launch, times) in record.launches.iter_mut().zip(&record.times) {
            let [before, after] = &**times;
            launch.time = between(before, after)?;
            // A GPU's clock is tied to the host's clock at its first kernel.
            match firsts.iter().find(|(device, _)| *device == launch.device) {
                Some((_, first)) => launch.start = first.host + between(first, before)?,
                None => firsts.push((launch.device, before)),
            }
        }
        Ok((result, record))
    }
}

/// Runs `body`, and lists the kernels that it launched from this thread.
/// [`lab::profile`](crate::lab::profile) sums them up. Inside a [dry run](crate::memory::needs) it
/// lists the kernels that would have run, whose times mean nothing.
///
/// ```
/// use halfstep::{Device, Tensor, record_launches};
///
/// let x = Tensor::randn(&[8, 8], Device::Cpu)?;
/// let (_, launches) = record_launches(|| x.matmul(&x))?;
/// assert_eq!((launches[0].name, launches[0].flops), ("matmul", 2 * 8 * 8 * 8));
/// # Ok::<(), halfstep::Error>(())
/// ```
pub fn record_launches<R>(body: impl FnOnce() -> Result<R>) -> Result<(R, Vec<Launch>)> {
    Record::of(body).map(|(result, record)| (result, record.launches))
}
