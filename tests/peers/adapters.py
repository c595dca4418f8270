"""Holds the command's results with `peft`'s adapters against `peft`'s own, and the other way round.

python adapters.py HALFSTEP
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

scratch = tempfile.TemporaryDirectory()
root = Path(scratch.name)
torch.manual_seed(0)
ids = torch.randint(50, (1, 33))
data = root / "ids.bin"
ids.numpy().astype(np.uint16).tofile(data)


def run(*words):
    command = [sys.argv[1], *map(str, words), "--device", "cpu", "--threads", "1"]
    return subprocess.run(command, check=False, capture_output=True, text=True)


def halfstep(*words):
    done = run(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def our_loss(folder):
    report = halfstep("eval", "--from", folder, "--data", data, "--context", 32, "--json")
    return json.loads(report)["loss"]


@torch.no_grad()
def their_loss(model):
    return torch.nn.functional.cross_entropy(model.eval()(ids[:, :-1]).logits[0], ids[0, 1:]).item()


def compare(name, ours, model):
    error = abs(our_loss(ours) - their_loss(model))
    print(f"{name}: the loss is off by {error:.1e}")
    assert error < 1e-5


def train(name, source, *flags):
    fixed = ["--context", 32, "--batch", 1, "--steps", 3, "--val-fraction", 0, "--lr", 0.01]
    # In 16 bits, a checkpoint would hold the base's matrices rounded.
    fixed += ["--precision", "fp32"]
    halfstep("train", "--from", source, "--data", data, "--out", root / name, *fixed, *flags)
    return root / name


def adapt(name, base, **settings):
    model = AutoModelForCausalLM.from_pretrained(root / base)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, **settings))
    for path, weight in model.named_parameters():
        if "lora_B" in path:
            weight.data.normal_(std=0.3)
    model.save_pretrained(root / name)
    return model


for kind in ["gpt2", "llama"]:
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    own = {"intermediate_size": 48} if kind == "llama" else {}
    own |= {"bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(kind, initializer_range=0.2, **sizes, **own)
    AutoModelForCausalLM.from_config(config).save_pretrained(root / kind)

patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 3}}
for name, base, settings in [
    ("default", "llama", {"lora_alpha": 16, "lora_dropout": 0.1}),
    ("all", "gpt2", {"lora_alpha": 2, "target_modules": "all-linear"}),
    ("rslora", "llama", {"use_rslora": True, "target_modules": r".*\.0\.mlp\.(up|down)_proj"}),
    ("patterns", "llama", {"target_modules": ["q_proj", "v_proj"], **patterns}),
    ("layers", "gpt2", {"target_modules": ["c_proj"], "layers_to_transform": [1]}),
    ("excluded", "llama", {"target_modules": "all-linear", "exclude_modules": ["up_proj"]}),
]:
    theirs = adapt(name, base, **settings)
    assert abs(their_loss(theirs) - our_loss(root / base)) > 1e-3, "the base itself would pass"
    compare(name, root / name, theirs)

    tuned = train(f"{name}-tuned", root / name)
    before, after = (
        json.loads((x / "adapter_config.json").read_text())
        for x in [root / name, tuned / "adapter"]
    )
    assert after == before, {key: (x, after[key]) for key, x in before.items() if after[key] != x}
    back = AutoPeftModelForCausalLM.from_pretrained(tuned / "adapter")
    assert their_loss(back) < their_loss(theirs) - 0.01
    for part in ["adapter", "model", "checkpoints/step-00000003"]:
        compare(f"{name}, tuned, from its {part}", tuned / part, back)

flags = ["--lora", 2, "--lora-alpha", 5.5, "--lora-targets", "attn.c_proj,c_fc"]
ours = train("ours", root / "gpt2", *flags)
back = AutoPeftModelForCausalLM.from_pretrained(ours / "adapter")
assert sum("lora_A" in path for path, _ in back.named_parameters()) == 4
for part in ["adapter", "model", "checkpoints/step-00000003"]:
    compare(f"ours, from its {part}", ours / part, back)

for key, value in [
    ("use_dora", True),
    ("modules_to_save", ["lm_head"]),
    ("bias", "all"),
    ("init_lora_weights", "pissa"),
    ("target_modules", ["q_proj", "lm_head"]),
]:
    adapt(key, "llama", **{key: value})
    done = run("eval", "--from", root / key, "--data", data)
    named = "lm_head" if key == "target_modules" else key
    assert done.returncode == 2 and named in done.stderr.replace(str(root / key), ""), done.stderr
