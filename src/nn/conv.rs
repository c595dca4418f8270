//! The convolution layers. Their fields are public, so that weights can be set, tied or removed.

use super::Layer;
use super::layers::weight_and_bias;
use crate::base::error::require;
use crate::ops::{self, Window};
use crate::{Device, Parameter, Result, Tensor, impl_module};

/// A setting of a layer on images: one number for both directions, or `[vertical, horizontal]`.
pub trait Sides {
    /// The setting for each direction.
    fn sides(self) -> [usize; 2];
}

impl Sides for usize {
    fn sides(self) -> [usize; 2] {
        [self; 2]
    }
}

impl Sides for [usize; 2] {
    fn sides(self) -> [usize; 2] {
        self
    }
}

/// Draws the parameters of a layer with filters of `size`, in PyTorch's shapes.
fn parameters(
    [inputs, outputs]: [usize; 2],
    size: &[usize],
    groups: usize,
    transposed: bool,
    device: Device,
) -> Result<(Parameter, Option<Parameter>)> {
    let divides = groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups);
    require!(
        divides,
        "groups",
        "cannot cut {inputs} inputs and {outputs} outputs into {groups} groups"
    );
    let channels = if transposed { [inputs, outputs / groups] } else { [outputs, inputs / groups] };
    weight_and_bias(&[&channels, size].concat(), outputs, device)
}

/// Defines a layer that runs `ops::$op`. Its settings have the type `$sides`.
macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident, $op:ident, $weight:literal, $axes:literal, $sides:ty, $transposed:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct $name {
            #[doc = concat!("The filters, of `", $weight, "`.")]
            pub weight: Parameter,
            /// The bias, of `[outputs]`.
            pub bias: Option<Parameter>,
            /// The stride, the padding and the other settings.
            pub window: Window,
        }
        impl_module!($name { weight, bias; window });

        impl $name {
            /// Makes a layer with PyTorch's initial values, at stride 1 with no padding.
            pub fn new(inputs: usize, outputs: usize, size: $sides, device: Device) -> Result<Self> {
                let size = &size.sides()[..$axes];
                let (weight, bias) = parameters([inputs, outputs], size, 1, $transposed, device)?;
                Ok(Self { weight, bias, window: Window::new(1, 0) })
            }

            /// Sets the [stride](Window#structfield.stride).
            pub fn stride(self, stride: $sides) -> Self {
                Self { window: Window { stride: stride.sides(), ..self.window }, ..self }
            }

            /// Sets the [padding](Window#structfield.padding).
            pub fn padding(self, padding: $sides) -> Self {
                Self { window: Window { padding: padding.sides(), ..self.window }, ..self }
            }

            /// Sets the [dilation](Window::dilation()).
            pub fn dilation(self, dilation: $sides) -> Self {
                Self { window: self.window.dilation(dilation.sides()), ..self }
            }

            /// Cuts the inputs and the outputs into [groups](Window::groups()). That changes the
            /// weight's shape, so the layer gets new parameters.
            pub fn groups(self, groups: usize) -> Result<Self> {
                let old = self.weight.value();
                let ([first, second], size) = old.shape().split_at(old.rank().min(2)) else {
                    return Err(crate::Error::op("groups", format!("{old:?} holds no filters")));
                };
                let second = second * self.window.groups;
                let channels = if $transposed { [*first, second] } else { [second, *first] };
                let (weight, bias) = parameters(channels, size, groups, $transposed, old.device())?;
                Ok(Self { weight, bias: self.bias.and(bias), window: self.window.groups(groups) })
            }

            /// Removes the bias.
            pub fn without_bias(self) -> Self {
                Self { bias: None, ..self }
            }
        }

        impl Layer for $name {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                let bias = self.bias.as_ref().map(Parameter::value);
                ops::$op(x, &self.weight.value(), bias.as_ref(), self.window)
            }
        }
    };
}

convolution! {
    /// A [convolution](ops::conv1d) of sequences of `[batch, channels, length]`.
    ///
    /// ```
    /// use halfstep::nn::{Conv1d, Layer};
    /// use halfstep::{Device, Tensor};
    ///
    /// let layer = Conv1d::new(2, 8, 3, Device::Cpu)?.dilation(4);
    /// assert_eq!(layer.forward(&Tensor::randn(&[1, 2, 20], Device::Cpu)?)?.shape(), [1, 8, 12]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    Conv1d, conv1d, "[outputs, inputs / groups, size]", 1, usize, false
}

convolution! {
    /// A [convolution](ops::conv2d) of images of `[batch, channels, height, width]`.
    ///
    /// ```
    /// use halfstep::nn::{Conv2d, Layer};
    /// use halfstep::{Device, Tensor};
    ///
    /// let layer = Conv2d::new(3, 8, 3, Device::Cpu)?.stride(2).padding(1);
    /// let images = layer.forward(&Tensor::randn(&[1, 3, 16, 16], Device::Cpu)?)?;
    /// assert_eq!(images.shape(), [1, 8, 8, 8]);
    ///
    /// let depthwise = Conv2d::new(8, 8, [1, 5], Device::Cpu)?.padding([0, 2]).groups(8)?;
    /// assert_eq!(depthwise.weight.value().shape(), [8, 1, 1, 5]);
    /// assert_eq!(depthwise.forward(&images)?.shape(), [1, 8, 8, 8]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    Conv2d, conv2d, "[outputs, inputs / groups, rows, columns]", 2, impl Sides, false
}

convolution! {
    /// A [transposed convolution](ops::conv_transpose1d) of sequences of `[batch, channels, length]`.
    ///
    /// ```
    /// use halfstep::nn::{ConvTranspose1d, Layer};
    /// use halfstep::{Device, Tensor};
    ///
    /// let layer = ConvTranspose1d::new(8, 2, 4, Device::Cpu)?.stride(4);
    /// assert_eq!(layer.forward(&Tensor::randn(&[1, 8, 5], Device::Cpu)?)?.shape(), [1, 2, 20]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    ConvTranspose1d, conv_transpose1d, "[inputs, outputs / groups, size]", 1, usize, true
}

convolution! {
    /// A [transposed convolution](ops::conv_transpose2d) of images of
    /// `[batch, channels, height, width]`.
    ///
    /// ```
    /// use halfstep::nn::{ConvTranspose2d, Layer};
    /// use halfstep::{Device, Tensor};
    ///
    /// let layer = ConvTranspose2d::new(8, 3, 3, Device::Cpu)?.stride(2).padding(1).output_padding(1);
    /// let images = Tensor::randn(&[1, 8, 5, 5], Device::Cpu)?;
    /// assert_eq!(layer.forward(&images)?.shape(), [1, 3, 10, 10]);
    /// # Ok::<(), halfstep::Error>(())
    /// ```
    ConvTranspose2d, conv_transpose2d, "[inputs, outputs / groups, rows, columns]", 2, impl Sides, true
}

impl ConvTranspose1d {
    /// Sets the [output padding](Window::output_padding()).
    pub fn output_padding(self, padding: usize) -> Self {
        Self { window: self.window.output_padding(padding.sides()), ..self }
    }
}

impl ConvTranspose2d {
    /// Sets the [output padding](Window::output_padding()).
    pub fn output_padding(self, padding: impl Sides) -> Self {
        Self { window: self.window.output_padding(padding.sides()), ..self }
    }
}
