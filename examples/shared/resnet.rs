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

pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    layer1: Sequential,
    layer2: Sequential,
    layer3: Sequential,
    layer4: Sequential,
    fc: Linear,
}
halfstep::impl_module!(ResNet { conv1, bn1, layer1, layer2, layer3, layer4, fc });

impl ResNet {
    pub fn new(classes: usize, device: Device) -> Result<Self> {
        let stage = |inputs, outputs, stride| -> Result<Sequential> {
            let first = Sequential::new().then(Block::new(inputs, outputs, stride, device)?);
            Ok(first.then(Block::new(outputs, outputs, 1, device)?))
        };
        Ok(Self {
            conv1: conv(3, 64, 7, device)?.stride(2),
            bn1: BatchNorm::new(64, device)?,
            layer1: stage(64, 64, 1)?,
            layer2: stage(64, 128, 2)?,
            layer3: stage(128, 256, 2)?,
            layer4: stage(256, 512, 2)?,
            fc: Linear::new(512, classes, device)?,
        })
    }
}

impl Layer for ResNet {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let x = self.bn1.forward(&self.conv1.forward(images)?)?.relu()?;
        let x = x.max_pool2d([3, 3], Window::new(2, 1))?;
        let x = self.layer2.forward(&self.layer1.forward(&x)?)?;
        let x = self.layer4.forward(&self.layer3.forward(&x)?)?;
        self.fc.forward(&x.mean([2, 3])?)
    }
}
