"""Checks that a tuned model's tokenizer behaves in `transformers` as its base's does.

    python tuned_tokenizers.py HALFSTEP

It needs no PyTorch, and runs with `transformers` 4 as with 5.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEXTS = ["the quick brown fox jumps over the lazy dog", "a dog"]
scratch = tempfile.TemporaryDirectory()
root = Path(scratch.name)
(root / "data.bin").write_bytes(b"".join((i % 300).to_bytes(2, "little") for i in range(900)))


def train(name, *flags):
    fixed = ["--data", root / "data.bin", "--steps", 1, "--sample", 0, "--device", "cpu"]
    words = [sys.argv[1], "train", *fixed, "--out", root / name, *flags]
    subprocess.run(list(map(str, words)), check=True, capture_output=True)
    return root / name / "model"


def like_gpt2():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(special_tokens=["<|endoftext|>"]))
    return tokenizer, {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|endoftext|>"}


def like_llama():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    specials = ["<unk>", "<s>", "</s>"]
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(special_tokens=specials))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer, {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}


def without_start():
    tokenizer, config = like_llama()
    return tokenizer, config | {"add_bos_token": False}


def like_smollm():
    """`transformers` 5 drops the splitting of digits, so its saved class is the plain one."""
    tokenizer, config = like_gpt2()
    steps = [pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer, config


def behaviour(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    return dict(tokenizer(TEXTS, padding=True)), tokenizer.bos_token, tokenizer.unk_token


for make in [like_gpt2, like_llama, without_start, like_smollm]:
    base = train(make.__name__, "--layers", 1, "--width", 16, "--heads", 2, "--context", 8)
    tokenizer, config = make()
    tokenizer.save(str(base / "tokenizer.json"))
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    before, after = behaviour(base), behaviour(train(f"{make.__name__}-tuned", "--from", base))
    print(f"{config['tokenizer_class']} in transformers {transformers.__version__}: {after}")
    assert before == after, before
