#!/usr/bin/env python3
"""Measures the CPU time and the memory that `halfstep train` takes to read and tokenize its data.

    benches/reading.py target/release/halfstep

Each figure is that of a run of one step of a tiny model on one thread, less that of the same run on
a few lines. The tokenizer is built as Llama 2's is: byte pairs with byte fallback and no
pre-tokenizer. It is trained here on made-up words. The script needs `tokenizers`.
"""

import argparse
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

VOCABULARY = 4000
TINY = "--device cpu --threads 1 --steps 1 --batch 1 --sample 0 --val-fraction 0 --context 128"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
LATIN = "etaoinshrdlucmfwyp"
HAN = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))


class Language:
    """Made-up words, which are drawn by Zipf's law."""

    def __init__(self, letters: str, longest: int, space: str) -> None:
        self.random = random.Random(1)
        lengths = [self.random.randint(1, longest) for _ in range(20_000)]
        self.words = ["".join(self.random.choices(letters, k=length)) for length in lengths]
        self.weights = list(accumulate(1 / rank for rank in range(1, len(lengths) + 1)))
        self.space = space

    def sentence(self, words: int = 12) -> str:
        return self.space.join(self.random.choices(self.words, cum_weights=self.weights, k=words))


def write_tokenizer(path: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=reserved, limit_alphabet=1000, show_progress=False
    )
    languages = [Language(LATIN, 8, " "), Language(HAN, 2, " ")]
    tokenizer.train_from_iterator([x.sentence() for x in languages for _ in range(9000)], trainer)
    saved = json.loads(tokenizer.to_str())
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    saved["normalizer"] = {"type": "Sequence", "normalizers": steps}
    saved["pre_tokenizer"] = None
    saved["added_tokens"] = saved["added_tokens"][:3]
    saved["model"].update(byte_fallback=True, fuse_unk=True, unk_token="<unk>")
    path.write_text(json.dumps(saved))


def train(command: str, data: Path, flags: str) -> tuple[float, int]:
    """Returns the CPU seconds and the peak resident bytes of a run, which it leaves in `run`."""
    shutil.rmtree(data.parent / "run", ignore_errors=True)
    words = [command, "train", "--data", data.name, "--out", "run", *f"{TINY} {flags}".split()]
    with tempfile.TemporaryFile("w+") as said:
        child = subprocess.Popen(words, cwd=data.parent, stdout=said, stderr=said)
        _, status, usage = os.wait4(child.pid, 0)
        said.seek(0)
        if status:
            sys.exit(said.read())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def measure(commands: list[str], folder: Path, records: int, megabytes: int) -> None:
    tokens = folder / "tokens.u16.bin"
    tokens.write_bytes(struct.pack(f"<{VOCABULARY}H", *range(VOCABULARY)))
    train(commands[0], tokens, "--layers 1 --heads 1 --width 8")
    (folder / "run/model").rename(folder / "model")
    # A child's peak counts its parent's, so the tokenizer is trained in a process of its own.
    subprocess.run(
        [sys.executable, __file__, "--tokenizer", folder / "model/tokenizer.json"], check=True
    )
    (folder / "chat.jinja").write_text(TEMPLATE)
    latin = Language(LATIN, 8, " ")
    han = Language(HAN, 2, "")
    (folder / "few.txt").write_text(latin.sentence(300))
    idle = [train(command, folder / "few.txt", "--from model") for command in commands]

    def show(label: str, data: Path, flags: str = "") -> None:
        size = data.stat().st_size
        for command, (idle_seconds, idle_bytes) in zip(commands, idle, strict=True):
            if flags and "--chat-template" not in subprocess.check_output(
                [command, "help", "train"], text=True
            ):
                continue
            seconds, peak = train(command, data, f"--from model {flags}")
            print(
                f"{label:34} {size / 1e6:6.1f} MB {seconds - idle_seconds:7.2f} s"
                f" {(peak - idle_bytes) / size:6.1f} times its size in memory  {command}",
                flush=True,
            )

    def pair() -> object:
        return {"prompt": latin.sentence(), "completion": " " + latin.sentence()}

    def chat() -> object:
        return {
            "messages": [
                {"role": role, "content": latin.sentence()} for role in ["user", "assistant"]
            ]
        }

    for label, record, flags in [
        ("prompts and completions", pair, ""),
        ("conversations", chat, "--chat-template chat.jinja"),
    ]:
        for count in [records, 10 * records]:
            with (folder / "records.jsonl").open("w") as file:
                file.writelines(json.dumps(record()) + "\n" for _ in range(count))
            show(f"{count} {label}", folder / "records.jsonl", flags)
    for label, language, end in [
        ("text with spaces", latin, ".\n"),
        ("text without spaces or lines", han, "。"),
    ]:
        with (folder / "text.txt").open("wb") as text:
            while text.tell() < megabytes * 1e6:
                text.write((language.sentence() + end).encode())
        show(label, folder / "text.txt")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("commands", nargs="*", default=["halfstep"], help="the builds to compare")
    parser.add_argument("--records", type=int, default=20_000, help="the size of the smaller set")
    parser.add_argument("--megabytes", type=int, default=20, help="the size of each text")
    parser.add_argument("--tokenizer", type=Path, help="only write the tokenizer, to this file")
    flags = parser.parse_args()
    if flags.tokenizer:
        return write_tokenizer(flags.tokenizer)
    commands = [os.path.abspath(shutil.which(command) or command) for command in flags.commands]
    with tempfile.TemporaryDirectory() as folder:
        measure(commands, Path(folder), flags.records, flags.megabytes)


if __name__ == "__main__":
    main()
