"""The stages that check results."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stage import HERE, Stage, Verdict, words_of

# An op's check that takes longer than this on real hardware has hung.
OP_SECONDS = 40


def doctor(stage: Stage) -> None:
    bundle = stage.bundle
    if shutil.which("nvidia-smi"):
        output = stage.attempt(["nvidia-smi", "--query"], 10).stdout
        pattern = r"^\s*(Driver Version|Compute Mode|Current Power Limit)\s*: (.*)$"
        bundle.hardware |= dict(reversed(re.findall(pattern, output, re.MULTILINE)))
    report = json.loads(stage.run([bundle.halfstep, "doctor", "--json"]).stdout)
    problems = [finding["problem"] for finding in report["findings"]]
    stage.figures["findings"] = report["findings"]
    bundle.hardware |= report["facts"]
    stage.summary = report["facts"]["gpu"]
    bundle.simulated = "(simulated)" in stage.summary
    if any("cannot multiply in bf16" in problem for problem in problems):
        bundle.precision = "fp16"
    if stage.summary.startswith("none"):
        bundle.has_gpu = False
        raise Verdict("failed", problems[-1])


def comparisons(log: str) -> list[tuple[set[str], bool]]:
    """The kernels that each comparison in a launch log used, and whether it passed."""
    found: list[tuple[set[str], bool]] = []
    kernels: set[str] = set()
    forward: set[str] = set()
    for line in log.splitlines():
        if line == "# backward":
            forward = set(kernels)
        elif line == "# forward passed":
            found.append((forward, True))
        elif line.startswith("#"):
            found.append((kernels, line == "# passed"))
            kernels = set()
        else:
            kernels.add(line)
    # Launches with no outcome after them belong to a comparison that crashed or hung.
    return [*found, (kernels, False)]


def failed_kernels(logs: list[str]) -> list[str]:
    """The kernels that best explain the failures in the launch logs of some ops."""
    passed: set[str] = set()
    in_sound_ops: set[str] = set()
    failures = []
    for log in logs:
        outcomes = [(kernels, good) for kernels, good in comparisons(log) if kernels]
        passed.update(*(kernels for kernels, good in outcomes if good))
        failures += [kernels for kernels, good in outcomes if not good]
        if all(good for _, good in outcomes):
            in_sound_ops.update(*(kernels for kernels, _ in outcomes))
    # A kernel that never passed is the likeliest cause. If each one did, the fault depends on the
    # shape, and the likeliest is a kernel that only failing ops use.
    suspects = [kernels - passed or kernels - in_sound_ops or kernels for kernels in failures]
    # Where one failure's suspects are all among another's, they explain both.
    fewest = [kernels for kernels in suspects if not any(other < kernels for other in suspects)]
    return sorted(set().union(*fewest))


def ops(stage: Stage) -> None:
    """Runs `halfstep check` on several ops at once, and finds the kernels behind any failure."""
    bundle = stage.bundle
    names = words_of("CHECK_OPS") or stage.run([bundle.halfstep, "check", "--list"]).stdout.split()
    outcomes: dict[str, Any] = {}
    logs = []

    def check(op: str) -> None:
        log = bundle.logs / f"launches-{op}.log"
        log.touch()
        command = [bundle.halfstep, "check", "--json", "--device", "cuda", "--only", op]
        seconds = math.inf if bundle.simulated else OP_SECONDS
        done = stage.attempt([*command, "--threads", "2"], seconds, HALFSTEP_LAUNCH_LOG=str(log))
        try:
            outcomes[op] = json.loads(done.stdout)["ops"][0]
        except ValueError:
            outcomes[op] = {"op": op, "failures": [done.problem()]}
        logs.append(log.read_text())

    # In exclusive-process mode only one process can open the GPU.
    is_shared = bundle.hardware.get("Compute Mode", "Default") == "Default"
    workers = max(1, min(8, len(os.sched_getaffinity(0)) // 2)) if is_shared else 1
    with ThreadPoolExecutor(workers) as pool:
        jobs = [pool.submit(check, op) for op in names]
    bundle.failed_kernels = failed_kernels(logs)
    stage.figures["ops"] = [outcomes[op] for op in names if op in outcomes]
    stage.figures["unchecked"] = [op for op in names if op not in outcomes]
    failed = [outcome["op"] for outcome in stage.figures["ops"] if outcome["failures"]]
    if failed:
        raise Verdict("failed", f"in {', '.join(failed)}")
    for job in jobs:
        job.result()
    stage.summary = f"{sum(outcome['cases'] for outcome in outcomes.values())} cases"


def run_tests(stage: Stage, flags: list[str]) -> None:
    """Runs some of the library's tests, and keeps each reason that they give for skipping."""
    done = stage.attempt(
        [stage.bundle.library_tests, *flags], HALFSTEP_CUDA="require", HALFSTEP_POOL="strict"
    )
    counts = re.findall(r"(\d+) passed; (\d+) failed", done.stdout)
    failed = re.findall(r"^test (\S+) \.\.\. FAILED", done.stdout, re.MULTILINE)
    skipped = sorted(set(re.findall(r"SKIPPED.*", done.stderr)))
    passed = int(counts[-1][0]) if counts else 0
    stage.figures |= {"passed": passed, "failed": failed, "skipped": skipped}
    if done.status != 0:
        raise Verdict("failed", ", ".join(failed)[:300] or done.problem())
    if passed == 0:
        raise Verdict("failed", f"no test matches {' '.join(flags)}")
    stage.summary = f"{passed} passed"
    stage.warnings += skipped


