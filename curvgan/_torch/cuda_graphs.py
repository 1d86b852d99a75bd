"""Captures CUDA graphs, and works around the faults that PyTorch's captures are known to have."""

import gc
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from curvgan._torch.memory import replayed_pools
from curvgan._torch.private.compilers import stop_allocating_to_pool
from curvgan._torch.switches.holds import SharedSetting

# Code with a larger tensor is not captured. Its kernels run long enough to hide their launches, and a graph would keep
# its memory.
MOST_BYTES = 128 << 20

_CAPTURING = threading.RLock()  # PyTorch allows one capture at a time.
# The garbage collector might destroy another graph, which would void a capture that is under way.
_NO_COLLECTIONS = SharedSetting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable(), False)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def can_replay_now(device: torch.device) -> bool:
    """Whether a graph may be replayed. It may not inside the user's own capture, which must see each kernel."""
    return has_graphs(device) and not torch.cuda.is_current_stream_capturing()


class GraphPool:
    """A pool of memory for graphs.

    Graphs that share one may overwrite each other's results, except those that existed before the other graph was
    captured.
    """

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()


@dataclass
class Captured:
    """A captured graph. A replay reads the memory that the function read, and writes the ``outputs`` in place.

    Attributes:
        replays: The number of replays in this process, from which ``doctor`` tells whether it has tested any.
    """

    graph: torch.cuda.CUDAGraph
    outputs: Sequence[Tensor]
    pool: tuple[int, int]
    replays: ClassVar[int] = 0

    def replay(self) -> Sequence[Tensor]:
        self.replay_in_c()()
        return self.outputs

    def replay_in_c(self) -> Callable[[], None]:
        """Count a replay, and return a function that makes it. That runs no Python, so Ctrl-C cannot land in it."""
        Captured.replays += 1
        replayed_pools.add(self.pool)
        return super(torch.cuda.CUDAGraph, self.graph).replay


def capture(function: Callable[[], Sequence[Tensor]], device: torch.device, pool: GraphPool) -> Captured:
    """Capture a function's kernels without running them, so the outputs are unset until a replay.

    The function must have run in this thread before, since libraries set themselves up in ways that a capture forbids.
    A failure raises a ``RuntimeError``.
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
                # A capture resets the generator's count on its own stream, and a replay must not set it before that is
                # done.
                torch.cuda.synchronize()


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """Return the stream that serves all captures. Nothing else ever runs on it."""
    return torch.cuda.Stream(device)


def _captured(function: Callable[[], Sequence[Tensor]], device: torch.device, pool: GraphPool) -> Captured:
    graph = torch.cuda.CUDAGraph()
    try:
        # In the global mode, a DataLoader's pinning thread would void the capture.
        graph.capture_begin(pool=pool.handle, capture_error_mode="thread_local")
        # PyTorch warns of an empty graph, and a phase may do nothing but pass tensors on.
        torch.zeros(1, device=device)
        outputs = function()
    except BaseException:
        with suppress(RuntimeError):  # This error would only say that there was an earlier one.
            _end(graph, device, pool)
        raise
    _end(graph, device, pool)
    return Captured(graph, outputs, pool.handle)


def _end(graph: torch.cuda.CUDAGraph, device: torch.device, pool: GraphPool) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Without this, the allocator would believe that the capture is still under way, and never free its cache again.
        with suppress(RuntimeError):
            stop_allocating_to_pool(device, pool.handle)
        # The allocator of pinned memory believes the same and cannot be told, so it refuses this pool from now on.
        pool.handle = torch.cuda.graph_pool_handle()
        raise


def _tidy_up(device: torch.device) -> None:
    """Captures a trivial graph and destroys it, which mends two things.

    A failed capture leaves the generator capturing, so that every later draw raises (pytorch#171263). A sound one
    resets it. And destroying any graph frees the cuBLAS workspace of its stream (pytorch#193402). Freed now, that goes
    back to the last graph's own pool. So no two pools share one, and no graph's end takes another's away.
    """
    _captured(list, device, GraphPool()).graph.reset()
