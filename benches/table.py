"""The Markdown table in which `targets.py` and `generation.py` hold figures against their targets."""

from typing import NamedTuple

HEADING = "| Work | halfstep | The other side | Ratio | Target | |\n|---|---|---|--:|--:|---|"


class Row(NamedTuple):
    work: str
    ours: str
    theirs: str
    ratio: float
    target: float
    is_upper_limit: bool = False
    # This says why the row is missed whatever its ratio.
    flaw: str = ""

    def __str__(self) -> str:
        is_met = self.ratio <= self.target if self.is_upper_limit else self.ratio >= self.target
        verdict = "Met" if is_met and not self.flaw else f"**Missed**{self.flaw}"
        target = f"{self.target:g}{' at most' * self.is_upper_limit}"
        cells = [self.work, self.ours, self.theirs, f"{self.ratio:.2f}", target, verdict]
        return f"| {' | '.join(cells)} |"
