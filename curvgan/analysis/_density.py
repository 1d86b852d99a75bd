"""Spectral densities by stochastic Lanczos quadrature (Golub and Meurant 2010; Ghorbani et al. 2019)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan._core.text import Block, Record, Table, TableReport
from curvgan.analysis._probes import at_least_float32, not_finite, random_signs, require_whole
from curvgan.analysis._spectrum import side_of
from curvgan.linalg._operator import Map, Operator, as_operator
from curvgan.linalg._solvers import length

if TYPE_CHECKING:
    from curvgan._core.plots import Plot

MOST_STEPS = 2000
# Up to this many entries, the whole Lanczos basis is kept and each new vector is made orthogonal to it. Beyond that,
# only the last two vectors are. Rounding then repeats the outermost nodes and splits their weight among the copies,
# which does not change the density.
_BASIS_ENTRIES = 1 << 20


class Curve(NamedTuple):
    """A smoothed density: ``density[i]`` is its height at ``eigenvalues[i]``."""

    eigenvalues: np.ndarray
    density: np.ndarray


@dataclass(frozen=True, repr=False, eq=False)
class Density(TableReport):
    """An estimate of how an operator's eigenvalues are distributed, as ``analysis.density`` returns it.

    ``weights @ f(nodes)`` estimates the mean of any function ``f`` over the eigenvalues.

    Attributes:
        nodes: The approximate eigenvalues from all probes, in ascending order.
        weights: The share of the eigenvalues that each node stands for. They sum to 1.
        size: The number of eigenvalues that the operator has.

    Examples:
        >>> density = curvgan.analysis.density(point.block("D", "D"), probes=2, steps=16)
        >>> negative_share = density.weights[density.nodes < 0].sum()
    """

    nodes: np.ndarray
    weights: np.ndarray
    size: int

    def curve(self, width: float | None = None) -> Curve:
        """Smooth the density by putting a Gaussian at each node.

        Args:
            width: The Gaussians' standard deviation. The default is a hundredth of the nodes' range.

        Returns:
            The pair of arrays ``(eigenvalues, density)``.

        Examples:
            >>> x, y = curvgan.analysis.density(point.block("D", "D"), probes=2, steps=16).curve()
        """
        if width is None:
            width = 0.01 * (float(np.ptp(self.nodes)) or float(abs(self.nodes[0])) or 1)
        if not 0 < width < math.inf:
            raise CurvganError(f"width must be a finite number above zero, not {width!r}.")
        low = self.nodes[0] - 5 * width
        high = self.nodes[-1] + 5 * width
        places = np.linspace(low, high, int(np.clip(8 * (high - low) / width, 200, 20_000)))
        heights = np.zeros_like(places)
        for node, weight in zip(self.nodes, self.weights, strict=True):
            heights += weight * np.exp(-0.5 * ((places - node) / width) ** 2)
        return Curve(places, heights / (width * math.sqrt(2 * math.pi)))

    def figure(self, width: float | None = None) -> "Plot":
        """Return a Matplotlib figure of the smoothed density, on a logarithmic axis.

        Args:
            width: As for ``curve``.

        Examples:
            >>> figure = curvgan.analysis.density(point.block("D", "D"), probes=2, steps=16).figure()
        """
        from curvgan.analysis._figures import densities

        return densities({"eigenvalue": self}, width)

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield f"Spectral density of {self.size:,} eigenvalues"
        yield Table(_HEADERS, [_cells(self)], labels=0)

    def _plots(self) -> Iterable["Plot"]:
        return [self.figure()]

    def _records(self) -> Iterator[Record]:
        for node, weight in zip(self.nodes.tolist(), self.weights.tolist(), strict=True):
            yield {"node": node, "weight": weight}


_HEADERS = "least", "greatest", "mean", "root mean square"


def _cells(own: Density) -> list[str]:
    numbers = own.nodes[0], own.nodes[-1], own.weights @ own.nodes, math.sqrt(own.weights @ own.nodes**2)
    return [f"{value:.4g}" for value in numbers]


@dataclass(frozen=True, repr=False, eq=False)
class GameDensity(TableReport):
    """The two densities of a game's Jacobian ``J``, as ``analysis.game_density`` returns them.

    Attributes:
        symmetric: The density of ``(J + J.T) / 2``, the part that attracts or repels.
        rotation: The density of ``(J - J.T) / 2``. Its eigenvalues are imaginary, and the nodes are their imaginary
            parts.

    Examples:
        >>> densities = curvgan.analysis.game_density(point.jacobian(), probes=2, steps=16)
        >>> fastest_rotation = densities.rotation.nodes.max()
    """

    symmetric: Density
    rotation: Density

    def figure(self, width: float | None = None) -> "Plot":
        """Return a Matplotlib figure of the two smoothed densities, side by side.

        Args:
            width: As for ``Density.curve``.

        Examples:
            >>> figure = curvgan.analysis.game_density(point.jacobian(), probes=2, steps=16).figure()
        """
        from curvgan.analysis._figures import ROTATION, SYMMETRIC, densities

        return densities({SYMMETRIC: self.symmetric, ROTATION: self.rotation}, width)

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield f"Spectral densities of a Jacobian of {self.symmetric.size:,} rows"
        # The rotation's mean is exactly zero, so its rounding error is not shown.
        least, greatest, _, size = _cells(self.rotation)
        rows = [["symmetric", *_cells(self.symmetric)], ["rotation", least, greatest, "0", size]]
        yield Table(("part", *_HEADERS), rows)

    def _plots(self) -> Iterable["Plot"]:
        return [self.figure()]

    def _records(self) -> Iterator[Record]:
        for part, own in (("symmetric", self.symmetric), ("rotation", self.rotation)):
            for node, weight in zip(own.nodes.tolist(), own.weights.tolist(), strict=True):
                yield {"part": part, "node": node, "weight": weight}


def density(operator: Map, probes: int = 8, steps: int = 64, *, seed: int = 0, like: Tensor | None = None) -> Density:
    """Estimate how the eigenvalues of a symmetric operator are distributed. This takes ``probes * steps`` products.

    Args:
        operator: A symmetric operator, such as ``curvgan.hessian(...)`` or ``point.block("D", "D")``. It may also be a
            matrix, or a function of a vector.
        probes: The number of random starting vectors. More of them give less noisy weights.
        steps: The number of Lanczos steps from each vector. More of them resolve finer detail.
        seed: Chooses the starting vectors. The global random state is not used.
        like: For a function, a flat vector with the size, dtype and device of its argument.

    Returns:
        The estimated density.

    Examples:
        >>> density = curvgan.analysis.density(point.block("D", "D"), probes=2, steps=16)
        >>> density.figure().savefig("density.pdf")
    """
    operator = as_operator(operator, like)
    side_of(operator)
    return _quadrature(operator, probes, steps, seed, is_skew=False)


def game_density(jacobian: Operator, probes: int = 8, steps: int = 64, *, seed: int = 0) -> GameDensity:
    """Estimate the densities of a Jacobian's symmetric and antisymmetric parts. This takes ``4 * probes * steps``
    products.

    The real parts of the Jacobian's own eigenvalues lie within the range of the first density, and their imaginary
    parts within that of the second.

    Args:
        jacobian: A square operator, such as ``point.jacobian()``.
        probes: As for ``density``.
        steps: As for ``density``.
        seed: As for ``density``.

    Returns:
        Both densities.

    Examples:
        >>> densities = curvgan.analysis.game_density(point.jacobian(), probes=2, steps=16)
    """
    side_of(jacobian)
    symmetric = (jacobian + jacobian.T) / 2
    rotation = (jacobian - jacobian.T) / 2
    symmetric.is_symmetric = True
    return GameDensity(
        _quadrature(symmetric, probes, steps, seed, is_skew=False),
        _quadrature(rotation, probes, steps, seed, is_skew=True),
    )


def _quadrature(operator: Operator, probes: int, steps: int, seed: int, *, is_skew: bool) -> Density:
    require_whole("steps", steps, 1, MOST_STEPS)
    side = operator.shape[0]
    nodes = []
    weights = []
    for probe in random_signs(operator, probes, seed):
        values, vectors = np.linalg.eigh(_tridiagonal(operator, probe, min(steps, side), is_skew=is_skew))
        nodes.append(values)
        weights.append(vectors[0] ** 2 / probes)
    order = np.concatenate(nodes).argsort()
    return Density(np.concatenate(nodes)[order], np.concatenate(weights)[order], side)


def _tridiagonal(operator: Operator, probe: Tensor, steps: int, *, is_skew: bool) -> np.ndarray:
    """Return the tridiagonal Lanczos matrix.

    A skew operator ``A`` has the same recurrence with a zero diagonal, which gives the matrix of ``i A``.
    """
    keeps_all = steps * len(probe) <= _BASIS_ENTRIES
    current = at_least_float32(probe) / math.sqrt(len(probe))
    previous = torch.zeros_like(current)
    basis = current.new_empty(steps * keeps_all, len(probe))
    diagonal = []
    beside = [0.0]
    scale = 0.0
    for step in range(steps):
        image = at_least_float32(operator @ current.to(operator.dtype))
        with torch.autocast(probe.device.type, enabled=False):
            along_previous = previous @ image
            rest = image.addcmul(previous, along_previous, value=-1)
            along_current = current @ rest
            rest.addcmul_(current, along_current, value=-1)
            if keeps_all:
                basis[step] = current
                rest -= basis[: step + 1].T @ (basis[: step + 1] @ rest)
            above, alpha, beta = torch.stack([along_previous, along_current, length(rest)]).tolist()
        if not math.isfinite(above + alpha + beta):
            raise not_finite()
        scale = max(scale, abs(alpha), beta)
        if not (is_skew or operator.is_symmetric):
            _require_symmetric(abs(above - beside[-1]) / (scale or 1), operator.dtype)
        diagonal.append(0.0 if is_skew else alpha)
        # The probe has no component along any further eigenvector.
        if beta <= 10 * torch.finfo(rest.dtype).eps * scale:
            break
        beside.append(beta)
        previous = current
        current = rest.div_(beta)
    couplings = beside[1 : len(diagonal)]
    return np.diag(diagonal) + np.diag(couplings, 1) + np.diag(couplings, -1)


def _require_symmetric(mismatch: float, dtype: torch.dtype) -> None:
    """Raise unless ``mismatch``, the relative gap between two mirrored entries of the Lanczos matrix, is within
    rounding.
    """
    if mismatch > {torch.float64: 1e-6, torch.float32: 3e-3}.get(dtype, 0.05):
        raise CurvganError(
            "density needs a symmetric operator, and this one is not. For a game's Jacobian use "
            "analysis.game_density, which takes its symmetric part and its rotation."
        )
