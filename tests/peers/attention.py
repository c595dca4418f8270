"""Records what PyTorch and `transformers` compute, for `attention.rs` to compare with.

    python attention.py layers|bands|decoders|packed OUT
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


def packed_positions(batch, length):
    """Cuts each row into sequences at random, and numbers the tokens of each."""
    starts = torch.rand(batch, length) < random.choice([0.02, 0.1, 0.5])
    return torch.arange(length) - (starts * torch.arange(length)).cummax(1).values


def bands():
    for number in range(40):
        batch, shared, group = (random.randint(1, 3) for _ in range(3))
        length, size = random.randint(1, 200), random.choice([3, 16, 128, 256])
        settings = {"window": random.randint(1, length + 1), "packed": number % 2 == 0}
        heads = {"q": shared * group, "k": shared, "v": shared}
        inputs = {name: torch.randn(batch, count, length, size) for name, count in heads.items()}
        for x in inputs.values():
            x.requires_grad_()
        positions = packed_positions(batch, length)
        distance = torch.arange(length)[:, None] - torch.arange(length)
        sees = (distance >= 0) & (distance < settings["window"])
        if settings["packed"]:
            sees = sees & (distance <= positions[:, None, :, None])
        y = nn.functional.scaled_dot_product_attention(*inputs.values(), sees, enable_gqa=True)
        seed = torch.randn_like(y)
        results = inputs | gradients((y * seed).sum(), inputs)
        record(str(number), results | {"positions": positions, "seed": seed, "y": y}, **settings)


def small_decoders():
    """Yields models that are saved in the folder of their name."""
    import transformers as hf

    gpt = hf.GPT2Config(vocab_size=41, n_positions=16, n_embd=24, n_layer=2, n_head=3)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 41, "num_attention_heads": 4, "num_key_value_heads": 2}
    mistral = hf.MistralConfig(sliding_window=3, **sizes)
    for name, config in [("gpt", gpt), ("llama", hf.LlamaConfig(**sizes)), ("mistral", mistral)]:
        model = shaken(hf.AutoModelForCausalLM.from_config(config)).eval()
        model.save_pretrained(Path(sys.argv[2]) / name)
        yield name, model


def decoders():
    for name, model in small_decoders():
        ids = torch.randint(41, (4, 9))
        spans = torch.tensor([[0, 9], [5, 9], [0, 3], [2, 6]])
        mask = ((spans[:, :1] <= torch.arange(9)) & (torch.arange(9) < spans[:, 1:])).long()
        mask[0, 4] = 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(ids, attention_mask=mask, position_ids=positions).logits
        targets = torch.randint(41, (4, 9))
        loss = nn.functional.cross_entropy(logits[mask == 1], targets[mask == 1])
        results = {"ids": ids, "mask": mask, "targets": targets, "logits": logits, "loss": loss}
        record(name, results | gradients(loss, dict(model.named_parameters())))


def packed():
    for name, model in small_decoders():
        rows = [[7, 16, 1, 6], [2, 12, 16]]
        positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
        ids, targets = torch.randint(41, (2, *positions.shape))
        alone = [model(x[None]).logits[0] for x in ids.flatten().split(rows[0] + rows[1])]
        logits = torch.cat(alone).unflatten(0, ids.shape)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        results = {"ids": ids, "positions": positions, "targets": targets}
        results |= {"logits": logits, "loss": loss}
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
{case.__name__: case for case in [layers, bands, decoders, packed, bert]}[sys.argv[1]]()
