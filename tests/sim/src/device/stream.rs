//! Streams: queues of work that run only when the host waits for them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::graph::Capture;
use super::{Collective, Device, Gemm, invalid_handle};
use crate::exec::Launch;
use crate::log::Line;
use crate::{Error, Result, Status};

/// A stream that gets this far ahead is run, as a real driver makes its caller wait.
const QUEUE_DEPTH: usize = 1024;

/// The default is the null stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Stream(usize);

pub(super) enum Work {
    Upload(u64, Vec<u8>),
    /// A copy between the device and pinned memory, which is read or written only when it runs.
    Pinned {
        device: u64,
        host: usize,
        size: usize,
        to_host: bool,
    },
    /// Holds the stream until another has reached a stamp.
    Wait(Stream, Arc<OnceLock<Instant>>),
    Fill(u64, usize, u8),
    Copy {
        to: u64,
        from: u64,
        size: usize,
    },
    Launch(Launch),
    Gemm(Gemm),
    Collective(Collective),
    /// Notes when the stream gets here.
    Stamp(Arc<OnceLock<Instant>>),
    Graph(Arc<[Work]>),
}

impl Work {
    /// The host call that queues it, if that is one that is counted.
    fn call(&self) -> Option<Line<'_>> {
        let is_kernel = |node: &&Work| matches!(node, Work::Launch(_));
        match self {
            Work::Upload(_, bytes) => Some(Line::Bytes("upload", bytes.len())),
            Work::Pinned { size, to_host, .. } => {
                Some(Line::Bytes(if *to_host { "to_pinned" } else { "from_pinned" }, *size))
            }
            Work::Collective(call) => Some(Line::Bytes("collective", call.bytes)),
            Work::Launch(launch) => Some(Line::Launch(&launch.kernel.name)),
            Work::Graph(nodes) => Some(Line::GraphLaunch(nodes.iter().filter(is_kernel).count())),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Queue {
    work: VecDeque<Work>,
    /// While there is one, new work goes to it.
    pub capture: Option<Capture>,
}

impl Device {
    pub fn create_stream(&mut self) -> Stream {
        let stream = Stream(self.handle());
        self.streams.insert(stream, Queue::default());
        stream
    }

    pub fn destroy_stream(&mut self, stream: Stream) -> Result<()> {
        if stream == Stream::default() {
            return Err(invalid_handle());
        }
        self.drain(stream)?;
        self.streams.remove(&stream);
        Ok(())
    }

    pub fn synchronize(&mut self, stream: Stream) -> Result<()> {
        self.outside_capture(stream, "waiting for a stream")?;
        self.drain(stream)
    }

    /// Half the time it lets the stream run, so that a loop which polls comes to an end.
    pub fn query(&mut self, stream: Stream) -> Result<()> {
        if !self.queue(stream)?.work.is_empty() && self.random.bool() {
            return Err(Status::NotReady.because("the stream has work left"));
        }
        self.synchronize(stream)
    }

    pub fn synchronize_all(&mut self) -> Result<()> {
        self.break_captures("waiting for the context", |_, _| true)?;
        self.drain_all()
    }

    pub(super) fn queue(&mut self, stream: Stream) -> Result<&mut Queue> {
        self.streams.get_mut(&stream).ok_or_else(invalid_handle)
    }

    pub(super) fn enqueue(&mut self, stream: Stream, work: Work) -> Result<()> {
        if let Some(capture) = &mut self.queue(stream)?.capture {
            return capture.work().map(|captured| captured.push(work));
        }
        if self.gpu.counts.is_some()
            && let Some(call) = work.call()
        {
            self.log(call)?;
        }
        // A copy that runs at once shows a missing wait before it, and one that runs last a missing wait for it.
        let is_eager = matches!(work, Work::Pinned { .. }) && self.random.bool();
        let queue = self.queue(stream)?;
        queue.work.push_back(work);
        if queue.work.len() < QUEUE_DEPTH && !is_eager { Ok(()) } else { self.drain(stream) }
    }

    pub(super) fn drain_all(&mut self) -> Result<()> {
        let streams: Vec<_> = self.streams.keys().copied().collect();
        streams.into_iter().try_for_each(|stream| self.drain(stream))
    }

    pub(super) fn drain(&mut self, stream: Stream) -> Result<()> {
        self.run_until(stream, || false)
    }

    pub(super) fn run_until(&mut self, stream: Stream, done: impl Fn() -> bool) -> Result<()> {
        while self.fault.is_none()
            && !done()
            && let Some(work) = self.queue(stream)?.work.pop_front()
        {
            self.fault = self.run(&work).err();
        }
        self.fault.clone().map_or(Ok(()), Err)
    }

    fn run(&mut self, work: &Work) -> Result<()> {
        let outcome = match *work {
            Work::Launch(ref launch) => {
                let counting = self.gpu.counts.is_some();
                let counts = launch.run(&self.global, self.random.u64(..), counting)?;
                return self.log(Line::Kernel(&launch.kernel.name, &counts));
            }
            Work::Collective(ref call) => return call.run(&mut self.global),
            Work::Graph(ref nodes) => return nodes.iter().try_for_each(|node| self.run(node)),
            Work::Upload(at, ref bytes) => {
                self.global.slice(at, bytes.len()).map(|to| to.copy_from_slice(bytes))
            }
            Work::Wait(stream, ref time) => return self.run_until(stream, || time.get().is_some()),
            Work::Pinned { device, host, size, to_host } => {
                self.global.slice(device, size).map(|bytes| {
                    // SAFETY: the range was pinned when the copy was queued, and freeing it runs all streams first.
                    let host = unsafe { std::slice::from_raw_parts_mut(host as *mut u8, size) };
                    if to_host { host.copy_from_slice(bytes) } else { bytes.copy_from_slice(host) }
                })
            }
            Work::Fill(at, size, value) => self.global.slice(at, size).map(|to| to.fill(value)),
            Work::Copy { to, from, size } => self.global.copy(to, from, size),
            Work::Gemm(ref gemm) => gemm.run(&mut self.global),
            Work::Stamp(ref time) => {
                time.get_or_init(Instant::now);
                Ok(())
            }
        };
        // The ranges were checked when they were queued, but a graph can outlive its memory.
        outcome.map_err(|Error { report, .. }| {
            Status::IllegalAddress.because(format!("out of bounds: {report}"))
        })
    }
}
