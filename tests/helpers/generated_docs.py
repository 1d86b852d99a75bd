"""Writes the support matrix and the table of methods.

With --compile it first runs every awkward game through the code generator, which takes a quarter of an hour.
"""

import inspect
import json
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch

import curvgan
from curvgan._backends.compiled.backend import shared_compiler
from tests.helpers.awkward import CASES, PARTLY_EAGER
from tests.helpers.refusals import BACKENDS, assert_right_or_refused

DOCS = Path(__file__).parents[2] / "docs"
SHARED = "game", "max_grad_norm", "groups", "solver", "max_iter", "restart"
COMPILED = Path(__file__).with_name("compiled_verdicts.json")


def verdict(name, backend):
    return "refuses" if backend in CASES[name].refused_by else "✓"


def compile_all():
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", curvgan.CurvganWarning)  # such as that a plan was dropped
    record = {"torch": str(torch.__version__), "verdicts": {}}
    for name in CASES:
        try:
            shared_compiler.cache_clear()
            for _ in range(4 if name in PARTLY_EAGER else 1):  # the pieces between obstacles compile at the third point
                assert_right_or_refused(name, "compiled")
            report = shared_compiler(None).ledger.explanation()
            assert "compiled" in CASES[name].refused_by or report.compiled_calls
            record["verdicts"][name] = verdict(name, "compiled").replace(
                "✓", "✓, in parts" if report.obstacles else "✓"
            )
        except (Exception, pytest.fail.Exception) as error:
            record["verdicts"][name] = "fails"
            print(name, type(error).__name__, error, flush=True)
        COMPILED.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def support_matrix():
    run = json.loads(COMPILED.read_text(encoding="utf-8"))
    cells = {
        name: [verdict(name, b) if b in BACKENDS else run["verdicts"].get(name, "not run") for b in curvgan.BACKENDS]
        for name in CASES
    }
    refused = [name for name, own in cells.items() if not all(cell.startswith("✓") for cell in own)]
    in_parts = [name for name, own in cells.items() if name not in refused and set(own) != {"✓"}]
    rest = [name for name in cells if name not in refused and name not in in_parts]
    rows = [["Game", *(f"`{backend}`" for backend in curvgan.BACKENDS)], ["---"] * (1 + len(curvgan.BACKENDS))]
    rows += [[name, *cells[name]] for name in sorted(refused, key=lambda name: verdict(name, "fast") != "refuses")]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"""# What each backend supports

Of the {len(CASES)} awkward games in the tests, {len(refused)} are refused by some backend. A refusal is a `CurvganError` that says
what to do instead. The default backend, `auto`, is the same as `fast`. [Correctness](correctness.md#refused) lists what else is refused.

## Refused by some backend

{table}

## Compiled only in parts

Every backend is right on these, but under `compiled` some of the game runs eagerly, between compiled graphs: {"; ".join(in_parts)}.

## Right on every backend

{"; ".join(rest)}.

## Method

Both mixed products of each game are compared with finite differences in float64, on freshly built models. A tick means that the
products are right to 1e-6. Every test run covers the first four backends. The `compiled` column records one run with generated code,
on a CPU with torch {run["torch"]}. [Development](development.md) gives the command.
"""


def methods():
    rows = ["| Class and its settings | `--optimizer` | Rule | Cost | When to use it |", "|---|---|---|---|---|"]
    for name, method in curvgan.optim.METHODS.items():
        own = [p for p in inspect.signature(method.kind).parameters.values() if p.name not in SHARED]
        call = ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in own)
        cells = f"`{method.kind.__name__}({call})` {method.source}".strip(), f"`{name}`", *method[2:5]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def pages():
    optimizers = (DOCS / "optimizers.md").read_text(encoding="utf-8")
    table = re.compile(r"^\| Class and its settings.*?(?=\n\n)", re.DOTALL | re.MULTILINE)
    return {DOCS / "support.md": support_matrix(), DOCS / "optimizers.md": table.sub(lambda _: methods(), optimizers)}


if __name__ == "__main__":
    if "--compile" in sys.argv:
        compile_all()
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
