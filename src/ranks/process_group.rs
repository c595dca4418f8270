//! The collectives, as the [communication thread](super::thread) runs them.
//!
//! Before each collective the ranks exchange a small header that says which call they are making.
//! If a rank has ended, or is at another place in its program, the call fails with an error that
//! names that rank. It never hangs, and it never mixes unrelated bytes.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use half::bf16;

use super::backend::nccl::{self, Nccl};
use super::backend::{self, Backend, Collective, Patience, Topology};
use super::launcher::{Launch, NcclMode};
use super::timeout::within;
use crate::device::{CommStream, Gpu, Pinned};
use crate::{DType, Device, Error, Result, Tensor};

/// The kind of call that a rank is making.
#[derive(Clone, Copy, PartialEq)]
enum Call {
    Leave,
    GatherValues,
    Broadcast,
    Reduce,
    GatherTensor,
    GatherWeights,
    /// This is no collective. It tells the others to go on waiting.
    Busy,
}

/// What error messages say of a rank in each kind of [`Call`].
const CALL_DESCRIPTIONS: [&str; 7] = [
    "has ended",
    "is sharing values",
    "is reading from rank 0",
    "is summing gradients",
    "is gathering a tensor",
    "is reading a sharded weight",
    "is busy with its disk",
];

/// What an error adds if some rank was reading a sharded weight.
const LOCKSTEP: &str = "; with sharded weights, all ranks must read and set the same weights in the \
                        same order, so each must run every forward and backward pass";

/// What each rank tells the others before a collective.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    call: u64,
    /// A number that identifies the data, such as a hash of its type or layout.
    tag: u64,
    /// The length of this rank's data, where the ranks' lengths may differ.
    len: u64,
    /// The signal that the rank has caught, or 0.
    signal: u64,
}

/// How the tensors of one GPU reach the other ranks.
struct GpuBackend {
    stream: CommStream,
    /// The NCCL communicator, or the reason why tensors go through pinned memory and MPI instead.
    nccl: Result<Nccl, &'static str>,
}

/// This process's connection to all ranks.
pub struct ProcessGroup {
    backend: Box<dyn Backend>,
    pub topology: Topology,
    timeout: Duration,
    /// A signal that some rank had caught by the latest call, or 0.
    pub signal: u8,
    gpus: HashMap<Device, GpuBackend>,
    /// A buffer that the collectives on the host reuse.
    scratch: Vec<u64>,
    /// The first failure. After one, every call fails except for leaving.
    pub failure: Option<String>,
}

impl ProcessGroup {
    pub fn join(launch: Option<Launch>, timeout: Duration) -> Result<Self> {
        let backend = within(timeout, "the others to start", || backend::open(launch, timeout))?;
        Ok(Self {
            topology: backend.topology(),
            backend,
            timeout,
            signal: 0,
            gpus: HashMap::new(),
            scratch: Vec::new(),
            failure: None,
        })
    }

    /// Returns the name of each rank's machine.
    pub fn hosts(&mut self) -> Result<Vec<String>> {
        let names = self.gather(self.backend.host().as_bytes(), 0)?;
        names.into_iter().map(|name| String::from_utf8(name).map_err(Error::ranks)).collect()
    }

    /// Tells all ranks which call this one is making, and returns what each of them is making.
    fn exchange_headers(&mut self, call: Call, tag: u64, len: u64, wait: Patience) -> Vec<Header> {
        let signal = super::LOCAL_SIGNAL.load(Relaxed).into();
        let own = Header { call: call as u64, tag, len, signal };
        let mut all = vec![own; self.topology.count];
        self.backend.all_gather(cast_slice(&[own]), cast_slice_mut(&mut all), wait);
        self.signal = all.iter().map(|header| header.signal as u8).fold(0, u8::max);
        all
    }

    /// Exchanges headers again and again, until no rank says that it is [busy](Self::say_busy).
    fn outwait_busy(&mut self, call: Call, tag: u64, len: u64, wait: Patience) -> Vec<Header> {
        loop {
            let all = self.exchange_headers(call, tag, len, wait);
            if all.iter().all(|header| header.call != Call::Busy as u64) {
                return all;
            }
        }
    }

    /// Restarts the time limit of the ranks that are waiting for this one.
    pub fn say_busy(&mut self) -> Result<()> {
        self.exchange_headers(Call::Busy, 0, 0, Patience::Rendezvous);
        Ok(())
    }

