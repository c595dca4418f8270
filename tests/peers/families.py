"""Holds each family's settings, in their old and new spellings, against `transformers` and `peft`.

python families.py HALFSTEP
"""

import json

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from small_models import compare, data, halfstep, load, make, train

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 3,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
GEMMA = {"head_dim": 16, "sliding_window": 5}
# The first case of each family is also tuned and quantized.
CASES = {
    "llama": [
        {"rope_theta": 50.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_scaling": {"type": "linear", "factor": 3}},
        {"rope_parameters": {**YARN, "rope_theta": 100.0}},
        {"rope_parameters": {**YARN, "truncate": False, "beta_fast": 4, "rope_theta": 20.0}},
        {"rope_parameters": {**YARN, "factor": None, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": {**YARN, "attention_factor": 0.7}, "original_max_position_embeddings": 48},
        {"rope_parameters": {"rope_theta": 5.0}, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_parameters": {"rope_theta": 5.0}, "rope_scaling": None, "rope_theta": 9.0},
    ],
    "mistral": [
        {"sliding_window": 7},
        {"sliding_window": None, "attention_bias": True},
        {"sliding_window": 1, "head_dim": 16},
        {"sliding_window": 4, "head_dim": 8, "layer_types": ALTERNATING},
    ],
    "qwen2": [
        {**WINDOW, "max_window_layers": 2, "tie_word_embeddings": True},
        {"sliding_window": 5, "max_window_layers": 0, "rope_scaling": YARN},
        {**WINDOW, "layer_types": ALTERNATING},
    ],
    "qwen3": [{"head_dim": 16, "attention_bias": True}, {**WINDOW, "max_window_layers": 3}],
    "smollm3": [
        {},
        {"no_rope_layers": [0, 1, 0, 1], **WINDOW, "mlp_bias": True},
        {"no_rope_layer_interval": 3, "tie_word_embeddings": False, "rope_scaling": YARN},
    ],
    "gemma3_text": [
        {**GEMMA, "layer_types": ALTERNATING, "final_logit_softcapping": 2.0},
        {"sliding_window": 6, "sliding_window_pattern": 2, "num_key_value_heads": 1},
        {
            **GEMMA,
            "sliding_window_pattern": 3,
            "query_pre_attn_scalar": 5,
            "rope_theta": 30.0,
            "rope_local_base_freq": 4.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "attention_bias": True,
        },
        {
            **GEMMA,
            "layer_types": ALTERNATING,
            "rope_parameters": {
                "full_attention": {**YARN, "rope_theta": 70.0},
                "sliding_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 7.0},
            },
        },
    ],
}


TUNING = ["--steps", 8, "--lr", 0.01, "--warmup", 0]


def tune(name, base, before, keys):
    tuned = train(f"{base.name}-full", "--from", base, *TUNING) / "model"
    assert compare(f"{name}, tuned", tuned, load(tuned)) < before - 0.05
    saved = json.loads((tuned / "config.json").read_text())
    assert all(saved[key] == value for key, value in keys.items()), saved

    out = train(f"{base.name}-lora", "--from", base, *TUNING, "--lora", 2)
    adapted = PeftModel.from_pretrained(load(base), out / "adapter")
    assert compare(f"{name}, in peft", out / "model", adapted) < before - 0.05

    packed, unpacked = (base.with_name(f"{base.name}-{end}") for end in ["packed", "unpacked"])
    halfstep("quantize", "--from", base, "--bits", 4, "--data", data, "--out", packed)
    halfstep("quantize", "--from", packed, "--unpack", "--out", unpacked)
    compare(f"{name}, in 4 bits", packed, load(unpacked))


for family, cases in CASES.items():
    for number, case in enumerate(cases):
        name, keys = f"{family} {number}", {"model_type": family, **SIZES, **case}
        base = make(f"{family}-{number}", keys)
        before = compare(name, base, load(base))
        # What halfstep writes must mean what the folder meant.
        copy = train(f"{base.name}-copy", "--from", base, "--steps", 1, "--lr", 1e-12) / "model"
        assert abs(compare(f"{name}, saved", copy, load(copy)) - before) < 1e-5
        if number == 0:
            tune(name, base, before, keys)

QWEN3 = {"model_type": "qwen3", **SIZES, "head_dim": 16}


def stored_otherwise(name, keys, change, file="model.safetensors"):
    folder = make(name, QWEN3)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / file, {"format": "pt"})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    before = compare(name, folder, load(folder))
    tuned = (
        train(f"{name}-lora", "--from", folder, "--steps", 1, "--lora", 1, "--lr", 1e-9) / "model"
    )
    assert abs(compare(f"{name}, saved", tuned, load(tuned)) - before) < 1e-5


def to_fp8(weights, scales=None):
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = weights[name].to(torch.float8_e4m3fn)
        if scales:
            weights[f"{name}_scale_inv"] = scales(*weights[name].shape)


def halve(weights):
    weights["model.norm.weight"] /= 2


stored_otherwise("fp8", {}, to_fp8)
stored_otherwise(
    "fp8-blocks",
    {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 8]}},
    lambda weights: to_fp8(
        weights, lambda rows, columns: torch.rand(rows // 16, columns // 8) + 0.5
    ),
)
stored_otherwise(
    "fp8-tensor",
    {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}},
    lambda weights: to_fp8(weights, lambda *_: torch.rand(()) + 0.5),
)
stored_otherwise("named", {"transformers_weights": "own.safetensors"}, halve, "own.safetensors")
