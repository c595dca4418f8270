#!/usr/bin/env python3
"""Checks the imports of src/ against the layers in docs/architecture.md, and for circles.

A file may use what the `mod.rs` of a folder around it defines, as the parts of `tensor/` use `Tensor`.
Any other chain of imports that leads back to its first file is a circle.
"""

import functools
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "src"
ROOTS = ("lib.rs", "main.rs", "mod.rs")
# The exception that the page states: a tensor points to its node in the graph.
ALLOWED = {(SOURCE / "tensor/mod.rs", SOURCE / "autograd/mod.rs")}

Names = tuple[str, ...]


@functools.cache
def code(file: Path) -> str:
    """Returns a file's text without its comments, its strings and the tests at its end."""
    text = file.read_text().split("\n#[cfg(test)]")[0]
    return re.sub(r'//[^\n]*|\'\\?.\'|"(?:\\.|[^"\\])*"', "", text, flags=re.DOTALL)


def expand(tree: str) -> Iterator[Names]:
    """Turns `a::{b, c::d}` into the paths `a::b` and `a::c::d`."""
    while inner := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(inner[1] + item.strip() for item in inner[2].split(",") if item.strip())
        tree = tree[: inner.start()] + paths + tree[inner.end() :]
    return (tuple(path.split()[0].removesuffix("::self").split("::")) for path in tree.split(","))


@functools.cache
def imports(file: Path) -> list[Names]:
    return [path for tree in re.findall(r"\buse ([^;]+);", code(file)) for path in expand(tree)]


def child(file: Path, name: str) -> Path | None:
    options = [file.parent / f"{name}.rs", file.parent / name / "mod.rs"]
    return next((x for x in options if file.name in ROOTS and x.exists()), None)


def parent(file: Path) -> Path:
    folder = file.parent.parent if file.name == "mod.rs" else file.parent
    return next(folder / name for name in ROOTS if (folder / name).exists())


def resolve(file: Path, path: Names) -> Path:
    """Finds the file that defines what `path` names in `file`, through any re-exports."""
    if path[0] not in ("crate", "super", "self") and not child(file, path[0]):
        return file
    for name in path:
        if name == "crate":
            while file.name not in ("lib.rs", "main.rs"):
                file = parent(file)
        elif name == "super":
            file = parent(file)
        elif module := child(file, name):
            file = module
        elif re.search(rf"\b(struct|enum|trait|type) {re.escape(name)}\b", code(file)):
            return file
        elif name != "self":
            sources = (x for x in imports(file) if x[-1] == name and len(x) > 1)
            source = next(sources, None)
            return resolve(file, source) if source else file
    return file


def used_files(file: Path) -> set[Path]:
    written_out = re.findall(r"(?<![$:\w])\w+(?:::\w+)+", re.sub(r"\buse [^;]+;", "", code(file)))
    modules = {path[-1]: path for path in imports(file)}
    paths = list(imports(file))
    for first, *rest in (text.split("::") for text in written_out):
        paths.append((*modules.get(first, (first,)), *rest))
    used = {resolve(file, path) for path in paths}
    return {x for x in used if x != file and not (x.name in ROOTS and x.parent in file.parents)}


def layer(file: Path) -> str:
    return file.relative_to(SOURCE).parts[0].removesuffix(".rs")


def main() -> int:
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.split("\n## Layers\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    depth = {name: i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    files = [file for file in sorted(SOURCE.rglob("*.rs")) if layer(file) != "lib"]
    graph = {file: {x for x in used_files(file) if (file, x) not in ALLOWED} for file in files}

    faults = [f"{name} is in no layer" for name in sorted(set(map(layer, files)) - depth.keys())]
    for file, used in graph.items():
        later = [x for x in used if depth.get(layer(x), 0) > depth.get(layer(file), len(rows))]
        faults += [f"{file} uses {x}, which is in a later layer" for x in later]
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            break
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            faults.append("a circle of imports: " + " uses ".join(map(str, circle)))
            graph[circle[0]].remove(circle[1])
    for fault in faults:
        print(fault.replace(f"{ROOT}/", ""), file=sys.stderr)
    return bool(faults)


sys.exit(main())
