"""Snapshots of what a forward pass changes, and fingerprints of what it must not."""

import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from curvgan._torch_internals import registries, version, without_function_modes


class Snapshot:
    """The one way to take changes back. Each thing returns to what it was when it was first kept.

    With a ``device``, that includes PyTorch's, NumPy's and Python's global generators. A block restores on exit.
    """

    def __init__(self, roots: Iterable[nn.Module] = (), device: torch.device | None = None) -> None:
        self._undo: dict[Hashable, Callable[[], object]] = {}
        if device is not None:
            self._undo["torch"] = partial(torch.set_rng_state, torch.get_rng_state())
            self._undo["numpy"] = partial(np.random.set_state, np.random.get_state())
            self._undo["python"] = partial(random.setstate, random.getstate())
            if device.type != "cpu":
                library = torch.get_device_module(device)
                self._undo["device"] = partial(library.set_rng_state, library.get_rng_state(device), device)
        for module in (module for root in roots for module in root.modules()):
            self.keep_module(module)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def keep_module(self, module: nn.Module) -> None:
        """Its own buffers and attributes."""
        lazy = isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
        if id(vars(module)) in self._undo or lazy:
            return
        parameters, buffers = registries(module)
        self.keep_entries(vars(module), parameters, buffers)
        with without_function_modes():
            # Hand-written spectral norm keeps its vectors in frozen parameters or plain attributes.
            others = [t for t in (*parameters.values(), *vars(module).values()) if isinstance(t, Tensor)]
            self.keep(t for t in others if not t.requires_grad and t.numel() in (1, *t.shape))
            self.keep(buffer for buffer in buffers.values() if buffer is not None)

    def keep_entries(self, *tables: dict[Any, Any]) -> None:
        """Which values these dicts hold, and not what is in the values."""
        for table in tables:
            self._undo.setdefault(id(table), partial(_refill, table, dict(table)))

    def keep(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._undo and tensor.layout == torch.strided and not tensor.is_inference():
                self._undo[id(tensor)] = partial(_put_back, tensor, tensor.data, tensor.data.clone())

    def substitute(self, tensors: Iterable[Tensor], values: Iterable[Tensor]) -> "Snapshot":
        """Adding and subtracting a step would not restore the bits, and copying would invalidate kept graphs."""
        for tensor, value in zip(tensors, values, strict=True):
            self._undo.setdefault(("data", id(tensor)), partial(setattr, tensor, "data", tensor.data))
            tensor.data = value
        return self

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A handler of calls that keeps each ``torch.Generator`` that is drawn from."""
        if (generator := kwargs.get("generator")) is not None:
            self._undo.setdefault(id(generator), partial(generator.set_state, generator.get_state()))
        return func(*args, **kwargs)

    def restore(self) -> None:
        for undo in reversed(self._undo.values()):
            undo()


def _refill(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    for key, value in entries.items():
        if key not in table or table[key] is not value:
            table[key] = value
    for key in set(table.keys()).difference(entries):
        del table[key]


def _put_back(tensor: Tensor, storage: Tensor, value: Tensor) -> None:
    # Through .data, since a new version would invalidate graphs that the user still holds.
    if not torch.equal(storage, value):
        storage.copy_(value)
    tensor.data = storage


class Fingerprint:
    """Tells whether parameters have changed, also through ``.data`` or a fused optimizer, which bump no version."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._marks = self._current_marks()
        self.checksum = self._current_checksum()

    def matches(self) -> bool:
        return self._marks == self._current_marks() and torch.equal(self.checksum, self._current_checksum())

    def _current_marks(self) -> list[tuple[Any, ...]]:
        return [(version(p), p.dtype, p.device, p.requires_grad) for p in self._parameters]

    def _current_checksum(self) -> Tensor:
        # Integer reductions of the bit patterns are exact, whatever the order or the thread count.
        parts = [p.detach() for p in self._parameters if p.numel()]
        if parts[0].device.type != "cpu":  # there a copy costs less than two launches a parameter
            parts = [torch.cat([part.reshape(-1) for part in parts])]
        integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[parts[0].dtype.itemsize]
        bits = [part.view(integer) for part in parts]
        return torch.stack([digest for b in bits for digest in (b.sum(dtype=integer), b.amax())])
