"""Tells whether weights on a CPU have changed, in one call of C++ however many they are."""

from array import array
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from curvgan._kernels.native import Library

_LIBRARY = Library("digest", torch.float32)
_IS_CPU = attrgetter("is_cpu")
_SIZE = attrgetter("nbytes")


class Digest:
    """Does what ``Checksum`` does, for contiguous tensors on a CPU."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._digest = self._current()

    @staticmethod
    def suits(tensors: Sequence[Tensor]) -> bool:
        is_plain = all(map(_IS_CPU, tensors)) and all(map(Tensor.is_contiguous, tensors))
        return is_plain and all(map(Tensor.data_ptr, tensors)) and _LIBRARY.load() is not None

    def holds(self) -> bool:
        return self.suits(self._tensors) and self._digest == self._current()

    def _current(self) -> int:
        table = array("Q", [len(self._tensors), *map(Tensor.data_ptr, self._tensors), *map(_SIZE, self._tensors)])
        return _function()(table.buffer_info()[0], None, None, None, None)


@cache
def _function() -> Any:
    return _LIBRARY.function("digest")
