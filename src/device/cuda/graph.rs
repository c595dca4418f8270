//! CUDA graphs.
//!
//! Work runs as usual while it is recorded, and its calls are noted on the side. So whatever a
//! graph cannot hold, such as a read-back, only spoils the recording, never the result. The calls
//! are then issued once more, into a capture.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;

use cudarc::driver::{DriverError, result as driver, sys};
use smallvec::SmallVec;

use super::{Gpu, Grid, failed, new_stream};
use crate::Result;
use crate::base::scoped;
use crate::device::Buffer;

/// What a launch on Hopper can ask for beyond its [`Grid`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct LaunchOptions {
    /// This many consecutive blocks form a cluster.
    pub cluster: usize,
    /// The kernel may start before the one ahead of it ends, since it calls `await_earlier_kernels`.
    pub overlaps: bool,
}

impl LaunchOptions {
    pub const PLAIN: Self = Self { cluster: 1, overlaps: false };

    fn attributes(self) -> SmallVec<[sys::CUlaunchAttribute; 2]> {
        use sys::CUlaunchAttributeID as Id;
        // SAFETY: an attribute is plain data, and an id of zero means that it is ignored.
        let blank = |id| sys::CUlaunchAttribute { id, ..unsafe { std::mem::zeroed() } };
        let mut attributes = SmallVec::new();
        if self.cluster > 1 {
            let mut cluster = blank(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
            cluster.value.clusterDim.x = self.cluster as u32;
            cluster.value.clusterDim.y = 1;
            cluster.value.clusterDim.z = 1;
            attributes.push(cluster);
        }
        if self.overlaps {
            let mut overlap = blank(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
            overlap.value.programmaticStreamSerializationAllowed = 1;
            attributes.push(overlap);
        }
        attributes
    }
}

/// A call to the driver that a graph can repeat.
pub(crate) enum Call {
    Kernel(sys::CUfunction, Grid, LaunchOptions, Vec<Vec<u8>>),
    Copy { to: u64, from: u64, bytes: usize },
}

/// Why recorded work cannot be replayed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Obstacle {
    /// The work kept memory that it allocated, or freed memory from before, as a first step does. A
    /// later step may still be recorded.
    Unsettled,
    /// The work does something that no graph can repeat, which the text names.
    Lasting(&'static str),
}

/// The calls and the buffers of the work that this thread is recording.
pub(crate) struct Recording {
    gpu: &'static Gpu,
    calls: Vec<Call>,
    obstacle: Option<Obstacle>,
    /// The buffers that the work has allocated, by address, and whether each is in use.
    in_use: HashMap<u64, bool>,
    /// The buffers that the work has freed. Only this work may reuse them, since the graph writes them.
    spare: Vec<Buffer>,
    /// Copies of what the work uploaded, from which the graph restores it.
    constants: Vec<Buffer>,
}

thread_local!(static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) });

/// Calls `note` if this thread is recording. Allocations that `note` makes are not recorded.
pub(crate) fn recording<R>(note: impl FnOnce(&mut Recording) -> R) -> Option<R> {
    let mut taken = RECORDING.try_with(RefCell::take).ok()??;
    let result = note(&mut taken);
    RECORDING.set(Some(taken));
    Some(result)
}

pub(crate) fn is_recording() -> bool {
    recording(|_| ()).is_some()
}

/// Marks the graph that this thread is recording, if it is recording one, as unfit for a replay.
pub(crate) fn obstruct_recording(why: &'static str) {
    recording(|recording| recording.obstruct(why));
}

impl Recording {
    fn obstruct(&mut self, why: &'static str) {
        self.obstacle = Some(Obstacle::Lasting(why));
    }

    pub fn call(&mut self, gpu: &Gpu, call: Call) {
        if std::ptr::eq(gpu, self.gpu) {
            self.calls.push(call);
        } else {
            self.obstruct("it uses two GPUs");
        }
    }

    /// Keeps what was just uploaded to `to`, and has the graph put it there again.
    pub fn upload(&mut self, gpu: &Gpu, to: u64, bytes: &[u8]) -> Result<()> {
        let constant = self.gpu.pool.allocate(bytes.len())?;
        self.gpu.upload(constant.address, bytes)?;
        self.call(gpu, Call::Copy { to, from: constant.address, bytes: bytes.len() });
        self.constants.push(constant);
        Ok(())
    }

    /// Takes a block of this size that the work has finished with.
    pub fn reuse(&mut self, block: usize) -> Option<Buffer> {
        let place = self.spare.iter().rposition(|buffer| buffer.block == block)?;
        Some(self.spare.remove(place))
    }

    /// Hands over the blocks that only the graph needs, when memory runs out.
    pub fn give_up(&mut self) -> Vec<Buffer> {
        self.obstruct("a graph of it does not fit in memory");
        std::mem::take(&mut self.spare)
    }

    pub fn allocated(&mut self, address: u64) {
        self.in_use.insert(address, true);
    }

