"""examples/resnet.rs in PyTorch. A peer test and a benchmark import its model."""

from collections import OrderedDict
from itertools import chain, islice, repeat

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

STEPS = 150
SIDE = 64


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = conv(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = conv(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x):
        hidden = self.bn1(self.conv1(x)).relu_()
        return self.bn2(self.conv2(hidden)).add_(self.downsample(x)).relu_()


def resnet18(classes):
    def stage(inputs, outputs, stride):
        return nn.Sequential(Block(inputs, outputs, stride), Block(outputs, outputs, 1))

    layers = OrderedDict(
        conv1=conv(3, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
        layer1=stage(64, 64, 1),
        layer2=stage(64, 128, 2),
        layer3=stage(128, 256, 2),
        layer4=stage(256, 512, 2),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(512, classes),
    )
    return nn.Sequential(layers)


def main():
    from sklearn.datasets import load_digits

    device = "cuda" if torch.cuda.is_available() else "cpu"
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, device=device)
    images = (F.interpolate(images, SIDE, mode="bilinear") - 0.45) / 0.225
    torch.manual_seed(1)
    training, held_out = random_split(
        TensorDataset(images.expand(-1, 3, -1, -1), labels), [0.8, 0.2]
    )

    model = resnet18(10).to(device)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")}, False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS, 1e-4)

    batches = chain.from_iterable(repeat(DataLoader(training, 32, shuffle=True)))
    for step, (images, labels) in enumerate(islice(batches, STEPS), 1):
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 25 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    model.eval()
    with torch.no_grad():
        right = sum((model(x).argmax(1) == y).sum().item() for x, y in DataLoader(held_out, 256))
    print(f"on {device}, held-out accuracy: {100 * right / len(held_out):.2f}%")


if __name__ == "__main__":
    main()
