"""Times a LoRA step of halfstep and of transformers with peft by turns, and prints a table.

    python benches/lora.py [--device cuda] [--batch 4] [--compile]

Run it with a Python that has peft, after `cargo build --release`. Both sides tune
SmolLM2-135M-Instruct at rank 8 on the same chat records of mixed length, in the same order. A step's
time is the mean of a run after its first two steps, and each side's figure is its best run.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import facts
from compare import HERE, Result, race, run, train

WARM_UP = 2
# Step 1 scores the untuned model, so the sides agree on its loss up to BF16's rounding.
LOSS_TOLERANCE = 0.02


def write_records(path: Path, count: int) -> None:
    """Writes a shuffled mix of questions with answers of one sentence and of four."""
    mixed = facts.facts(1, count // 2, False) + facts.facts(2, count - count // 2, True)
    random.Random(1).shuffle(mixed)
    facts.write(path, mixed, "messages")


def halfstep(program: str, flags: list[str], first_losses: list[float]) -> Result:
    with tempfile.TemporaryDirectory() as name:
        fixed = ["--lora", "8", "--order", "sequential", "--val-fraction", "0"]
        steps, peak = train(program, [*fixed, *flags], Path(name))
    first_losses.append(steps[0]["loss"])
    return Result(statistics.mean(step["step_ms"] for step in steps[WARM_UP:]), peak)


def peft(flags: list[str], first_losses: list[float]) -> Result:
    output, peak = run([sys.executable, str(HERE / "torch_lora.py"), *flags])
    report = json.loads(output.splitlines()[-1])
    first_losses.append(report["loss"][0])
    return Result(statistics.mean(report["step_ms"][WARM_UP:]), report.get("peak_mib", peak))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--halfstep", default=str(HERE.parent / "target/release/halfstep"))
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument(
        "--peft-precision",
        choices=["fp32", "bf16"],
        help="by default fp32 on the CPU, where bf16 is slower without its own instructions",
    )
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    args = parser.parse_args()
    precision = args.peft_precision or ("fp32" if args.device == "cpu" else "bf16")

    first_losses: list[float] = []
    with tempfile.TemporaryDirectory() as name:
        records = Path(name) / "records.jsonl"
        write_records(records, args.batch * args.steps)
        shared = f"--device {args.device} --batch {args.batch} --steps {args.steps}".split()
        ours = ["--from", facts.MODEL, "--data", str(records), *shared, "--precision"]
        theirs = [facts.MODEL, str(records), *shared, "--precision", precision]
        sides: dict[str, Callable[[], Result]] = {
            f"halfstep {own}": partial(halfstep, args.halfstep, [*ours, own], first_losses)
            for own in ("bf16", "fp32")
        }
        setups = {"torch padded": [], "torch flattened": ["--flatten"]}
        if args.compile:
            setups["torch.compile flat"] = ["--flatten", "--compile"]
        for side, flags in setups.items():
            sides[side] = partial(peft, [*theirs, *flags], first_losses)
        print("work      side                   step ms  vs PyTorch's  peak MiB", flush=True)
        whole = race("lora", sides, args.rounds)
    if whole and max(first_losses) > (1 + LOSS_TOLERANCE) * min(first_losses):
        sys.exit(f"the sides did not do the same work: their first losses are {first_losses}")
    return 0 if whole else 1


if __name__ == "__main__":
    sys.exit(main())
