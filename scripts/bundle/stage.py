"""What the stages of a bundle share, and how a stage runs a command within its time."""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
REFUSED = "HALFSTEP_REFUSED_KERNELS"
# A log keeps this many characters from the end of each command's output.
MOST_LOGGED = 1 << 20


class Verdict(Exception):
    """Ends a stage early. Its arguments are the verdict and the reason."""


class Finished(NamedTuple):
    # None if the command was killed for taking too long.
    status: int | None
    stdout: str
    stderr: str

    def problem(self) -> str:
        """The line of the output that best says why the command failed."""
        if self.status is None:
            return "it was killed at its time limit"
        lines = (self.stdout + self.stderr).strip().splitlines()
        errors = [line for line in lines if line.startswith("error:")]
        return (errors or lines or [f"it ended with status {self.status}"])[-1][:300]


class Bundle:
    """The state of one run."""

    def __init__(self, scratch: Path, seconds: float) -> None:
        self.scratch = scratch
        self.logs = scratch / "logs"
        self.logs.mkdir()
        self.halfstep = str(scratch / "halfstep")
        self.library_tests = str(scratch / "library-tests")
        self.deadline = time.monotonic() + seconds
        self.signal = 0
        # The stage `doctor` fills these in.
        self.hardware: dict[str, Any] = {}
        self.has_gpu = True
        self.simulated = False
        self.precision = "bf16"
        # The stage `check` names these, and no timing may launch them.
        self.failed_kernels: list[str] = []
        # The stage `conv` leaves the seconds of its rows here, for PyTorch to time the same rows.
        self.convolutions: dict[str, float] = {}
        # Each of halfstep's runs on Shakespeare that reaches the loss leaves its seconds here.
        self.seconds_to_loss: dict[str, float] = {}

        # PyTorch's wheels bring a cuBLAS and an NCCL.
        found = [file for root in sys.path for file in Path(root).glob("nvidia/*/lib/lib*.so*")]
        wheels = {str(x.parent) for x in found if x.name.startswith(("libcublas.", "libnccl."))}
        folders = [os.environ.get("LD_LIBRARY_PATH", ""), *sorted(wheels)]
        self.environment = os.environ | {
            "LD_LIBRARY_PATH": ":".join(filter(None, folders)),
            # The tuner starts with no cache, and leaves none behind.
            "XDG_CACHE_HOME": str(scratch / "cache"),
            "HALFSTEP_POOL": "cached",
            "PYTHONUNBUFFERED": "1",
        }

    def catch_signals(self) -> None:
        """Makes a signal end the running command, after which the results are still written."""

        def note(number: int, _frame: object) -> None:
            self.signal = number

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, note)


def family(pid: int) -> list[int]:
    """A process and its descendants, including those that have left its process group."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    members = [pid]
    for member in members:
        members += [child for child, parent in parents.items() if parent == member]
    return members


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kills what is left of a command, which leads a process group of its own."""
    members = family(process.pid) if process.poll() is None else []
    # A negative number stands for the group.
    for member in [-process.pid, *members]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(member, signal.SIGKILL)
    # A process that is stuck in the driver may never end.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)


class Stage:
    """One stage's verdict and figures, and the commands that it runs."""

    def __init__(self, name: str, bundle: Bundle) -> None:
        self.name = name
        self.bundle = bundle
        self.verdict = "unfinished"
        self.summary = "the run ended before this stage did"
        self.figures: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.seconds = 0.0
        self.deadline = 0.0

    def log(self, text: str) -> None:
        with (self.bundle.logs / f"{self.name}.log").open("a", encoding="utf-8") as file:
            file.write(text)

    def attempt(self, command: list[str], seconds: float = math.inf, **variables: str) -> Finished:
        """Runs a command for at most `seconds`. The stage ends if its own time runs out first."""
        self.require_time()
        end = min(self.deadline, time.monotonic() + seconds)
        environment = self.bundle.environment | variables
        # An empty value takes a variable away.
        environment = {name: x for name, x in environment.items() if variables.get(name) != ""}
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=environment,
                cwd=self.bundle.scratch,
                start_new_session=True,
            )
            while process.poll() is None and time.monotonic() < end and not self.bundle.signal:
                time.sleep(0.02)
            status = process.poll()
            kill(process)
            stdout.seek(0)
            stderr.seek(0)
            done = Finished(status, *(x.read().decode(errors="replace") for x in (stdout, stderr)))
        line = shlex.join([*(f"{name}={x}" for name, x in variables.items() if x), *command])
        output = done.stderr[-MOST_LOGGED:] + done.stdout[-MOST_LOGGED:]
        self.log(f"$ {line}\n{output}[{'killed' if status is None else f'status {status}'}]\n\n")
        for line in done.stderr.splitlines():
            if line.startswith("warning:") and line not in self.warnings:
                self.warnings.append(line)
        if status is None:
            self.require_time()
        return done

    def run(self, command: list[str], **variables: str) -> Finished:
        """As `attempt`, but the stage also ends if the command fails."""
        done = self.attempt(command, math.inf, **variables)
        if done.status != 0:
            raise Verdict("cancelled" if REFUSED in done.problem() else "failed", done.problem())
        return done

    def require_time(self) -> None:
        if self.bundle.signal:
            raise Verdict("interrupted", f"by {signal.Signals(self.bundle.signal).name}")
        if time.monotonic() >= self.deadline:
            raise Verdict("out of time", "it was killed at its time limit")


def words_of(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))
