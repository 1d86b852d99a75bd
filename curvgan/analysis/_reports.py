"""All that ``curvgan spectrum`` tells of a game, at one point or over training."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from curvgan._core.text import Block, Record, Table, TableReport
from curvgan.analysis._spectrum import average, eigenvalues
from curvgan.analysis._survey import MEANINGS, Survey, survey
from curvgan.analysis._trace import Trace
from curvgan.analysis._verdicts import Points, Verdict, is_local_minimax, is_local_nash, listed, require_tolerance

if TYPE_CHECKING:
    from curvgan._core.plots import Plot


# A Hessian's eigenvalues are real, so they cannot be sorted by their imaginary parts.
_FOR_HESSIANS = {"LI": "LM", "SI": "LM"}


@dataclass(frozen=True, repr=False, eq=False)
class Spectrum(TableReport):
    """A game's curvature and stability at one point, as ``analysis.spectrum`` returns them.

    Attributes:
        jacobian: The Jacobian's eigenvalues, densities and stable step size, and each player's trace.
        hessians: The leading eigenvalues of each player's own Hessian.
        nash: Whether the point is a local Nash equilibrium.
        minimax: Whether the point is a local minimax point.

    Examples:
        >>> spectrum = curvgan.analysis.spectrum(point, probes=0)
        >>> spectrum.nash.answer
        'no'
    """

    jacobian: Survey
    hessians: Mapping[str, np.ndarray]
    nash: Verdict
    minimax: Verdict

    def figure(self) -> "Plot":
        """Return a Matplotlib figure of the eigenvalues in the complex plane, and of the two densities.

        Examples:
            >>> figure = curvgan.analysis.spectrum(point, probes=0).figure()
        """
        from curvgan.analysis._survey_figures import spectrum

        return spectrum(self._by_operator() | {"Jacobian": self.jacobian.outermost}, self.jacobian)

    def to_dict(self) -> dict[str, Any]:
        """Return the results as plain data, which JSON can hold.

        Examples:
            >>> data = curvgan.analysis.spectrum(point, probes=0).to_dict()
        """
        hessians = {player: own.real.tolist() for player, own in self.hessians.items()}
        verdicts = {"nash": asdict(self.nash), "minimax": asdict(self.minimax)}
        return {**self.jacobian.to_dict(), "hessians": hessians, **verdicts}

    def _by_operator(self) -> dict[str, np.ndarray]:
        return {"Jacobian": self.jacobian.leading} | {f"Hessian of {name}": own for name, own in self.hessians.items()}

    def _blocks(self, full: bool) -> Iterator[Block]:
        own = self.jacobian
        columns = self._by_operator()
        yield f"Eigenvalues of {MEANINGS[own.which]}"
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
    """Measure a game's leading eigenvalues, densities, traces and stability, as ``curvgan spectrum`` does.

    Args:
        point: A point from ``game.linearize``, or a list of points whose operators are averaged.
        k: The number of eigenvalues for each operator.
        which: As for ``eigenvalues``.
        rtol: As for ``eigenvalues``.
        probes: The number of probes for each density. A trace gets eight times as many. 0 skips both.
        steps: The number of Lanczos steps from each probe.
        gradient_tol: A point counts as stationary if the field's norm is at most this.

    Returns:
        A report that prints as a table.

    Examples:
        >>> curvgan.analysis.spectrum(point, probes=1, steps=8).figure().savefig("spectrum.pdf")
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
    """A game's curvature over training, as ``Run.spectrum_history`` returns it.

    Attributes:
        surveys: The curvature at each kept step.

    Examples:
        >>> history = run.spectrum_history(probes=0)
        >>> list(history.surveys)
        [0, 2]
    """

    surveys: Mapping[int, Survey]

    def figure(self) -> "Plot":
        """Return a Matplotlib figure of the outermost eigenvalues, the traces and the densities over training.

        Examples:
            >>> figure = run.spectrum_history(probes=0).figure()
        """
        from curvgan.analysis._survey_figures import history

        return history(self.surveys)

    def to_dict(self) -> dict[str, Any]:
        """Return the results as plain data, which JSON can hold.

        Examples:
            >>> steps = run.spectrum_history(probes=0).to_dict()["history"]
        """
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
