"""examples/diffusion.rs in PyTorch. It needs scikit-learn for the digits."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

EPOCHS = 60
LEVELS = 100
WIDTH = 32


def unit(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), convolution)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = unit(width, width)
        self.level = nn.Embedding(LEVELS, width)
        self.second = unit(width, width)

    def forward(self, x, levels):
        shift = self.level(levels)[..., None, None]
        return x + self.second(self.first(x) + shift)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, WIDTH, 3, padding=1)
        self.down = nn.Conv2d(WIDTH, 2 * WIDTH, 3, stride=2, padding=1)
        self.up = nn.ConvTranspose2d(2 * WIDTH, WIDTH, 2, stride=2)
        self.blocks = nn.ModuleList([Block(WIDTH), Block(2 * WIDTH)])
        self.head = unit(2 * WIDTH, 1)

    def forward(self, x, levels):
        fine = self.blocks[0](self.stem(x), levels)
        coarse = self.blocks[1](self.down(fine), levels)
        return self.head(torch.cat([self.up(coarse), fine], 1))


def distance(images, others):
    return torch.cdist(images.flatten(1), others.flatten(1)).amin(1).mean().item()


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)
digits = torch.tensor(load_digits().images / 16, dtype=torch.float32, device=device)[:, None]
unseen, real = digits[torch.randperm(len(digits))].tensor_split([len(digits) // 10])
model = UNet().to(device)
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
betas = torch.linspace(1e-3, 0.1, LEVELS, device=device).view(LEVELS, 1, 1, 1)
signals = (1 - betas).cumprod(0)

for epoch in range(1, EPOCHS + 1):
    for images in torch.utils.data.DataLoader(real, batch_size=64, shuffle=True):
        levels = torch.randint(LEVELS, (len(images),), device=device)
        signal = signals[levels]
        noise = torch.randn_like(images)
        noisy = (images * 2 - 1) * signal.sqrt() + (1 - signal).sqrt() * noise
        loss = F.mse_loss(model(noisy, levels), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        average.update_parameters(model)
    if epoch % 10 == 0:
        print(f"epoch {epoch}: loss {loss.item():.4f}")

x = torch.randn(200, 1, 8, 8, device=device)
for level in reversed(range(LEVELS)):
    beta, signal = betas[level], signals[level]
    with torch.no_grad():
        noise = average(x, torch.full((200,), level, device=device))
    fresh = torch.randn_like(x) * (beta.sqrt() if level > 0 else 0)
    x = (x - noise * beta / (1 - signal).sqrt()) / (1 - beta).sqrt() + fresh
drawn = ((x + 1) / 2).clamp(0, 1)
for row in range(8):
    print("".join(" .o#"[int(x * 3.9)] for x in drawn[:10, 0, row].flatten()))
ratio = distance(drawn, real) / distance(unseen, real)
print(f"on {device}, distance from the data over that of real digits: {ratio:.2f}")
