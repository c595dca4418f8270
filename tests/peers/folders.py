"""Holds what `transformers` and `peft` make of our model folders against the command's results.

    python folders.py HALFSTEP [MODEL]

MODEL, a folder or a name on the hub, is fine-tuned in place of the model from scratch.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT, PROMPT, COUNT = 48, "A tensor is", 24
scratch = tempfile.TemporaryDirectory()
root, docs = Path(scratch.name), Path(__file__).parents[2] / "docs"
whole = "".join(page.read_text() for page in sorted(docs.glob("*.md")))
data, scored = root / "data.txt", root / "scored.txt"
data.write_text(whole)
scored.write_text(whole[:3000])


def halfstep(*words):
    command = [sys.argv[1], *map(str, words), "--device", "cpu"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def train(name, text, *flags):
    fixed = ["--data", text, "--context", CONTEXT, "--val-fraction", 0, "--sample", 0]
    halfstep("train", *fixed, "--out", root / name, *flags)
    return root / name / "model"


def load(folder):
    model, found = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return model.eval()


@torch.no_grad()
def compare(name, ours, model):
    tokenizer = AutoTokenizer.from_pretrained(ours)
    ids = torch.tensor(tokenizer.encode(scored.read_text(), add_special_tokens=False))
    windows = zip(ids[:-1].split(CONTEXT), ids[1:].split(CONTEXT))
    total = sum(
        torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="sum").item()
        for x, y in windows
    )
    flags = ["--from", ours, "--precision", "fp32", "--json"]
    report = json.loads(halfstep("eval", *flags, "--data", scored, "--context", CONTEXT))
    error = abs(total / (len(ids) - 1) - report["loss"])
    print(f"{name}: the loss is {report['loss']:.4f}, off by {error:.1e}")
    assert report["tokens"] == len(ids) - 1 and error < 1e-4

    greedy = ["--prompt", PROMPT, "--max-tokens", COUNT, "--temperature", 0]
    output = json.loads(halfstep("generate", *flags, *greedy))["outputs"][0]
    prompt = tokenizer(PROMPT, return_tensors="pt")
    theirs = model.generate(**prompt, max_new_tokens=COUNT, do_sample=False)[0].tolist()
    if theirs[-1] == tokenizer.eos_token_id:
        theirs.pop()
    assert output["prompt_ids"] + output["ids"] == theirs, (output, theirs)
    assert PROMPT + output["text"] == tokenizer.decode(theirs), output
    return report["loss"]


new = train("new", data, "--layers", 2, "--width", 64, "--steps", 200, "--lr", 0.005)
compare("from scratch", new, load(new))
base = sys.argv[2] if len(sys.argv) > 2 else new
before = compare("the base", base, load(base))

tuned = train("tuned", scored, "--from", base, "--steps", 30, "--lr", 0.001)
adapted = train("adapted", scored, "--from", base, "--steps", 30, "--lr", 0.005, "--lora", 4)
for name, ours, theirs in [
    ("fine-tuned", tuned, load(tuned)),
    ("LoRA, merged", adapted, load(adapted)),
    ("LoRA, in peft", adapted, PeftModel.from_pretrained(load(base), adapted.parent / "adapter")),
]:
    # Otherwise the base itself would pass.
    assert compare(name, ours, theirs) < before - 0.005

halfstep("quantize", "--from", base, "--bits", 4, "--out", root / "packed")
halfstep("quantize", "--from", root / "packed", "--unpack", "--out", root / "unpacked")
compare("in 4 bits", root / "packed", load(root / "unpacked"))
try:
    load(root / "packed")
except ValueError as error:
    assert "halfstep_packed" in str(error)
else:
    raise AssertionError("transformers took packed weights for its own")
