"""``curvgan check``."""

from dataclasses import dataclass

from curvgan._cli.options import GameOptions
from curvgan._cli.output import heading, progress, write_json
from curvgan._runs.settings.usage import require_backends
from curvgan._tools.check.entry import run_check


@dataclass(kw_only=True)
class Check(GameOptions):
    """Test every backend on a game against float64 finite differences. Exits with 1 if the game fails."""

    batch_size: int | None = None
    """Samples in the batch. By default what the model's function has as its own, or else 4."""
    default_batch_size = 4
    backend: tuple[str, ...] = ()
    """The backends to try. By default all that need no compiling, and the game's own."""

    def run(self) -> int:
        require_backends(self.backend)
        game, batch = self.build()
        with progress() as tell:
            report = run_check(game, batch, self.backend, tell)
        header = self.header(game)
        print(heading(header), report.text(width=None), sep="\n\n")
        write_json(self.json, {**header, **report.to_dict()})
        return 0 if report.ok else 1
