"""Holds the files of rounded values in a folder against ml_dtypes."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

THEIRS = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4m3": ml_dtypes.float8_e4m3fn,
    "fp8e5m2": ml_dtypes.float8_e5m2,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3": ml_dtypes.float8_e4m3,
    "e3m4": ml_dtypes.float8_e3m4,
}

np.seterr(all="ignore")
folder = Path(sys.argv[1])
inputs = np.fromfile(folder / "fp32", np.float32)
finite = np.isfinite(inputs)
for name, dtype in THEIRS.items():
    ours, x = np.fromfile(folder / name, np.float32), inputs[finite]
    np.testing.assert_array_equal(ours[~finite], inputs[~finite])
    if name.startswith("fp8"):
        # Of OCP's two ways to overflow, ml_dtypes has the one that does not saturate.
        most = float(ml_dtypes.finfo(dtype).max)
        x = x.clip(-most, most)
    theirs = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(ours[finite].view(np.uint32), theirs.view(np.uint32))
    size = np.dtype(dtype).itemsize
    codes = np.arange(256**size, dtype=f"u{size}").view(dtype).astype(np.float32)
    codes = codes[np.isfinite(codes)]
    assert np.isin(codes, inputs[ours == inputs]).all(), name
    print(f"{name}: {len(x)} values agree, and {len(codes)} codes round-trip")
