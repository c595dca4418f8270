//! The C interface of events.

use super::{Out, in_context, put};
use crate::{Event, Status, Stream};

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Event>, flags: u32) -> Status {
    const BLOCKING_SYNC: u32 = 1;
    const DISABLE_TIMING: u32 = 2;
    in_context(|device| match flags & !(BLOCKING_SYNC | DISABLE_TIMING) {
        0 => put(event, device.create_event(flags & DISABLE_TIMING == 0)),
        _ => Err(Status::InvalidValue.because(format!("event flags {flags:#x} are not simulated"))),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Event, stream: Stream) -> Status {
    in_context(|device| device.record(event, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Event) -> Status {
    in_context(|device| device.wait_for(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Event, end: Event) -> Status {
    in_context(|device| put(milliseconds, device.elapsed(start, end)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Event) -> Status {
    in_context(|device| device.destroy_event(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Stream, event: Event, _flags: u32) -> Status {
    in_context(|device| device.put_behind(stream, event))
}
