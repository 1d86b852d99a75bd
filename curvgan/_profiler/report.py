"""A profile as text, HTML and data."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curvgan._errors import CurvganError
from curvgan._profiler.findings import PRODUCT, WHOLE_STEP, Subject
from curvgan._profiler.records import Finding, Machine, Measurement, Row
from curvgan._profiler.trace import Trace
from curvgan._text import Block, Record, Table, TableReport, milliseconds, number, shape

if TYPE_CHECKING:
    from curvgan._plots import Plot

AS_WRITTEN = "as written"
_SHOWN_ROWS = 20
_SHOWN_DRILL_DOWNS = 10
_SHOWN_NAMES = 6
_LEAST_GAIN = 1.05


class Profile(TableReport):
    """The result of ``curvgan.profile``. Print it, or leave it as the last value of a notebook cell.

    Examples:
        >>> report = curvgan.profile(game, real, z)
        >>> report.save_chart("layers.png")
    """

    _subject: Subject
    _block: tuple[str, str] | None = None

    def __init__(self, title: str, machine: Machine, runs: Sequence[Measurement], trace: Trace) -> None:
        self._title = title
        self._machine = machine
        self._runs = runs
        self._trace = trace
        self._detailed = [run for run in runs if not run.totals_only]

    def to_dict(self) -> dict[str, Any]:
        """Return the first backend's results as plain data, with those of any other backends under ``"compared"``.

        Examples:
            >>> layers = curvgan.profile(game, real, z).to_dict()["layers"]
        """
        first, *others = map(asdict, self._runs)
        block = self._block and list(self._block)
        return {"format_version": 1, "block": block, "machine": asdict(self._machine), **first, "compared": others}

    @abstractmethod
    def figure(self) -> "Plot":
        """Return a Matplotlib figure with a bar for each layer's time.

        Examples:
            >>> figure = curvgan.profile(game, real, z).figure()
        """

    def save_chart(self, path: str | Path) -> None:
        """Save the bar chart of ``figure``.

        Args:
            path: The file to write. Its suffix chooses the format.

        Examples:
            >>> curvgan.profile(game, real, z).save_chart("layers.pdf")
        """
        self.figure().savefig(path, dpi=110)

    def save_trace(self, path: str | Path) -> None:
        """Write a timeline with the layers' names, which Perfetto can open.

        Args:
            path: The JSON file to write.

        Examples:
            >>> curvgan.profile(game, real, z).save_trace("trace.json")
        """
        self._require_layers("trace")
        Path(path).write_text(json.dumps({"traceEvents": self._trace.events}), encoding="utf-8")

    def _require_layers(self, what: str) -> Sequence[Measurement]:
        if not self._detailed:
            raise CurvganError(f"These backends give totals only, so there is no {what}. Add 'autograd' or 'fast'.")
        return self._detailed

    def _plots(self) -> Iterable["Plot"]:
        return [self.figure()] if self._detailed else []

    def _records(self) -> Iterator[Record]:
        for run in self._require_layers("table"):
            for row in run.layers:
                yield {"backend": run.backend, **{k: v for k, v in vars(row).items() if k != "convolutions"}}

    @abstractmethod
    def _summary(self) -> Iterator[Block]: ...

    @abstractmethod
    def _layers(self, rows: Sequence[Row]) -> Table: ...

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield from self._summary()
        yield from (f"{run.backend.capitalize()}: {note}" for run in self._runs for note in run.notes)
        if not self._detailed:
            return
        first = self._detailed[0]
        shown = None if full else _SHOWN_ROWS
        yield f"Layers {_under(first)}, most costly first"
        yield self._layers(_folded(first.layers, shown))
        if _ran_compiled(first):
            yield "MFLOP and kernels count the compiled code alone."
        drilled = [row for row in first.layers if row.convolutions][: None if full else self._drill_downs()]
        if drilled:
            rate = self._machine.flops_per_second / 1e9
            yield f"Convolutions {_under(first)} (* wasted; the machine reaches {rate:,.0f} GFLOP/s)"
            headers = "layer, kind", "input", "kernel", "str.", "dil.", "ms", "GFLOP/s"
            yield Table(headers, [line for row in drilled for line in _drill_down(row)], labels=3)
        if len(self._detailed) > 1:
            yield f"Milliseconds in the {self._subject.name}, side by side"
            yield _side_by_side(self._detailed, shown, self._subject)
        for run in self._detailed:
            yield f"Findings {_under(run)}" + ("" if run.findings else ": none")
            yield from _findings(run.findings, None if full else _SHOWN_NAMES)

    def _drill_downs(self) -> int:
        return _SHOWN_DRILL_DOWNS


class ProductProfile(Profile):
    _subject = PRODUCT

    def __init__(
        self, block: tuple[str, str] | None, machine: Machine, runs: Sequence[Measurement], trace: Trace
    ) -> None:
        super().__init__("Whole Jacobian" if block is None else f"Block ({block[0]}, {block[1]})", machine, runs, trace)
        self._block = block

    def figure(self) -> "Plot":
        from curvgan._profiler.chart import product_chart

        return product_chart(self._require_layers("chart"), f"{self._title}, by layer")

    def _summary(self) -> Iterator[Block]:
        yield f"{self._title}: one product"
        yield Table(("backend", "set-up ms", "product ms", "instrumented", "on named rows"), map(_totals, self._runs))
        for run in self._runs:
            if run.totals_only:
                yield f"{run.backend} gives totals only: it runs a recording of the loss, and no longer its layers."

    def _layers(self, rows: Sequence[Row]) -> Table:
        headers = "layer", "fwd\nms", "bwd\nms", "product\nms", "MFLOP", "wasted\nMFLOP", "kernels", "kept\nMiB"
        return Table(headers, [[*_layer(row), f"{row.kept_bytes / 2**20:,.1f}"] for row in rows])


class StepProfile(Profile):
    _subject = WHOLE_STEP

    def __init__(self, title: str, advice: str, machine: Machine, runs: Sequence[Measurement], trace: Trace) -> None:
        """``advice`` says how the step was compiled for this profile."""
        super().__init__(title, machine, runs, trace)
        self._advice = advice

    def to_dict(self) -> dict[str, Any]:
        """Return the results as plain data. ``"compiled_speedup"`` is ``None`` unless the step was timed both ways."""
        return super().to_dict() | {"compiled_speedup": self._speedup()}

    def figure(self) -> "Plot":
        from curvgan._profiler.chart import step_chart

        return step_chart(self._runs)

    def _speedup(self) -> float | None:
        plain = [run for run in self._runs if run.backend != "compiled" and not _ran_compiled(run)]
        compiled = [run for run in self._runs if _ran_compiled(run)]
        return plain[0].total_ms / compiled[-1].total_ms if plain and compiled else None

    def _summary(self) -> Iterator[Block]:
        yield self._title
        headers = "backend", "step ms", "forward", "1st backward", "2nd backward", "instrumented"
        yield Table(headers, map(_passes, self._runs))
        if (speedup := self._speedup()) is None:
            return
        compiled = next((run for run in self._runs if run.backend == "compiled"), None)
        if compiled is None:
            yield f"With its compiled parts, the step runs at {speedup:.2f} times its speed without them."
        elif speedup < _LEAST_GAIN:
            yield f"Compiling does not pay here: with {self._advice}, the step runs at {speedup:.2f} times its speed."
        else:
            seconds = compiled.setup_ms / 1e3
            yield f"With {self._advice}, the step is {speedup:.2f} times as fast, after {seconds:.0f} s of set-up."

    def _layers(self, rows: Sequence[Row]) -> Table:
        headers = "layer", "forward\nms", "1st bwd\nms", "2nd bwd\nms", "MFLOP", "wasted\nMFLOP", "kernels"
        return Table(headers, map(_layer, rows))

    def _drill_downs(self) -> int:
        return _SHOWN_DRILL_DOWNS // 3  # In a step, each layer has the convolutions of three passes.


def _under(run: Measurement) -> str:
    return "of the step as written" if run.backend == AS_WRITTEN else f"under {run.backend}"


def _ran_compiled(run: Measurement) -> bool:
    return any(row.compiled_ms for row in run.layers)


def _passes(run: Measurement) -> list[str]:
    sums = (sum(getattr(row, key) for row in run.layers) for key in ("forward_ms", "backward_ms", "hvp_ms"))
    return [run.backend, *map(milliseconds, (run.total_ms, *sums, run.instrumented_ms))]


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
    work = (number(flops / 1e6 or None, ",.0f" if flops >= 1e7 else ".2g") for flops in (row.flops, row.wasted_flops))
    return [row.label, *times, *work, f"{row.kernels:,}"]


def _drill_down(row: Row) -> Iterator[list[str]]:
    yield [row.name, *[""] * 6]
    for c in sorted(row.convolutions, key=lambda c: -c.ms):
        stride, dilation = (shape(sizes[:1] if len(set(sizes)) == 1 else sizes) for sizes in (c.stride, c.dilation))
        timing = milliseconds(c.ms), f"{c.flops_per_second / 1e9:,.0f}"
        yield [f"{'*' if c.wasted else ' '} {c.kind}", shape(c.input), shape(c.kernel), stride, dilation, *timing]


def _side_by_side(runs: Sequence[Measurement], shown: int | None, subject: Subject) -> Table:
    times = [{row.name: subject.ms_of(row) for row in run.layers} for run in runs]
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
