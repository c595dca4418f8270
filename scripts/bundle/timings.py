"""The stages that measure speed. None of them may launch a kernel that failed its check."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from stage import HERE, REFUSED, Stage, Verdict, words_of

# The start of tiny Shakespeare as GPT-2's tokenizer encodes it.
REAL_IDS = HERE / "shakespeare-gpt2.bin"
# halfstep and the PyTorch script both take these flags.
MODELS = {
    "gpt2": "--model gpt2 --batch 64 --steps 24",
    "tiny": "--model tiny --steps 300",
    "small": "--model small --steps 100",
}
# FP8 is held against BF16 on this model, whose layers are wide enough to gain from it.
WIDE = "--model gpt2 --layers 8 --heads 16 --width 2048 --batch 16 --steps 12"
FP8_RECIPES = ("fp8-tensor", "fp8-delayed", "fp8-row", "fp8-block")
# This stands in for every model on the simulator. It is just large enough for Hopper's matmul.
MICRO = "--model tiny --layers 1 --heads 2 --width 128 --context 120 --batch 1 --steps 3"


def refusing(stage: Stage) -> dict[str, str]:
    return {REFUSED: ",".join(stage.bundle.failed_kernels)}


def flags_of(stage: Stage, model: str) -> list[str]:
    """A model's flags, with its data and its precision."""
    bundle = stage.bundle
    data = REAL_IDS
    if model != "gpt2" or bundle.simulated:
        # The small models have a vocabulary of 65.
        data = bundle.scratch / "characters.bin"
        data.write_bytes(b"".join(bytes([i % 65, 0]) for i in range(1 << 16)))
    flags = MICRO if bundle.simulated else MODELS[model]
    return [*flags.split(), "--data", str(data), "--precision", bundle.precision]


