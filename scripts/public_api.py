#!/usr/bin/env python3
"""Prints the library's public items, from the pages that `cargo doc` wrote into the given folder."""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What follows these on a page comes from the compiler or from other crates.
BORROWED = (
    r'<h2 id="(?:synthetic-implementations|blanket-implementations|deref-methods|aliased-type)'
)


def text(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*data-notable-ty.*?</a>", "", markup)
    words = html.unescape(re.sub(r"<[^>]+>", "", re.sub(r"</?div[^>]*>", " ", markup)))
    return " ".join(words.split()).replace("( ", "(").replace(", )", ")")


def items(page: str) -> Iterator[str]:
    """A declaration, and then its methods and traits."""
    page = re.split(BORROWED, page)[0]
    for declaration in re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL):
        plain = re.sub(r"// \w+ methods? ", "", text(declaration))
        yield re.sub(r"(?<=[{;}]) fn ", "\n    fn ", plain)
    pattern = r'<h([34]) class="code-header">((?:impl|pub ).*?)</h\1>'
    headers = {text(header) for _, header in re.findall(pattern, page, re.DOTALL)}
    # An inherent block says nothing, and the last is the compiler's.
    shown = (x for x in headers if re.match("pub |impl.* for ", x) and "Structural" not in x)
    yield from (f"    {header}" for header in sorted(shown))


def main() -> None:
    root = Path(sys.argv[1]) / "halfstep"
    for path in sorted(root.rglob("*.*.html")):
        if lines := list(items(path.read_text())):
            name = "::".join([*path.relative_to(root).parts[:-1], path.name.split(".")[1]])
            print(f"{name}:", "\n".join(lines))


main()
