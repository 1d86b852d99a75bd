"""A profile as text, HTML and data."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from curvgan._errors import CurvganError
from curvgan._profiler.records import Finding, Machine, Measurement, Row
from curvgan._profiler.trace import Trace
from curvgan._text import Block, Report, Table, milliseconds, number, shape

_SHOWN_ROWS = 20
_SHOWN_DRILL_DOWNS = 10
_SHOWN_NAMES = 6


class Profile(Report):
    """The result of ``curvgan.profile``. Print it, or leave it as the last value of a notebook cell."""

    def __init__(
        self, block: tuple[str, str] | None, machine: Machine, runs: Sequence[Measurement], trace: Trace
    ) -> None:
        self._block, self._machine, self._runs, self._trace = block, machine, runs, trace
        self._detailed = [run for run in runs if not run.totals_only]
        self._subject = "Whole Jacobian" if block is None else f"Block ({block[0]}, {block[1]})"

    def to_dict(self) -> dict[str, Any]:
        """The first backend's results, with those of any others under ``"compared"``."""
        first, *others = map(asdict, self._runs)
        block = self._block and list(self._block)
        return {"format_version": 1, "block": block, "machine": asdict(self._machine), **first, "compared": others}

    def save_chart(self, path: str | Path) -> None:
        """Draw each layer's time, with the wasted part hatched. The suffix chooses the format."""
        from curvgan._profiler.chart import save_chart

        save_chart(self._require_layers("chart"), f"{self._subject}, by layer", path)

    def save_trace(self, path: str | Path) -> None:
        """Write a timeline with layer names, for Perfetto."""
        self._require_layers("trace")
        Path(path).write_text(json.dumps({"traceEvents": self._trace.events}), encoding="utf-8")

    def _require_layers(self, what: str) -> Sequence[Measurement]:
        if not self._detailed:
            raise CurvganError(f"These backends give totals only, so there is no {what}. Add 'autograd' or 'fast'.")
        return self._detailed

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield f"{self._subject}: one product"
        yield Table(("backend", "set-up ms", "product ms", "instrumented", "on named rows"), map(_totals, self._runs))
        for run in self._runs:
            if run.totals_only:
                yield f"{run.backend} gives totals only: it runs a recording of the loss, and no longer its layers."
        if not self._detailed:
            return
        first, shown = self._detailed[0], None if full else _SHOWN_ROWS
        yield f"Layers under {first.backend}, most costly first"
        headers = "fwd\nms", "bwd\nms", "product\nms", "MFLOP", "wasted\nMFLOP", "kernels", "kept\nMiB"
        yield Table(("layer", *headers), [_layer(row) for row in _folded(first.layers, shown)])
        drilled = [row for row in first.layers if row.convolutions][: None if full else _SHOWN_DRILL_DOWNS]
        if drilled:
            rate = self._machine.flops_per_second / 1e9
            yield f"Convolutions under {first.backend} (* wasted; the machine reaches {rate:,.0f} GFLOP/s)"
            headers_ = "layer, kind", "input", "kernel", "str.", "dil.", "ms", "GFLOP/s"
            yield Table(headers_, [line for row in drilled for line in _drill_down(row)], labels=3)
        if len(self._detailed) > 1:
            yield "Milliseconds in the product, side by side"
            yield _side_by_side(self._detailed, shown)
        for run in self._detailed:
            yield f"Findings under {run.backend}" + ("" if run.findings else ": none")
            yield from _findings(run.findings, None if full else _SHOWN_NAMES)


def _totals(run: Measurement) -> list[str]:
    times = map(milliseconds, (run.setup_ms, run.total_ms, run.instrumented_ms))
    return [run.backend, *times, number(None if run.totals_only else run.attributed_fraction, ".1%")]


def _folded(rows: Sequence[Row], shown: int | None) -> list[Row]:
    """The first rows, and one that sums the rest."""
    if shown is None or len(rows) <= shown:
        return list(rows)
    rest = Row(f"{len(rows) - shown} more rows", "")
    for key, value in vars(rest).items():
        if isinstance(value, int | float) and key != "calls":
            setattr(rest, key, sum(getattr(row, key) for row in rows[shown:]))
    return [*rows[:shown], rest]


def _layer(row: Row) -> list[str]:
    times = map(milliseconds, (row.forward_ms, row.backward_ms, row.hvp_ms))
    work = (
        number(flops / 1e6 or None, ",.0f" if flops >= 1e7 else ".2g") for flops in (row.hvp_flops, row.wasted_flops)
    )
    return [row.label, *times, *work, f"{row.kernels:,}", f"{row.kept_bytes / 2**20:,.1f}"]


def _drill_down(row: Row) -> Iterator[list[str]]:
    yield [row.name, *[""] * 6]
    for c in sorted(row.convolutions, key=lambda c: -c.ms):
        stride, dilation = (shape(sizes[:1] if len(set(sizes)) == 1 else sizes) for sizes in (c.stride, c.dilation))
        timing = milliseconds(c.ms), f"{c.flops_per_second / 1e9:,.0f}"
        yield [f"{'*' if c.wasted else ' '} {c.kind}", shape(c.input), shape(c.kernel), stride, dilation, *timing]


def _side_by_side(runs: Sequence[Measurement], shown: int | None) -> Table:
    times = [{row.name: row.hvp_ms for row in run.layers} for run in runs]
    lines = [(row.label, [own.get(row.name, 0.0) for own in times]) for row in runs[0].layers[:shown]]
    lines.append(("all rows", [sum(own.values()) for own in times]))
    cells = [[label, *map(milliseconds, ms), f"{ms[0] - ms[-1]:,.1f}"] for label, ms in lines]
    return Table(("layer", *(run.backend for run in runs), "saved"), cells)


def _findings(findings: Sequence[Finding], shown: int | None) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.cause, finding.advice), []).append(finding)
    for position, group in enumerate(sorted(groups.values(), key=lambda g: -sum(f.share for f in g)), 1):
        worst = group[0]
        places = [f"{finding.layer} ({finding.share:.1%})" for finding in group[:shown]]
        places += [f"{len(group) - len(places)} more"] * (len(group) > len(places))
        yield (
            f"{position}. {worst.cause.capitalize()}, {sum(f.share for f in group):.0%} of the time, in "
            f"{', '.join(places)}.\n{worst.layer}: {worst.evidence}\n{worst.advice}"
        )
