"""Records what PyTorch and `transformers` compute, for `attention.rs` to compare with.

    python attention.py layers|decoders OUT
    python attention.py bert OUT MODEL TEXT...

Each case is a folder in OUT with its weights, its settings, and its inputs and results.
"""

import json
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn


def record(name, tensors, weights=None, **settings):
    folder = Path(sys.argv[2]) / name
    folder.mkdir(exist_ok=True)
    for file, contents in [("results", tensors), ("weights", weights or {})]:
        copies = {key: x.detach().contiguous().clone() for key, x in contents.items()}
        save_file(copies, folder / f"{file}.safetensors")
    (folder / "settings.json").write_text(json.dumps(settings))


def shaken(module):
    """Moves every weight far enough from its initial value that each of them matters."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return module


def gradients(loss, named):
    found = torch.autograd.grad(loss, list(named.values()))
    return {f"grad.{name}": x for name, x in zip(named, found)}


def layer_case(number):
    kind = ["self", "cross", "encoder"][number % 3]
    batch, heads, queries = (random.randint(1, most) for most in [4, 4, 20])
    keys = random.randint(1, 20) if kind == "cross" else queries
    width = heads * random.randint(2, 9)
    settings = {
        "kind": kind,
        "width": width,
        "heads": heads,
        "feedforward": random.randint(1, 30),
        "has_bias": random.random() < 0.7,
        "norm_first": random.random() < 0.5,
        "activation": random.choice(["relu", "gelu"]),
        "epsilon": random.choice([1e-5, 0.1]),
        "causal": kind != "cross" and random.random() < 0.5,
    }
    inputs = {"x": torch.randn(batch, queries, width)}
    if kind == "cross":
        inputs |= {name: torch.randn(batch, keys, width) for name in ["key", "value"]}
    if random.random() < 0.5:
        inputs["bias"] = torch.randn(batch, heads, queries, keys)
    for x in inputs.values():
        x.requires_grad_()
    real = torch.arange(keys) < torch.randint(1, keys + 1, (batch, 1))
    padding = torch.where(real, 0, -torch.inf)
    added = inputs.get("bias", torch.zeros(batch, heads, queries, keys)).flatten(0, 1)
    if settings["causal"]:
        added = added + nn.Transformer.generate_square_subsequent_mask(queries)
    x = inputs["x"]
    if kind == "encoder":
        options = {name: settings[name] for name in ["norm_first", "activation"]}
        sizes = width, heads, settings["feedforward"]
        options |= {"dropout": 0, "layer_norm_eps": settings["epsilon"], "batch_first": True}
        layer = shaken(nn.TransformerEncoderLayer(*sizes, **options))
        y = layer(x, added, padding)
    else:
        layer = nn.MultiheadAttention(width, heads, bias=settings["has_bias"], batch_first=True)
        key, value = inputs.get("key", x), inputs.get("value", x)
        y, _ = shaken(layer)(x, key, value, padding, attn_mask=added)
    seed = torch.randn_like(y)
    found = gradients((y * seed).sum(), inputs | dict(layer.named_parameters()))
    results = inputs | found | {"mask": real.long(), "seed": seed, "y": y}
    record(str(number), results, layer.state_dict(), **settings)


def layers():
    for number in range(60):
        layer_case(number)
    record("new", nn.TransformerEncoderLayer(256, 4, 1024).state_dict())


def decoders():
    import transformers as hf

    gpt = hf.GPT2Config(vocab_size=41, n_positions=16, n_embd=24, n_layer=2, n_head=3)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    llama = hf.LlamaConfig(vocab_size=41, num_attention_heads=4, num_key_value_heads=2, **sizes)
    for name, config in [("gpt", gpt), ("llama", llama)]:
        model = shaken(hf.AutoModelForCausalLM.from_config(config)).eval()
        model.save_pretrained(Path(sys.argv[2]) / name)
        ids = torch.randint(41, (4, 9))
        spans = torch.tensor([[0, 9], [5, 9], [0, 3], [2, 6]])
        mask = ((spans[:, :1] <= torch.arange(9)) & (torch.arange(9) < spans[:, 1:])).long()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(ids, attention_mask=mask, position_ids=positions).logits
        targets = torch.randint(41, (4, 9))
        loss = nn.functional.cross_entropy(logits[mask == 1], targets[mask == 1])
        results = {"ids": ids, "mask": mask, "targets": targets, "logits": logits, "loss": loss}
        record(name, results | gradients(loss, dict(model.named_parameters())))


def bert():
    import transformers as hf

    folder, *texts = sys.argv[3:]
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    model = hf.DistilBertForSequenceClassification.from_pretrained(folder).eval()
    shaken(model.classifier)
    head = {name: x for name, x in model.state_dict().items() if "classifier" in name}
    record("bert", {"ids": ids, "mask": mask, "logits": model(ids, mask).logits}, head)


random.seed(1)
torch.manual_seed(1)
torch.set_num_threads(1)
{"layers": layers, "decoders": decoders, "bert": bert}[sys.argv[1]]()
