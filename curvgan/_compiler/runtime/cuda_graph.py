"""Replays a function as one CUDA graph, where that is possible and gives the function's own results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from curvgan._compiler.graph import alike, without_repeats
from curvgan._compiler.runtime.distances import distances, lengths
from curvgan._errors import first_line, warn
from curvgan._evaluation.program import family
from curvgan._torch_internals import copy_each

Function = Callable[..., Sequence[Tensor]]
# Gives the function's outputs on these inputs, and a call that recomputes them in place.
Capture = Callable[[Function, Sequence[Tensor]], tuple[Sequence[Tensor], Callable[[], None]]]

_MASKED = "index", "index_put", "masked_select", "masked_scatter"


def capture(function: Function, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Callable[[], None]]:
    with torch.cuda.device(inputs[0].device):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                function(*inputs)  # libraries set up their workspace for a stream here, which a capture forbids
                # In the global mode, a DataLoader's pinning thread would void the capture.
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    outputs = function(*inputs)
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(side)
    return outputs, graph.replay


def capture_on(device: torch.device) -> Capture | None:
    return capture if device.type == "cuda" else None


def obstacle_in(graph: fx.Graph, inputs: Sequence[Tensor]) -> str | None:
    """Why a capture would fail or go stale, if that can be foreseen."""
    if len({tensor.device for tensor in inputs}) > 1:
        return "it reads tensors on several devices"
    for node in graph.nodes:
        op: Any = node.target
        if node.op != "call_function" or not hasattr(op, "tags"):
            continue
        name, operands = family(op), (source.meta.get("val") for source in node.all_input_nodes)
        masks = name in _MASKED and any(getattr(value, "dtype", None) == torch.bool for value in operands)
        shaped_by_values = torch.Tag.dynamic_output_shape in op.tags and name not in _MASKED
        checks_errors = "linalg" in name and "norm" not in name
        if masks or shaped_by_values or checks_errors or torch.Tag.data_dependent_output in op.tags:
            return f"{name} waits for the host"
    return None


class Capturing:
    """What is known about capturing one compiled function. A failure is told once, and never tried again."""

    def __init__(self, capture: Capture, obstacle: str | None) -> None:
        self.capture: Capture | None = capture
        self._obstacle = obstacle

    def is_possible(self) -> bool:
        if self.capture is not None and self._obstacle is not None:
            self.give_up(self._obstacle)
        return self.capture is not None

    def give_up(self, reason: str) -> None:
        self.capture = None
        warn(
            f"This code cannot be replayed as a CUDA graph, since {reason}. It runs uncaptured, with the same results."
        )


class Replayed:
    """``function`` of the ``fixed`` tensors and further arguments. It is captured ``after`` so many calls.

    The graph reads ``fixed`` where they lie, so it holds no copy of them, and all its memory goes with this object.
    The other arguments are copied in, and the results out. Only the first so many are, if ``copied`` is given, and
    the next replay overwrites the rest.
    """

    def __init__(
        self,
        function: Function,
        fixed: Sequence[Tensor],
        capturing: Capturing | None,
        after: int = 2,
        copied: int | None = None,
    ) -> None:
        self._function, self._fixed, self._capturing, self._calls_left = function, fixed, capturing, after
        self._copied = slice(copied)
        self._graph: tuple[list[Tensor], Sequence[Tensor], Callable[[], None]] | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self, *given: Tensor) -> Sequence[Tensor]:
        if self._graph is not None:
            inputs, outputs, replay = self._graph
            copy_each(list(map(_distinct, inputs)), list(map(_distinct, given)))
            replay()
            copies = list(map(alike, outputs[self._copied]))
            return [*copies, *outputs[len(copies) :]]
        results, self._calls_left = self._function(*self._fixed, *given), self._calls_left - 1
        if self._calls_left < 0 and self._capturing is not None and self._capturing.is_possible():
            self._capture(self._capturing, [alike(tensor) for tensor in given], results)
        return results

    def _capture(self, capturing: Capturing, inputs: list[Tensor], expected: Sequence[Tensor]) -> None:
        assert capturing.capture is not None
        try:
            outputs, replay = capturing.capture(self._function, [*self._fixed, *inputs])
            replay()
        except RuntimeError as error:
            return capturing.give_up(f"the capture failed with: {first_line(error)}")
        if not _is_replay_of(outputs[self._copied], expected[self._copied]):
            return capturing.give_up("its first replay gave other results than the code itself")
        self._graph = inputs, outputs, replay
        return None


def _distinct(tensor: Tensor) -> Tensor:
    index = without_repeats(tensor.stride())
    return tensor[index] if index else tensor


def _is_replay_of(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Kernels that add atomically differ in their rounding from run to run."""
    gaps, sizes = distances(found, expected), lengths(expected)
    return not len(gaps) or bool((gaps <= 1e-2 * sizes + 1e-4 * sizes.median()).all())
