"""Large stretches of memory. Fresh pages cost about as much in faults as a convolution costs to fill them."""

import ctypes
import mmap
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


class Spare(list[Tensor]):
    """One block that is out of use, for the next taker. It goes when the last holder of this does."""

    def take(self, size: int) -> Tensor:
        try:
            if len(block := self.pop()) >= size:
                return block
            del block
        except IndexError:
            pass
        with torch.inference_mode(False):
            return with_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu"))

    def give(self, block: Tensor) -> None:
        self.append(block)
        del self[:-1]


_shared: WeakValueDictionary[None, Spare] = WeakValueDictionary()


def spare() -> Spare:
    return _shared.setdefault(None, Spare())


def is_in_memory(tensor: Tensor) -> bool:
    """Whether C++ can read its values. PyTorch has zeros without memory, and views whose sign is only noted."""
    return bool(tensor.data_ptr()) and not tensor.is_neg()


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Advises the system, as NumPy does."""
    if tensor.nbytes > _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        first, last = -(-tensor.data_ptr() // _HUGE_PAGE), (tensor.data_ptr() + tensor.nbytes) // _HUGE_PAGE
        _advise()(first * _HUGE_PAGE, (last - first) * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _advise() -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))
