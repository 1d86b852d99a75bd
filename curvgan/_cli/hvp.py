"""``curvgan hvp``."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from curvgan._backends import EAGER_BACKENDS, resolve
from curvgan._cli.options import TableOptions
from curvgan._cli.output import heading, progress, write_json
from curvgan._core.text import Block, Table, as_csv, as_text, milliseconds, number
from curvgan._runs.settings.usage import require_backends, require_count
from curvgan._tools.profiler.backends import BackendRow, BlockComparison, compare_backends

_HEADERS = (
    "backend",
    "set-up\nms",
    "product\nms",
    "speed-up on\nautograd",
    "gradient\npasses",
    "peak\nMiB",
    "relative\nerror",
)


@dataclass(kw_only=True)
class Hvp(TableOptions):
    """Compare the backends on the mixed Hessian-vector product, in both directions."""

    backend: tuple[str, ...] = EAGER_BACKENDS
    """The backends to compare. Add compiled to include it; compiling takes some seconds."""
    repeats: int = 3
    """Timed products for each backend and direction. The median is reported."""

    def run(self) -> int:
        require_count("repeats", self.repeats)
        require_backends(self.backend)
        game, batch = self.build()
        with progress() as report:
            blocks = compare_backends(
                game,
                batch,
                list(dict.fromkeys(resolve(name).name for name in self.backend)),
                rounds=self.repeats,
                report=report,
            )
        header = self.header(game)
        footer = (
            "The autograd backend is PyTorch's double backward, with its known faults corrected. Errors "
            "are against a float64 reference."
        )
        print(as_text([heading(header), *(part for block in blocks for part in _describe(block)), footer]))
        write_json(self.json, {**header, "blocks": [asdict(block) for block in blocks]})
        as_csv(({"row": b.row, "column": b.column, **asdict(row)} for b in blocks for row in b.backends), self.csv)
        return 0 if all(any(row.refusal is None for row in block.backends) for block in blocks) else 1


def _describe(block: BlockComparison) -> Iterator[Block]:
    yield (
        f"Block ({block.row}, {block.column}), vector on {block.column}. "
        f"One gradient pass takes {milliseconds(block.gradient_pass_ms)} ms."
    )
    yield Table(_HEADERS, [_cells(row, block) for row in block.backends])
    if block.reference is None:
        yield "No float64 reference could be computed for this loss, so errors are not shown."
    yield from (f"Compiling took {row.compile_ms / 1e3:.0f} s." for row in block.backends if row.compile_ms)
    yield from (f"{row.backend} refused: {row.refusal}" for row in block.backends if row.refusal)


def _cells(row: BackendRow, block: BlockComparison) -> list[str]:
    return [
        row.backend,
        milliseconds(row.setup_ms),
        milliseconds(row.product_ms),
        number(row.speedup_over_autograd, ".2f", "x"),
        number(row.gradient_passes, ".2f"),
        number(None if row.peak_bytes is None else row.peak_bytes / 2**20, ",.1f"),
        "reference" if row.backend == block.reference == "autograd" else number(row.relative_error, ".1e"),
    ]
