"""The step of `resnet.rs` in PyTorch.

    python benches/torch_resnet.py SIDE contiguous_format|channels_last

Prints one JSON line with the median step after a warm-up.
"""

import json
import runpy
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional as F

BATCH, WARM_UP, STEPS = 16, 2, 5
TWIN = Path(__file__).resolve().parent.parent / "tests/peers/twins/resnet.py"


def main() -> None:
    side, layout = int(sys.argv[1]), getattr(torch, sys.argv[2])
    model = runpy.run_path(str(TWIN))["resnet18"](1000).to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    images = torch.randn(BATCH, 3, side, side).to(memory_format=layout)
    labels = torch.randint(1000, (BATCH,))
    times = []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append((time.perf_counter() - start) * 1e3)
    print(json.dumps({"step_ms": statistics.median(times[WARM_UP:])}))


if __name__ == "__main__":
    main()
