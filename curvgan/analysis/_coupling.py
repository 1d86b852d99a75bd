"""A map of how strongly each layer of one player is coupled to each layer of another."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from curvgan._core.text import Block, Record, Table, TableReport
from curvgan._game.linearization import Linearization
from curvgan._game.parts import Name
from curvgan.analysis._probes import at_least_float32, layer_of, random_signs, require_whole
from curvgan.analysis._spectrum import average
from curvgan.analysis._verdicts import Points, listed
from curvgan.linalg._solvers import length

if TYPE_CHECKING:
    from curvgan._core.plots import Plot

_SHOWN_PAIRS = 10
_MOST_SEED = 2**63 - 1


@dataclass(frozen=True, repr=False, eq=False)
class Coupling(TableReport):
    """The sizes of the blocks between layers, as ``analysis.coupling`` returns them.

    Attributes:
        rows: The paths of the row player's layers that hold trainable weights. A layer's children are not part of it.
        columns: Those of the column player.
        norms: An array with the estimated Frobenius norm of the block between each row and each column.
        errors: Their standard errors, which are infinite if there was only one probe.
        probes: The number of probes for each column.

    Examples:
        >>> coupling = curvgan.analysis.coupling(point, "G", "D", probes=2)
        >>> coupling.norms.shape == (len(coupling.rows), len(coupling.columns))
        True
    """

    rows: list[str]
    columns: list[str]
    norms: np.ndarray
    errors: np.ndarray
    probes: int

    def figure(self) -> "Plot":
        """Return a Matplotlib figure with a heat map of the norms.

        Examples:
            >>> curvgan.analysis.coupling(point, "G", "D", probes=2).figure().savefig("coupling.pdf")
        """
        from curvgan.analysis._figures import heat_map

        return heat_map(self.rows, self.columns, self.norms)

    def to_dict(self) -> dict[str, Any]:
        """Return the results as plain data, which JSON can hold.

        Examples:
            >>> norms = curvgan.analysis.coupling(point, "G", "D", probes=2).to_dict()["norms"]
        """
        errors = self.errors.tolist() if self.probes > 1 else None
        layers = {"rows": list(self.rows), "columns": list(self.columns)}
        return {**layers, "norms": self.norms.tolist(), "errors": errors, "probes": self.probes}

    def _blocks(self, full: bool) -> Iterator[Block]:
        whole = float(np.linalg.norm(self.norms))
        yield f"Coupling between layers: a Frobenius norm of {whole:.4g} in all, from {self.probes:,} probes a column"
        pairs = sorted(np.ndindex(self.norms.shape), key=lambda pair: -self.norms[pair])
        shown = pairs[: None if full else _SHOWN_PAIRS]
        lines = [
            [
                self.rows[row],
                self.columns[column],
                f"{self.norms[row, column]:.3g}",
                f"{self.errors[row, column]:.2g}",
                f"{(self.norms[row, column] / (whole or 1)) ** 2:.1%}",
            ]
            for row, column in shown
        ]
        yield Table(("row", "column", "norm", "error", "share of the square"), lines, labels=2)
        if len(shown) < len(pairs):
            yield f"{len(pairs) - len(shown)} weaker pairs are in `.norms`."

    def _plots(self) -> Iterable["Plot"]:
        return [self.figure()]

    def _records(self) -> Iterator[Record]:
        for row, column in np.ndindex(self.norms.shape):
            values = {"norm": float(self.norms[row, column]), "error": float(self.errors[row, column])}
            yield {"row": self.rows[row], "column": self.columns[column], **values}


def coupling(point: Points, row: Name = "G", column: Name = "D", probes: int = 8, *, seed: int = 0) -> Coupling:
    """Estimate the Frobenius norm of the block between each layer of one player and each layer of another.

    For a vector ``v`` of random signs on one column layer, the mean of ``|B v|²`` is the square of that norm. One
    product gives it for all the row layers, so the map takes one for each probe and column layer.

    Args:
        point: A point from ``game.linearize``, or a list of points whose blocks are averaged.
        row: The player whose gradient is differentiated, or a module inside it.
        column: The one in whose parameters it is differentiated. If that is ``row``, the map is of a Hessian.
        probes: The number of products for each column layer. Four times as many halve the error.
        seed: Chooses the vectors. The global random state is not used.

    Returns:
        The layers and the norms, which print as a table and draw as a heat map.

    Examples:
        >>> coupling = curvgan.analysis.coupling(point, "G", "D", probes=4)
        >>> coupling.rows[0]
        'G.main.0'
    """
    require_whole("seed", seed, 0, _MOST_SEED)
    points = listed(point)
    rows, columns = (_layers_of(points[0], name) for name in (row, column))
    row_paths = [path for shapes in rows.values() for path in shapes]
    row_sizes = [sum(shape.numel() for shape in shapes.values()) for shapes in rows.values()]
    found = []
    for number, shapes in enumerate(columns.values()):
        block = average(own.block(row_paths, list(shapes)) for own in points)
        for probe in random_signs(block, probes, (seed + number) % _MOST_SEED):
            found.append(torch.stack([length(part) for part in at_least_float32(block @ probe).split(row_sizes)]))
    squares = torch.stack(found).cpu().double().numpy().reshape(len(columns), probes, len(rows)) ** 2
    norms = np.sqrt(squares.mean(1).T)
    errors = np.full_like(norms, math.inf)
    if probes > 1:  # The error of a square root is half that of the square, divided by the root.
        errors = squares.std(1, ddof=1).T / math.sqrt(probes) / (2 * np.where(norms > 0, norms, 1))
    return Coupling(list(rows), list(columns), norms, errors, probes)


def _layers_of(point: Linearization, name: Name) -> dict[str, dict[str, torch.Size]]:
    """Return the shapes of each layer's own trainable parameters, by the layer's path and then by theirs."""
    layers: dict[str, dict[str, torch.Size]] = {}
    for path, shape in (point.block(name, name).parameters or {}).items():
        if shape.numel():
            layers.setdefault(layer_of(path), {})[path] = shape
    return layers
