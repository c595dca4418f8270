"""The network of `examples/digits_cnn` in PyTorch, on batches of Fashion-MNIST's shape.

Prints one JSON line with the mean step after a warm-up.
"""

import json
import time

import torch
from torch import nn

BATCH, WARM_UP, STEPS = 64, 20, 200


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


def main() -> None:
    head = [nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)]
    model = nn.Sequential(block(1, 16), block(16, 32), nn.Flatten(), *head)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    images, labels = torch.rand(4096, 1, 28, 28), torch.randint(10, (4096,))
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            start = time.perf_counter()
        rows = torch.randint(len(images), (BATCH,))
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows], label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    print(json.dumps({"step_ms": (time.perf_counter() - start) * 1e3 / STEPS}))


if __name__ == "__main__":
    main()
