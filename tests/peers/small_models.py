"""Makes small random models in `transformers`, and holds the command in sys.argv[1] against them."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

logging.set_verbosity_error()
logging.disable_progress_bar()
CONTEXT, PROMPT = 40, "the quick brown fox jumps over"
scratch = tempfile.TemporaryDirectory()
root = Path(scratch.name)
data = root / "data.txt"
data.write_text("the quick brown fox jumps over the lazy dog, and naps. " * 5)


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


def make(name, keys, **saving):
    """Saves a model whose weights are so large that every setting moves its loss."""
    keys = keys | {"vocab_size": len(tokenizer)}
    folder = root / name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(keys))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for parameter in model.parameters():
        parameter.data += 0.25 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    (folder / "config.json").write_text(json.dumps(keys))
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
