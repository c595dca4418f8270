"""Times halfstep and PyTorch by turns on the same training steps, and prints a table.

    python benches/compare.py [--device cuda] [--only tiny] [--fashion FOLDER]

Run it with a Python that has torch, after `cargo build --release --bins --examples`. A step's
time is the median of a run after its first quarter, and each side's figure is its best run.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
# The first 131,072 tokens of tiny Shakespeare, as GPT-2's tokenizer encodes it.
REAL_IDS = HERE / "shakespeare-gpt2.bin"

# A name, the flags that both sides take, and the precision in which they are compared.
WORK = {
    "cpu": [
        ("tiny", "--model tiny --steps 60", "fp32"),
        ("small", "--model small --steps 6", "fp32"),
        ("gpt2", "--model gpt2 --context 64 --steps 5", "fp32"),
    ],
    "cuda": [
        ("tiny", "--model tiny --steps 300", "bf16"),
        ("small", "--model small --steps 100", "bf16"),
        ("gpt2", "--model gpt2 --batch 64 --steps 12", "bf16"),
    ],
}


class Result(NamedTuple):
    step_ms: float
    # Of the process on the CPU, and of tensors on a GPU.
    peak_mib: int


def run(command: list[str]) -> tuple[str, int]:
    """A command's output, and its peak resident memory in MiB."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=out, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            raise OSError(f"{' '.join(command)} failed:\n{errors.read()[-1000:]}")
        return out.read(), usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def real_ids(flags: str) -> list[str]:
    """GPT-2 trains on real text, whose frequent ids are harder on an embedding than even ones."""
    return ["--data", str(REAL_IDS)] if "--model gpt2" in flags else []


def write_characters(folder: Path) -> str:
    """Writes a token file with a vocabulary of 65, as the peer's small models have."""
    path = folder / "data.bin"
    path.write_bytes(b"".join(bytes([i % 65, 0]) for i in range(1 << 16)))
    return str(path)


def train(program: str, flags: list[str], out: Path) -> tuple[list[dict[str, Any]], int]:
    """Runs `halfstep train`, and returns each step's metrics and the peak memory of a `Result`."""
    _, peak = run([program, "train", *flags, "--sample", "0", "--out", str(out)])
    summary = json.loads((out / "summary.json").read_text())
    lines = (out / "metrics.jsonl").read_text().splitlines()
    peak = peak if summary["device"] == "cpu" else summary["peak_bytes"] >> 20
    return [json.loads(line) for line in lines], peak


