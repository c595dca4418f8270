"""PyTorch's fused causal attention, forward with backward, at the shape in `halfstep bench`.

    torch_attention.py DEVICE PRECISION

Prints one JSON line with the time of one such pair, the best mean of several runs.
"""

import json
import sys
import time

import torch
from torch.nn.functional import scaled_dot_product_attention

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def main(device: str, precision: str) -> None:
    batch, repeats = (1, 1) if device == "cpu" else (64, 20)
    shape, dtype = (batch, 12, 1024, 64), DTYPES[precision]
    q, k, v, incoming = (
        torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in range(4)
    )
    times = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(repeats):
            out = scaled_dot_product_attention(q, k, v, is_causal=True)
            gradients = torch.autograd.grad(out, (q, k, v), incoming)
        # Reading a number waits for the device.
        gradients[0][0, 0, 0, 0].item()
        times.append((time.perf_counter() - start) / repeats)
    print(json.dumps({"step_ms": 1e3 * min(times), "peak_mib": 0}))


if __name__ == "__main__":
    main(*sys.argv[1:])
