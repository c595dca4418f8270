"""Holds Qwen3's mixture of experts, its folders and its adapters against `transformers` and `peft`.

python experts.py HALFSTEP
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

logging.set_verbosity_error()
logging.disable_progress_bar()
CONTEXT, PROMPT = 40, "the quick brown fox jumps over"
scratch = tempfile.TemporaryDirectory()
root = Path(scratch.name)
data = root / "data.txt"
data.write_text("the quick brown fox jumps over the lazy dog, and naps. " * 5)

SIZES = {
    "model_type": "qwen3_moe",
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 20,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 64,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
CASES = {
    "all": {"num_experts": 6, "norm_topk_prob": True, "head_dim": 16},
    "mixed": {"num_local_experts": 5, "mlp_only_layers": [1], "attention_bias": True},
    "sparse": {"decoder_sparse_step": 2, "hidden_act": "gelu", **WINDOW},
    "none": {"num_experts": 0},
}
TUNING = ["--steps", 8, "--lr", 0.01, "--warmup", 0]


def halfstep(*words, refusal=None):
    command = [sys.argv[1], *map(str, words), "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode != 0) == bool(refusal) and (refusal or "") in done.stderr, done.stderr
    return done.stdout


def train(name, *flags, refusal=None):
    fixed = ["--data", data, "--context", CONTEXT, "--batch", 2, "--val-fraction", 0, "--sample", 0]
    halfstep("train", *fixed, "--out", root / name, *flags, refusal=refusal)
    return root / name


def load(folder):
    model, found = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return model.eval()


letters = train("letters", "--layers", 1, "--width", 8, "--heads", 1, "--steps", 1) / "model"
tokenizer = AutoTokenizer.from_pretrained(letters)
ids = torch.tensor(tokenizer.encode(data.read_text()))
SIZES["vocab_size"] = len(tokenizer)


def make(name, keys, **saving):
    """Saves a model whose weights are so large that every setting moves its loss."""
    folder = root / name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(SIZES | keys))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for parameter in model.parameters():
        parameter.data += 0.25 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    (folder / "config.json").write_text(json.dumps(SIZES | keys))
    for file in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(letters / file, folder)
    return folder


@torch.no_grad()
def compare(name, ours, model):
    windows = zip(ids[:-1].split(CONTEXT), ids[1:].split(CONTEXT))
    total = sum(
        torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum").item()
        for x, y in windows
    )
    flags = ["--from", ours, "--precision", "fp32", "--json"]
    loss = json.loads(halfstep("eval", *flags, "--data", data, "--context", CONTEXT))["loss"]
    error = abs(total / (len(ids) - 1) - loss)
    print(f"{name}: the loss is {loss:.4f}, off by {error:.1e}")
    assert error < 2e-5

    greedy = ["--prompt", PROMPT, "--max-tokens", 20, "--temperature", 0]
    output = json.loads(halfstep("generate", *flags, *greedy))["outputs"][0]
    whole = torch.tensor([output["prompt_ids"] + output["ids"]])
    assert model(whole).logits[0, -21:-1].argmax(-1).tolist() == output["ids"], name
    return loss


def names(folder):
    return set(load_file(folder / "model.safetensors"))


@torch.no_grad()
def adapt(name, base, *flags):
    """Tunes with LoRA, and checks that the adapter in `peft` has the merged model's logits."""
    run = train(name, "--from", base, *TUNING, "--lora", 2, *flags)
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    logits = [x(ids[None, :CONTEXT]).logits for x in [adapted, load(run / "model"), load(base)]]
    assert (logits[0] - logits[1]).abs().max() < 1e-4
    assert (logits[0] - logits[2]).abs().max() > 0.01
    compare(f"{name}, in peft", run / "adapter", adapted)


bases = {name: make(name, keys) for name, keys in CASES.items()}
for name, base in bases.items():
    before = compare(name, base, load(base))
    tuned = train(f"{name}-full", "--from", base, *TUNING) / "model"
    assert compare(f"{name}, tuned", tuned, load(tuned)) < before - 0.05
    assert names(tuned) == names(base)

base = bases["mixed"]
adapt("lora", bases["all"])
adapt("lora-mixed", base, "--lora-alpha", 6)
adapt("lora-attention", base, "--lora-targets", "q_proj,v_proj")
adapt("lora-down", base, "--lora-targets", "down_proj")
adapt("lora-router", base, "--lora-targets", "gate")
for targets in ["up_proj,down_proj", "gate_proj,up_proj"]:
    train(targets, "--from", base, "--lora", 2, "--lora-targets", targets, refusal="peft loads no")

# The adapter that peft makes for attention alone is read, and its own form for experts is refused.
for name, targets in {"attention": ["q_proj"], "experts": ["down_proj"]}.items():
    config = LoraConfig(target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(load(base), config)
    adapted.save_pretrained(root / name)
    if name == "attention":
        compare("peft's adapter", root / name, adapted)
    else:
        halfstep("eval", "--from", root / name, "--data", data, refusal="target_parameters")

fused = make("fused", CASES["all"], save_original_format=False)
assert "model.layers.0.mlp.experts.gate_up_proj" in names(fused)
compare("fused", fused, load(fused))

packed, unpacked = root / "packed", root / "unpacked"
halfstep("quantize", "--from", base, "--bits", 4, "--data", data, "--out", packed)
halfstep("quantize", "--from", packed, "--unpack", "--out", unpacked)
before = compare("in 4 bits", packed, load(unpacked))
run = train("packed-lora", "--from", packed, *TUNING, "--lora", 2)
assert compare("in 4 bits, with LoRA", run / "model", load(run / "model")) < before - 0.05
