"""All that ``curvgan spectrum`` tells of a game, at one point or over training."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from curvgan._text import Block, Record, Table, TableReport
from curvgan.analysis._density import GameDensity, game_density
from curvgan.analysis._probes import MOST_PROBES, require_whole
from curvgan.analysis._spectrum import DENSE_SIDE, StepSize, average, edges, eigenvalues, ordered, step_size_from
from curvgan.analysis._trace import Trace, trace
from curvgan.analysis._verdicts import Points, Verdict, is_local_minimax, is_local_nash, listed, require_tolerance

if TYPE_CHECKING:
    from curvgan._plots import Plot

_MEANINGS = {
    f"{end[0].upper()}{part[0].upper()}": f"{end} {part}"
    for end in ("largest", "smallest")
    for part in ("magnitude", "real part", "imaginary part")
}
_FOR_HESSIANS = {"LI": "LM", "SI": "LM"}  # their eigenvalues are real
_TRACE_PROBES = 8  # for each probe of a density, which takes many more products


class Survey(NamedTuple):
    """A game's curvature at one point.

    Attributes:
        leading: The Jacobian's eigenvalues that were asked for.
        outermost: Those, and the others that were found at the edges of its spectrum.
        density: ``None`` where no probes were asked for. Then ``traces`` is empty.
        traces: Of each player's own Hessian.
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
    if which != "LM" and (jacobian.shape[0] > DENSE_SIDE or which not in _MEANINGS):
        found[which] = eigenvalues(jacobian, k=k, which=which, rtol=rtol)
    outermost = np.concatenate(list(found.values()))
    traces = {
        player: trace(average(own.block(player, player) for own in points), _TRACE_PROBES * probes)
        for player in (points[0].players if probes else ())
    }
    leading = ordered(found.get(which, outermost), which)[:k]
    return Survey(leading, outermost, which, step_size_from(outermost, jacobian), density, traces)


@dataclass(frozen=True, repr=False, eq=False)
class Spectrum(TableReport):
    """What ``analysis.spectrum`` returns. ``hessians`` has the leading eigenvalues of each player's own Hessian."""

    jacobian: Survey
    hessians: Mapping[str, np.ndarray]
    nash: Verdict
    minimax: Verdict

    def figure(self) -> "Plot":
        """The eigenvalues in the complex plane, and the densities of the symmetric part and of the rotation."""
        from curvgan.analysis._figures import spectrum

        return spectrum(self._by_operator() | {"Jacobian": self.jacobian.outermost}, self.jacobian)

    def to_dict(self) -> dict[str, Any]:
        """The same, as plain data."""
        hessians = {player: own.real.tolist() for player, own in self.hessians.items()}
        verdicts = {"nash": asdict(self.nash), "minimax": asdict(self.minimax)}
        return {**self.jacobian.to_dict(), "hessians": hessians, **verdicts}

    def _by_operator(self) -> dict[str, np.ndarray]:
        return {"Jacobian": self.jacobian.leading} | {f"Hessian of {name}": own for name, own in self.hessians.items()}

    def _blocks(self, full: bool) -> Iterator[Block]:
        own = self.jacobian
        columns = self._by_operator()
        yield f"Eigenvalues of {_MEANINGS[own.which]}"
        rows = [
            [str(place + 1), *(_shown(values[place]) if place < len(values) else "" for values in columns.values())]
            for place in range(len(own.leading))
        ]
        yield Table(("", *columns), rows)
        lines = [
            f"Leftmost eigenvalue found: {_shown(own.edge('SR'))}",
            f"Fastest rotation found: {_shown(own.edge('LI'))}",
            *(f"Trace of the Hessian of {player}: {_with_error(found)}" for player, found in own.traces.items()),
            f"Stable step size for simultaneous descent: {own.step_size}",
            f"Locally Nash? {self.nash}",
            f"Locally minimax? {self.minimax}",
        ]
        yield "\n".join(lines)

    def _plots(self) -> Iterable["Plot"]:
        return [self.figure()]

    def _records(self) -> Iterator[Record]:
        for operator, values in self._by_operator().items():
            for place, value in enumerate(values.tolist(), 1):
                yield {"operator": operator, "rank": place, "real": value.real, "imaginary": value.imag}


def spectrum(
    point: Points,
    *,
    k: int = 6,
    which: str = "LM",
    rtol: float = 1e-2,
    probes: int = 2,
    steps: int = 32,
    gradient_tol: float = 1e-5,
) -> Spectrum:
    """A game's leading eigenvalues, densities, traces and stability, as ``curvgan spectrum`` reports them.

    Args:
        point: From ``game.linearize``, or a list of points whose operators are averaged.
        k: Eigenvalues for each operator. ``which`` and ``rtol`` are those of ``eigenvalues``.
        probes: For each density, with ``steps`` Lanczos steps. A trace gets eight times as many. 0 leaves both out.
        gradient_tol: The field's largest norm at a point that counts as stationary.

    Example:
        ``spectrum(game.linearize(*batch)).figure().savefig("spectrum.pdf")``
    """
    require_tolerance(gradient_tol)
    points = listed(point)
    jacobian = survey(points, k=k, which=which, rtol=rtol, probes=probes, steps=steps)
    blocks = {player: average(own.block(player, player) for own in points) for player in points[0].players}
    wanted = _FOR_HESSIANS.get(which, which)
    return Spectrum(
        jacobian,
        {player: eigenvalues(block, k=k, which=wanted, rtol=rtol) for player, block in blocks.items()},
        is_local_nash(points, gradient_tol=gradient_tol),
        is_local_minimax(points, gradient_tol=gradient_tol),
    )


@dataclass(frozen=True, repr=False, eq=False)
class SpectrumHistory(TableReport):
    """What ``Run.spectrum_history`` returns. ``surveys`` has the game's curvature at each kept step."""

    surveys: Mapping[int, Survey]

    def figure(self) -> "Plot":
        """The outermost eigenvalues, each player's trace, and the two densities, over training."""
        from curvgan.analysis._figures import history

        return history(self.surveys)

    def to_dict(self) -> dict[str, Any]:
        """The same, as plain data."""
        return {"history": [{"step": step, **own.to_dict()} for step, own in self.surveys.items()]}

    def _blocks(self, full: bool) -> Iterator[Block]:
        players = next(iter(self.surveys.values())).traces
        rows = [
            [
                str(step),
                *(_shown(own.edge(edge)) for edge in ("LM", "SR", "LI")),
                *map(_with_error, own.traces.values()),
            ]
            for step, own in self.surveys.items()
        ]
        yield Table(("step", "largest", "leftmost", "fastest rotation", *(f"trace, {name}" for name in players)), rows)

    def _plots(self) -> Iterable["Plot"]:
        return [self.figure()]

    def _records(self) -> Iterator[Record]:
        for step, own in self.surveys.items():
            record: dict[str, object] = {"step": step}
            for name, edge in (("largest", "LM"), ("leftmost", "SR"), ("fastest_rotation", "LI")):
                record |= {f"{name}_real": own.edge(edge).real, f"{name}_imaginary": own.edge(edge).imag}
            for player, found in own.traces.items():
                record |= {f"trace_{player}": found.value, f"trace_error_{player}": found.error}
            yield record


def _with_error(found: Trace) -> str:
    return f"{found.value:,.0f} ± {found.error:,.0f}" if found.error >= 10 else f"{found.value:.4g} ± {found.error:.2g}"


def _shown(value: complex) -> str:
    return f"{value.real:.4g}" + (f" {'+' if value.imag > 0 else '-'} {abs(value.imag):.4g}i" if value.imag else "")
