"""Writes docs/support.md from the collection that the tests hold every backend to."""

from pathlib import Path

import curvgan
from tests.awkward import CASES

PAGE = Path(__file__).parent.parent / "docs" / "support.md"
INTRODUCTION = f"""# Support matrix

Each of these {len(CASES)} games is tried on each backend, in both directions, against float64 finite differences on
freshly built models. A tick is a product right to 1e-6, and a refusal is a `CurvganError` that names a way out.
`auto` is `fast`. This page is generated from `tests/awkward.py`. For `compiled`, routine tests take a sample and skip
the code generator; [development](development.md) has the full run.
"""


def page():
    rows = [["Game", *(f"`{backend}`" for backend in curvgan.BACKENDS)], ["---"] * (1 + len(curvgan.BACKENDS))]
    rows += [
        [name, *("refuses" if b in case.refused_by else "✓" for b in curvgan.BACKENDS)] for name, case in CASES.items()
    ]
    return "\n".join([INTRODUCTION, *(f"| {' | '.join(row)} |" for row in rows), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
