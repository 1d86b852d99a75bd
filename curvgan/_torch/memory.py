"""Reuses large blocks of memory.

The page faults of fresh memory take about as long as the convolution that fills it.
"""

import ctypes
import mmap
import platform
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import attrgetter, call

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

HUGE_PAGE = 2 << 20
_MOST_MISSES = 256
_START = attrgetter("start")
_REMEMBERED = 64  # The pool shrinks once it has been too large for this many periods of use.


@dataclass(eq=False)
class Lease:
    """A range of a pool's block. It is given back when nothing refers to it, so an interrupt cannot lose it.

    If the pool's block is too short to hold it, it has a ``block`` of its own. It begins at ``offset`` there.
    """

    start: int
    end: int
    block: Tensor
    offset: int

    @property
    def memory(self) -> Tensor:
        return self.block[self.offset : self.offset + self.end - self.start]

    def data_ptr(self) -> int:
        return self.block.data_ptr() + self.offset


class Pool:
    """One block from which all compiled code takes its memory. It is freed when nothing refers to the pool any more.

    The block is as long as the most memory that was recently in use at once, so a repeated step touches no fresh page.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._leases: set[weakref.ref[Lease]] = set()
        self._block: Tensor | None = None
        self._misses = 0
        self._reaches = deque([0], maxlen=_REMEMBERED)  # The highest offset that was used in each period of use.

    def take(self, size: int) -> Lease:
        if not size:
            return _NOTHING
        with self._lock:
            leases = sorted(filter(None, map(call, self._leases.copy())), key=_START)
            start = 0
            for lease in leases:
                if start + size <= lease.start:
                    break
                start = max(start, lease.end)
            # A graph that somebody keeps for long must not stop the block from growing.
            if not leases or self._misses > _MOST_MISSES:
                self._fit_block()
                self._reaches.append(0)
            self._reaches[-1] = max(self._reaches[-1], end := start + size)
            if self._block is not None and end <= self._block.numel():
                lease = Lease(start, end, self._block, start)
            else:
                lease = Lease(start, end, _bytes(size), 0)
                self._misses += 1
            # The callback is no Python code, so Ctrl-C cannot land in it.
            self._leases.add(weakref.ref(lease, self._leases.discard))
            return lease

    def clear(self) -> None:
        """Frees the block, and forgets how long it was."""
        with self._lock:
            self._block = None
            self._reaches = deque([0], maxlen=_REMEMBERED)

    def shrink(self) -> None:
        """Let go of the block. The next period of use gets one of the same length."""
        with self._lock:
            self._block = None

    def _fit_block(self) -> None:
        """Resize the block to what was recently needed.

        This happens between periods of use, so that the old and the new block are not both alive.
        """
        self._misses = 0
        wanted = max(self._reaches)
        size = 0 if self._block is None else self._block.numel()
        if not wanted <= size <= 2 * wanted:
            self._block = None
            self._block = _bytes(wanted)


def _bytes(size: int) -> Tensor:
    with torch.inference_mode(False):
        return with_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu"))


_NOTHING = Lease(0, 0, torch.empty(0, dtype=torch.uint8, device="cpu"), 0)
_shared: weakref.WeakValueDictionary[None, Pool] = weakref.WeakValueDictionary()


def pool() -> Pool:
    return _shared.setdefault(None, Pool())


def is_in_memory(tensor: Tensor) -> bool:
    """Whether C++ can read the tensor's values.

    PyTorch has zero tensors without memory, and views that are negated or conjugated only by a flag.
    """
    return bool(tensor.data_ptr()) and not (tensor.is_neg() or tensor.is_conj())


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Ask the operating system to back the tensor with huge pages, as NumPy does for its arrays."""
    if tensor.nbytes > HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        first = -(-tensor.data_ptr() // HUGE_PAGE)
        last = (tensor.data_ptr() + tensor.nbytes) // HUGE_PAGE
        _advise()(first * HUGE_PAGE, (last - first) * HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _advise() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


def give_back_free_memory() -> None:
    """Return the pool's idle block and all freed memory to the system, between eager and compiled work.

    Neither can use the other's memory, so both would stay taken. GNU's allocator keeps what small tensors have freed.
    """
    pool().shrink()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


# The pools of the CUDA graphs that were replayed since this was last cleared. A replay allocates nothing, so the
# allocator's peak does not show the memory that it works in.
replayed_pools: set[tuple[int, int]] = set()


def address_of(tensor: Tensor) -> int:
    """Return the address of the tensor's whole storage, or zero if it has none of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):  # A lazy module's parameter raises the ValueError.
        return 0


def storage_of(tensor: Tensor) -> StorageWeakRef | None:
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None
