"""``curvgan spectrum``."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from curvgan import _plots, analysis
from curvgan._cli.options import GameOptions
from curvgan._cli.output import heading, progress, write_json
from curvgan._cli.usage import blamed_on_flags, require_backends, require_count, require_image, require_writable
from curvgan._errors import CurvganError, UsageError
from curvgan._files import writing
from curvgan._game.batches import Microbatches
from curvgan._text import Table, as_text
from curvgan._training.reading import read_run
from curvgan.analysis._spectrum import DENSE_SIDE, edges, ordered, step_size_from
from curvgan.analysis._verdicts import require_tolerance
from curvgan.linalg import Operator

_MEANINGS = {
    f"{end[0].upper()}{part[0].upper()}": f"{end} {part}"
    for end in ("largest", "smallest")
    for part in ("magnitude", "real part", "imaginary part")
}
_FOR_HESSIANS = {"LI": "LM", "SI": "LM"}  # their eigenvalues are real


@dataclass(kw_only=True)
class Spectrum(GameOptions):
    """Find the leading eigenvalues of a game's Jacobian and Hessians, and what they say about stability."""

    batch_size: int | None = None
    """Samples in each batch. By default 8, or with --checkpoint the run's own."""
    default_batch_size = 8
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
    gradient_tol: float = 1e-5
    """The field's largest norm at a point that counts as stationary."""
    history: tyro.conf.FlagCreatePairsOff[bool] = False
    """With --checkpoint, follow the Jacobian over all of the run's snapshots, on the same batches."""
    plot: Path = Path("spectrum.png")
    """Where to draw the eigenvalues in the complex plane."""

    def run(self) -> int:
        require_count("k", self.k)
        require_count("batches", self.batches)
        require_backends([self.backend or "auto"])
        require_image("--plot", self.plot)
        if not 0 < self.rtol < 1:
            raise UsageError(f"--rtol must lie between 0 and 1, not {self.rtol}.")
        with blamed_on_flags():
            require_tolerance(self.gradient_tol)
        if self.history:
            return self._follow()
        game, draw = self.open()
        with ExitStack() as stack, progress() as report:
            points = [stack.enter_context(game.linearize(*b, backend=self.backend)) for b in self._drawn(draw)]
            report("Jacobian", 0)
            jacobian = analysis.average(point.jacobian() for point in points)
            found = edges(jacobian, k=self.k, rtol=self.rtol)
            if self.which != "LM" and jacobian.shape[0] > DENSE_SIDE:
                found[self.which] = analysis.eigenvalues(jacobian, k=self.k, which=self.which, rtol=self.rtol)
            values = np.concatenate(list(found.values()))
            hessians = {}
            for number, player in enumerate(game.players, 1):
                report(f"Hessian of {player}", number / (len(game.players) + 1))
                block = analysis.average(point.block(player, player) for point in points)
                hessians[player] = analysis.eigenvalues(
                    block, k=self.k, which=_FOR_HESSIANS.get(self.which, self.which), symmetric=True, rtol=self.rtol
                )
            nash = analysis.is_local_nash(points, gradient_tol=self.gradient_tol)
            minimax = analysis.is_local_minimax(points, gradient_tol=self.gradient_tol)
        limit, header = step_size_from(values, jacobian), self.header(game)
        spectra = {"Jacobian": ordered(found.get(self.which, values), self.which)[: self.k]} | {
            f"Hessian of {player}": own for player, own in hessians.items()
        }
        rows = [[str(n + 1), *(_shown(own, n) for own in spectra.values())] for n in range(len(spectra["Jacobian"]))]
        left, fastest = (ordered(values, which)[:1] for which in ("SR", "LI"))
        verdicts = (
            f"Leftmost eigenvalue found: {_shown(left, 0)}\nFastest rotation found: {_shown(fastest, 0)}\n"
            f"Stable step size for simultaneous descent: {limit}\nLocally Nash? {nash}\nLocally minimax? {minimax}"
        )
        print(
            as_text([heading(header), f"Eigenvalues of {_MEANINGS[self.which]}", Table(("", *spectra), rows), verdicts])
        )
        results = _summary(values, jacobian, self.k, self.which) | {
            "jacobian": [[value.real, value.imag] for value in spectra["Jacobian"].tolist()],
            "hessians": {player: own.real.tolist() for player, own in hessians.items()},
        }
        write_json(self.json, {**header, **results, "nash": asdict(nash), "minimax": asdict(minimax)})
        plot, axes = _plots.figure()
        _plots.draw_spectra(axes, spectra | {"Jacobian": values})
        return self._save(plot)

    def _drawn(self, draw: Callable[[], tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        """The arguments for each point. Points weigh the same, so batches of several sizes become one."""
        batches = [draw() for _ in range(self.batches)]
        try:
            joined = Microbatches(batches)
        except CurvganError:  # as for sequences of several lengths, whose batches have no one size
            return batches
        return batches if len(set(joined.weights)) == 1 else [(joined,)]

    def _follow(self) -> int:
        if self.checkpoint is None or self.step is not None:
            raise UsageError("--history follows a whole run. Give --checkpoint RUN, and no --step.")
        require_count("batch_size", self.batch_size)
        require_writable("--json", self.json)
        run = self.open_run(None)
        if len(run.steps) < 2:
            raise UsageError(f"The run in {self.checkpoint} has kept one step only. Train with --snapshot-every.")
        header, draw = self.header(run.game), run.batches(self.seed)
        batches, spectra, records = self._drawn(draw), {}, list[dict[str, Any]]()
        with progress() as report:
            for number, step in enumerate(run.steps):
                report(f"step {step}", number / len(run.steps))
                run.load(read_run(self.checkpoint, step)[0])
                with run.game.preserved(), ExitStack() as stack:
                    points = [stack.enter_context(run.game.linearize(*b, backend=self.backend)) for b in batches]
                    jacobian = analysis.average(point.jacobian() for point in points)
                    values = np.concatenate(list(edges(jacobian, k=self.k, rtol=self.rtol).values()))
                spectra[step] = values
                records.append({"step": step, **_summary(values, jacobian, self.k, self.which)})
        rows = [
            [str(step), *(_shown(ordered(v, which), 0) for which in ("LM", "SR", "LI"))] for step, v in spectra.items()
        ]
        print(as_text([heading(header), Table(("step", "largest", "leftmost", "fastest rotation"), rows)]))
        write_json(self.json, {**header, "history": records})
        return self._save(_plots.spectrum_history(spectra))

    def _save(self, plot: Any) -> int:
        with writing(self.plot):
            plot.savefig(self.plot)
        print(f"\nSaved {self.plot}")
        return 0


def _summary(values: np.ndarray, jacobian: Operator, k: int, which: str) -> dict[str, Any]:
    limit, (left, fastest) = step_size_from(values, jacobian), (ordered(values, edge)[0] for edge in ("SR", "LI"))
    return {
        "jacobian": [[value.real, value.imag] for value in ordered(values, which)[:k].tolist()],
        "which": which,
        "leftmost": [left.real, left.imag],
        "fastest_rotation": [fastest.real, fastest.imag],
        "step_size": {"value": limit.value if math.isfinite(limit.value) else None, "exact": limit.exact},
    }


def _shown(values: np.ndarray, position: int) -> str:
    if position >= len(values):
        return ""
    value = values[position]
    return f"{value.real:.4g}" + (f" {'+' if value.imag > 0 else '-'} {abs(value.imag):.4g}i" if value.imag else "")
