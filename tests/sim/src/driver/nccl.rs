//! The C interface of `libnccl.so.2`, as far as summing and gathering goes.

use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex};

use super::{Out, in_context, put, with_driver};
use crate::device::{Collective, Element, Kind, Ring};
use crate::{Result, Status, Stream};

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// With its count of calls, and none once it is aborted.
type Communicator = Option<(Arc<Ring>, u64)>;

/// A handle is a place here, plus 1.
static RINGS: Mutex<Vec<Communicator>> = Mutex::new(Vec::new());

/// An `ncclResult_t`: success, an invalid argument, or an unhandled CUDA error.
fn translate(status: Status) -> u32 {
    match status {
        Status::Success => 0,
        Status::InvalidValue | Status::InvalidHandle | Status::NotSupported => 4,
        _ => 1,
    }
}

fn with_ring<R>(handle: usize, call: impl FnOnce(&mut Communicator) -> R) -> Result<R> {
    let mut rings = RINGS.lock().expect("a panic here aborts the process");
    let live = rings.get_mut(handle.wrapping_sub(1)).filter(|ring| ring.is_some());
    live.map(call).ok_or_else(|| Status::InvalidHandle.because("NCCL: no such communicator"))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<u32>) -> u32 {
    translate(with_driver(|_| put(version, 22703)))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: u32) -> *const c_char {
    if status == 4 { c"invalid argument" } else { c"unhandled cuda error" }.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(out: Out<UniqueId>) -> u32 {
    let (name, mut id) = (format!("halfstep-nccl-{:016x}", fastrand::u64(..)), [0; 128]);
    id[..name.len()].copy_from_slice(name.as_bytes());
    translate(with_driver(|_| put(out, UniqueId(id))))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: Out<usize>, count: i32, id: UniqueId, rank: i32) -> u32 {
    let mut gpu = 0;
    with_driver(|driver| {
        gpu = driver.ordinal;
        Ok(())
    });
    translate(in_context(|_| {
        let name = CStr::from_bytes_until_nul(&id.0).ok().and_then(|name| name.to_str().ok());
        let Some(name) =
            name.filter(|name| name.starts_with("halfstep-nccl-") && (0..count).contains(&rank))
        else {
            return Err(Status::InvalidValue.because("NCCL: the id or the rank is wrong"));
        };
        let ring = Ring::join(name, rank as usize, count as usize, gpu)?;
        let mut rings = RINGS.lock().expect("a panic here aborts the process");
        rings.push(Some((Arc::new(ring), 0)));
        put(out, rings.len())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(ring: usize, state: Out<u32>) -> u32 {
    translate(with_driver(|_| with_ring(ring, |_| ()).and_then(|()| put(state, 0))))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(ring: usize) -> u32 {
    translate(with_driver(|_| with_ring(ring, |ring| *ring = None)))
}

fn queue(
    kind: Kind,
    [from, to]: [u64; 2],
    count: usize,
    [ty, op]: [u32; 2],
    ring: usize,
    stream: Stream,
) -> u32 {
    translate(in_context(|device| {
        let element = match (ty, op) {
            (0 | 1, _) if kind == Kind::AllGather => Element::U8,
            (7, 0) => Element::F32,
            (9, 0) => Element::Bf16,
            _ => {
                return Err(Status::NotSupported
                    .because(format!("NCCL: type {ty} with op {op} is not simulated")));
            }
        };
        let next = with_ring(ring, |ring| {
            ring.iter_mut().for_each(|(_, calls)| *calls += 1);
            ring.clone()
        });
        let (ring, number) = next?.expect("it is live");
        let bytes = count * element as usize;
        device.collective(stream, Collective { ring, number, kind, element, bytes, from, to })
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    ty: u32,
    op: u32,
    ring: usize,
    stream: Stream,
) -> u32 {
    queue(Kind::AllReduce, [from, to], count, [ty, op], ring, stream)
}

#[unsafe(no_mangle)]
extern "C" fn ncclReduceScatter(
    from: u64,
    to: u64,
    count: usize,
    ty: u32,
    op: u32,
    ring: usize,
    stream: Stream,
) -> u32 {
    queue(Kind::ReduceScatter, [from, to], count, [ty, op], ring, stream)
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: usize,
    ty: u32,
    ring: usize,
    stream: Stream,
) -> u32 {
    queue(Kind::AllGather, [from, to], count, [ty, 0], ring, stream)
}
