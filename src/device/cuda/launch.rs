//! Loading kernels onto a GPU, and launching them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::CString;

use cudarc::driver::sys::CUfunction_attribute;
use cudarc::driver::{result as driver, sys};

use super::graph::{Call, LaunchOptions, recording};
use super::{Arg, Gpu, Grid, built, explain, failed, is_dry, signature};
use crate::base::error::require;
use crate::{Error, Result};

/// A kernel that uses more dynamic shared memory than this must first ask for it.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

struct Kernel {
    function: sys::CUfunction,
    parameter_sizes: Vec<usize>,
    shared_bytes_allowed: usize,
}

/// The kernels of one source file, which are looked up as they are first used.
pub(super) struct Module {
    handle: sys::CUmodule,
    kernels: HashMap<String, Kernel>,
}

impl Gpu {
    /// Finds a kernel, and loads its module first if this is the first use of `image`.
    fn load<'a>(
        modules: &'a mut HashMap<usize, Module>,
        image: &'static [u8],
        name: &str,
    ) -> Result<&'a mut Kernel> {
        let missing =
            || Error::op("cuda", format!("the code has no PTX for a kernel named {name}"));
        let signature = || signature::parameter_sizes(image, name).ok_or_else(missing);
        let module = match modules.entry(image.as_ptr() as usize) {
            Entry::Occupied(module) => module.into_mut(),
            Entry::Vacant(place) => {
                signature()?;
                // The driver wants a fatbin aligned, and PTX ended by a NUL. It may read either
                // later, when it loads kernels lazily.
                let copy = vec![0u64; image.len() / 8 + 1].leak();
                bytemuck::cast_slice_mut(copy)[..image.len()].copy_from_slice(image);
                // SAFETY: the copy is whole, and lives as long as the process.
                let handle = unsafe { driver::module::load_data(copy.as_ptr().cast()) };
                place.insert(Module {
                    handle: handle.map_err(failed("to load kernels"))?,
                    kernels: HashMap::new(),
                })
            }
        };
        if !module.kernels.contains_key(name) {
            let parameter_sizes = signature()?;
            let symbol = CString::new(name).map_err(|_| missing())?;
            // SAFETY: modules are never unloaded.
            let function = unsafe { driver::module::get_function(module.handle, symbol) };
            let function = function.map_err(failed("to find a kernel"))?;
            let kernel =
                Kernel { function, parameter_sizes, shared_bytes_allowed: DEFAULT_SHARED_BYTES };
            module.kernels.insert(name.into(), kernel);
        }
        module.kernels.get_mut(name).ok_or_else(missing)
    }

    /// Queues the kernel `name` of `kernels/<file>.cu`.
    pub fn launch(&self, file: &str, name: &str, grid: Grid, args: &[&dyn Arg]) -> Result<()> {
        self.launch_with(file, name, grid, LaunchOptions::PLAIN, args)
    }

    /// Queues a kernel as [`Gpu::launch`] does, in clusters or to overlap the one before it.
    pub fn launch_with(
        &self,
        file: &str,
        name: &str,
        grid: Grid,
        options: LaunchOptions,
        args: &[&dyn Arg],
    ) -> Result<()> {
        let image = built::FATBINS.iter().find(|(stem, _)| *stem == file);
        self.launch_from(image.map_or(&[], |(_, image)| image), name, grid, options, args)
    }

    /// Queues the kernel `name` of a fatbin or of PTX.
    pub fn launch_from(
        &self,
        image: &'static [u8],
        name: &str,
        grid: Grid,
        options: LaunchOptions,
        args: &[&dyn Arg],
    ) -> Result<()> {
        let [x, y, z] = grid.blocks;
        let fits = x.max(grid.shared_bytes) <= i32::MAX as usize
            && y.max(z) <= usize::from(u16::MAX)
            && grid.threads <= 1024;
        require!(fits, "cuda", "{name} asks for {grid:?}, past the limits of a launch");
        super::listing::note(name, grid);
        if is_dry() {
            return Ok(());
        }
        super::launch_log::admit(name)?;
        self.bind()?;
        let mut modules = self.modules.lock();
        let kernel = Self::load(&mut modules, image, name)?;
        let sizes = args.iter().map(|arg| arg.bytes().len());
        let expected = &kernel.parameter_sizes;
        require!(
            sizes.clone().eq(expected.iter().copied()),
            "cuda",
            "{name} takes arguments of {expected:?} bytes, and was given {:?}",
            sizes.collect::<Vec<_>>()
        );
        let refused = |error| Error::Cuda(format!("to launch {name}: {}", explain(error)));
        if grid.shared_bytes > kernel.shared_bytes_allowed {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let bytes = grid.shared_bytes as i32;
            // SAFETY: the function's module is never unloaded.
            unsafe { driver::function::set_function_attribute(kernel.function, limit, bytes) }
                .map_err(refused)?;
            kernel.shared_bytes_allowed = grid.shared_bytes;
        }
        let function = kernel.function;
        let args = args.iter().map(|arg| arg.bytes());
        // SAFETY: the arguments have the count and sizes of the kernel's parameters, and kernels
        // touch device memory only.
        unsafe { grid.launch(function, options, self.stream, args.clone()) }.map_err(refused)?;
        recording(|recording| {
            recording
                .call(self, Call::Kernel(function, grid, options, args.map(Vec::from).collect()));
        });
        Ok(())
    }
}
