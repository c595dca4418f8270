//! Ops of your own: implement [`Op`], run it with [`apply`], and launch your CUDA kernels with
//! [`CudaCode`]. Such an op works under autocast and recomputation as the built-in ones do.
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
//! gradcheck(&[&Tensor::randn(&[5], Device::Cpu)?], |x| apply(Cube, &[&x[0]]))?;
//! # Ok::<(), halfstep::Error>(())
//! ```

pub use crate::autograd::{Backward, Cast, Forward, Gradients, Input, Op, apply};
use crate::base::error::require;
pub use crate::device::Grid;
use crate::device::LaunchOptions;
use crate::tensor::launch::Kernel;
use crate::{Device, Result, Tensor, device};

/// Compiled kernels: PTX, or a fatbin that holds uncompressed PTX. It is loaded on first use.
#[derive(Clone, Copy)]
pub struct CudaCode(&'static [u8]);

debug_with!([] CudaCode);

/// An argument of a kernel.
#[derive(Debug)]
#[non_exhaustive]
pub enum Arg<'a> {
    /// A pointer to a [contiguous](Tensor::contiguous) tensor that the kernel reads.
    Input(&'a Tensor),
    /// A pointer to a contiguous tensor that the kernel writes, and that nothing else refers to.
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

struct Bytes(Vec<u8>);

impl device::Arg for Bytes {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl CudaCode {
    /// Code as `include_bytes!` gives it.
    pub const fn new(image: &'static [u8]) -> Self {
        Self(image)
    }

    /// Queues the `extern "C"` kernel `name` on the tensors' GPU, in order with the built-in
    /// kernels, unless its outputs are all empty. The count and sizes of `args` are checked
    /// against its signature.
    ///
    /// # Safety
    /// The code must be nvcc's output, and the kernel must keep inside its tensors and write only
    /// its outputs.
    pub unsafe fn launch(&self, name: &'static str, grid: Grid, args: &mut [Arg]) -> Result<()> {
        let (mut inputs, mut outputs, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for arg in args {
            values.push(Bytes(match arg {
                Arg::Input(tensor) => {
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
            let placed = tensor.device() == outputs[0].device() && tensor.device() != Device::Cpu;
            require!(
                placed,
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
            || unreachable!("checked above"),
            |gpu| gpu.launch_from(self.0, name, grid, LaunchOptions::PLAIN, &values),
        )
    }
}
