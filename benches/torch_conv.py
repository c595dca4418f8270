"""PyTorch's convolutions, which on a GPU are cuDNN's, for rows of `halfstep bench --only conv2d`.

    torch_conv.py DEVICE PRECISION "conv2d_dgrad 64x256x14x256x3x1 *5" ...

A shape is the batch, the input's channels and side, the output's channels, the window's side and
the stride. All tensors have their channels last, and cuDNN chooses its kernels by timing them.
Prints one JSON line with the seconds of each row, the median of runs with a cold cache.
"""

import json
import statistics
import sys
import timeit
from collections.abc import Callable

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def product(row: str, device: str, dtype: torch.dtype) -> Callable[[], object]:
    kernel, shape = row.split()[:2]
    batch, inputs, side, outputs, size, stride = map(int, shape.split("x"))

    def draw(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, device=device, dtype=dtype).to(memory_format=torch.channels_last)

    x = draw(batch, inputs, side, side)
    weight = draw(outputs, inputs, size, size)
    # The stride, the padding, the dilation, `transposed`, the output padding and the groups.
    settings = ([stride] * 2, [size // 2] * 2, [1, 1], False, [0, 0], 1)
    grad = draw(*torch.ops.aten.convolution(x, weight, None, *settings).shape)
    if kernel == "conv2d":
        return lambda: torch.ops.aten.convolution(x, weight, None, *settings)
    wanted = [kernel == "conv2d_dgrad", kernel == "conv2d_wgrad", False]
    return lambda: torch.ops.aten.convolution_backward(grad, x, weight, None, *settings, wanted)


def seconds(work: Callable[[], object], device: str) -> float:
    work()
    if device == "cpu":
        return statistics.median(timeit.repeat(work, number=1, repeat=3))
    # Filling this empties the cache, and lasts long enough to hide Python's time for the launch.
    evictor = torch.empty(1 << 30, dtype=torch.uint8, device=device)
    times = []
    for _ in range(21):
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        evictor.zero_()
        before.record()
        work()
        after.record()
        after.synchronize()
        times.append(before.elapsed_time(after) / 1e3)
    return float(statistics.median(times))


def main(device: str, precision: str, *rows: str) -> None:
    torch.backends.cudnn.benchmark = True
    times = {row: seconds(product(row, device, DTYPES[precision]), device) for row in rows}
    print(json.dumps({"seconds": times, "cudnn": torch.backends.cudnn.version()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
