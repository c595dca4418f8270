//! ResNet-18, with the names that timm and torchvision give its parameters.

use halfstep::nn::{BatchNorm, Conv2d, Layer, Linear, Sequential};
use halfstep::ops::Window;
use halfstep::{Device, Result, Tensor};

fn conv(inputs: usize, outputs: usize, size: usize, device: Device) -> Result<Conv2d> {
    Ok(Conv2d::new(inputs, outputs, size, device)?.padding(size / 2).without_bias())
}

struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    downsample: Sequential,
}
halfstep::impl_module!(Block { conv1, bn1, conv2, bn2, downsample });

impl Block {
    fn new(inputs: usize, outputs: usize, stride: usize, device: Device) -> Result<Self> {
        let mut downsample = Sequential::new();
        if stride > 1 {
            downsample = downsample
                .then(conv(inputs, outputs, 1, device)?.stride(stride))
                .then(BatchNorm::new(outputs, device)?);
        }
        Ok(Self {
            conv1: conv(inputs, outputs, 3, device)?.stride(stride),
            bn1: BatchNorm::new(outputs, device)?,
            conv2: conv(outputs, outputs, 3, device)?,
            bn2: BatchNorm::new(outputs, device)?,
            downsample,
        })
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let hidden = self.bn1.forward(&self.conv1.forward(x)?)?.relu()?;
        (self.bn2.forward(&self.conv2.forward(&hidden)?)? + self.downsample.forward(x)?)?.relu()
    }
}

pub fn resnet18(classes: usize, device: Device) -> Result<Sequential> {
    let stage = |inputs, outputs, stride| -> Result<Sequential> {
        let first = Sequential::new().then(Block::new(inputs, outputs, stride, device)?);
        Ok(first.then(Block::new(outputs, outputs, 1, device)?))
    };
    Ok(Sequential::new()
        .named("conv1", conv(3, 64, 7, device)?.stride(2))
        .named("bn1", BatchNorm::new(64, device)?)
        .map(|x| x.relu()?.max_pool2d([3, 3], Window::new(2, 1)))
        .named("layer1", stage(64, 64, 1)?)
        .named("layer2", stage(64, 128, 2)?)
        .named("layer3", stage(128, 256, 2)?)
        .named("layer4", stage(256, 512, 2)?)
        .map(|x| x.mean([2, 3]))
        .named("fc", Linear::new(512, classes, device)?))
}