def median_step_ms(steps: list[dict[str, Any]]) -> float:
    return statistics.median(step["step_ms"] for step in steps[max(1, len(steps) // 4) :])


def halfstep(args: argparse.Namespace, flags: str) -> Result:
    with tempfile.TemporaryDirectory() as name:
        data = real_ids(flags) or ["--data", write_characters(Path(name))]
        fixed = [*data, "--device", args.device, "--val-fraction", "0"]
        steps, peak = train(args.halfstep, [*fixed, *flags.split()], Path(name, "run"))
    return Result(median_step_ms(steps), peak)


def pytorch(script: str, flags: str) -> Result:
    output, peak = run([sys.executable, str(HERE / script), *flags.split(), *real_ids(flags)])
    report = json.loads(output.splitlines()[-1])
    return Result(report["step_ms"], report.get("peak_mib", peak))


def cnn(args: argparse.Namespace) -> Result:
    example = Path(args.halfstep).parent / "examples" / "digits_cnn"
    output, peak = run([str(example), args.fashion, "--precision", "fp32", "--device", "cpu"])
    return Result(float(re.findall(r"([\d.]+) ms a step", output)[-1]), peak)


def built_bench(name: str) -> str:
    """Builds a benchmark of this folder, and returns its executable."""
    build = ["cargo", "bench", "--no-run", "--message-format", "json", "--bench", name]
    output, _ = run([*build, "--manifest-path", str(HERE.parent / "Cargo.toml")])
    built = [x for x in map(json.loads, output.splitlines()) if x.get("executable")]
    return next(x["executable"] for x in built if x["target"]["name"] == name)


def resnet(executable: str, side: int) -> Result:
    output, peak = run([executable, str(side)])
    return Result(json.loads(output)["step_ms"], peak)


def attention(args: argparse.Namespace, precision: str) -> Result:
    flags = ["--only", "attention", "--json", "--precision", precision, "--device", args.device]
    rows = json.loads(run([args.halfstep, "bench", *flags])[0])["rows"]
    rows = [row for row in rows if row["kernel"].startswith("attention")]
    return Result(sum(1e3 * row["seconds"] for row in rows if row["precision"] == precision), 0)


def race(name: str, sides: dict[str, Callable[[], Result]], rounds: int) -> bool:
    """Prints a row for each side, and says whether every side ran."""
    results: dict[str, list[Result]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, measure in sides.items():
            try:
                results[side].append(measure())
            except OSError as error:
                print(error, file=sys.stderr)
    best = {side: min(runs) for side, runs in results.items() if runs}
    theirs = min((x.step_ms for side, x in best.items() if "torch" in side), default=math.nan)
    for side, (step_ms, peak) in best.items():
        row = f"{name:<9} {side:<20} {step_ms:>9.2f} {theirs / step_ms:>12.2f} {peak:>9}"
        print(row, flush=True)
    return len(best) == len(sides)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=WORK, default="cpu")
    parser.add_argument("--halfstep", default=str(HERE.parent / "target/release/halfstep"))
    parser.add_argument("--only", choices=["tiny", "small", "gpt2", "attention", "cnn", "resnet"])
    parser.add_argument("--fashion", help="Fashion-MNIST's folder, to time the CNN on the CPU")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    args = parser.parse_args()
    if args.only == "cnn" and not args.fashion:
        parser.error("the CNN needs --fashion")

    print("work      side                   step ms  vs PyTorch's  peak MiB", flush=True)
    whole = True
    for name, shape, precision in WORK[args.device]:
        flags, other = f"{shape} --precision", "bf16" if precision == "fp32" else "fp16"
        theirs = f"{flags} {precision} --device {args.device}"
        sides: dict[str, Callable[[], Result]] = {
            f"halfstep {precision}": partial(halfstep, args, f"{flags} {precision}"),
            f"halfstep {other}": partial(halfstep, args, f"{flags} {other}"),
            f"torch {precision}": partial(pytorch, "torch_gpt.py", theirs),
            f"torch.compile {precision}": partial(pytorch, "torch_gpt.py", f"{theirs} --compile"),
        }
        if args.only in (None, name):
            whole &= race(name, sides, args.rounds)
    if args.only in (None, "attention"):
        precision = WORK[args.device][0][2]
        sides = {
            f"halfstep {precision}": partial(attention, args, precision),
            f"torch {precision}": partial(
                pytorch, "torch_attention.py", f"{args.device} {precision}"
            ),
        }
        whole &= race("attention", sides, args.rounds)
    if args.fashion and args.only in (None, "cnn"):
        sides = {
            "halfstep fp32": partial(cnn, args),
            "torch fp32": partial(pytorch, "torch_cnn.py", ""),
        }
        whole &= race("cnn", sides, args.rounds)
    if args.device == "cpu" and args.only in (None, "resnet"):
        executable = built_bench("resnet")
        for side in (224, 64):
            sides = {
                "halfstep fp32": partial(resnet, executable, side),
                "torch fp32": partial(pytorch, "torch_resnet.py", f"{side} contiguous_format"),
                "torch channels-last": partial(pytorch, "torch_resnet.py", f"{side} channels_last"),
            }
            whole &= race(f"resnet{side}", sides, args.rounds)
    return 0 if whole else 1


if __name__ == "__main__":
    sys.exit(main())
