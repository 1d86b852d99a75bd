"""Captures CUDA graphs, around the faults that PyTorch's captures are known to have."""

import gc
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from curvgan._switches.shared import SharedSetting
from curvgan._torch_internals.compilers import stop_allocating_to_pool

MOST_BYTES = 128 << 20  # of one tensor. Kernels on larger ones hide their launches, and a graph keeps its memory.

Pool = tuple[int, int]

_CAPTURING = threading.RLock()  # PyTorch allows one capture at a time
# The collector might destroy another graph, which voids a capture that is under way.
_NO_COLLECTIONS = SharedSetting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable(), False)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def can_replay_now(device: torch.device) -> bool:
    """Not inside a capture of the user's own, which must see each kernel."""
    return has_graphs(device) and not torch.cuda.is_current_stream_capturing()


def new_pool() -> Pool:
    """Graphs that share one overwrite each other's results, unless those were there before the other's capture."""
    return torch.cuda.graph_pool_handle()


@dataclass
class Captured:
    """A replay reads the memory that the function read, and writes the ``outputs`` in place.

    Attributes:
        replays: Of all graphs in this process. ``doctor`` tells from it whether it has compared any.
    """

    graph: torch.cuda.CUDAGraph
    outputs: Sequence[Tensor]
    replays: ClassVar[int] = 0

    def replay(self) -> Sequence[Tensor]:
        self.graph.replay()
        Captured.replays += 1
        return self.outputs


def capture(function: Callable[[], Sequence[Tensor]], device: torch.device, pool: Pool) -> Captured:
    """The function must have run in this thread before, since libraries set themselves up in ways that a capture
    forbids. It is not run here, so the outputs are unset until a replay. A failure raises a ``RuntimeError``.
    """
    with _CAPTURING, _NO_COLLECTIONS.held(), torch.cuda.device(device):
        # Nothing can be freed during a capture (pytorch#159594), and a pool cannot use what the allocator has cached.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(_stream_of(device)):
            try:
                return _captured(function, device, pool)
            finally:
                _tidy_up(device)
                torch.cuda.synchronize()  # a capture resets the generator's count on that stream, and a replay sets it


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """One serves all captures, and nothing else ever runs on it."""
    return torch.cuda.Stream(device)


def _captured(function: Callable[[], Sequence[Tensor]], device: torch.device, pool: Pool) -> Captured:
    graph = torch.cuda.CUDAGraph()
    # In the global mode, a DataLoader's pinning thread would void the capture.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        torch.zeros(1, device=device)  # PyTorch warns of an empty graph, and a phase may only pass tensors on
        outputs = function()
    except BaseException:
        with suppress(RuntimeError):  # it would only say that there was an earlier error
            _end(graph, device, pool)
        raise
    _end(graph, device, pool)
    return Captured(graph, outputs)


def _end(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Pool) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Or the allocator would take the capture to be under way for good, and never free its cache again.
        with suppress(RuntimeError):
            stop_allocating_to_pool(device, pool)
        raise


def _tidy_up(device: torch.device) -> None:
    """Captures a trivial graph and destroys it, which mends two things.

    A failed capture leaves the generator capturing, so that every later draw raises (pytorch#171263). A sound one
    resets it. And destroying any graph frees the cuBLAS workspace of its stream (pytorch#193402). Freed now, that goes
    back to the last graph's own pool. So no two pools share one, and no graph's end takes another's away.
    """
    _captured(list, device, new_pool()).graph.reset()
