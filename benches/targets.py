"""Measures each of halfstep's targets for the CPU, and prints a Markdown table.

    python benches/targets.py --data tinyshakespeare.txt [--only loss tiny] [--peer SCRIPT]

Run it with a Python that has torch, transformers and llama-cpp-python, after `cargo build --release`.
The two sides of each ratio take turns on the same cores. PyTorch is the faster of eager and compiled.

A step's time is the median of a run after its first quarter, and each side's figure is its best run.

The time to a loss leaves out start-up, compilation, validation and saving on both sides. halfstep's
is the sum of all its steps, in the median of three runs before, between and after PyTorch's.
PyTorch's is its median step times the number of steps, which also leaves out its slowest steps.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from compare import HERE, WORK, Result, halfstep, median_step_ms, run, train, write_characters
from table import HEADING, Row

# These flags of `halfstep train` are the fast ways to the loss of PyTorch's default run.
MUON_FLAGS = "--arch qwen3 --optimizer muon --momentum 0.85 --weight-decay 0"
FAST_FLAGS = {
    "a smaller model": f"{MUON_FLAGS} --layers 3 --heads 2 --width 64 --lr 1.2e-2 --steps 380",
    "a model of `tiny`'s size": f"{MUON_FLAGS} --lr 7e-3 --steps 215",
}
DEFAULT_STEPS = 2000
# Eager and compiled PyTorch each run this many steps, to choose the one that runs at length.
TRIAL_STEPS = 40
QWEN3_FLAGS = "--arch qwen3 --model small --steps 6 --precision fp32"
STEP_TARGETS = {"tiny": 1.8, "small": 1.3, "gpt2": 1.8}
FORMS = {"eager": [], "compiled": ["--compile"]}
# Only AVX-512 has a BF16 instruction that halfstep uses.
WITHOUT_BF16_DOT = {"HALFSTEP_SIMD": "avx2"} if platform.machine() in ("x86_64", "AMD64") else {}

Sides = dict[str, Callable[[], Result]]


def python(script: Path, flags: list[str]) -> tuple[dict[str, Any], int]:
    """The JSON line that a script prints last, and its peak memory in MiB."""
    output, peak = run([sys.executable, str(script), *flags])
    return json.loads(output.splitlines()[-1]), peak


def forms_of(script: Path, flags: list[str]) -> Sides:
    def step(form: str) -> Result:
        report, peak = python(script, [*flags, *FORMS[form]])
        return Result(report["step_ms"], peak)

    return {form: partial(step, form) for form in FORMS}


def take_turns(ours: Callable[[], Result], forms: Sides, rounds: int) -> tuple[Result, str, Result]:
    """halfstep's best run, and PyTorch's faster form with its best run."""
    best: dict[str, Result] = {}
    for _ in range(rounds):
        for side, measure in {"halfstep": ours, **forms}.items():
            result = measure()
            best[side] = min(best.get(side, result), result)
        faster = min(forms, key=best.__getitem__)
        # A form that is clearly the slower one takes no more turns.
        limit = 1.15 * best[faster].step_ms
        forms = {form: measure for form, measure in forms.items() if best[form].step_ms <= limit}
    return best["halfstep"], faster, best[faster]


def step_row(work: str, ours: Result, form: str, theirs: Result, target: float) -> Row:
    mine, other = (f"{x.step_ms:,.1f} ms, {x.peak_mib:,} MiB" for x in (ours, theirs))
    return Row(work, mine, f"{other}, {form}", theirs.step_ms / ours.step_ms, target)


def time_to_loss(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    fixed = ["--data", args.data, "--device", "cpu", "--eval-every", "0", "--val-tokens", "all"]

    def ours(turn: int) -> list[tuple[float, float]]:
        """The seconds and the loss of each fast way."""
        runs = [
            train(args.halfstep, [*flags.split(), *fixed], scratch / f"{way}-{turn}")[0]
            for way, flags in enumerate(FAST_FLAGS.values())
        ]
        return [(sum(x["step_ms"] for x in steps) / 1e3, steps[-1]["val_loss"]) for steps in runs]

    def theirs(script: Path, flags: list[str], at_length: list[str]) -> tuple[float, float, str]:
        trials = forms_of(script, [*flags, "--steps", str(TRIAL_STEPS)])
        form = min(trials, key=lambda form: trials[form]())
        report, _ = python(script, [*flags, *at_length, *FORMS[form]])
        return report["steps"] * report["step_ms"] / 1e3, report["val_loss"], form

    before = ours(0)
    at_length = ["--steps", str(DEFAULT_STEPS), "--data", args.data]
    default = theirs(args.peer, ["--model", "tiny"], at_length)
    between = ours(1)
    folders = [str(scratch / f"{way}-0") for way in range(len(FAST_FLAGS))]
    twins = [theirs(HERE / "torch_twin.py", [folder], []) for folder in folders]

    for model, twin, *turns in zip(FAST_FLAGS, twins, before, between, ours(2)):
        seconds, loss = statistics.median_low(turns)
        flaw = "" if loss <= default[1] else f", since the loss is above {default[1]:.3f}"
        for work, (their_seconds, their_loss, form), target in [
            (f"Time to PyTorch's loss with {model}", default, 10),
            ("The same, with that model and optimizer in PyTorch", twin, 1.7),
        ]:
            mine = f"{seconds:.1f} s to {loss:.3f}"
            other = f"{their_seconds:.1f} s to {their_loss:.3f}, {form}"
            yield Row(work, mine, other, their_seconds / seconds, target, flaw=flaw)


def gpt2_steps(model: str, args: argparse.Namespace, _scratch: Path) -> Iterator[Row]:
    flags = next(flags for name, flags, _ in WORK["cpu"] if name == model)
    ours = partial(halfstep, args, f"{flags} --precision fp32")
    fp32, form, theirs = take_turns(ours, forms_of(args.peer, flags.split()), args.rounds)
    name = flags.removeprefix("--model ").partition(" --steps")[0]
    yield step_row(f"An FP32 step of `{name}`", fp32, form, theirs, STEP_TARGETS[model])

    with patch.dict(os.environ, WITHOUT_BF16_DOT):
        turns = [
            [halfstep(args, f"{flags} --precision {x}").step_ms for x in ("bf16", "fp32")]
            for _ in range(args.rounds)
        ]
    bf16_ms, fp32_ms = map(min, zip(*turns))
    work = f"A BF16 step's time over an FP32 step's, on `{name}`, without BF16 instructions"
    mine, other = f"{bf16_ms:,.1f} ms", f"{fp32_ms:,.1f} ms in FP32"
    yield Row(work, mine, other, bf16_ms / fp32_ms, 1.1, is_upper_limit=True)


def qwen3_step(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    flags = [*QWEN3_FLAGS.split(), "--device", "cpu", "--val-fraction", "0"]
    flags += ["--data", write_characters(scratch)]

    def ours() -> Result:
        # The twin takes its settings from the newest run.
        shutil.rmtree(scratch / "run", ignore_errors=True)
        steps, peak = train(args.halfstep, flags, scratch / "run")
        return Result(median_step_ms(steps), peak)

    forms = forms_of(HERE / "torch_twin.py", [str(scratch / "run")])
    mine, form, theirs = take_turns(ours, forms, args.rounds)
    work = "An FP32 step of `--arch qwen3 --model small`, against `transformers`"
    yield step_row(work, mine, form, theirs, 1.4)


def matmul(args: argparse.Namespace, _scratch: Path) -> Iterator[Row]:
    """Each run of `halfstep bench` measures the peak, and then the median matmul on cold caches."""
    flags = ["--only", "2048 square", "--precision", "fp32", "--device", "cpu", "--json"]
    reports = [json.loads(run([args.halfstep, "bench", *flags])[0]) for _ in range(3 * args.rounds)]
    rate = max(1e3 * report["rows"][0]["tflops"] for report in reports)
    peak = max(report["roofline"]["fp32"] / 1e9 for report in reports)
    work = "An FP32 matmul of 2048³, against the FMA peak"
    yield Row(work, f"{rate:.0f} GFLOP/s", f"{peak:.0f} GFLOP/s", rate / peak, 0.9)


def generation(args: argparse.Namespace, _scratch: Path) -> Iterator[str]:
    """`generation.py` prints a table with the same columns, whose first two lines are its heading."""
    flags = ["--halfstep", args.halfstep, "--rounds", str(args.rounds)]
    output, _ = run([sys.executable, str(HERE / "generation.py"), *flags])
    yield from output.splitlines()[2:]


GROUPS: dict[str, Callable[[argparse.Namespace, Path], Iterator[Row | str]]] = {
    "loss": time_to_loss,
    **{model: partial(gpt2_steps, model) for model in STEP_TARGETS},
    "qwen3": qwen3_step,
    "matmul": matmul,
    "generation": generation,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="tiny Shakespeare, which the rows of `loss` need")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--halfstep", default=str(HERE.parent / "target/release/halfstep"))
    parser.add_argument(
        "--peer",
        type=Path,
        default=HERE / "torch_gpt.py",
        help="another PyTorch script with the command line of torch_gpt.py",
    )
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.set_defaults(device="cpu")
    args = parser.parse_args()
    if "loss" in args.only and not args.data:
        parser.error("the time to a loss needs --data")

    print(HEADING, flush=True)
    status = 0
    for name in args.only:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                for row in GROUPS[name](args, Path(scratch)):
                    print(row, flush=True)
        except OSError as error:
            print(f"{name} was not measured: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
