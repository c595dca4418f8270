//! Ops of your own, as you would write with PyTorch's `autograd.Function`.
//!
//! Implement [`Op`], run it with [`apply`], and launch any CUDA kernels with [`CudaCode`]. Such an
//! op works under autocast and recomputation as the built-in ones do. The guide
//! `docs/custom-ops.md` shows how to compile a kernel in your own crate.
//!
//! ```
//! use halfstep::custom::{Backward, Forward, Gradients, Op, apply};
//! use halfstep::{Device, Result, Tensor, gradcheck};
//!
//! struct Cube;
//!
//! impl Op for Cube {
//!     fn name(&self) -> &'static str {
//!         "cube"
//!     }
//!
//!     fn forward(&self, inputs: &[Tensor], context: &mut Forward) -> Result<Tensor> {
//!         context.save(&inputs[0]);
//!         inputs[0].pow(3)
//!     }
//!
//!     fn backward(&self, grad: &Tensor, context: &Backward) -> Result<Gradients> {
//!         let slope = (context.saved(0)?.pow(2)? * 3)?;
//!         Ok(vec![Some((grad * slope)?)])
//!     }
//! }
//!
//! let x = Tensor::from_slice(&[1f32, 2.0], &[2], Device::Cpu)?;
//! assert_eq!(apply(Cube, &[&x])?.to_vec::<f32>()?, [1.0, 8.0]);
//! gradcheck(&[&x], |x| apply(Cube, &[&x[0]]))?;
//! # Ok::<(), halfstep::Error>(())
//! ```

pub use crate::autograd::{Backward, Cast, Forward, Gradients, Input, Op, apply};
use crate::base::error::require;
pub use crate::device::Grid;
use crate::device::LaunchOptions;
use crate::tensor::launch::Kernel;
use crate::{Device, Result, Tensor, device};

/// Your compiled CUDA kernels, as PTX or as a fatbin that holds uncompressed PTX. The code is loaded
/// onto a GPU at its first launch there.
///
/// ```
/// use halfstep::custom::{Arg, CudaCode, Grid};
/// use halfstep::{DType, Device, Result, Tensor};
///
/// // In your crate, this is `include_bytes!` of what nvcc made of:
/// // extern "C" __global__ void twice(const float* x, float* y, long long len)
/// static KERNELS: CudaCode = CudaCode::new(b"");
///
/// fn twice(x: &Tensor) -> Result<Tensor> {
///     let x = x.to_dtype(DType::F32)?.contiguous()?;
///     let mut y = Tensor::empty(x.shape(), DType::F32, x.device())?;
///     let mut args = [Arg::Input(&x), Arg::Output(&mut y), Arg::I64(x.len() as i64)];
///     // SAFETY: the kernel reads `len` floats of `x`, and writes `len` floats of `y`.
///     unsafe { KERNELS.launch("twice", Grid::over(x.len(), 256, 256), &mut args) }?;
///     Ok(y)
/// }
///
/// // A launch on tensors that are not on a GPU is refused.
/// assert!(twice(&Tensor::randn(&[4], Device::Cpu)?).is_err());
/// # Ok::<(), halfstep::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct CudaCode(&'static [u8]);

debug_with!([] CudaCode);

/// An argument of a kernel that [`CudaCode::launch`] runs.
#[derive(Debug)]
#[non_exhaustive]
pub enum Arg<'a> {
    /// A pointer to a [contiguous](Tensor::contiguous) tensor that the kernel reads.
    Input(&'a Tensor),
    /// A pointer to a contiguous tensor that the kernel writes. No other tensor may share its
    /// memory, so make it with [`Tensor::empty`].
    Output(&'a mut Tensor),
    /// An `int`.
    I32(i32),
    /// A `long long`.
    I64(i64),
    /// A `float`.
    F32(f32),
    /// The bytes of any other value, such as a struct.
    Bytes(&'a [u8]),
}

/// An argument in the form in which the driver takes it.
struct Bytes(Vec<u8>);

impl device::Arg for Bytes {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl CudaCode {
    /// Wraps the bytes of nvcc's output, which `include_bytes!` can embed.
    pub const fn new(image: &'static [u8]) -> Self {
        Self(image)
    }

    /// Queues the `extern "C"` kernel `name` on the tensors' GPU, in order with the built-in
    /// kernels. Nothing is launched if all its outputs are empty. The number and sizes of `args`
    /// are checked against the kernel's signature.
    ///
    /// # Safety
    /// The code must be nvcc's output, and the kernel must stay within the bounds of its tensors
    /// and write only to its outputs.
    pub unsafe fn launch(&self, name: &'static str, grid: Grid, args: &mut [Arg]) -> Result<()> {
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        let mut values = Vec::new();
        for arg in args {
            values.push(Bytes(match arg {
                Arg::Input(tensor) => {
                    tensor.require_unrecorded()?;
                    inputs.push(&**tensor);
                    tensor.address().to_ne_bytes().into()
                }
                Arg::Output(tensor) => {
                    require!(
                        tensor.claim(),
                        name,
                        "another tensor shares the output {tensor:?}; make it with Tensor::empty"
                    );
                    outputs.push(&**tensor);
                    tensor.address().to_ne_bytes().into()
                }
                Arg::I32(x) => x.to_ne_bytes().into(),
                Arg::I64(x) => x.to_ne_bytes().into(),
                Arg::F32(x) => x.to_ne_bytes().into(),
                Arg::Bytes(bytes) => bytes.to_vec(),
            }));
        }
        require!(!outputs.is_empty(), name, "the kernel has no output");
        for tensor in inputs.iter().chain(&outputs) {
            require!(
                tensor.device() == outputs[0].device() && tensor.device() != Device::Cpu,
                name,
                "{tensor:?} is not on the one GPU that a kernel's tensors must share"
            );
            require!(
                tensor.layout.is_contiguous(),
                name,
                "{tensor:?} is a strided view; call contiguous on it"
            );
        }
        let values: Vec<&dyn device::Arg> = values.iter().map(|value| value as _).collect();
        Kernel { name, inputs: &inputs, outputs: &outputs, flops: 0 }.launch(
            || unreachable!("tensors on the CPU were refused above"),
            |gpu| gpu.launch_from(self.0, name, grid, LaunchOptions::PLAIN, &values),
        )
    }
}
