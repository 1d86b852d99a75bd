"""``curvgan spectrum``."""

import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from curvgan import _plots, analysis
from curvgan._cli.options import GameOptions
from curvgan._cli.output import heading, progress, write_json
from curvgan._cli.usage import blamed_on_flags, require_backends, require_image, require_positive
from curvgan._errors import UsageError
from curvgan._text import Table, as_text
from curvgan.analysis._spectrum import DENSE_SIDE, edges, ordered, step_size_from
from curvgan.analysis._verdicts import require_tolerance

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
    plot: Path = Path("spectrum.png")
    """Where to draw the eigenvalues in the complex plane."""

    def run(self) -> int:
        require_positive("--k", self.k)
        require_positive("--batches", self.batches)
        require_backends([self.backend or "auto"])
        require_image("--plot", self.plot)
        if not 0 < self.rtol < 1:
            raise UsageError(f"--rtol must lie between 0 and 1, not {self.rtol}.")
        with blamed_on_flags():
            require_tolerance(self.gradient_tol)
        game, draw = self.open()
        with ExitStack() as stack, progress() as report:
            points = [stack.enter_context(game.linearize(*draw(), backend=self.backend)) for _ in range(self.batches)]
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
        results: dict[str, Any] = {
            "jacobian": [[value.real, value.imag] for value in spectra["Jacobian"].tolist()],
            "which": self.which,
            "leftmost": [left[0].real, left[0].imag],
            "fastest_rotation": [fastest[0].real, fastest[0].imag],
            "hessians": {player: own.real.tolist() for player, own in hessians.items()},
            "step_size": {"value": limit.value if math.isfinite(limit.value) else None, "exact": limit.exact},
        }
        write_json(self.json, {**header, **results, "nash": asdict(nash), "minimax": asdict(minimax)})
        plot, axes = _plots.figure()
        _plots.draw_spectra(axes, spectra | {"Jacobian": values})
        plot.savefig(self.plot)
        print(f"\nSaved {self.plot}")
        return 0


def _shown(values: np.ndarray, position: int) -> str:
    if position >= len(values):
        return ""
    value = values[position]
    return f"{value.real:.4g}" + (f" {'+' if value.imag > 0 else '-'} {abs(value.imag):.4g}i" if value.imag else "")
