"""Tests a packed bundle on a simulated H100. scripts/check-bundle runs this with its folder."""

import importlib
import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import unittest
from pathlib import Path
from types import SimpleNamespace
from typing import Any

BUNDLE = Path(sys.argv.pop(1))
sys.path.insert(0, str(BUNDLE))
NEED_HARDWARE = ("torch", "memcheck", "racecheck", "large-tests")
# This stands in for the command. It ignores signals, and so does its child in another session.
STUBBORN = """#!/bin/sh
trap '' TERM INT HUP
setsid sleep 100 &
echo $$ $! >"$PIDS.new" && mv "$PIDS.new" "$PIDS"
wait
"""


class Bundle(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.scratch)
        self.out = self.scratch / "out"

    def start(self, bundle: Path, *stages: str, **variables: str) -> subprocess.Popen[str]:
        environment = os.environ | {"HALFSTEP_SIM_GPU": "h100"} | variables
        command = [str(bundle / "run"), str(self.out), *stages]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    def finish(self, process: subprocess.Popen[str], status: int) -> dict[str, Any]:
        """The results by stage, after checks of what every run must leave and print."""
        output = process.communicate()[0]
        self.assertEqual(process.returncode, status, output)
        self.assertEqual(sorted(os.listdir(self.out)), ["logs.tar.gz", "results.json"])
        with tarfile.open(self.out / "logs.tar.gz") as logs:
            self.assertIn("logs/doctor.log", logs.getnames())
        self.results = json.loads((self.out / "results.json").read_text())
        stages = {stage["name"]: stage for stage in self.results["stages"]}
        print(output.split("\n\n")[-1], flush=True)
        last = [line for line in output.split("\n\n")[-1].splitlines() if line[0] != " "]
        self.assertEqual([line.split()[0] for line in last], list(stages))
        return stages

    def test_each_stage_runs_or_says_that_it_was_skipped(self) -> None:
        run = self.start(BUNDLE, CHECK_OPS="embedding", TEST_FLAGS="only_ignored_targets")
        stages = self.finish(run, 0)
        unpacked = () if (BUNDLE / "check_reference").exists() else ("replay", "shakespeare")
        for name, stage in stages.items():
            skips = any(word in name for word in NEED_HARDWARE + unpacked)
            self.assertEqual(stage["verdict"], "skipped" if skips else "ok", stage)
            self.assertEqual(stage["warnings"], [], name)
        self.assertIn("H100 (simulated)", self.results["hardware"]["gpu"])
        self.assertIn("hopper kernels", stages["gpt2"]["figures"]["device"])
        self.assertTrue(stages["tune"]["figures"]["same_bits"])
        self.assertEqual({target["measured"] for target in self.results["targets"]}, {None})
        rows = stages["bench-matmul"]["figures"]["rows"]
        self.assertTrue(all(row["cublas"] > 0 for row in rows))
        self.assertEqual(len(stages["fp8-matmul"]["figures"]["tflops"]), 3)
        self.assertEqual(len(stages["fp8-step"]["figures"]["speed_up"]), 4)
        self.assertEqual(len(stages["conv"]["figures"]["rows"]), 6)
        self.assertIn("needs PyTorch", stages["conv-torch"]["summary"])
        for name in () if unpacked else ("shakespeare", "shakespeare-fast"):
            figures = stages[name]["figures"]
            self.assertEqual(len(figures["curve"]), 2)
            self.assertEqual(figures["best_val_loss"], min(loss for _, loss in figures["curve"]))
            self.assertIsNone(figures["seconds_to_loss"])

    def test_the_time_to_a_loss_ends_at_the_first_validation_that_reaches_it(self) -> None:
        stage = SimpleNamespace(figures={})
        curve = [(1.0, 1.7), (2.0, 1.49), (3.0, 1.46), (4.0, 1.6)]
        run = {"step_ms": 10.0, "tokens_per_s": 1000.0, "curve": curve}
        self.assertEqual(importlib.import_module("shakespeare").report(stage, run), 2.0)
        self.assertEqual(stage.figures["best_val_loss"], 1.46)

    def test_each_target_gets_its_own_figure(self) -> None:
        shapes = {"4096x4096x4096 square": 0.5, "8192x8192x8192 square": 1.01}
        shapes |= {"65536x768x768 mix": 0.99, "768x65536x768 mix dw": 0.94}
        rows = [{"shape": x, "precision": "bf16", "cublas": share} for x, share in shapes.items()]
        figures: dict[str, Any] = {
            "gpt2": {"tokens_per_s": 524_288, "step_ms": 125},
            "gpt2-torch-compile": {"step_ms": 125},
            "bench-matmul": {"rows": [*rows, rows[2] | {"precision": "fp32", "cublas": 0.1}]},
            "attention": {"step_ms": 1},
            "attention-torch": {"step_ms": 1.5},
            "tiny": {"step_ms": 0.5},
            "fp8-matmul": {"tflops": {"fp8-tensor": 1350, "fp8-block": 1200}},
            "fp8-step": {"speed_up": {"fp8-tensor": 1.1, "fp8-block": 1.2}},
            "conv": {"step_ms": 10},
            "conv-torch": {"step_ms": 7.5},
        }
        stages = [SimpleNamespace(name=name, figures=x) for name, x in figures.items()]
        card = SimpleNamespace(hardware={"gpu": "NVIDIA H100 80GB HBM3"}, simulated=False)
        targets = importlib.import_module("results").targets(card, stages)
        measured = [524_288, 1, 1.01, 0.94, 1.5, None, 1350, 1.2, 0.75]
        self.assertEqual([x["measured"] for x in targets], measured)
        met = [True, False, True, False, True, None, True, False, True]
        self.assertEqual([x["met"] for x in targets], met)

    def test_a_failure_is_blamed_on_the_kernels_that_explain_it(self) -> None:
        blame = importlib.import_module("checks").failed_kernels
        sound = "copy\nsum\n# passed\n"
        in_backward = "copy\nnorm\n# backward\nsum\nnorm_grad\n# forward passed\n# failed\n"
        self.assertEqual(blame([sound, in_backward]), ["norm_grad"])
        self.assertEqual(blame([sound, in_backward, "norm_grad\nadd\n# failed\n"]), ["norm_grad"])
        at_one_shape = "copy\nmatmul\n# passed\ncopy\nmatmul\n# failed\n"
        self.assertEqual(blame([sound, at_one_shape]), ["matmul"])
        self.assertEqual(blame([sound, "copy\nhangs\n"]), ["hangs"])
        self.assertEqual(blame([sound]), [])

    def test_a_wrong_kernel_cancels_only_the_timings_that_use_it(self) -> None:
        names = ("check", "gpt2", "attention", "bench-memory")
        run = self.start(BUNDLE, *names, CHECK_OPS="norm sum", HALFSTEP_SIM_WRONG="norm_grad")
        stages = self.finish(run, 1)
        verdicts = [stages[name]["verdict"] for name in names]
        self.assertEqual(verdicts, ["failed", "cancelled", "ok", "partly cancelled"])
        self.assertTrue(any("norm_grad" in name for name in self.results["failed_kernels"]))
        timed = {row["kernel"] for row in stages["bench-memory"]["figures"]["rows"]}
        self.assertLessEqual({"layer_norm", "embedding_grad"}, timed)
        rows = stages["bench-memory"]["figures"]["rows"]
        self.assertNotIn(("layer_norm_grad", "fp32"), [(x["kernel"], x["precision"]) for x in rows])

    def start_stubborn(self, seconds: int) -> tuple[subprocess.Popen[str], list[str]]:
        bundle = self.scratch / "stubborn"
        shutil.copytree(BUNDLE, bundle, ignore=shutil.ignore_patterns("*.xz"))
        (bundle / "halfstep.xz").write_bytes(lzma.compress(STUBBORN.encode()))
        pids = self.scratch / "pids"
        run = self.start(bundle, "check", TIME_LIMIT=str(seconds), PIDS=str(pids))
        while not pids.exists() and run.poll() is None:
            time.sleep(0.05)
        return run, pids.read_text().split()

    def assert_killed(self, pids: list[str]) -> None:
        for pid in pids:
            stat = Path("/proc", pid, "stat")
            # An orphan stays a zombie where nothing reaps it.
            self.assertTrue(not stat.exists() or stat.read_text().split()[2] == "Z", pid)

    def test_a_stage_past_its_limit_is_killed_with_its_children(self) -> None:
        run, pids = self.start_stubborn(3)
        stages = self.finish(run, 0)
        self.assertEqual([x["verdict"] for x in stages.values()], ["out of time", "skipped"])
        self.assert_killed(pids)

    def test_an_interrupted_run_leaves_both_files(self) -> None:
        run, pids = self.start_stubborn(60)
        run.terminate()
        stages = self.finish(run, 128 + signal.SIGTERM)
        self.assertEqual([x["verdict"] for x in stages.values()], ["interrupted", "skipped"])
        self.assert_killed(pids)


if __name__ == "__main__":
    unittest.main(verbosity=2)
