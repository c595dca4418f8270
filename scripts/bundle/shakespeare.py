"""The stages that measure the time to a validation loss with `small` on tiny Shakespeare."""

from __future__ import annotations

from typing import Any

import timings
from stage import HERE, Stage, Verdict, words_of

LOSS = 1.49
# halfstep and the PyTorch script both take these flags.
SHARED_FLAGS = "--model small --batch 64 --dropout 0.2 --eval-every 100"
NANOGPT_FLAGS = "--steps 5000"
FAST_FLAGS = "--arch qwen3 --optimizer muon --lr 5e-3 --steps 600"
# These make halfstep warm up as the PyTorch script does, and read all held-out tokens each time.
OWN_FLAGS = "--warmup 100 --keep-best --val-tokens all"
SIMULATED_FLAGS = f"{timings.MICRO} --context 16 --steps 2 --val-fraction 0.00002 --eval-every 1"


def arguments(stage: Stage, flags: str) -> list[str]:
    text = HERE / "tinyshakespeare.txt"
    if not text.exists():
        raise Verdict("skipped", "the text was not there to pack")
    words = f"{SHARED_FLAGS} {flags} --precision {stage.bundle.precision}".split()
    return [*words, "--data", str(text)]


def report(stage: Stage, figures: dict[str, Any]) -> float | None:
    """Records a run, and returns its seconds until the first validation that reached the loss."""
    timings.report_step(stage, figures)
    best = min(loss for _, loss in figures["curve"])
    seconds = next((seconds for seconds, loss in figures["curve"] if loss <= LOSS), None)
    stage.figures |= {"best_val_loss": best, "seconds_to_loss": seconds}
    stage.summary += f", best val_loss {best:.3f}, "
    stage.summary += f"never {LOSS}" if seconds is None else f"{LOSS} after {seconds:.1f} s"
    return seconds


def in_halfstep(flags: str, stage: Stage) -> None:
    words = arguments(stage, f"{flags} {OWN_FLAGS}")
    words += SIMULATED_FLAGS.split() if stage.bundle.simulated else []
    if seconds := report(stage, timings.train(stage, [*words, *words_of("TRAIN_FLAGS")])):
        stage.bundle.seconds_to_loss[stage.name] = seconds


def in_pytorch(stage: Stage) -> None:
    words = [*arguments(stage, NANOGPT_FLAGS), "--device", "cuda", "--compile"]
    if seconds := report(stage, timings.pytorch(stage, "torch_gpt.py", words)):
        sooner = {name: seconds / ours for name, ours in stage.bundle.seconds_to_loss.items()}
        stage.figures["sooner"] = sooner
        stage.summary += "".join(f"; {name} is {x:.2f} times sooner" for name, x in sooner.items())
