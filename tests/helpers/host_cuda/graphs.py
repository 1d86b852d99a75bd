"""``torch.cuda.CUDAGraph`` with its pools and streams, and with the faults that the real ones are known to have."""

import ctypes
import gc
import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from tests.helpers.host_cuda.native import library

_NOT_PERMITTED = "CUDA error: operation not permitted when stream is capturing"
_pools = count(1)
_thread = threading.local()


@dataclass
class Counts:
    """By name, what the host has started and waited for. Every replay of a graph is one launch."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


class Gpu:
    """What a test can see and change.

    Attributes:
        captures: How many graphs have been captured, but for the trivial ones.
        after_replay: A place to break replays on purpose.
        recording: The pools that the device's allocator takes for being in a capture.
        pinned_recording: The same for the allocator of pinned memory, which Python cannot reach.
        workspace: The pool that holds cuBLAS's workspace for the capturing stream.
    """

    def __init__(self):
        self.recording, self.pinned_recording = set(), set()
        self.workspace = None
        self.start_afresh()

    def start_afresh(self):
        self.graphs = []
        self.captures = self.emptyings = self.streams = 0
        self.after_replay = lambda graph: None

    def living(self):
        return [graph for held in self.graphs if (graph := held()) is not None]

    @contextmanager
    def counting(self):
        """Yields counts, which are filled in when the block ends."""
        counts = Counts()
        library.start_log()
        try:
            yield counts
        finally:
            for kind, name in map(str.split, library.take_log().decode().splitlines()):
                (counts.launches if kind == "launch" else counts.waits)[name] += 1

    @contextmanager
    def rounding_as_tf32(self, *, always):
        """Rounds the float32 operands of convolutions to ten bits. Unless ``always``, cuDNN's flag can stop that."""
        library.set_tf32(2 if always else 1)
        try:
            yield
        finally:
            library.set_tf32(0)


gpu = Gpu()


def is_capturing():
    return bool(library.is_capturing())


def _refuse_in_a_capture():
    if is_capturing():
        library.void_capture()
        raise RuntimeError(_NOT_PERMITTED)


def synchronize(device=None):
    _refuse_in_a_capture()
    library.add_to_log(b"wait", b"synchronize")


def empty_cache():
    _refuse_in_a_capture()
    gpu.emptyings += 1


def graph_pool_handle():
    return 0, next(_pools)


def stop_recording(device, pool):
    if pool not in gpu.recording:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    gpu.recording.remove(pool)


class Event:
    def __init__(self, enable_timing=False):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def synchronize(self):
        synchronize()

    def elapsed_time(self, end):
        return (end._time - self._time) * 1e3


class Stream:
    def __init__(self, device=None):
        gpu.streams += 1

    def record_event(self, event):
        event.record()
        return event

    def synchronize(self):
        synchronize()

    def wait_stream(self, other):
        pass


_DEFAULT_STREAM = Stream()


def current_stream(device=None):
    return getattr(_thread, "stream", _DEFAULT_STREAM)


@contextmanager
def stream(chosen):
    before, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = before


class _NativeGraph:
    """
    Attributes:
        operators: The name of each kernel, with the dtype of its first operand.
        workspace: The pool that held cuBLAS's workspace, if the graph needs one.
    """

    def capture_begin(self, pool=None, capture_error_mode="global"):
        # Either would let another thread, or the end of another graph, void the capture at any time.
        assert capture_error_mode == "thread_local"
        assert not gc.isenabled()
        if current_stream() is _DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        _refuse_in_a_capture()
        self.pool = pool or graph_pool_handle()
        for pools in (gpu.recording, gpu.pinned_recording):
            if self.pool in pools:
                raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
            pools.add(self.pool)
        self._handle = ctypes.c_void_p(library.begin_capture())
        weakref.finalize(self, library.destroy, self._handle)

    def capture_end(self):
        if not is_capturing():
            raise RuntimeError("Capture must end on the same stream it began on.")
        # In torch 2.11, this error leaves both allocators recording.
        if not library.end_capture():
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        gpu.recording.remove(self.pool)
        gpu.pinned_recording.remove(self.pool)
        self.operators = [tuple(line.split()) for line in library.operators_of(self._handle).decode().splitlines()]
        self.workspace = None
        if any(name in ("mm", "addmm", "bmm") for name, _ in self.operators):
            self.workspace = gpu.workspace = gpu.workspace or self.pool
        gpu.captures += len(self.operators) > 1
        gpu.graphs.append(weakref.ref(self))

    def replay(self):
        if is_capturing():
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        assert self.workspace in (None, self.pool), "a workspace in another graph's pool"
        library.add_to_log(b"launch", b"replay")
        # The graphs that were captured later into the same pool may have been given this one's temporary memory.
        living = gpu.living()
        for later in living[living.index(self) + 1 :] if self in living else ():
            if later.pool == self.pool:
                later.scramble()
        if error := library.replay(self._handle):
            raise RuntimeError(error.decode())
        gpu.after_replay(self)

    def scramble(self):
        library.scramble(self._handle)

    def reset(self):
        gpu.workspace = None  # pytorch#193402


class Graph(_NativeGraph):
    """``torch.cuda.CUDAGraph`` too is a thin class over the one that does the work."""
