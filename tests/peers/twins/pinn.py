"""examples/pinn.rs in PyTorch."""

from math import pi

import torch
from torch import nn

STEPS = 10_000
BATCH = 256


def exact(x, y):
    return torch.sin(x * pi) * torch.sin(y * pi)


def derivative(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)
network = nn.Sequential()
for inputs in [2, 64, 64]:
    network.extend([nn.Linear(inputs, 64), nn.Tanh()])
network.append(nn.Linear(64, 1)).to(device)


def solution(x, y):
    return network(torch.cat([x, y], 1))


optimizer = torch.optim.Adam(network.parameters(), 5e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

for number in range(1, STEPS + 1):
    x, y = torch.rand(BATCH, 2, device=device, requires_grad=True).chunk(2, 1)
    edge = (x > 0.5).float()
    u = solution(x, y)
    laplacian = derivative(derivative(u, x), x) + derivative(derivative(u, y), y)
    residual = laplacian + 2 * pi**2 * exact(x, y)
    on_edges = solution(edge, y) ** 2 + solution(y, edge) ** 2
    loss = (residual**2 + 200 * on_edges).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    if number % 1000 == 0:
        print(f"step {number}: loss {loss.item():.5f}")

x, y = torch.rand(10_000, 2, device=device).chunk(2, 1)
with torch.no_grad():
    error = (solution(x, y) - exact(x, y)).abs().max().item()
print(f"on {device}, largest error in % of the peak: {100 * error:.3f}")