def library_tests(stage: Stage) -> None:
    run_tests(stage, words_of("TEST_FLAGS"))


def cublas(stage: Stage) -> None:
    run_tests(stage, ["cublas_agrees_with_our_matmul"])
    if stage.figures["skipped"]:
        raise Verdict("skipped", stage.warnings.pop())


def large_tests(stage: Stage) -> None:
    if stage.bundle.simulated or stage.bundle.precision != "bf16":
        raise Verdict("skipped", "they need a real GPU with bf16")
    run_tests(stage, ["--ignored", "--skip", "recorded"])


def replay(stage: Stage) -> None:
    """Holds two small models against the losses that PyTorch recorded."""
    bundle = stage.bundle
    if not (HERE / "check_reference").exists():
        raise Verdict("skipped", "no recorded run was there to pack")
    precisions = {bundle.precision} | (set() if bundle.simulated else {"fp32", "fp16"})
    for precision in sorted(precisions):
        for model in ("gpt2_micro", "llama_micro"):
            script = [sys.executable, str(HERE / "check_reference"), str(HERE / model)]
            done = stage.attempt([*script, precision, "cuda", bundle.halfstep])
            stage.figures[f"{model} {precision}"] = done.stdout.strip() or done.problem()
            if done.status != 0:
                stage.verdict = "failed"
                stage.summary = done.problem()


def nccl(stage: Stage) -> None:
    flags = "--device cuda --layers 1 --width 32 --batch 2 --val-fraction 0 --sample 0 --steps 3"
    for shard in ("--shard=false", "--shard", "--shard-weights"):
        out = tempfile.mkdtemp(dir=stage.bundle.scratch)
        command = [stage.bundle.halfstep, "train", *flags.split(), shard, "--out", out]
        done = stage.attempt(command, HALFSTEP_NCCL="require")
        if done.status != 0:
            is_missing = "does not load" in done.problem()
            raise Verdict("skipped" if is_missing else "failed", done.problem())


def sanitizer(tool: str, stage: Stage) -> None:
    path = f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin"
    program = shutil.which("compute-sanitizer", path=path)
    if stage.bundle.simulated or not program:
        raise Verdict("skipped", "it needs compute-sanitizer and a real GPU")
    command = [program, "--tool", tool, "--target-processes", "all", "--error-exitcode", "1"]
    done = stage.attempt([*command, stage.bundle.halfstep, "check", "--device", "cuda"])
    if "Device not supported" in done.stdout + done.stderr:
        raise Verdict("skipped", "compute-sanitizer does not support this device")
    if done.status != 0:
        raise Verdict("failed", done.problem())
