"""Holds Qwen3's mixture of experts, its folders and its adapters against `transformers` and `peft`.

python experts.py HALFSTEP
"""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from small_models import CONTEXT, compare, data, halfstep, ids, load, make, root, train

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


bases = {name: make(name, SIZES | keys) for name, keys in CASES.items()}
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

fused = make("fused", SIZES | CASES["all"], save_original_format=False)
assert "model.layers.0.mlp.experts.gate_up_proj" in names(fused)
compare("fused", fused, load(fused))

packed, unpacked = root / "packed", root / "unpacked"
halfstep("quantize", "--from", base, "--bits", 4, "--data", data, "--out", packed)
halfstep("quantize", "--from", packed, "--unpack", "--out", unpacked)
before = compare("in 4 bits", packed, load(unpacked))
run = train("packed-lora", "--from", packed, *TUNING, "--lora", 2)
assert compare("in 4 bits, with LoRA", run / "model", load(run / "model")) < before - 0.05
