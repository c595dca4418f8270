"""Checks that `transformers` loads each 16-bit folder as the rounding of the FP32 one.

python dtypes.py FOLDER
"""

import sys

import torch
from transformers import AutoModelForCausalLM

exact = AutoModelForCausalLM.from_pretrained(f"{sys.argv[1]}/float32").state_dict()
for name, dtype in [("bfloat16", torch.bfloat16), ("float16", torch.float16)]:
    model = AutoModelForCausalLM.from_pretrained(f"{sys.argv[1]}/{name}")
    assert model.config.dtype == dtype
    for path, weight in model.state_dict().items():
        assert weight.dtype == dtype and torch.equal(weight, exact[path].to(dtype)), path
