"""``curvgan profile``."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from curvgan._cli.options import TableOptions
from curvgan._cli.output import heading, progress, write_json
from curvgan._core.errors import UsageError
from curvgan._core.files import writing
from curvgan._runs.settings.usage import require_backends, require_count, require_image, require_writable
from curvgan._tools.profiler.entry import profile


@dataclass(kw_only=True)
class Profile(TableOptions):
    """Show which layers a Hessian-vector product spends its time in, and why."""

    backend: tuple[str, ...] = ("autograd", "fast")
    """One backend, or several to see side by side."""
    block: tuple[str, ...] = ()
    """The row and the column player, or 'all' for the whole Jacobian. By default the first two players."""
    repeats: int | None = None
    """Timed products for each backend. By default the backends take turns until their medians are steady."""
    seconds: float = 10.0
    """Without --repeats, no further round starts after this time."""
    plot: Path | None = None
    """Save a bar chart of the layers, as PNG, SVG or PDF."""
    trace: Path | None = None
    """Save a timeline for Perfetto."""
    full: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print every row, however cheap."""

    def run(self) -> int:
        require_count("repeats", self.repeats)
        if not self.seconds >= 0:
            raise UsageError(f"--seconds must be zero or more, not {self.seconds}.")
        require_backends(self.backend)
        require_image("--plot", self.plot)
        require_writable("--trace", self.trace)
        game, batch = self.build()
        block = None if self.block == ("all",) else self.block or game.players[:2]
        if block is not None and (len(block) != 2 or not set(block) <= set(game.players)):
            raise UsageError(f"--block takes 'all', or a row and a column from: {', '.join(game.players)}.")
        with progress() as report:
            report("profiling", 0)
            result = profile(
                game, *batch, block=block, backend=self.backend, repeats=self.repeats, seconds=self.seconds
            )
        header = self.header(game)
        print(heading(header), result.text(full=self.full, width=None), sep="\n\n")
        write_json(self.json, {**header, **result.to_dict()})
        result.to_csv(self.csv)
        for path, save in ((self.plot, result.save_chart), (self.trace, result.save_trace)):
            if path is not None:
                with writing(path):
                    save(path)
                print(f"\nSaved {path}")
        return 0
