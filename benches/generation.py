"""Times generation on the CPU in halfstep and llama.cpp by turns, and prints a Markdown table.

    python benches/generation.py [--halfstep PATH] [--rounds N]

Run it after `cargo build --release` and `pip install llama-cpp-python`, which builds llama.cpp for
this processor. Both sides have the same weights and threads, and each side's figure is its best run.
The rate of generation is that of 128 greedy tokens, without the first. The prompt is timed after
another has been read. llama.cpp takes F16 or BF16, and flash attention or none, whichever is the
fastest for each figure.
"""

import argparse
import ctypes
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import compare
import llama_cpp
import numpy
from table import HEADING, Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENING, COUNT = "The history of the printing press begins", 128
# Each of these words is one token.
LONG_PROMPT, LENGTH = " the press made books cheap and people read" * 64, 512
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def run(*command: object) -> str:
    try:
        return compare.run([str(word) for word in command])[0]
    except OSError as error:
        raise SystemExit(error) from None


class Halfstep:
    def __init__(self, program: Path, model: object) -> None:
        flags = f"--device cpu --threads {THREADS} --precision bf16 --temperature 0 --raw --json"
        self.command = [program, "generate", "--from", model, *flags.split()]

    def generate(self) -> float:
        report = json.loads(run(*self.command, "--prompt", OPENING, "--max-tokens", COUNT))
        assert len(report["outputs"][0]["ids"]) == COUNT, "the text ended early"
        return float(report["tokens_per_s"])

    def read(self) -> float:
        # The reported rate leaves out the first token, so it is that of the second prompt alone.
        report = json.loads(run(*self.command, *["--prompt", LONG_PROMPT] * 2, "--max-tokens", 1))
        assert len(report["outputs"][1]["prompt_ids"]) == LENGTH
        return LENGTH * float(report["tokens_per_s"])


class LlamaCpp:
    def __init__(self, file: Path, flash_attention: bool) -> None:
        self.name = file.stem + ", flash attention" * flash_attention
        self.model = llama_cpp.Llama(
            str(file),
            n_ctx=2 * LENGTH,
            n_threads=THREADS,
            n_threads_batch=THREADS,
            flash_attn=flash_attention,
            verbose=False,
        )

    def after(self, ids: list[int]) -> list[int]:
        """Reads more tokens, and returns the likeliest next one."""
        self.model.eval(ids)
        logits = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
        return [int(numpy.ctypeslib.as_array(logits, [self.model.n_vocab()]).argmax())]

    def begin(self, text: str) -> list[int]:
        self.model.reset()
        return self.model.tokenize(text.encode(), add_bos=False)

    def generate(self) -> float:
        ids = self.after(self.begin(OPENING))
        start = time.perf_counter()
        for _ in range(COUNT - 1):
            ids = self.after(ids)
        return (COUNT - 1) / (time.perf_counter() - start)

    def read(self) -> float:
        ids = self.begin(LONG_PROMPT)
        start = time.perf_counter()
        self.after(ids)
        return len(ids) / (time.perf_counter() - start)


def make_models(program: Path, bits: int, folder: Path) -> tuple[object, list[Path]]:
    """Returns halfstep's model in so many bits, and the GGUF files that hold the same weights."""
    model: object = MODEL
    files = [folder / {16: "BF16.gguf", 8: "Q8_0.gguf", 4: "Q4_0.gguf"}[bits]]
    if bits < 16:
        model = folder / "packed"
        run(program, "quantize", "--from", MODEL, "--bits", bits, "--device", "cpu", "--out", model)
    run(program, "export", "--from", model, "--device", "cpu", "--out", files[0])
    if bits == 16:
        files.append(folder / "F16.gguf")
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_F16
        with llama_cpp.llama.suppress_stdout_stderr(disable=False):
            failed = llama_cpp.llama_model_quantize(*map(bytes, files), ctypes.byref(settings))
        assert not failed, "llama.cpp cannot convert the model to F16"
    return model, files


# Each figure has a name, a target for its ratio, and a function that measures a side's tokens/s.
FIGURES: list[tuple[str, float, Callable[[Any], float]]] = [
    ("Generating with SmolLM2-135M", 1.1, lambda side: side.generate()),
    (f"Reading a prompt of {LENGTH} tokens", 1, lambda side: side.read()),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--halfstep", default=Path(__file__).parents[1] / "target/release/halfstep")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--bits", type=int, choices=[16, 8, 4], nargs="+", default=[16, 8, 4])
    args = parser.parse_args()

    print(HEADING, flush=True)
    for bits in args.bits:
        with tempfile.TemporaryDirectory() as scratch:
            model, files = make_models(args.halfstep, bits, Path(scratch))
            ours = Halfstep(args.halfstep, model)
            variants = [LlamaCpp(file, flash) for file in files for flash in [False, True]]
            for work, target, measure in FIGURES:
                # These runs also warm llama.cpp up.
                theirs = max(variants, key=measure)
                rounds = [(measure(ours), measure(theirs)) for _ in range(args.rounds)]
                our_rate, their_rate = map(max, zip(*rounds))
                mine = f"{our_rate:.0f} tokens/s"
                other = f"{their_rate:.0f} tokens/s in llama.cpp ({theirs.name})"
                row = Row(f"{work} in {bits} bits", mine, other, our_rate / their_rate, target)
                print(row, flush=True)
            for variant in variants:
                variant.model.close()


if __name__ == "__main__":
    main()
