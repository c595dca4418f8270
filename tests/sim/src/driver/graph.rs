//! The C interface of stream capture and graphs.

use super::{Out, in_context, put};
use crate::{CaptureMode, Graph, GraphExec, Status, Stream};

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Stream, mode: u32) -> Status {
    let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
    in_context(|device| match modes.get(mode as usize) {
        Some(&mode) => device.begin_capture(stream, mode),
        None => Err(Status::InvalidValue.because(format!("no capture mode {mode}"))),
    })
}

/// A capture that fails gives a null graph.
#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Stream, graph: Out<Graph>) -> Status {
    in_context(|device| {
        let outcome = device.end_capture(stream);
        put(graph, outcome.clone().unwrap_or_default())?;
        outcome.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<GraphExec>,
    graph: Graph,
    flags: u64,
) -> Status {
    // Neither matters to a graph that has no allocations and no priorities.
    const AUTO_FREE_ON_LAUNCH: u64 = 1;
    const USE_NODE_PRIORITY: u64 = 8;
    in_context(|device| match flags & !(AUTO_FREE_ON_LAUNCH | USE_NODE_PRIORITY) {
        0 => put(executable, device.instantiate(graph)?),
        _ => Err(Status::InvalidValue.because(format!("graph flags {flags:#x} are not simulated"))),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: GraphExec, stream: Stream) -> Status {
    in_context(|device| device.launch_graph(stream, executable))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: GraphExec) -> Status {
    in_context(|device| device.destroy_executable(executable))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Graph) -> Status {
    in_context(|device| device.destroy_graph(graph))
}
