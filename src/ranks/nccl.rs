//! The calls to NCCL. The types are cudarc's, but not the loader: it misses `libnccl.so.2`, which is the only name that
//! NVIDIA's wheel and run-time package have.

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use libloading::{Library, Symbol};

use super::Collective;
use super::link::{Place, poll};
use crate::device::CommStream;
use crate::{DType, Error, Result, Tensor};

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: a library of this name is NVIDIA's, whose start-up code is sound.
    ["libnccl.so.2", "libnccl.so"].into_iter().find_map(|name| unsafe { Library::new(name) }.ok())
});

/// The addresses to send from and receive at come first, and then a count.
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

pub(super) fn is_present() -> bool {
    LIBRARY.is_some()
}

/// # Safety
/// `F` must be the signature of the function `name`.
unsafe fn symbol<F>(name: &str) -> Result<Symbol<'static, F>> {
    let library = LIBRARY.as_ref().ok_or_else(|| Error::Cuda("to load NCCL".into()))?;
    // SAFETY: the caller's promise.
    unsafe { library.get(name) }.map_err(|why| Error::Cuda(format!("to load NCCL: {why}")))
}

fn check(doing: &str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: this is its signature, and it gives a static string for any status.
    let text = unsafe {
        CStr::from_ptr(symbol::<extern "C" fn(c_int) -> *const c_char>("ncclGetErrorString")?(
            status,
        ))
    };
    Err(Error::Cuda(format!(
        "in NCCL, {doing}: {}; NCCL_DEBUG=WARN tells more, and HALFSTEP_NCCL=off goes without it",
        text.to_string_lossy()
    )))
}

pub(super) fn version() -> Result<String> {
    let mut number = 0;
    // SAFETY: this is its signature.
    let get = unsafe { symbol::<extern "C" fn(&mut c_int) -> c_int>("ncclGetVersion") }?;
    check("to give its version", get(&mut number))?;
    Ok(format!("{}.{}.{}", number / 10000, number / 100 % 100, number % 100))
}

/// One rank makes it, and all give it to [`Nccl::new`].
pub(super) fn unique_id() -> Result<Vec<u8>> {
    let mut id = ncclUniqueId { internal: [0; 128] };
    // SAFETY: this is its signature.
    let get = unsafe { symbol::<extern "C" fn(&mut ncclUniqueId) -> c_int>("ncclGetUniqueId") }?;
    check("to start", get(&mut id)).map(|()| bytemuck::cast_slice(&id.internal).to_vec())
}

/// A communicator. It is never destroyed: it lasts until the process exits, when CUDA may have gone already.
pub(super) struct Nccl(ncclComm_t, Place);

impl Nccl {
    /// For the GPU whose context is current.
    pub fn new(id: &[u8], place: Place) -> Result<Self> {
        type Init = extern "C" fn(&mut ncclComm_t, c_int, ncclUniqueId, c_int) -> c_int;
        let id = ncclUniqueId { internal: bytemuck::pod_read_unaligned(id) };
        let mut handle = std::ptr::null_mut();
        // SAFETY: this is its signature.
        let init = unsafe { symbol::<Init>("ncclCommInitRank") }?;
        check("to connect", init(&mut handle, place.count as c_int, id, place.rank as c_int))?;
        Ok(Self(handle, place))
    }

    /// Runs a collective in place, and waits for it.
    pub fn run(
        &self,
        kind: Collective,
        x: &Tensor,
        lane: &CommStream,
        limit: Duration,
    ) -> Result<()> {
        let Self(handle, Place { rank, count, .. }) = *self;
        let (whole, bytes) = (x.address(), x.len() * x.dtype().size() / count);
        let (own, stream) = (whole + (rank * bytes) as u64, lane.stream()?);
        let sum = ncclRedOp_t::ncclSum;
        let dtype = match x.dtype() {
            DType::BF16 => ncclDataType_t::ncclBfloat16,
            _ => ncclDataType_t::ncclFloat32,
        };
        // SAFETY: these are their signatures. A part lies at its rank's place in the whole, as NCCL asks of
        // a call in place, and the caller keeps the tensor until this returns.
        let status = unsafe {
            match kind {
                Collective::Sum => symbol::<Reduce>("ncclAllReduce")?(
                    whole,
                    whole,
                    x.len(),
                    dtype,
                    sum,
                    handle,
                    stream,
                ),
                Collective::SumOwn => {
                    let call = symbol::<Reduce>("ncclReduceScatter")?;
                    call(whole, own, x.len() / count, dtype, sum, handle, stream)
                }
                Collective::Gather => {
                    let call = symbol::<Gather>("ncclAllGather")?;
                    call(own, whole, bytes, ncclDataType_t::ncclUint8, handle, stream)
                }
            }
        };
        check("to queue a collective", status)?;
        let mut outcome =
            Err(Error::Cuda(format!("in NCCL, which has waited {limit:?} for a rank")));
        let is_over = || match self.health().and_then(|()| lane.is_idle()) {
            Ok(false) => false,
            over => {
                outcome = over.map(drop);
                true
            }
        };
        poll(Duration::from_millis(50), limit, is_over);
        outcome.inspect_err(|_| self.abort())
    }

    /// A fault of the network shows only here.
    fn health(&self) -> Result<()> {
        type Get = unsafe extern "C" fn(ncclComm_t, &mut c_int) -> c_int;
        let mut status = 0;
        // SAFETY: this is its signature, and the communicator is live.
        check("to give its state", unsafe {
            symbol::<Get>("ncclCommGetAsyncError")?(self.0, &mut status)
        })?;
        check("during a collective", status)
    }

    /// Ends its kernels, which would otherwise wait for ever. The link makes no call after an error.
    fn abort(&self) {
        // SAFETY: this is its signature, and the communicator is live.
        _ = unsafe {
            symbol::<unsafe extern "C" fn(ncclComm_t) -> c_int>("ncclCommAbort").map(|f| f(self.0))
        };
    }
}
