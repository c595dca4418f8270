"""Counts the work of one warm training step on a simulated GPU.

    python3 benches/counts.py --gpu h100 [--json] -- [TRAIN FLAGS...]
    python3 benches/counts.py [TRAIN FLAGS...]

With --gpu it lists the step's CUDA launches at that card's true size, and runs none of them.

Without --gpu it runs the step, by default on one layer of GPT-2's width, and shows how well each op
uses memory. `moved` is the bytes in the sectors that each block touches, over the bytes of the op's
inputs and outputs. `used` is the share of the requested sectors' bytes that lanes asked for, and
`wide` the share of those in 16-byte accesses.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

WITH_SIM = Path(__file__).resolve().parent.parent / "scripts" / "with-sim"
ONE_LAYER = "--layers 1 --heads 12 --width 768 --context 1024 --batch 1"


def profile(halfstep: str, flags: list[str], **variables: str) -> str:
    """The output of `halfstep profile` with the built-in variants. A failure ends this script."""
    command = [halfstep, "profile", "--device", "cuda", *flags]
    variables |= {"HALFSTEP_TUNE": "off", "HALFSTEP_POOL": "cached"}
    done = subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(done.returncode)
    return done.stdout


def list_launches(halfstep: str, gpu: str, flags: list[str]) -> None:
    flags = ["--dry-run", *flags]
    output = profile(halfstep, flags, HALFSTEP_SIM_GPU=gpu, HALFSTEP_SIM_MULTIPROCESSORS="true")
    if "(simulated)" not in output:
        sys.exit("error: --gpu needs the simulator's folder first on LD_LIBRARY_PATH")
    print(output, end="")


def show_traffic(halfstep: str, flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.bin")
        data.write_bytes(b"".join((i * 7 % 4099).to_bytes(2, "little") for i in range(1 << 14)))
        own = [] if any(flag.startswith("--data") for flag in flags) else ["--data", str(data)]
        flags = [*ONE_LAYER.split(), *own, *flags, "--json", "--out", folder]
        listed = json.loads(profile(halfstep, ["--dry-run", *flags]))["kernels"]
        log = Path(folder, "counts")
        profile(halfstep, [*flags, "--steps", "1"], HALFSTEP_SIM_COUNTS=str(log))
        lines = [json.loads(line) for line in log.read_text().splitlines()]
    last_step = [line for line in lines if "call" not in line][-len(listed) :]
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for launch, line in zip(listed, last_step):
        if launch["name"] != line["kernel"]:
            sys.exit(f"error: the dry run lists {launch['name']} where {line['kernel']} ran")
        counts[launch["op"]].update({key: n for key, n in line.items() if isinstance(n, int)})
        counts[launch["op"]]["bytes"] += launch["bytes"]

    print("op                   MB  moved  used  wide  shared requests  bank conflicts")
    for op, of in sorted(counts.items(), key=lambda row: -row[1]["bytes"]):
        print(
            f"{op:<18} {of['bytes'] / 1e6:>6.1f} {of['bytes_moved'] / of['bytes']:>6.2f}"
            f" {of['bytes_asked'] / (32 * of['sectors']):>5.0%}"
            f" {of['bytes_wide'] / of['bytes_asked']:>5.0%}"
            f" {of['shared_requests']:>16} {of['bank_conflicts']:>15}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--gpu", choices=["t4", "a100", "rtx4090", "h100", "rtx5090"])
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    parser.add_argument(
        "--halfstep",
        default=str(WITH_SIM),
        help="a built command to use, with the simulator on LD_LIBRARY_PATH (default: build both)",
    )
    args, rest = parser.parse_known_args()
    flags = [word for word in rest if word != "--"]
    if args.gpu:
        list_launches(args.halfstep, args.gpu, flags + ["--json"] * args.json)
    elif args.json:
        parser.error("--json needs --gpu")
    else:
        show_traffic(args.halfstep, flags)


if __name__ == "__main__":
    main()
