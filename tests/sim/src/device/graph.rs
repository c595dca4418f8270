//! Graphs: work captured from a stream to be replayed, and the calls that a capture forbids.

use std::thread::{self, ThreadId};

use super::{Device, Stream, Work, invalid_handle};
use crate::{Result, Status};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Graph(usize);

/// A graph that is ready to launch. It outlives the [`Graph`] that it was made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct GraphExec(usize);

/// Which threads a capture bars from calls that a replay would not repeat, such as allocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    /// All of them.
    Global,
    /// The one that began it.
    ThreadLocal,
    /// None.
    Relaxed,
}

pub(super) struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    work: Vec<Work>,
    /// The first forbidden call.
    broken_by: Option<&'static str>,
}

impl Capture {
    /// What has been captured, unless the capture is invalid.
    pub fn work(&mut self) -> Result<&mut Vec<Work>> {
        let Some(call) = self.broken_by else { return Ok(&mut self.work) };
        Err(Status::CaptureInvalidated.because(format!("the capture was invalidated by {call}")))
    }

    fn bars_this_thread(&self) -> bool {
        match self.mode {
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => self.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        }
    }
}

impl Device {
    pub fn begin_capture(&mut self, stream: Stream, mode: CaptureMode) -> Result<()> {
        if stream == Stream::default() {
            return Err(Status::CaptureUnsupported.because("the null stream cannot be captured"));
        }
        let slot = &mut self.queue(stream)?.capture;
        if slot.is_some() {
            return Err(Status::IllegalState.because("the stream is already capturing"));
        }
        let thread = thread::current().id();
        *slot = Some(Capture { mode, thread, work: Vec::new(), broken_by: None });
        Ok(())
    }

    /// The stream works as usual afterwards, even if this fails.
    pub fn end_capture(&mut self, stream: Stream) -> Result<Graph> {
        let Some(mut capture) = self.queue(stream)?.capture.take() else {
            return Err(Status::IllegalState.because("the stream is not capturing"));
        };
        if capture.mode != CaptureMode::Relaxed && capture.thread != thread::current().id() {
            return Err(Status::CaptureWrongThread.because("another thread began the capture"));
        }
        let graph = Graph(self.handle());
        self.graphs.insert(graph, capture.work()?.drain(..).collect());
        Ok(graph)
    }

    pub fn instantiate(&mut self, graph: Graph) -> Result<GraphExec> {
        let work = self.graphs.get(&graph).ok_or_else(invalid_handle)?.clone();
        let executable = GraphExec(self.handle());
        self.executables.insert(executable, work);
        Ok(executable)
    }

    pub fn launch_graph(&mut self, stream: Stream, executable: GraphExec) -> Result<()> {
        let work = self.executables.get(&executable).ok_or_else(invalid_handle)?.clone();
        self.break_captures("launching a graph", |capturing, _| capturing == stream)?;
        self.enqueue(stream, Work::Graph(work))
    }

    pub fn destroy_graph(&mut self, graph: Graph) -> Result<()> {
        self.graphs.remove(&graph).map(drop).ok_or_else(invalid_handle)
    }

    /// Launches that are already queued still run.
    pub fn destroy_executable(&mut self, executable: GraphExec) -> Result<()> {
        self.executables.remove(&executable).map(drop).ok_or_else(invalid_handle)
    }

    /// Guards what the driver's manual names a "potentially unsafe" call.
    pub(super) fn unsafe_in_capture(&mut self, call: &'static str) -> Result<()> {
        self.break_captures(call, |_, capture| capture.bars_this_thread())
    }

    /// Guards a call that is potentially unsafe, and that `stream` cannot capture in any mode.
    pub(super) fn outside_capture(&mut self, stream: Stream, call: &'static str) -> Result<()> {
        self.break_captures(call, |capturing, c| capturing == stream || c.bars_this_thread())
    }

    /// Invalidates the captures that forbid `call`, and fails if there are any.
    pub(super) fn break_captures(
        &mut self,
        call: &'static str,
        forbids: impl Fn(Stream, &Capture) -> bool,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for (&stream, queue) in &mut self.streams {
            if let Some(capture) = queue.capture.as_mut().filter(|c| forbids(stream, c)) {
                capture.broken_by.get_or_insert(call);
                outcome =
                    Err(Status::CaptureUnsupported.because(format!("{call} during a capture")));
            }
        }
        outcome
    }
}
