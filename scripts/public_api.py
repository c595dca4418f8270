#!/usr/bin/env python3
"""Prints the library's public items, from the pages that `cargo doc` wrote into the given folder."""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What follows these on a page comes from the compiler or from other crates.
BORROWED = r'<h2 id="(?:synthetic-implementations|blanket-implementations|deref-methods)'


def text(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*data-notable-ty.*?</a>", "", markup)
    words = html.unescape(re.sub(r"<[^>]+>", "", re.sub(r"</?div[^>]*>", " ", markup)))
    return " ".join(words.split()).replace("( ", "(").replace(", )", ")")


def items(page: str) -> Iterator[str]:
    page = re.split(BORROWED, page)[0]
    yield from map(text, re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL))
    pattern = r'<h([34]) class="code-header">((?:impl|pub |type ).*?)</h\1>'
    for level, header in re.findall(pattern, page, re.DOTALL):
        yield "    " * (int(level) - 2) + text(header)


def main() -> None:
    root = Path(sys.argv[1]) / "halfstep"
    for path in sorted(root.rglob("*.*.html")):
        if lines := list(items(path.read_text())):
            print("::".join([*path.relative_to(root).parts[:-1], path.name.split(".")[1]]) + ":", "\n".join(lines))


main()
