"""The two files that a run leaves, the targets that it is held to, and the verdicts it prints."""

from __future__ import annotations

import contextlib
import io
import json
import tarfile
from pathlib import Path
from typing import Any

from stage import HERE, Bundle, Stage

FILES = ("results.json", "logs.tar.gz")


def targets(bundle: Bundle, stages: list[Stage]) -> list[dict[str, Any]]:
    """Each target for an H100, beside what was measured. Other GPUs neither meet nor miss one."""
    # The simulator's times measure none of them.
    figures = {stage.name: stage.figures for stage in stages if not bundle.simulated}

    def speed_up(ours: str, theirs: str) -> float | None:
        our_ms, their_ms = (figures.get(name, {}).get("step_ms") for name in (ours, theirs))
        return their_ms / our_ms if our_ms and their_ms else None

    def best_recipe(stage: str, figure: str) -> float | None:
        return max(figures.get(stage, {}).get(figure, {}).values(), default=None)

    matmuls = figures.get("bench-matmul", {})
    rows = [row for row in matmuls.get("rows", []) if row["precision"] == "bf16" and row["cublas"]]
    square = [row["cublas"] for row in rows if row["shape"] == "8192x8192x8192 square"]
    layers = [row["cublas"] for row in rows if "square" not in row["shape"]]
    # The worst of GPT-2's shapes is known only if all of them were timed.
    lost = matmuls.get("cancelled", []) + matmuls.get("failed", [])
    if any(" in bf16:" in row and "square" not in row for row in lost):
        layers = []
    table = [
        ("GPT-2 at batch 64, tokens/s", 515_000, figures.get("gpt2", {}).get("tokens_per_s")),
        ("GPT-2 at batch 64, times torch.compile", 1.15, speed_up("gpt2", "gpt2-torch-compile")),
        ("Matmul at 8192^3, times cuBLAS", 1.0, min(square, default=None)),
        ("Matmul at GPT-2's worst shape, times cuBLAS", 0.95, min(layers, default=None)),
        ("Attention, times PyTorch's", 1.3, speed_up("attention", "attention-torch")),
        ("A tiny step, times torch.compile", 5.0, speed_up("tiny", "tiny-torch-compile")),
        ("FP8 at 8192^3, best recipe, TFLOP/s", 1300, best_recipe("fp8-matmul", "tflops")),
        ("FP8 at width 2048, best recipe, times BF16", 1.3, best_recipe("fp8-step", "speed_up")),
        ("ResNet-50's convolutions, times cuDNN", 0.7, speed_up("conv", "conv-torch")),
    ]
    applies = "H100" in bundle.hardware.get("gpu", "")
    return [
        {
            "name": name,
            "target": target,
            "measured": measured,
            "met": measured >= target if applies and measured is not None else None,
        }
        for name, target, measured in table
    ]


def save(out: Path, bundle: Bundle, stages: list[Stage]) -> None:
    """Writes both files in place, so that `out` never holds a third."""
    report = {
        "commit": (HERE / "commit").read_text().strip(),
        "hardware": bundle.hardware,
        "simulated": bundle.simulated,
        "precision": bundle.precision,
        "failed_kernels": bundle.failed_kernels,
        "targets": targets(bundle, stages),
        "stages": [
            {
                "name": stage.name,
                "verdict": stage.verdict,
                "summary": stage.summary,
                "warnings": stage.warnings,
                "seconds": round(stage.seconds, 1),
                "figures": stage.figures,
            }
            for stage in stages
        ],
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
        archive.add(bundle.logs, "logs")
    (out / FILES[0]).write_text(json.dumps(report, indent=1) + "\n")
    (out / FILES[1]).write_bytes(packed.getvalue())


def show(line: str) -> None:
    # The run goes on if its terminal or pipe has closed.
    with contextlib.suppress(OSError):
        print(line.encode("ascii", "replace").decode(), flush=True)


def show_verdicts(out: Path, bundle: Bundle, stages: list[Stage]) -> None:
    show(f"\nSend back {out / FILES[0]} and {out / FILES[1]}\n")
    if bundle.simulated:
        show("The times below are the simulator's, at small sizes. They say nothing about a GPU.\n")
    show(f"{'On an H100':<44} {'target':>10} {'measured':>10}")
    for row in targets(bundle, stages):
        digits = 0 if row["target"] > 100 else 2
        measured = "-" if row["measured"] is None else f"{row['measured']:,.{digits}f}"
        verdict = {True: "  met", False: "  MISSED", None: ""}[row["met"]]
        show(f"{row['name']:<44} {row['target']:>10,.{digits}f} {measured:>10}{verdict}")
    if bundle.failed_kernels:
        show(f"\nKernels that were kept out of the timings: {', '.join(bundle.failed_kernels)}")
    show("")
    for stage in stages:
        verdict = stage.verdict if stage.verdict == "ok" else stage.verdict.upper()
        show(f"{stage.name:<20} {verdict:<17} {stage.summary}".rstrip())
        for warning in stage.warnings[:3]:
            show(f"{'':<39}{warning[:200]}")
