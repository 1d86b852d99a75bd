"""The outermost eigenvalues, the traces and the densities of a game's Jacobian."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from curvgan.analysis._density import GameDensity, game_density
from curvgan.analysis._probes import MOST_PROBES, require_whole
from curvgan.analysis._spectrum import DENSE_SIDE, StepSize, average, edges, eigenvalues, ordered, step_size_from
from curvgan.analysis._trace import Trace, trace
from curvgan.analysis._verdicts import Points, listed

if TYPE_CHECKING:
    pass

# A trace gets this many probes for each probe of a density, since each of its probes takes only one product.
_TRACE_PROBES = 8


MEANINGS = {
    f"{end[0].upper()}{part[0].upper()}": f"{end} {part}"
    for end in ("largest", "smallest")
    for part in ("magnitude", "real part", "imaginary part")
}


class Survey(NamedTuple):
    """A game's curvature at one point, as found in a ``Spectrum`` and a ``SpectrumHistory``.

    Attributes:
        leading: The Jacobian's eigenvalues that were asked for.
        outermost: Those, and the others that were found at the edges of its spectrum.
        which: The order in which ``leading`` was chosen, as for ``eigenvalues``.
        step_size: The limit for simultaneous gradient descent.
        density: The Jacobian's two densities, or ``None`` if ``probes`` was 0.
        traces: The trace of each player's own Hessian. It is empty if ``probes`` was 0.

    Examples:
        >>> survey = curvgan.analysis.spectrum(point, probes=0).jacobian
        >>> fastest_rotation = survey.outermost.imag.max()
    """

    leading: np.ndarray
    outermost: np.ndarray
    which: str
    step_size: StepSize
    density: GameDensity | None
    traces: Mapping[str, Trace]

    def edge(self, which: str) -> complex:
        return complex(ordered(self.outermost, which)[0])

    def to_dict(self) -> dict[str, Any]:
        limit = self.step_size.value
        parts = {"symmetric": self.density.symmetric, "rotation": self.density.rotation} if self.density else {}
        return {
            "jacobian": [[value.real, value.imag] for value in self.leading.tolist()],
            "which": self.which,
            "leftmost": [self.edge("SR").real, self.edge("SR").imag],
            "fastest_rotation": [self.edge("LI").real, self.edge("LI").imag],
            "step_size": {"value": limit if math.isfinite(limit) else None, "exact": self.step_size.exact},
            "traces": {player: {"value": own.value, "error": own.error} for player, own in self.traces.items()},
            "densities": {
                part: {"nodes": own.nodes.tolist(), "weights": own.weights.tolist()} for part, own in parts.items()
            },
        }


def require_probes(probes: int) -> None:
    require_whole("probes", probes, 0, MOST_PROBES // _TRACE_PROBES)


def survey(
    point: Points, *, k: int = 6, which: str = "LM", rtol: float = 1e-2, probes: int = 2, steps: int = 32
) -> Survey:
    require_probes(probes)
    points = listed(point)
    jacobian = average(own.jacobian() for own in points)
    density = game_density(jacobian, probes, steps) if probes else None
    found = edges(jacobian, k=k, rtol=rtol)
    if which != "LM" and (jacobian.shape[0] > DENSE_SIDE or which not in MEANINGS):
        found[which] = eigenvalues(jacobian, k=k, which=which, rtol=rtol)
    outermost = np.concatenate(list(found.values()))
    traces = {
        player: trace(average(own.block(player, player) for own in points), _TRACE_PROBES * probes)
        for player in (points[0].players if probes else ())
    }
    leading = ordered(found.get(which, outermost), which)[:k]
    return Survey(leading, outermost, which, step_size_from(outermost, jacobian), density, traces)