    /// Takes over a block that nothing refers to any more, if the work allocated it.
    pub fn freed(&mut self, buffer: Buffer) {
        match self.in_use.get_mut(&buffer.address) {
            Some(in_use) => {
                *in_use = false;
                self.spare.push(buffer);
            }
            None => self.obstacle = self.obstacle.or(Some(Obstacle::Unsettled)),
        }
    }
}

/// Recorded work, with every buffer that it allocated.
pub(crate) struct Graph {
    gpu: &'static Gpu,
    handle: sys::CUgraphExec,
    _buffers: [Vec<Buffer>; 2],
}

// SAFETY: a graph may be used from any one thread at a time, once that has bound its context.
unsafe impl Send for Graph {}

impl Graph {
    /// Runs `work`, and gives a graph that repeats it. The caller must keep alive, for each launch,
    /// the buffers that `work` used and did not allocate.
    pub fn record<R>(
        gpu: &'static Gpu,
        work: impl FnOnce() -> Result<R>,
    ) -> Result<(R, Result<Self, Obstacle>)> {
        let fresh = Recording {
            gpu,
            calls: Vec::new(),
            obstacle: None,
            in_use: HashMap::new(),
            spare: Vec::new(),
            constants: Vec::new(),
        };
        let (result, recording) = scoped::with(&RECORDING, Some(fresh), work);
        let result = result?;
        let mut recording = recording.expect("set above");
        let escaped = recording.in_use.values().any(|&in_use| in_use);
        if let Some(obstacle) = recording.obstacle.or(escaped.then_some(Obstacle::Unsettled)) {
            return Ok((result, Err(obstacle)));
        }
        gpu.bind()?;
        // SAFETY: each call has just run with these arguments, and a capture only notes them.
        let handle = unsafe { capture(&recording.calls) }.or_else(|_| {
            // Drivers before CUDA 12.3 cannot capture overlapping launches, so try without overlap.
            for call in &mut recording.calls {
                if let Call::Kernel(_, _, options, _) = call {
                    options.overlaps = false;
                }
            }
            // SAFETY: as for the first capture.
            unsafe { capture(&recording.calls) }
        });
        let _buffers = [recording.spare, recording.constants];
        let refused = Obstacle::Lasting("the driver refused its graph");
        Ok((result, handle.map(|handle| Self { gpu, handle, _buffers }).or(Err(refused))))
    }

    pub fn launch(&self) -> Result<()> {
        self.gpu.bind()?;
        // SAFETY: the graph and its own buffers are alive, and the caller of `record` keeps the others.
        unsafe { driver::graph::launch(self.handle, self.gpu.stream) }
            .map_err(failed("to launch a graph"))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.gpu.bind().is_ok() {
            // SAFETY: the handle is this graph's own. The driver lets a running launch finish.
            let _ = unsafe { driver::graph::exec_destroy(self.handle) };
        }
    }
}

impl Call {
    /// # Safety
    /// A kernel's arguments must have the count and sizes of its parameters, and a copy's ranges
    /// must be inside allocations.
    pub unsafe fn issue(&self, stream: sys::CUstream) -> Result<(), DriverError> {
        // SAFETY: the caller's promise.
        unsafe {
            match *self {
                Self::Kernel(function, grid, options, ref args) => {
                    grid.launch(function, options, stream, args.iter().map(|arg| &arg[..]))
                }
                Self::Copy { to, from, bytes } => {
                    driver::memcpy_dtod_async(to, from, bytes, stream)
                }
            }
        }
    }
}

impl Grid {
    /// # Safety
    /// As for [`Call::issue`]. The driver copies the arguments before it returns.
    pub(super) unsafe fn launch<'a>(
        self,
        function: sys::CUfunction,
        options: LaunchOptions,
        stream: sys::CUstream,
        args: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), DriverError> {
        let mut pointers: SmallVec<[*mut c_void; 16]> =
            args.map(|arg| arg.as_ptr().cast_mut().cast()).collect();
        let [x, y, z] = self.blocks.map(|n| n as u32);
        let threads = self.threads as u32;
        let shared = self.shared_bytes as u32;
        if options == LaunchOptions::PLAIN {
            // SAFETY: the caller's promise.
            return unsafe {
                driver::launch_kernel(
                    function,
                    (x, y, z),
                    (threads, 1, 1),
                    shared,
                    stream,
                    &mut pointers,
                )
            };
        }
        let mut attributes = options.attributes();
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: the caller's promise; the attributes outlive the call.
        unsafe {
            sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), std::ptr::null_mut())
        }
        .result()
    }
}

/// Captures on a stream of its own, so that other threads' work stays out.
///
/// # Safety
/// As for [`Call::issue`].
unsafe fn capture(calls: &[Call]) -> Result<sys::CUgraphExec, DriverError> {
    let stream = new_stream()?;
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the caller's promise; the stream and the graph are made and destroyed here.
    unsafe {
        let issued = driver::stream::begin_capture(stream, mode)
            .and_then(|()| calls.iter().try_for_each(|call| call.issue(stream)));
        let graph = driver::stream::end_capture(stream);
        driver::stream::destroy(stream)?;
        let graph = graph?;
        let handle = issued
            .and_then(|()| driver::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0)));
        driver::graph::destroy(graph).and(handle)
    }
}
