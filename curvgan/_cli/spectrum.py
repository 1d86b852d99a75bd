"""``curvgan spectrum``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from curvgan import analysis
from curvgan._cli.options import TableOptions
from curvgan._cli.output import heading, progress, write_json
from curvgan._core.errors import UsageError
from curvgan._core.files import writing
from curvgan._runs.results.curvature import drawn, points_at
from curvgan._runs.settings.usage import (
    blamed_on_flags,
    require_backends,
    require_count,
    require_image,
    require_writable,
)
from curvgan.analysis._survey import require_probes
from curvgan.analysis._verdicts import require_tolerance


@dataclass(kw_only=True)
class Spectrum(TableOptions):
    """Find a game's leading eigenvalues, spectral densities and traces, and what they say about stability."""

    batch_size: int | None = None
    """Samples in each batch. By default the run's or the model's own, or else 8."""
    default_batch_size = 8
    keeps_a_runs_batch_size = True  # BatchNorm makes the Jacobian depend on the batch size.
    k: int = 6
    """Eigenvalues to list for each operator."""
    which: Literal["LM", "SM", "LR", "SR", "LI", "SI"] = "LM"
    """Those to list: largest or smallest in magnitude, real part or imaginary part."""
    batches: int = 1
    """Average the operators over this many batches. All their graphs are kept."""
    backend: str | None = None
    """By default the game's own."""
    rtol: float = 1e-2
    """ARPACK's relative accuracy."""
    probes: int = 2
    """Random vectors for each spectral density, and eight times as many for each trace. 0 leaves both out."""
    gradient_tol: float = 1e-5
    "The largest norm of the players' gradients at which the weights count as stationary."
    history: tyro.conf.FlagCreatePairsOff[bool] = False
    """With --checkpoint, follow the Jacobian over all of the run's snapshots, on the same batches."""
    coupling: tyro.conf.FlagCreatePairsOff[bool] = False
    """Instead, map how strongly each layer of one player is coupled to each of another, with four times --probes."""
    block: tuple[str, ...] = ()
    """With --coupling, the row and the column: players, or modules inside them. By default the first two players."""
    plot: Path = Path("spectrum.png")
    """Where to draw the eigenvalues and the densities, or the coupling, as PNG, PDF or SVG."""

    def run(self) -> int:
        require_count("k", self.k)
        require_count("batches", self.batches)
        require_backends([self.backend or "auto"])
        require_image("--plot", self.plot)
        if not 0 < self.rtol < 1:
            raise UsageError(f"--rtol must lie between 0 and 1, not {self.rtol}.")
        with blamed_on_flags():
            require_tolerance(self.gradient_tol)
            require_probes(self.probes)
        options: dict[str, object] = {"k": self.k, "which": self.which, "rtol": self.rtol, "probes": self.probes}
        result: analysis.Spectrum | analysis.SpectrumHistory | analysis.Coupling
        if self.coupling:
            header, result = self._between_layers()
        elif self.block:
            raise UsageError("--block chooses the players of --coupling. Add that, or leave --block out.")
        else:
            header, result = self._over_training(options) if self.history else self._at_one_point(options)
        print(heading(header), result.text(width=None), sep="\n\n")
        write_json(self.json, {**header, **result.to_dict()})
        result.to_csv(self.csv)
        with writing(self.plot):
            result.figure().savefig(self.plot)
        print(f"\nSaved {self.plot}")
        return 0

    def _at_one_point(self, options: dict[str, Any]) -> tuple[dict[str, object], analysis.Spectrum]:
        game, draw = self.open()
        with progress() as report, points_at(game, drawn(draw, self.batches), self.backend, self.seed) as points:
            report("eigenvalues", 0)
            return self.header(game), analysis.spectrum(points, gradient_tol=self.gradient_tol, **options)

    def _between_layers(self) -> tuple[dict[str, object], analysis.Coupling]:
        if self.history or len(self.block) not in (0, 2) or not self.probes:
            raise UsageError("--coupling takes no --history, a row and a column as --block, and --probes of 1 or more.")
        game, draw = self.open()
        with progress() as report, points_at(game, drawn(draw, self.batches), self.backend, self.seed) as points:
            row, column = self.block or game.players[:2]
            with blamed_on_flags():
                points[0].block(row, column)
            report("coupling", 0)
            return self.header(game), analysis.coupling(points, row, column, 4 * self.probes, seed=self.seed)

    def _over_training(self, options: dict[str, object]) -> tuple[dict[str, object], analysis.SpectrumHistory]:
        if self.checkpoint is None or self.step is not None:
            raise UsageError("--history follows a whole run. Give --checkpoint RUN, and no --step.")
        require_count("batch_size", self.batch_size)
        require_writable("--json", self.json)
        require_writable("--csv", self.csv)
        run = self.open_run(None)
        with progress() as report:
            history = run.spectrum_history(
                batches=self.batches,
                seed=self.seed,
                backend=self.backend,
                on_step=lambda step: report(f"step {step}", run.steps.index(step) / len(run.steps)),
                **options,
            )
        return self.header(run.game), history
