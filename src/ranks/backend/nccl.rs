//! The calls to NCCL. The types come from cudarc, but its loader is not used: that does not look
//! for `libnccl.so.2`, which is the only name in NVIDIA's wheel and run-time package.

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use libloading::{Library, Symbol};

use super::{Collective, Topology};
use crate::device::CommStream;
use crate::ranks::timeout::poll;
use crate::{DType, Error, Result, Tensor};

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: a library of this name is NVIDIA's, whose start-up code is sound.
    ["libnccl.so.2", "libnccl.so"].into_iter().find_map(|name| unsafe { Library::new(name) }.ok())
});

// The first three arguments of a collective are the address to send from, the address to receive
// at, and a count of elements.
type Reduce = unsafe extern "C" fn(
    u64,
    u64,
    usize,
    ncclDataType_t,
    ncclRedOp_t,
    ncclComm_t,
    CUstream,
) -> c_int;
type Gather = unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_int;

pub fn is_present() -> bool {
    LIBRARY.is_some()
}

/// Looks up one of NCCL's functions.
///
/// # Safety
/// `F` must be the signature of the function `name`.
unsafe fn symbol<F>(name: &str) -> Result<Symbol<'static, F>> {
    let library = LIBRARY.as_ref().ok_or_else(|| Error::Cuda("to load NCCL".into()))?;
    // SAFETY: the caller promises the signature.
    unsafe { library.get(name) }.map_err(|why| Error::Cuda(format!("to load NCCL: {why}")))
}

/// Turns NCCL's status into an error that says what the call was `doing`.
fn check(doing: &str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the signature is that of nccl.h, and the function returns a static string for any
    // status.
    let text = unsafe {
        let describe = symbol::<extern "C" fn(c_int) -> *const c_char>("ncclGetErrorString")?;
        CStr::from_ptr(describe(status)).to_string_lossy()
    };
    Err(Error::Cuda(format!(
        "in NCCL, {doing}: {text}; NCCL_DEBUG=WARN tells more, and HALFSTEP_NCCL=off goes without it"
    )))
}

pub fn version() -> Result<String> {
    let mut number = 0;
    // SAFETY: the signature is that of nccl.h.
    let get = unsafe { symbol::<extern "C" fn(&mut c_int) -> c_int>("ncclGetVersion") }?;
    check("to give its version", get(&mut number))?;
    Ok(format!("{}.{}.{}", number / 10000, number / 100 % 100, number % 100))
}

/// Makes the id of a new communicator. One rank calls this, and all ranks give the id to
/// [`Nccl::new`].
pub fn unique_id() -> Result<Vec<u8>> {
    let mut id = ncclUniqueId { internal: [0; 128] };
    // SAFETY: the signature is that of nccl.h.
    let get = unsafe { symbol::<extern "C" fn(&mut ncclUniqueId) -> c_int>("ncclGetUniqueId") }?;
    check("to start", get(&mut id)).map(|()| bytemuck::cast_slice(&id.internal).to_vec())
}

/// An NCCL communicator. It is never destroyed, because it lasts until the process exits, and CUDA
/// may have shut down by then.
pub struct Nccl {
    comm: ncclComm_t,
    topology: Topology,
    timeout: Duration,
}

impl Nccl {
    /// Connects the GPU whose context is current to those of the other ranks.
    pub fn new(id: &[u8], topology: Topology, timeout: Duration) -> Result<Self> {
        type Init = extern "C" fn(&mut ncclComm_t, c_int, ncclUniqueId, c_int) -> c_int;
        let id = ncclUniqueId { internal: bytemuck::pod_read_unaligned(id) };
        let mut comm = std::ptr::null_mut();
        // SAFETY: the signature is that of nccl.h.
        let init = unsafe { symbol::<Init>("ncclCommInitRank") }?;
        check("to connect", init(&mut comm, topology.count as c_int, id, topology.rank as c_int))?;
        Ok(Self { comm, topology, timeout })
    }

    /// Runs a collective in place on each of `tensors`, and waits for them all.
    pub fn run(
        &self,
        collective: Collective,
        tensors: &[Tensor],
        stream: &CommStream,
    ) -> Result<()> {
        let timeout = self.timeout;
        let outcome = || match self.check_async_error().and_then(|()| stream.is_idle()) {
            Ok(false) => None,
            done => Some(done.map(drop)),
        };
        let late = || Err(Error::Cuda(format!("in NCCL, which has waited {timeout:?} for a rank")));
        let queued = tensors.iter().try_for_each(|x| self.queue(collective, x, stream));
        queued
            .and_then(|()| poll(Duration::from_millis(50), timeout, outcome).unwrap_or_else(late))
            .inspect_err(|_| self.abort())
    }

    fn queue(&self, collective: Collective, x: &Tensor, stream: &CommStream) -> Result<()> {
        let Self { comm, topology, .. } = *self;
        let part = x.len() / topology.count;
        let part_bytes = part * x.dtype().size();
        let whole = x.address();
        let own = whole + (topology.rank * part_bytes) as u64;
        let raw_stream = stream.stream()?;
        let dtype = match x.dtype() {
            DType::BF16 => ncclDataType_t::ncclBfloat16,
            _ => ncclDataType_t::ncclFloat32,
        };
        // SAFETY: the signatures are those of nccl.h. This rank's part lies at its rank's offset in
        // the whole, as NCCL requires of a call in place, and the caller keeps `x` until the
        // stream has drained.
        let status = unsafe {
            let reduce = |call: Symbol<Reduce>, to, count| {
                call(whole, to, count, dtype, ncclRedOp_t::ncclSum, comm, raw_stream)
            };
            match collective {
                Collective::AllReduce => reduce(symbol("ncclAllReduce")?, whole, x.len()),
                Collective::ReduceScatter => reduce(symbol("ncclReduceScatter")?, own, part),
                Collective::AllGather | Collective::GatherWeights => {
                    let call = symbol::<Gather>("ncclAllGather")?;
                    call(own, whole, part_bytes, ncclDataType_t::ncclUint8, comm, raw_stream)
                }
            }
        };
        check("to queue a collective", status)
    }

    /// Fails if a running collective has failed. This is the only place where a network fault
    /// shows.
    fn check_async_error(&self) -> Result<()> {
        type Get = unsafe extern "C" fn(ncclComm_t, &mut c_int) -> c_int;
        let mut status = 0;
        // SAFETY: the signature is that of nccl.h, and the communicator is live.
        check("to give its state", unsafe {
            symbol::<Get>("ncclCommGetAsyncError")?(self.comm, &mut status)
        })?;
        check("during a collective", status)
    }

    /// Stops the communicator's kernels, which would otherwise wait forever. The process group
    /// makes no further call after an error.
    fn abort(&self) {
        type Abort = unsafe extern "C" fn(ncclComm_t) -> c_int;
        // SAFETY: the signature is that of nccl.h, and the communicator is live.
        _ = unsafe { symbol::<Abort>("ncclCommAbort").map(|abort| abort(self.comm)) };
    }
}
