"""Holds the cases that random_ops.rs wrote against PyTorch, in F64.

Each case has a PyTorch expression of the inputs a, b, c and d, and our value, gradients and second derivatives.
"""

import json
import sys

import torch

# Ours are in FP32, and no sum is longer than a few thousand terms.
TOLERANCE = 2e-5


def tensor(stored):
    dtype = torch.float64 if stored["is_float"] else torch.int64
    return torch.tensor(stored["values"], dtype=dtype).reshape(stored["shape"])


def gradients(total, inputs):
    if not total.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)


def results(case):
    inputs = [tensor(x) for x in case["inputs"]]
    floats = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    names = {"torch": torch, "F": torch.nn.functional, "true": True, "false": False}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        value = eval(case["expression"], names | dict(zip("abcd", inputs, strict=False)))
    if not value.is_floating_point() or not floats:
        return [value]
    first = gradients(value.sin().sum(), floats)
    second = gradients(sum((x * y.detach()).sum() for x, y in zip(first, floats, strict=True)), floats)
    return [value, *first, *first, *second]


with open(sys.argv[1]) as file:
    cases = json.load(file)
failures = []
worst = 0.0
for case in cases:
    for number, (stored, want) in enumerate(zip(case["results"], results(case), strict=True)):
        got = tensor(stored).double()
        error = float("inf")
        if got.shape == want.shape:
            want = want.detach().double()
            largest = torch.cat([want.abs().flatten(), torch.ones(1)]).max()
            error = torch.cat([(got - want).abs().flatten(), torch.zeros(1)]).max() / largest
        if not error <= TOLERANCE:
            shapes = [x["shape"] for x in case["inputs"]]
            failures.append(f"{case['expression']} of {shapes} on {case['device']}, result {number}: {error:.1e}")
        worst = max(worst, error)
print(f"{len(cases)} cases, largest error {worst:.1e}", *failures[:40], sep="\n", file=sys.stderr)
sys.exit(bool(failures) or not cases)
