"""The PyTorch twin of tests/scripts/mixture_of_experts.rs."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 8
EXPERTS = 4
CLUSTERS = 4


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH))
            for _ in range(EXPERTS)
        )
        self.router = nn.Linear(WIDTH, EXPERTS)

    def forward(self, x):
        """Returns the output, the load-balancing loss, and each expert's share of the tokens."""
        probabilities = self.router(x).softmax(-1)
        gates, chosen = probabilities.topk(2, -1)
        gates = gates / gates.sum(-1, keepdim=True)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == number)
            gate = gates[tokens, slots].unsqueeze(1)
            y = y.index_add(0, tokens, gate * expert(x[tokens]))
        shares = functional.one_hot(chosen, EXPERTS).float().mean((0, 1))
        balance = (shares * probabilities.mean(0)).sum() * EXPERTS
        return y, balance, shares


def main(device):
    torch.manual_seed(1)
    centres = torch.randn(CLUSTERS, WIDTH, device=device) * 2
    maps = torch.randn(CLUSTERS, WIDTH, WIDTH, device=device) / 3

    def batch(size):
        clusters = torch.randint(CLUSTERS, (size,), device=device)
        offsets = torch.randn(size, 1, WIDTH, device=device)
        y = (offsets @ maps[clusters]).squeeze(1)
        return centres[clusters] + offsets.squeeze(1), y

    model = Mixture().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    for _ in range(150):
        x, y = batch(64)
        prediction, balance, _ = model(x)
        (functional.mse_loss(prediction, y) + balance * 0.3).backward()
        optimizer.step()
        optimizer.zero_grad()

    x, y = batch(512)
    with torch.no_grad():
        prediction, _, shares = model(x)
    error = (functional.mse_loss(prediction, y) / y.var()).item()
    assert error < 0.15, f"{error} of the variance is left"
    assert shares.min() > 0.2, f"the experts' shares are {shares}"


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
