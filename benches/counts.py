"""What the simulator counts of a training step, kernel by kernel.

    python3 benches/counts.py [PROFILE FLAGS...]

By default the model is one layer of GPT-2's width. `moved` is the bytes in the sectors that each
block touches, over the bytes of the op's inputs and outputs. `used` is the share of the requested
sectors' bytes that lanes asked for, and `wide` the share of those in 16-byte accesses.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

MODEL = "--layers 1 --heads 12 --width 768 --context 1024 --batch 1"
# A profile of one step warms up with two, which launch the same kernels and a few more.
STEPS = 3


def op_of(kernel: str) -> str:
    """The name under which a profile lists a kernel."""
    if kernel.startswith("attention"):
        return "attention" if "forward" in kernel else "attention_grad"
    name = re.sub(r"^map_|_(rows|columns|t?f32|b?f16|i64|4|8)(_.*)?$", "", kernel)
    return {"normalise": "layer_norm"}.get(name, name)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data, log = Path(folder, "data.bin"), Path(folder, "counts")
        data.write_bytes(b"".join((i * 7 % 4099).to_bytes(2, "little") for i in range(1 << 14)))
        script = Path(__file__).resolve().parent.parent / "scripts" / "with-sim"
        flags = [*MODEL.split(), *sys.argv[1:], "--data", str(data), "--out", folder]
        output = subprocess.check_output(
            [str(script), "profile", "--json", "--steps", "1", "--device", "cuda", *flags],
            env=os.environ | {"HALFSTEP_SIM_COUNTS": str(log), "HALFSTEP_POOL": "cached"},
        )
        lines = [json.loads(line) for line in log.read_text().splitlines()]
    ran = [line for line in lines if "call" not in line and not line["kernel"].startswith("peak")]
    ends = [i for i, line in enumerate(ran) if line["kernel"] == "adamw"]
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for line in ran[ends[-1 - len(ends) // STEPS] + 1 :]:
        counts[op_of(line["kernel"])].update({k: n for k, n in line.items() if isinstance(n, int)})

    print("op                   MB  moved  used  wide  shared requests  bank conflicts")
    for row in sorted(json.loads(output)["profile"]["kernels"], key=lambda row: -row["bytes"]):
        of = counts[row["name"]]
        print(
            f"{row['name']:<18} {row['bytes'] / 1e6:>6.1f} {of['bytes_moved'] / row['bytes']:>6.2f}"
            f" {of['bytes_asked'] / (32 * of['sectors']):>5.0%}"
            f" {of['bytes_wide'] / of['bytes_asked']:>5.0%}"
            f" {of['shared_requests']:>16} {of['bank_conflicts']:>15}"
        )


if __name__ == "__main__":
    main()
