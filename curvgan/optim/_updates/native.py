"""A compiled or a large update on a CPU, by ``update.cpp``, which looks at all new values before it writes one."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from curvgan._kernels.native import library_of
from curvgan.optim._bases import Subtract
from curvgan.optim._updates.listing import Group, Update, UpdateEntry

_SGD, _RMSPROP, _ADAM = range(3)
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)
# The keys that each pointer of ``struct Entry`` may stand for.
_POINTERS = ("momentum_buffer", "exp_avg"), ("square_avg", "exp_avg_sq"), ("grad_avg", "max_exp_avg_sq"), ("step",)


def table_of(entries: Sequence[UpdateEntry]) -> "Native | None":
    weight = entries[0].weight
    library = library_of("update", weight.dtype) if weight.is_cpu else None
    return table if library is not None and (table := Native(library, entries)).is_current() else None


class Native:
    def __init__(self, library: ctypes.CDLL, entries: Sequence[UpdateEntry]) -> None:
        self._kernel = _SIGNATURE(("update", library))
        self.weights = [entry.weight for entry in entries]
        self._tensors = [t for entry in entries for t in (entry.weight, *entry.state.values())]
        # Holding the memory keeps its addresses from being reused.
        self._memory = [tensor.data for tensor in self._tensors]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        fields = array("q")
        for weight, start, group, state in entries:
            pointers = (next((state[key].data_ptr() for key in keys if key in state), 0) for keys in _POINTERS)
            fields.extend([weight.numel(), start, group, weight.data_ptr(), *pointers])
        self._entries = fields.tobytes()

    def is_current(self) -> bool:
        tensors = self._tensors
        return list(map(Tensor.data_ptr, tensors)) == self._addresses and all(map(Tensor.is_contiguous, tensors))

    def update(self, groups: Sequence[Group], direction: Tensor, unread: Sequence[Tensor]) -> Update:
        fields = array("d", [float(field) for group in groups for field in _fields(group)]).tobytes()
        arguments = self._entries, fields, direction.data_ptr(), len(self.weights)
        return Update(direction, [(self._kernel, *arguments, torch.get_num_threads())], changed=self.weights)


def _fields(group: Group) -> tuple[Any, ...]:
    """Return the fields of ``struct Group``."""
    kind = type(group.base)
    g = group.settings
    if kind is Subtract:
        return _SGD, 1, *[0] * 7
    rates = g["lr"], g["weight_decay"]
    if kind is optim.SGD:
        return _SGD, *rates, 0, g["momentum"], g["dampening"], g["nesterov"], 0, 0
    if kind is optim.RMSprop:
        return _RMSPROP, *rates, 0, g["momentum"], 0, 0, g["alpha"], g["eps"]
    return _ADAM, *rates, g["decoupled_weight_decay"], g["betas"][0], 0, 0, g["betas"][1], g["eps"]
