"""An operator's trace by Hutchinson's estimator, in all and layer by layer."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvgan._core.errors import CurvganError
from curvgan._core.text import Block, Record, Table, TableReport
from curvgan.analysis._probes import at_least_float32, layer_of, not_finite, random_signs
from curvgan.analysis._spectrum import side_of
from curvgan.linalg._operator import Map, as_operator

if TYPE_CHECKING:
    from curvgan._core.plots import Plot

_SHOWN_LAYERS = 20


class LayerTrace(NamedTuple):
    """The trace of one layer's diagonal block, its standard error, and the layer's count of trainable numbers."""

    value: float
    error: float
    size: int


@dataclass(frozen=True, repr=False)
class Trace(TableReport):
    """An estimate of an operator's trace, as ``analysis.trace`` returns it. ``float(trace)`` gives its value.

    Attributes:
        value: The estimate.
        error: Its standard error, which is infinite if there was only one probe.
        probes: The number of probes.
        layers: The ``value``, ``error`` and ``size`` of each layer's part, by the module's path. The values sum to the
            whole. It is empty for an operator that names no parameters.

    Examples:
        >>> trace = curvgan.analysis.trace(point.block("D", "D"), probes=8)
        >>> first_layer = trace.layers["D.main.0"].value
    """

    value: float
    error: float
    probes: int
    layers: Mapping[str, LayerTrace]

    def __float__(self) -> float:
        return self.value

    def figure(self) -> "Plot":
        """Return a Matplotlib figure with a bar and a standard error for each layer.

        Examples:
            >>> figure = curvgan.analysis.trace(point.block("D", "D"), probes=8).figure()
        """
        from curvgan.analysis._figures import trace_by_layer

        if not self.layers:
            raise CurvganError("This operator names no layers to draw. A Hessian and a game's whole Jacobian do.")
        return trace_by_layer(self.layers)

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield f"Trace {self.value:.4g} ± {self.error:.2g} (a standard error, from {self.probes:,} probes)"
        if len(self.layers) < 2:
            return
        largest = sorted(self.layers.items(), key=lambda item: -abs(item[1].value))[: None if full else _SHOWN_LAYERS]
        rows = [[name, f"{own.size:,}", f"{own.value:.4g}", f"{own.error:.2g}"] for name, own in largest]
        yield Table(("layer", "parameters", "trace", "error"), rows)
        if len(largest) < len(self.layers):
            yield f"{len(self.layers) - len(largest)} more are in `.layers`."

    def _plots(self) -> Iterable["Plot"]:
        return [self.figure()] if len(self.layers) > 1 else []

    def _records(self) -> Iterator[Record]:
        for name, own in self.layers.items():
            yield {"layer": name, "parameters": own.size, "trace": own.value, "error": own.error}
        size = sum(own.size for own in self.layers.values()) or None
        yield {"layer": "(all)", "parameters": size, "trace": self.value, "error": self.error}


def trace(operator: Map, probes: int = 64, *, seed: int = 0, like: Tensor | None = None) -> Trace:
    """Estimate an operator's trace as the mean of ``v . A v`` over vectors of random signs (Hutchinson 1989).

    Each layer's part of that sum estimates the trace of its own block, so the layers cost no extra products.

    Args:
        operator: A square operator, such as ``curvgan.hessian(...)`` or ``point.jacobian()``. It may also be a matrix,
            or a function of a vector.
        probes: The number of products. Four times as many halve the error.
        seed: Chooses the vectors. The global random state is not used.
        like: For a function, a flat vector with the size, dtype and device of its argument.

    Returns:
        The estimate with its standard error, in total and for each layer.

    Examples:
        >>> trace = curvgan.analysis.trace(point.block("D", "D"), probes=8)
    """
    operator = as_operator(operator, like)
    side = side_of(operator)
    sizes = [shape.numel() for shape in operator.parameters.values()] if operator.parameters else [side]
    rows = []
    for probe in random_signs(operator, probes, seed):
        terms = at_least_float32(operator @ probe) * probe
        rows.append(torch.stack([part.sum() for part in terms.split(sizes)]))
    # There is a row for each probe, and a column for each parameter.
    samples = torch.stack(rows).cpu().double().numpy()
    if not np.isfinite(samples).all():
        raise not_finite()

    sums: dict[str, np.ndarray] = {}
    counts = Counter[str]()
    for column, path in enumerate(operator.parameters or ()):
        layer = layer_of(path)
        sums[layer] = sums.get(layer, 0) + samples[:, column]
        counts[layer] += sizes[column]
    layers = {layer: LayerTrace(*_mean_and_error(own), counts[layer]) for layer, own in sums.items()}
    return Trace(*_mean_and_error(samples.sum(1)), probes, layers)


def _mean_and_error(samples: np.ndarray) -> tuple[float, float]:
    error = float(samples.std(ddof=1)) / math.sqrt(len(samples)) if len(samples) > 1 else math.inf
    return float(samples.mean()), error