def train(stage: Stage, flags: list[str], **variables: str) -> dict[str, Any]:
    """The figures of a run. A step's time is the median after the first quarter of the steps."""
    with tempfile.TemporaryDirectory(dir=stage.bundle.scratch) as name:
        command = [stage.bundle.halfstep, "train", "--device", "cuda", "--sample", "0"]
        stage.run([*command, "--out", name, *flags], **refusing(stage), **variables)
        summary = json.loads(Path(name, "summary.json").read_text())
        lines = Path(name, "metrics.jsonl").read_text().splitlines()
        weights = hashlib.sha256(Path(name, "model", "model.safetensors").read_bytes())
    steps = [json.loads(line) for line in lines]
    times = [step["step_ms"] for step in steps]
    step_ms = statistics.median(times[max(1, len(times) // 4) :])
    # As in torch_gpt.py, each validation's loss is beside the steps' seconds without the first's.
    curve = [
        (sum(times[1 : step["step"]]) / 1e3, step["val_loss"])
        for step in steps
        if step.get("val_loss") is not None
    ]
    return {
        "step_ms": step_ms,
        "first_step_s": times[0] / 1e3,
        "tokens_per_s": 1e3 * steps[0]["tokens"] / step_ms,
        "peak_mib": summary["peak_bytes"] >> 20,
        "loss": summary["loss"],
        "curve": curve,
        "skipped_steps": summary["skipped_steps"],
        "weights_sha256": weights.hexdigest(),
        "device": summary["hardware"]["device"],
    }


def report_step(stage: Stage, figures: dict[str, Any]) -> None:
    stage.figures |= figures
    stage.summary = f"{figures['step_ms']:.2f} ms a step, {figures['tokens_per_s']:,.0f} tokens/s"


def step(model: str, stage: Stage) -> None:
    report_step(stage, train(stage, [*flags_of(stage, model), "--val-fraction", "0"]))


def pytorch(stage: Stage, script: str, arguments: list[str]) -> dict[str, Any]:
    """The figures that one of the PyTorch scripts prints."""
    missing = Verdict("skipped", "it needs PyTorch on a real GPU")
    if stage.bundle.simulated or not importlib.util.find_spec("torch"):
        raise missing
    done = stage.attempt([sys.executable, str(HERE / script), *arguments])
    if "not compiled with CUDA" in done.stderr:
        raise missing
    if "OutOfMemoryError" in done.stderr:
        raise Verdict("skipped", "PyTorch ran out of GPU memory")
    if done.status != 0:
        raise Verdict("failed", done.problem())
    return dict(json.loads(done.stdout.splitlines()[-1]))


def torch_step(model: str, flags: list[str], stage: Stage) -> None:
    arguments = [*flags_of(stage, model), "--device", "cuda", *flags]
    report_step(stage, pytorch(stage, "torch_gpt.py", arguments))


def torch_attention(stage: Stage) -> None:
    stage.figures |= pytorch(stage, "torch_attention.py", ["cuda", stage.bundle.precision])
    stage.summary = f"{stage.figures['step_ms']:.3f} ms, forward with backward"


def bench(stage: Stage, flags: list[str]) -> None:
    """Runs `halfstep bench`, which goes on to the next row when it is refused a kernel."""
    bundle = stage.bundle
    command = [bundle.halfstep, "bench", "--json", "--device", "cuda"]
    command += ["--precision", bundle.precision, *flags, *words_of("BENCH_FLAGS")]
    done = stage.attempt(command, math.inf, **refusing(stage))
    if not done.stdout.strip():
        raise Verdict("failed", done.problem())
    report = json.loads(done.stdout)
    cancelled = [failure for failure in report["failures"] if REFUSED in failure]
    failed = [failure for failure in report["failures"] if REFUSED not in failure]
    stage.figures |= {"roofline": report["roofline"], "rows": report["rows"]}
    stage.figures |= {"cancelled": cancelled, "failed": failed}
    stage.figures["cublas_version"] = report["software"]["cublas"]
    stage.summary = f"{len(report['rows'])} rows timed"
    if failed:
        raise Verdict("failed", f"{stage.summary}; {failed[0]}")
    if cancelled:
        verdict = "partly cancelled" if report["rows"] else "cancelled"
        raise Verdict(verdict, f"{stage.summary}; {len(cancelled)} use a failed kernel")


def bench_rows(stage: Stage, only: str) -> None:
    bench(stage, ["--only", only, *["--quick"] * stage.bundle.simulated])


def matmuls(stage: Stage) -> None:
    bench_rows(stage, "square,qkv" if stage.bundle.simulated else "matmul")
    if stage.figures["cublas_version"] is None:
        stage.warnings.append("SKIPPED against cuBLAS, which does not load")


def require_fp8(stage: Stage) -> None:
    command = [stage.bundle.halfstep, "bench", "--device", "cuda", "--precision", "fp8-tensor"]
    # No row has this name, so a GPU with FP8 is refused too, but for another reason.
    done = stage.attempt([*command, "--only", "no such row"])
    if "no row has" not in done.stderr:
        raise Verdict("skipped", "it needs the FP8 kernels of a Hopper or Ada GPU")


def fp8_matmuls(stage: Stage) -> None:
    require_fp8(stage)
    shape = "32x32x32" if stage.bundle.simulated else "8192x8192x8192"
    bench(stage, ["--shape", shape, "--precision", "fp8-tensor,fp8-row,fp8-block"])
    forward = [row for row in stage.figures["rows"] if row["shape"] == shape and row["bf16"]]
    rates = stage.figures["tflops"] = {row["precision"]: row["tflops"] for row in forward}
    stage.summary = ", ".join(f"{name} {rate:,.0f} TFLOP/s" for name, rate in rates.items())


def fp8_steps(stage: Stage) -> None:
    """Times a step of a wide model in BF16 and in each FP8 recipe."""
    require_fp8(stage)
    flags = [*flags_of(stage, "gpt2"), "--val-fraction", "0"]
    flags += ("--width 32 --context 16 --steps 2" if stage.bundle.simulated else WIDE).split()
    runs = stage.figures["runs"] = {"bf16": train(stage, flags)}
    gains = stage.figures["speed_up"] = {}
    for recipe in FP8_RECIPES:
        runs[recipe] = train(stage, [*flags, "--precision", recipe])
        gains[recipe] = runs[recipe]["tokens_per_s"] / runs["bf16"]["tokens_per_s"]
    stage.summary = ", ".join(f"{recipe} {gain:.2f} times BF16" for recipe, gain in gains.items())


def memory_bound(stage: Stage) -> None:
    others = "" if stage.bundle.simulated else ",rms_norm,gelu,silu,cross_entropy,adamw,fused_mlp"
    bench_rows(stage, f"layer_norm,embedding{others}")


def decoding(stage: Stage) -> None:
    bench_rows(stage, "decode")


def attention(stage: Stage) -> None:
    # torch_attention.py has the same shape.
    shape = "1x2x32x64" if stage.bundle.simulated else "64x12x1024x64"
    try:
        bench(stage, ["--only", "attention", "--shape", shape])
    finally:
        # The comparison stands even if the FP32 rows were cancelled.
        rows = stage.figures.get("rows", [])
        passes = [row["seconds"] for row in rows if row["precision"] == stage.bundle.precision]
        if len(passes) == 2:
            stage.figures["step_ms"] = 1e3 * sum(passes)
            stage.summary = f"{1e3 * sum(passes):.3f} ms, forward with backward"


def resnet_ms(seconds: dict[str, float]) -> float:
    """The time of ResNet-50's convolutions. A row's name ends in the number of its layers."""
    return 1e3 * sum(time * int(name.split("*")[1]) for name, time in seconds.items())


def convolutions(stage: Stage) -> None:
    """Times the three products of each of ResNet-50's convolutions."""
    bench_rows(stage, "conv2d")
    rows = [row for row in stage.figures["rows"] if row["precision"] == stage.bundle.precision]
    seconds = {f"{row['kernel']} {row['shape']}": row["seconds"] for row in rows}
    stage.bundle.convolutions = seconds
    stage.figures["step_ms"] = resnet_ms(seconds)
    stage.summary = f"{stage.figures['step_ms']:.2f} ms for all layers, forward with backward"


def torch_convolutions(stage: Stage) -> None:
    """Times the same products in cuDNN, and gives halfstep's speed in each as a share of cuDNN's."""
    ours = stage.bundle.convolutions
    if not ours:
        raise Verdict("skipped", "it needs the rows of the stage conv")
    theirs = pytorch(stage, "torch_conv.py", ["cuda", stage.bundle.precision, *ours])
    shares = {name: theirs["seconds"][name] / time for name, time in ours.items()}
    stage.figures |= theirs | {"step_ms": resnet_ms(theirs["seconds"]), "shares": shares}
    overall = stage.figures["step_ms"] / resnet_ms(ours)
    worst = min(shares, key=shares.__getitem__)
    stage.summary = f"{stage.figures['step_ms']:.2f} ms; halfstep has {overall:.0%} of that speed"
    stage.summary += f", and {shares[worst]:.0%} in {worst}"


def profile(stage: Stage) -> None:
    """Times each kernel of a GPT-2 step. The trace goes with the logs."""
    command = [stage.bundle.halfstep, "profile", "--json", "--device", "cuda"]
    command += [*flags_of(stage, "gpt2"), "--out", str(stage.bundle.logs / "profile")]
    report = json.loads(stage.run(command, **refusing(stage)).stdout)
    stage.figures["steps"] = report["steps"]
    stage.figures |= {key: report["profile"][key] for key in ("kernels", "phases", "memory")}
    longest = report["profile"]["kernels"][:5]
    times = [f"{row['name']} {1e3 * row['seconds'] / report['steps']:.1f} ms" for row in longest]
    stage.summary = ", ".join(times)


def tune(stage: Stage) -> None:
    """Shows that the tuner changes no bit of a GPT-2 run, and measures its gain and its cost."""
    flags = [*flags_of(stage, "gpt2"), "--val-fraction", "0"]
    flags += [] if stage.bundle.simulated else ["--steps", "12"]
    cache = stage.bundle.scratch / "tune-cache"
    settings = {"off": "off", "default": "", "cached": ""}
    settings |= {f"random:{seed}": f"random:{seed}" for seed in (1, 2, 3)}
    runs = stage.figures["runs"] = {}
    for name, setting in settings.items():
        runs[name] = train(stage, flags, HALFSTEP_TUNE=setting, XDG_CACHE_HOME=str(cache))
    bits = {name: (run["weights_sha256"], run["loss"]) for name, run in runs.items()}
    different = [name for name in runs if bits[name] != bits["off"]]
    gain = runs["off"]["step_ms"] / runs["cached"]["step_ms"]
    cost = runs["default"]["first_step_s"] - runs["cached"]["first_step_s"]
    stage.figures |= {"same_bits": not different, "speed_up": gain, "tuning_s": cost}
    if different:
        raise Verdict("failed", f"HALFSTEP_TUNE=off gives other bits than {', '.join(different)}")
    stage.summary = f"the same bits in {len(runs)} runs; {gain:.3f} times as fast, for {cost:.1f} s"
