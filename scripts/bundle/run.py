#!/usr/bin/env python3
"""Checks and times halfstep on this machine's GPU, and leaves results.json and logs.tar.gz in OUT.

All of it takes at most TIME_LIMIT seconds (570). CHECK_OPS names the ops to check in place of all.
TEST_FLAGS go to the library's tests, BENCH_FLAGS to `halfstep bench`, and TRAIN_FLAGS to halfstep's
runs on Shakespeare. On the simulator every stage takes small sizes.
"""

from __future__ import annotations

import argparse
import lzma
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import checks
import results
import shakespeare
import timings
from stage import HERE, Bundle, Stage, Verdict

# Each stage has a name, a limit in seconds and a function. The most valuable ones come first.
STAGES: list[tuple[str, int, Callable[[Stage], None]]] = [
    ("doctor", 30, checks.doctor),
    ("check", 90, checks.ops),
    ("gpt2", 60, partial(timings.step, "gpt2")),
    ("gpt2-torch-eager", 40, partial(timings.torch_step, "gpt2", [])),
    ("gpt2-torch-compile", 200, partial(timings.torch_step, "gpt2", ["--compile"])),
    ("attention", 40, timings.attention),
    ("attention-torch", 30, timings.torch_attention),
    ("cublas", 20, checks.cublas),
    ("bench-matmul", 150, timings.matmuls),
    ("conv", 150, timings.convolutions),
    ("conv-torch", 90, timings.torch_convolutions),
    ("fp8-matmul", 60, timings.fp8_matmuls),
    ("fp8-step", 150, timings.fp8_steps),
    ("tiny", 30, partial(timings.step, "tiny")),
    ("tiny-torch-compile", 120, partial(timings.torch_step, "tiny", ["--compile"])),
    ("profile", 40, timings.profile),
    ("replay", 60, checks.replay),
    ("tune", 150, timings.tune),
    ("library-tests", 120, checks.library_tests),
    ("large-tests", 30, checks.large_tests),
    ("bench-memory", 90, timings.memory_bound),
    ("bench-decode", 60, timings.decoding),
    ("nccl", 40, checks.nccl),
    ("shakespeare", 120, partial(shakespeare.in_halfstep, shakespeare.NANOGPT_FLAGS)),
    ("shakespeare-fast", 60, partial(shakespeare.in_halfstep, shakespeare.FAST_FLAGS)),
    ("shakespeare-torch", 240, shakespeare.in_pytorch),
    ("small", 30, partial(timings.step, "small")),
    ("small-torch-compile", 120, partial(timings.torch_step, "small", ["--compile"])),
    ("memcheck", 120, partial(checks.sanitizer, "memcheck")),
    ("racecheck", 120, partial(checks.sanitizer, "racecheck")),
]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", metavar="OUT", type=Path)
    parser.add_argument("stages", metavar="STAGE", nargs="*", help="run those that begin so")
    args = parser.parse_args()
    names = [name for name, _, _ in STAGES]
    for start in args.stages:
        if not any(name.startswith(start) for name in names):
            parser.error(f"there is no stage {start}; choose from {', '.join(names)}")
    try:
        args.seconds = float(os.environ.get("TIME_LIMIT") or 570)
    except ValueError:
        parser.error("TIME_LIMIT must be a number of seconds")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        others = sorted({path.name for path in args.out.iterdir()} - set(results.FILES))
    except OSError as error:
        parser.error(str(error))
    if others:
        parser.error(f"{args.out} holds {others[0]}; choose an empty folder")
    if not os.access(args.out, os.W_OK):
        parser.error(f"{args.out} cannot be written to")
    return args


def unpack(scratch: Path) -> None:
    for packed in HERE.glob("*.xz"):
        program = scratch / packed.stem
        program.write_bytes(lzma.decompress(packed.read_bytes()))
        program.chmod(0o755)


def run_stage(stage: Stage, seconds: float, work: Callable[[Stage], None]) -> None:
    bundle = stage.bundle
    start = time.monotonic()
    # The simulator is so slow that only the limit on the whole run holds there.
    stage.deadline = min(bundle.deadline, bundle.deadline if bundle.simulated else start + seconds)
    try:
        if bundle.signal:
            raise Verdict("skipped", "the run was interrupted")
        if start >= bundle.deadline:
            raise Verdict("skipped", "no time was left")
        if not bundle.has_gpu:
            raise Verdict("skipped", "there is no GPU to use")
        stage.verdict, stage.summary = "ok", ""
        work(stage)
    except Verdict as ending:
        stage.verdict, stage.summary = ending.args
    except Exception as error:  # noqa: BLE001
        # A mistake in one stage's code must not cost the other stages their turn on the GPU.
        stage.log(traceback.format_exc())
        stage.verdict, stage.summary = "failed", repr(error)
    stage.seconds = time.monotonic() - start


def main() -> int:
    args = parse()
    wanted = ("doctor", *args.stages) if args.stages else ("",)
    plan = [row for row in STAGES if row[0].startswith(wanted)]
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Bundle(Path(scratch), args.seconds)
        bundle.catch_signals()
        stages = [Stage(name, bundle) for name, _, _ in plan]
        # Both files are kept up to date, so that even SIGKILL loses only the stage that it hits.
        results.save(args.out, bundle, stages)
        unpack(bundle.scratch)
        for stage, (_, seconds, work) in zip(stages, plan):
            run_stage(stage, seconds, work)
            results.save(args.out, bundle, stages)
            results.show(f"{stage.name}: {stage.verdict}, after {stage.seconds:.0f} s")
        results.show_verdicts(args.out, bundle, stages)
    if bundle.signal:
        return 128 + bundle.signal
    return int(any(stage.verdict == "failed" for stage in stages))


if __name__ == "__main__":
    sys.exit(main())
