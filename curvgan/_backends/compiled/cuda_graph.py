"""Replays a function as one CUDA graph."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]
# Gives the function's outputs on these inputs, and a call that recomputes them in place.
Capture = Callable[[Function, Sequence[Tensor]], tuple[Sequence[Tensor], Callable[[], None]]]


def capture(
    function: Function, inputs: Sequence[Tensor], stream: torch.cuda.Stream | None = None
) -> tuple[Sequence[Tensor], Callable[[], None]]:
    with torch.cuda.device(inputs[0].device):
        side, graph = stream or torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):  # cuDNN and Triton tune themselves here, which a capture forbids
                function(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side):
            outputs = function(*inputs)
    return outputs, graph.replay


class Replayed:
    """A graph reads and writes fixed addresses, so inputs are copied in and results are copied out.

    The first ``steady`` inputs never change in place, and are copied only when they are other tensors than last time.
    """

    def __init__(self, function: Function, inputs: Sequence[Tensor], steady: int, capture: Capture = capture) -> None:
        self._inputs = [_twin(tensor) for tensor in inputs]
        self._outputs, self._replay = capture(function, self._inputs)
        self._loaded: list[Callable[[], Tensor | None]] = [lambda: None] * steady

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for position, (static, tensor) in enumerate(zip(self._inputs, inputs, strict=True)):
            if position >= len(self._loaded) or self._loaded[position]() is not tensor:
                _distinct(static).copy_(_distinct(tensor))
        self._loaded = [weakref.ref(tensor) for tensor in inputs[: len(self._loaded)]]
        self._replay()
        return [_twin(tensor) for tensor in self._outputs]


def _twin(tensor: Tensor) -> Tensor:
    """A copy with the very same strides, which compiled code relies on."""
    twin = tensor.new_empty_strided(tensor.shape, tensor.stride())
    _distinct(twin).copy_(_distinct(tensor))
    return twin


def _distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded tensor, which cannot be written to."""
    return (
        tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
        if 0 in tensor.stride()
        else tensor
    )
