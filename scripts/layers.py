#!/usr/bin/env python3
"""Holds the table of layers in docs/architecture.md against the imports of src/."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The exceptions that the page states: a file's folder, and what it may name from below.
ALLOWED = {("tensor", "autograd")}


def files(module: str) -> list[Path]:
    base = ROOT / "src" / module
    return [x for x in [base.with_suffix(".rs"), *base.rglob("*")] if x.is_file()]


def code(path: Path) -> list[str]:
    """Without blank lines, comments and the tests at its end."""
    lines = map(str.strip, path.read_text().split("\n#[cfg(test)]")[0].splitlines())
    return [line for line in lines if line and not line.startswith("//")]


def named(text: str) -> Iterator[str]:
    """The first name after each `crate::`, and each one in a list there."""
    for one, several in re.findall(r"\bcrate::(?:(\w+)|\{(.*?)\};)", text):
        yield from [one] if one else re.findall(r"(?:^|,)\s*(\w+)", several)


def main() -> int:
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.split("\n## Layers\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    depth = {module: i for i, row in enumerate(rows) for module in re.findall(r"`(\S+?)`", row)}
    exports = re.findall(r"pub use (\w+)::(.*?);", (ROOT / "src/lib.rs").read_text(), re.DOTALL)
    home = {
        name: module for module, names in exports for name in re.findall(r"\b(\w+)\b(?!::)", names)
    }
    present = {path.stem for path in (ROOT / "src").iterdir()} - {"lib", "bin"}
    faults = [f"{module} is in no layer" for module in sorted(present - depth.keys())]
    for module in sorted(present & depth.keys()):
        for path in files(module):
            for used in {
                name if name in depth else home.get(name, name)
                for name in named(" ".join(code(path)))
            }:
                if depth.get(used, 0) > depth[module] and (module, used) not in ALLOWED:
                    faults.append(
                        f"{path.relative_to(ROOT)} uses {used}, which is in a later layer"
                    )
    print(*faults, sep="\n", end="\n" if faults else "", file=sys.stderr)
    return bool(faults)


sys.exit(main())
