"""tests/scripts/gradient_penalty.rs in PyTorch."""

import torch
from torch import nn

STEPS = 600
BATCH = 128


def network(outputs):
    layers = nn.Sequential()
    for inputs in [2, 64]:
        layers.extend([nn.Linear(inputs, 64), nn.SiLU()])
    return layers.append(nn.Linear(64, outputs))


def real(count):
    tilt = torch.tensor([[1.0, 0.5], [0.0, 0.3]])
    return torch.randn(count, 2) @ tilt + 2


def slopes(critic, fake):
    between = real(BATCH).lerp(fake, torch.rand(BATCH, 1)).requires_grad_()
    return torch.autograd.grad(critic(between).sum(), between, create_graph=True)[0].norm(dim=1)


def generate(count):
    return generator(torch.randn(count, 2))


def trainer(side, lr, updates):
    optimizer = torch.optim.Adam(side.parameters(), lr, betas=(0.0, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)

    def step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    return step


torch.manual_seed(1)
generator, critic = network(2), network(1)
train_generator = trainer(generator, 8e-4, STEPS)
train_critic = trainer(critic, 4e-3, 5 * STEPS)

for _ in range(STEPS):
    for _ in range(5):
        fake = generate(BATCH).detach()
        distance = (critic(real(BATCH)) - critic(fake)).mean()
        train_critic(0.1 * ((slopes(critic, fake) - 1) ** 2).mean() - distance)
    train_generator(-critic(generate(BATCH)).mean())

fake, data = generate(4000), real(4000)
assert (fake.mean(0) - data.mean(0)).norm() < 0.15
assert (fake.var(0) - data.var(0)).norm() < 0.2
assert 0.5 < slopes(critic, generate(BATCH)).mean() < 1.2