    /// Waits until all ranks are making this `call` with this `tag`, and returns their headers.
    fn rendezvous(&mut self, call: Call, tag: u64, len: u64) -> Result<Vec<Header>> {
        if let Some(why) = &self.failure {
            return Err(Error::ranks(why));
        }
        let all = self.outwait_busy(call, tag, len, Patience::Rendezvous);
        let first = all[0];
        let ended = all.iter().position(|x| x.call == Call::Leave as u64);
        let different = all.iter().position(|x| x.call != first.call || x.tag != first.tag);
        let describe = |x: Header| CALL_DESCRIPTIONS.get(x.call as usize).unwrap_or(&"is lost");
        let mut why = match (ended, different) {
            (None, None) => return Ok(all),
            (Some(rank), _) => format!("rank {rank} has ended, so the others cannot go on"),
            (_, Some(rank)) if all[rank].call != first.call => format!(
                "the ranks are out of step: rank 0 {}, and rank {rank} {}",
                describe(first),
                describe(all[rank])
            ),
            (_, Some(rank)) if call == Call::GatherValues => format!(
                "the ranks are out of step: ranks 0 and {rank} are sharing different things"
            ),
            (_, Some(rank)) if call == Call::GatherWeights => format!(
                "the ranks are out of step: ranks 0 and {rank} are reading different weights"
            ),
            (_, Some(rank)) => {
                format!("ranks 0 and {rank} have different parameters, or train different ones")
            }
        };
        if all.iter().any(|x| x.call == Call::GatherWeights as u64) {
            why.push_str(LOCKSTEP);
        }
        Err(Error::ranks(self.failure.insert(why)))
    }

    /// Returns every rank's `bytes`, whose lengths may differ.
    pub fn gather(&mut self, bytes: &[u8], tag: u64) -> Result<Vec<Vec<u8>>> {
        let headers = self.rendezvous(Call::GatherValues, tag, bytes.len() as u64)?;
        let words = headers.iter().map(|x| x.len as usize).fold(0, usize::max) / 8 + 1;
        let mut own = vec![0; words];
        let mut all = own.repeat(headers.len());
        cast_slice_mut(&mut own)[..bytes.len()].copy_from_slice(bytes);
        self.backend.all_gather(&own, &mut all, Patience::Transfer);
        let each = all.chunks(words).zip(headers);
        Ok(each.map(|(words, header)| cast_slice(words)[..header.len as usize].to_vec()).collect())
    }

    /// Overwrites `bytes` with those of rank 0, and returns them.
    pub fn broadcast(&mut self, mut bytes: Vec<u8>, tag: u64) -> Result<Vec<u8>> {
        self.rendezvous(Call::Broadcast, tag, 0)?;
        self.backend.broadcast(&mut bytes);
        Ok(bytes)
    }

    /// Waits until all ranks have ended, because a launcher kills the rest as soon as one exits.
    /// Any call that another rank makes in the meantime fails. Rank 0 may have long work of its own
    /// left, so there is no time limit unless a call has failed or a signal has told the job to stop.
    pub fn leave(&mut self) -> Result<()> {
        let is_stopping = self.failure.is_some() || super::LOCAL_SIGNAL.load(Relaxed) != 0;
        let mut wait = if is_stopping { Patience::Rendezvous } else { Patience::Forever };
        let is_running = |header: &Header| header.call != Call::Leave as u64;
        while self.outwait_busy(Call::Leave, 0, 0, wait).iter().any(is_running) {
            wait = Patience::Rendezvous;
        }
        Ok(())
    }

    /// Runs a collective in place on each of `tensors`. Nothing else may use them until this returns.
    pub fn run(&mut self, collective: Collective, tensors: &[Tensor], tag: u64) -> Result<()> {
        let call = match collective {
            Collective::AllGather => Call::GatherTensor,
            Collective::GatherWeights => Call::GatherWeights,
            Collective::AllReduce | Collective::ReduceScatter => Call::Reduce,
        };
        self.rendezvous(call, tag, 0)?;
        for on_device in tensors.chunk_by(|a, b| a.device() == b.device()) {
            self.run_on_device(collective, on_device[0].device(), on_device)?;
        }
        Ok(())
    }

    fn run_on_device(
        &mut self,
        collective: Collective,
        device: Device,
        all: &[Tensor],
    ) -> Result<()> {
        let bytes = |x: &Tensor| x.len() * x.dtype().size();
        let Some(gpu) = device.gpu()? else {
            for x in all {
                // SAFETY: `Collective::start` requires that nothing else uses the tensor.
                self.run_on_host(collective, x.dtype(), unsafe { x.host().slice_mut(0, bytes(x)) });
            }
            return Ok(());
        };
        if let GpuBackend { stream, nccl: Ok(nccl) } = self.gpu_backend(device, gpu)? {
            return nccl.run(collective, all, stream);
        }
        for x in all {
            let mut pinned = Pinned::new(gpu, bytes(x))?;
            self.gpus[&device].stream.copy(&mut pinned, x.address(), true)?;
            self.run_on_host(collective, x.dtype(), pinned.contents()?);
            self.gpus[&device].stream.copy(&mut pinned, x.address(), false)?;
        }
        Ok(())
    }

