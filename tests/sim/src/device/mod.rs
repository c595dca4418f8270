//! A simulated GPU: its memory and modules, and the launches that it refuses.

mod blas;
mod event;
mod graph;
mod pinned;
mod ring;
mod stream;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

pub(crate) use blas::{Blas, Gemm, Matrix};
pub use event::Event;
pub use graph::{CaptureMode, Graph, GraphExec};
pub(crate) use ring::{Collective, Element, Kind, Ring};
pub use stream::Stream;

use self::event::EventState;
use self::stream::{Queue, Work};
use crate::decode::{self, Environment};
use crate::exec::{Bytes, Global, Kernel, Launch, Shape, WARP};
use crate::gpu::{
    DEFAULT_SHARED, MAX_BLOCK, MAX_CLUSTER, MAX_GRID, MAX_PARAMETER_BYTES, MAX_REGISTERS,
    MAX_THREADS,
};
use crate::image::Image;
use crate::log::Line;
use crate::ptx::{Entry, Outline, Space};
use crate::{Error, Gpu, Result, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Module(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Function(usize);

struct LoadedModule {
    environment: Environment,
    entries: Vec<Entry>,
    registers: HashMap<String, u32>,
    functions: HashMap<String, Function>,
}

struct LoadedFunction {
    kernel: Arc<Kernel>,
    registers: u32,
    max_dynamic_shared: u32,
}

/// Work on a stream is checked when it is queued, and runs only when the host waits for it.
pub struct Device {
    gpu: Gpu,
    global: Global,
    /// By host address, with their sizes.
    pinned: BTreeMap<usize, (usize, Bytes)>,
    modules: HashMap<Module, LoadedModule>,
    functions: HashMap<Function, LoadedFunction>,
    streams: HashMap<Stream, Queue>,
    events: HashMap<Event, EventState>,
    graphs: HashMap<Graph, Arc<[Work]>>,
    executables: HashMap<GraphExec, Arc<[Work]>>,
    /// The stream of each cuBLAS handle.
    blas: HashMap<Blas, Stream>,
    last_handle: usize,
    random: fastrand::Rng,
    fault: Option<Error>,
}

fn invalid_handle() -> Error {
    Status::InvalidHandle.because("no such handle, or it was destroyed")
}

impl Device {
    pub fn new(gpu: Gpu) -> Device {
        Device {
            global: Global::default(),
            pinned: BTreeMap::new(),
            modules: HashMap::new(),
            functions: HashMap::new(),
            streams: HashMap::from([(Stream::default(), Queue::default())]),
            events: HashMap::new(),
            graphs: HashMap::new(),
            executables: HashMap::new(),
            blas: HashMap::new(),
            // Smaller numbers name the driver's special streams.
            last_handle: 0x1000,
            random: fastrand::Rng::with_seed(gpu.seed),
            fault: None,
            gpu,
        }
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The first fault in a kernel. Nothing runs after it.
    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref()
    }

    fn handle(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }

    fn log(&self, line: Line) -> Result<()> {
        self.gpu.counts.as_ref().map_or(Ok(()), |log| log.append(line))
    }

    pub fn free_memory(&self) -> usize {
        self.gpu.memory - self.global.used
    }

    pub fn allocate(&mut self, size: usize) -> Result<u64> {
        self.unsafe_in_capture("an allocation")?;
        let address = self.reserve(size)?;
        self.log(Line::Bytes("allocate", size))?;
        Ok(address)
    }

    fn reserve(&mut self, size: usize) -> Result<u64> {
        match size {
            0 => Err(Status::InvalidValue.because("an allocation of no bytes")),
            _ if size > self.free_memory() => {
                Err(Status::OutOfMemory.because(format!("no room for {size} bytes")))
            }
            _ => Ok(self.global.allocate(size)),
        }
    }

    /// Waits for all streams first, as the real driver does.
    pub fn free(&mut self, address: u64) -> Result<()> {
        self.unsafe_in_capture("freeing memory")?;
        self.drain_all()?;
        self.global.free(address)
    }

    /// Takes a fatbin or PTX text.
    pub fn load(&mut self, image: &[u8]) -> Result<Module> {
        let Image { ptx, registers } = Image::open(image, &self.gpu)?;
        let Outline { variables, entries } = Outline::parse(&ptx)?;
        let mut addresses = HashMap::new();
        for variable in variables.iter().filter(|variable| variable.space != Space::Shared) {
            let size = variable.size.max(variable.initial.len());
            let address = self.reserve(size)?;
            let bytes = self.global.slice(address, size)?;
            bytes.fill(0);
            bytes[..variable.initial.len()].copy_from_slice(&variable.initial);
            addresses.insert(variable.name.clone(), address);
        }
        let environment = Environment {
            source: ptx.into(),
            variables,
            addresses,
            rule: self.gpu.rule,
            wrong: self.gpu.wrong.clone(),
        };
        let module = Module(self.handle());
        self.modules.insert(
            module,
            LoadedModule { environment, entries, registers, functions: HashMap::new() },
        );
        Ok(module)
    }

    pub fn unload(&mut self, module: Module) -> Result<()> {
        self.unsafe_in_capture("unloading a module")?;
        self.drain_all()?;
        let module = self.modules.remove(&module).ok_or_else(invalid_handle)?;
        module.functions.values().for_each(|function| _ = self.functions.remove(function));
        module.environment.addresses.values().try_for_each(|&address| self.global.free(address))
    }

    pub fn kernel_names(&self, module: Module) -> Result<Vec<String>> {
        let module = self.modules.get(&module).ok_or_else(invalid_handle)?;
        Ok(module.entries.iter().map(|entry| entry.name.clone()).collect())
    }

    /// Finds a kernel, and decodes it the first time.
    pub fn function(&mut self, module: Module, name: &str) -> Result<Function> {
        let function = Function(self.handle());
        let module = self.modules.get_mut(&module).ok_or_else(invalid_handle)?;
        if let Some(&known) = module.functions.get(name) {
            return Ok(known);
        }
        let entry = module.entries.iter().find(|entry| entry.name == name);
        let entry = entry.ok_or_else(|| Status::NotFound.because(format!("no kernel {name}")))?;
        let kernel = Arc::new(decode::kernel(&module.environment, entry)?);
        if kernel.parameter_bytes() > MAX_PARAMETER_BYTES
            || kernel.shared.static_bytes > DEFAULT_SHARED as usize
        {
            let report =
                format!("{name} has over 4 KB of parameters or 48 KB of static shared memory");
            return Err(Status::InvalidPtx.because(report));
        }
        // Without machine code, a kernel that trades registers is taken to start with all that its
        // launch bounds allow, as ptxas gives it.
        let threads = entry.max_threads.filter(|_| kernel.trades_registers);
        let allowed = threads.map_or(0, |threads| {
            MAX_REGISTERS / (threads.next_multiple_of(4 * WARP as u32) * entry.min_blocks).max(1)
        });
        let registers = module.registers.get(name).copied().unwrap_or(allowed.min(256) / 8 * 8);
        let max_dynamic_shared = DEFAULT_SHARED - kernel.shared.static_bytes as u32;
        module.functions.insert(name.into(), function);
        self.functions.insert(function, LoadedFunction { kernel, registers, max_dynamic_shared });
        Ok(function)
    }

    pub fn parameter_sizes(&self, function: Function) -> Result<Vec<usize>> {
        let function = self.functions.get(&function).ok_or_else(invalid_handle)?;
        Ok(function.kernel.parameters.iter().map(|range| range.len()).collect())
    }

    pub fn set_max_dynamic_shared(&mut self, function: Function, bytes: u32) -> Result<()> {
        let function = self.functions.get_mut(&function).ok_or_else(invalid_handle)?;
        let (total, limit) =
            (function.kernel.shared.static_bytes + bytes as usize, self.gpu.max_shared);
        if total > limit as usize {
            let name = &function.kernel.name;
            let report = format!("{name} asks for {total} bytes of shared memory, of {limit}");
            return Err(Status::InvalidValue.because(report));
        }
        function.max_dynamic_shared = bytes;
        Ok(())
    }

    /// Queues a copy of `bytes` as they are now. The C interface takes only pinned memory.
    pub fn upload(&mut self, stream: Stream, address: u64, bytes: &[u8]) -> Result<()> {
        self.outside_capture(stream, "a copy from pageable memory")?;
        self.global.slice(address, bytes.len())?;
        self.enqueue(stream, Work::Upload(address, bytes.to_vec()))
    }

    /// Waits for the stream, as a copy to pageable memory does.
    pub fn download(&mut self, stream: Stream, address: u64, size: usize) -> Result<&[u8]> {
        self.outside_capture(stream, "a copy to pageable memory")?;
        self.drain(stream)?;
        self.global.slice(address, size)?;
        self.log(Line::Bytes("read_back", size))?;
        Ok(self.global.slice(address, size)?)
    }

    pub fn fill(&mut self, stream: Stream, address: u64, size: usize, value: u8) -> Result<()> {
        self.global.slice(address, size)?;
        self.enqueue(stream, Work::Fill(address, size, value))
    }

    /// The driver leaves a copy between overlapping ranges undefined, so it is refused.
    pub fn copy(&mut self, stream: Stream, to: u64, from: u64, size: usize) -> Result<()> {
        self.global.slice(to, size)?;
        self.global.slice(from, size)?;
        if to.abs_diff(from) < size as u64 {
            return Err(Status::InvalidValue.because("a copy between ranges that overlap"));
        }
        self.enqueue(stream, Work::Copy { to, from, size })
    }

    pub fn launch(
        &mut self,
        stream: Stream,
        function: Function,
        shape: Shape,
        arguments: &[&[u8]],
    ) -> Result<()> {
        let function = self.functions.get(&function).ok_or_else(invalid_handle)?;
        let (kernel, registers) = (function.kernel.clone(), function.registers);
        let refuse = |Error { status, report }| {
            status.because(format!("refused to launch {}: {report}", kernel.name))
        };
        function.admit(&self.gpu, shape).map_err(refuse)?;
        let sizes = kernel.parameters.iter().map(|range| range.len());
        if !sizes.eq(arguments.iter().map(|bytes| bytes.len())) {
            return Err(refuse(
                Status::InvalidValue.because("the arguments do not match the parameters"),
            ));
        }
        let mut parameters = Bytes::poisoned(kernel.parameter_bytes());
        for (range, argument) in kernel.parameters.iter().zip(arguments) {
            parameters.as_mut_slice()[range.clone()].copy_from_slice(argument);
        }
        self.enqueue(stream, Work::Launch(Launch { kernel, shape, parameters, registers }))
    }

    /// How many clusters of a launch the card holds at once. A real card may hold fewer, since a
    /// cluster cannot span two groups of multiprocessors.
    pub fn max_active_clusters(&self, function: Function, shape: Shape) -> Result<u32> {
        const MAX_RESIDENT_THREADS: u32 = 2048;
        const MAX_RESIDENT_BLOCKS: u32 = 32;
        let function = self.functions.get(&function).ok_or_else(invalid_handle)?;
        function.admit(&self.gpu, shape)?;
        let reserved = self.gpu.reserved_shared();
        let shared = function.kernel.shared.static_bytes as u32 + shape.shared + reserved;
        let blocks = MAX_RESIDENT_BLOCKS
            .min(MAX_RESIDENT_THREADS / shape.threads().next_multiple_of(WARP) as u32)
            .min(MAX_REGISTERS / function.granted_registers(shape).max(1))
            .min((self.gpu.max_shared + reserved) / shared.max(1));
        Ok(self.gpu.multiprocessors * blocks / shape.cluster_size() as u32)
    }
}

impl LoadedFunction {
    /// Registers are granted 8 at a time, to warps 4 at a time.
    fn granted_registers(&self, shape: Shape) -> u32 {
        self.registers.next_multiple_of(8) * shape.threads().next_multiple_of(4 * WARP) as u32
    }

    fn admit(&self, gpu: &Gpu, shape: Shape) -> Result<()> {
        let refuse = |report| Err(Status::InvalidValue.because(report));
        let within =
            |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|i| (1..=limits[i]).contains(&sizes[i]));
        if !within(shape.grid, MAX_GRID) || !within(shape.block, MAX_BLOCK) {
            return refuse(format!("a grid of {:?} with blocks of {:?}", shape.grid, shape.block));
        }
        if gpu.arch < 90 && (shape.cluster != [1; 3] || shape.starts_early) {
            let report = "clusters and programmatic launches need compute capability 9.0";
            return Err(Status::NotSupported.because(report));
        }
        if !within(shape.cluster, [MAX_CLUSTER; 3])
            || shape.cluster_size() > MAX_CLUSTER as usize
            || (0..3).any(|axis| !shape.grid[axis].is_multiple_of(shape.cluster[axis]))
        {
            let report = format!("a grid of {:?} in clusters of {:?}", shape.grid, shape.cluster);
            return Err(Status::InvalidClusterSize.because(report));
        }
        let (threads, limit) =
            (shape.threads() as u32, self.kernel.max_threads.unwrap_or(MAX_THREADS));
        if threads > limit.min(MAX_THREADS) {
            return refuse(format!("{threads} threads in a block, over the bound of {limit}"));
        }
        if shape.shared > self.max_dynamic_shared {
            let (asked, limit) = (shape.shared, self.max_dynamic_shared);
            return refuse(format!(
                "{asked} bytes of dynamic shared memory, over the opt-in of {limit}"
            ));
        }
        if self.granted_registers(shape) > MAX_REGISTERS {
            let report = format!("{threads} threads with {} registers each", self.registers);
            return Err(Status::LaunchOutOfResources.because(report));
        }
        Ok(())
    }
}
