"""A profile as text, HTML and data."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curvgan._core.errors import CurvganError
from curvgan._core.text import Block, Record, Table, TableReport, milliseconds, number, shape
from curvgan._tools.profiler import conclusions
from curvgan._tools.profiler.findings import NOTABLE_SHARE, PRODUCT, WHOLE_STEP, Subject, describe, describe_minor
from curvgan._tools.profiler.records import Machine, Measurement, Row, folded, summed
from curvgan._tools.profiler.rounds import LEAST_ROUNDS
from curvgan._tools.profiler.timeline import Timeline

if TYPE_CHECKING:
    from curvgan._core.plots import Plot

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

    def __init__(self, title: str, machine: Machine, runs: Sequence[Measurement], trace: Timeline) -> None:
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
        yield conclusions.steadiness(self._runs)
        yield from (f"{run.backend.capitalize()}: {note}" for run in self._runs for note in run.notes)
        if not self._detailed:
            return
        first = self._detailed[0]
        shown = None if full else _SHOWN_ROWS
        yield f"Layers {_under(first)}, most costly first"
        yield self._layers(folded(first.layers, shown))
        if _ran_compiled(first):
            yield "MFLOP and kernels count the compiled code alone."
        drilled = [row for row in first.layers if row.convolutions][: None if full else self._drill_downs()]
        if drilled:
            yield f"Convolutions {_under(first)}, at their best times (* wasted; {_rate_of(self._machine)})"
            headers = "layer, kind", "input", "kernel", "str.", "dil.", "ms", "GFLOP/s"
            yield Table(headers, [line for row in drilled for line in _drill_down(row)], labels=3)
        if len(self._detailed) > 1:
            yield f"Milliseconds in the {self._subject.name}, side by side"
            yield _side_by_side(self._detailed, shown, self._subject)
        for run in self._detailed:
            findings = list(describe(run.findings, None if full else _SHOWN_NAMES))
            yield f"Findings {_under(run)}" + ("" if findings else f": none worth {NOTABLE_SHARE:.0%} of the time")
            yield from findings
            yield from describe_minor(run.findings) if full else ()

    def _drill_downs(self) -> int:
        return _SHOWN_DRILL_DOWNS


class ProductProfile(Profile):
    _subject = PRODUCT

    def __init__(
        self, block: tuple[str, str] | None, machine: Machine, runs: Sequence[Measurement], trace: Timeline
    ) -> None:
        super().__init__("Whole Jacobian" if block is None else f"Block ({block[0]}, {block[1]})", machine, runs, trace)
        self._block = block

    def figure(self) -> "Plot":
        from curvgan._tools.profiler.chart import product_chart

        return product_chart(self._require_layers("chart"), f"{self._title}, by layer")

    def _summary(self) -> Iterator[Block]:
        yield f"{self._title}: one product"
        headers = "backend", "set-up ms", "product ms", "interval", "instrumented", "on named rows"
        yield Table(headers, map(_totals, self._runs))
        yield from conclusions.against_the_first(self._runs)
        for run in self._runs:
            if run.totals_only:
                yield f"{run.backend} gives totals only: it runs a recording of the loss, and no longer its layers."

    def _layers(self, rows: Sequence[Row]) -> Table:
        headers = "layer", "fwd\nms", "bwd\nms", "product\nms", "MFLOP", "wasted\nMFLOP", "kernels", "kept\nMiB"
        return Table(headers, [[*_layer(row), f"{row.kept_bytes / 2**20:,.1f}"] for row in rows])


class StepProfile(Profile):
    _subject = WHOLE_STEP

    def __init__(self, title: str, advice: str, machine: Machine, runs: Sequence[Measurement], trace: Timeline) -> None:
        """``advice`` says how the step was compiled for this profile."""
        super().__init__(title, machine, runs, trace)
        self._advice = advice

    def to_dict(self) -> dict[str, Any]:
        """Return the results as plain data. ``"compiled_speedup"`` is ``None`` unless the step was timed both ways."""
        pair = self._plain_and_compiled()
        return super().to_dict() | {"compiled_speedup": pair and pair[0].total_ms / pair[1].total_ms}

    def figure(self) -> "Plot":
        from curvgan._tools.profiler.chart import step_chart

        return step_chart(self._runs)

    def _plain_and_compiled(self) -> tuple[Measurement, Measurement] | None:
        plain = [run for run in self._runs if run.backend != "compiled" and not _ran_compiled(run)]
        compiled = [run for run in self._runs if _ran_compiled(run)]
        return (plain[0], compiled[-1]) if plain and compiled else None

    def _summary(self) -> Iterator[Block]:
        yield self._title
        headers = "backend", "step ms", "interval", "forward", "1st bwd", "2nd bwd", "instrumented"
        yield Table(headers, map(_passes, self._runs))
        if (pair := self._plain_and_compiled()) is None:
            yield from conclusions.against_the_first(self._runs)
            return
        gain, is_clear = conclusions.comparison(*pair)
        speed = conclusions.times_as_fast(gain)
        compiled = next((run for run in self._runs if run.backend == "compiled"), None)
        if not is_clear:
            yield conclusions.undecided(*pair) + ("" if compiled is None else f" It was compiled with {self._advice}.")
        elif compiled is None:
            yield f"With its compiled parts, the step is {speed}."
        elif gain.high < _LEAST_GAIN:
            yield f"Compiling does not pay here: with {self._advice}, the step is {speed}."
        else:
            yield f"With {self._advice}, the step is {speed}, after {compiled.setup_ms / 1e3:.0f} s of set-up."

    def _layers(self, rows: Sequence[Row]) -> Table:
        headers = "layer", "forward\nms", "1st bwd\nms", "2nd bwd\nms", "MFLOP", "wasted\nMFLOP", "kernels"
        return Table(headers, map(_layer, rows))

    def _drill_downs(self) -> int:
        return _SHOWN_DRILL_DOWNS // 3  # In a step, each layer has the convolutions of three passes.


def _under(run: Measurement) -> str:
    return "of the step as written" if run.backend == AS_WRITTEN else f"under {run.backend}"


def _rate_of(machine: Machine) -> str:
    best = machine.flops_per_second / 1e9
    reliable = (machine.reliable_flops_per_second or machine.flops_per_second) / 1e9
    return f"the machine reaches {best:,.0f} GFLOP/s" + (
        f", but at times {reliable:,.0f}" if reliable < 0.8 * best else ""
    )


def _ran_compiled(run: Measurement) -> bool:
    return any(row.compiled_ms for row in run.layers)


def _passes(run: Measurement) -> list[str]:
    sums = (sum(getattr(row, key) for row in run.layers) for key in ("forward_ms", "backward_ms", "hvp_ms"))
    total = milliseconds(run.total_ms), conclusions.interval_of(run)
    return [run.backend, *total, *map(milliseconds, (*sums, run.instrumented_ms))]


def _totals(run: Measurement) -> list[str]:
    times = (
        *map(milliseconds, (run.setup_ms, run.total_ms)),
        conclusions.interval_of(run),
        milliseconds(run.instrumented_ms),
    )
    return [run.backend, *times, number(None if run.totals_only else run.attributed_fraction, ".1%")]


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
    by_name = [{row.name: row for row in run.layers} for run in runs]
    lines = [(row.label, [own.get(row.name, Row("", "")) for own in by_name]) for row in runs[0].layers[:shown]]
    lines.append(("all rows", [summed("", run.layers) for run in runs]))
    is_measured = len(runs[0].rounds_ms) >= LEAST_ROUNDS

    def saved(first: Row, last: Row) -> str:
        gap = subject.ms_of(first) - subject.ms_of(last)
        is_clear = gap > first.below_ms + last.above_ms or -gap > first.above_ms + last.below_ms
        return "-" * (gap < 0) + milliseconds(abs(gap)) if is_measured and is_clear else "unclear"

    cells = [
        [label, *(milliseconds(subject.ms_of(row)) for row in rows), saved(rows[0], rows[-1])] for label, rows in lines
    ]
    return Table(("layer", *(run.backend for run in runs), "saved"), cells)