    /// Runs a collective in place on host memory. MPI only moves the ranks' parts, which takes as
    /// many bytes as a ring all-reduce does. The parts are added here, in FP32 and in the order of
    /// the ranks, so that no bit depends on the MPI library, on its algorithms or on the network.
    fn run_on_host(&mut self, collective: Collective, dtype: DType, bytes: &mut [u8]) {
        let Self { backend, scratch, topology, .. } = self;
        let all: &mut [u64] = cast_slice_mut(bytes);
        let part = all.len() / topology.count;
        let own = topology.rank * part..(topology.rank + 1) * part;
        let needed = if collective.sums() { all.len() } else { part };
        scratch.resize(scratch.len().max(needed), 0);
        let scratch = &mut scratch[..needed];
        if collective.sums() {
            backend.all_to_all(all, scratch);
            match dtype {
                DType::BF16 => add_parts(scratch, &mut all[own.clone()], bf16::from_f32),
                _ => add_parts(scratch, &mut all[own.clone()], |sum| sum),
            }
        }
        if collective != Collective::ReduceScatter {
            scratch[..part].copy_from_slice(&all[own]);
            backend.all_gather(&scratch[..part], all, Patience::Transfer);
        }
    }

    /// Names the backend that carries the tensors of `device`.
    pub fn backend_name(&mut self, device: Device) -> Result<String> {
        let Some(gpu) = device.gpu()? else {
            return match NcclMode::read()? {
                NcclMode::Require => {
                    Err(Error::ranks("NCCL is required, but the run is on the CPU"))
                }
                _ => Ok("MPI".into()),
            };
        };
        Ok(match self.gpu_backend(device, gpu)?.nccl {
            Ok(_) => format!("NCCL {}", nccl::version()?),
            Err(why) => format!("pinned memory and MPI, since {why}"),
        })
    }

    /// The first call for each device is a collective, in which the ranks agree on whether to use
    /// NCCL.
    fn gpu_backend(&mut self, device: Device, gpu: &'static Gpu) -> Result<&GpuBackend> {
        if !self.gpus.contains_key(&device) {
            let new = GpuBackend { stream: CommStream::new(gpu)?, nccl: self.connect_nccl(gpu)? };
            self.gpus.insert(device, new);
        }
        Ok(&self.gpus[&device])
    }

    /// Whether any rank gives `true`.
    fn any(&mut self, flag: bool) -> Result<bool> {
        Ok(self.gather(&[flag.into()], 1)?.concat().contains(&1))
    }

    /// Makes an NCCL communicator if all ranks can use one. The inner error says why they cannot.
    fn connect_nccl(&mut self, gpu: &Gpu) -> Result<Result<Nccl, &'static str>> {
        let mode = NcclMode::read()?;
        let Self { topology, timeout, .. } = *self;
        let why = if self.any(mode == NcclMode::Off)? {
            "HALFSTEP_NCCL is off"
        } else if self.any(!nccl::is_present())? {
            "libnccl.so.2 does not load on every rank"
        } else if HashSet::<_>::from_iter(self.gather(&gpu.uuid()?, 1)?).len() < topology.count {
            "ranks share a GPU, which NCCL refuses"
        } else {
            let id = if topology.rank == 0 { nccl::unique_id()? } else { Vec::new() };
            let id = &self.gather(&id, 2)?[0];
            gpu.bind()?;
            return within(timeout, "NCCL to connect", || Nccl::new(id, topology, timeout)).map(Ok);
        };
        if self.any(mode == NcclMode::Require)? {
            return Err(Error::Ranks(format!("NCCL is required, but {why}")));
        }
        Ok(Err(why))
    }
}

/// Reads `parts` as one array of `T` from each rank, adds them in FP32, and writes the sums to
/// `out`.
fn add_parts<T: Pod + Into<f32>>(parts: &[u64], out: &mut [u64], round: impl Fn(f32) -> T) {
    // A tile of this many sums stays in the L1 cache.
    const TILE: usize = 1024;
    let out: &mut [T] = cast_slice_mut(out);
    let len = out.len();
    for (tile, out) in out.chunks_mut(TILE).enumerate() {
        let mut sums = [0f32; TILE];
        for part in cast_slice::<_, T>(parts).chunks(len) {
            sums.iter_mut().zip(&part[tile * TILE..]).for_each(|(sum, &x)| *sum += x.into());
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = round(sum));
    }
}
