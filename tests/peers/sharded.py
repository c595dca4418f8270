"""Tunes folders of `transformers` on ranks that share the weights, and opens the results there.

python sharded.py HALFSTEP
"""

import json
import subprocess
import sys
from copy import deepcopy

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from small_models import CONTEXT, compare, data, halfstep, load, make, root

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
FIXED = ["--data", data, "--context", CONTEXT, "--val-fraction", 0, "--sample", 0, "--batch", 1]


def on_ranks(name, *flags):
    words = ["mpiexec", "-n", 4, sys.argv[1], "train", *FIXED, "--shard-weights", "--device", "cpu"]
    words += ["--out", root / name, *flags]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert (root / name / "model/model.safetensors.index.json").exists()
    return root / name


def copies(base, want=None):
    """Each rank reads only its own rows, and the ranks' files must still hold the folder's values."""
    copy = on_ranks(f"{base.name}-copy", "--from", base, "--steps", 1, "--lr", 1e-12) / "model"
    ours, theirs = load(copy).state_dict(), (want or load(base)).state_dict()
    assert all(torch.allclose(ours[name], theirs[name], rtol=0, atol=1e-9) for name in theirs), base


def to_fp8(folder):
    """Stores the matrices as FP8 with a scale for each block of 4 by 4, and returns their model."""
    file = folder / "model.safetensors"
    stored, values = load_file(file), load_file(file)
    for name in [name for name in values if name.endswith(("proj.weight", "_proj"))]:
        *experts, rows, columns = values[name].shape
        scales = torch.rand(*experts, rows // 4, columns // 4) + 0.5
        stored |= {name: values[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        values[name] = stored[name].float() * scales.repeat_interleave(4, -1).repeat_interleave(
            4, -2
        )
    save_file(values, file, {"format": "pt"})
    model = deepcopy(load(folder))
    save_file(stored, file, {"format": "pt"})
    keys = json.loads((folder / "config.json").read_text())
    keys["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    (folder / "config.json").write_text(json.dumps(keys))
    return model


llama = make("llama", {"model_type": "llama", **SIZES}, max_shard_size="20KB")
copies(llama)
copies(make("tied", {"model_type": "qwen3", "tie_word_embeddings": True, **SIZES}))
for name, is_apart in [("apart", True), ("fused", False)]:
    keys = {"model_type": "qwen3_moe", **SIZES, **EXPERTS}
    copies(make(name, keys, save_original_format=is_apart))
    packed = make(f"{name}-fp8", keys, save_original_format=is_apart)
    copies(packed, to_fp8(packed))

tuning = ["--steps", 8, "--lr", 0.01, "--warmup", 0]
run = on_ranks("lora", "--from", llama, *tuning, "--lora", 3)
compare("adapters", run / "model", PeftModel.from_pretrained(load(llama), run / "adapter"))

deep = make("deep", {"model_type": "llama", **SIZES, "num_hidden_layers": 24, "hidden_size": 128})
limit = ["--from", deep, *tuning, "--memory", 7 * load(deep).num_parameters()]
halfstep("train", *FIXED, *limit, refusal="too large for memory")
tuned = on_ranks("limited", *limit) / "model"
assert compare("tuned under a limit", tuned, load(tuned)) < compare("base", deep, load(deep)) - 0.05
