"""Snapshots of what a forward pass changes, and fingerprints of what it must not."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from curvgan._evaluation.layers import before_each_module
from curvgan._torch_internals import version, without_function_modes


class ModuleState:
    """The buffers and attributes of modules, as they were when each was added."""

    def __init__(self, roots: Iterable[nn.Module] = ()) -> None:
        self._modules: dict[int, tuple[nn.Module, dict[str, Any], dict[str, Tensor]]] = {}
        self._tensors: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        for root in roots:
            for module in root.modules():
                self.add(module)

    def add(self, module: nn.Module) -> None:
        if id(module) in self._modules or (isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()):
            return
        with without_function_modes():
            buffers = dict(module.named_buffers(recurse=False))
            self._modules[id(module)] = module, dict(vars(module)), buffers
            # Hand-written spectral norm keeps its vectors in frozen parameters or plain attributes.
            others = [*module.parameters(recurse=False), *vars(module).values()]
            vectors = [
                t for t in others if isinstance(t, Tensor) and not t.requires_grad and t.numel() in (1, *t.shape)
            ]
            for tensor in (*buffers.values(), *vectors):
                if id(tensor) not in self._tensors and tensor.layout == torch.strided and not tensor.is_inference():
                    self._tensors[id(tensor)] = tensor, tensor.data, tensor.data.clone()

    def restore(self) -> None:
        for module, attributes, buffers in self._modules.values():
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                if getattr(module, name) is not buffer:
                    setattr(module, name, buffer)
        for tensor, storage, value in self._tensors.values():
            # Through .data, since a new version would invalidate graphs that the user still holds.
            if not torch.equal(storage, value):
                storage.copy_(value)
            tensor.data = storage


class RandomState:
    """The state of PyTorch's, NumPy's and Python's global generators."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cpu = torch.get_rng_state()
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        self._numpy = np.random.get_state()
        self._python = random.getstate()

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._accelerator is not None:
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)
        np.random.set_state(self._numpy)
        random.setstate(self._python)


@contextmanager
def preserved(roots: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Undo the block's effect on the random state, on ``roots`` and on every other module that it calls."""
    modules, randomness = ModuleState(roots), RandomState(device)
    try:
        with before_each_module(lambda module, _: modules.add(module)):
            yield
    finally:
        modules.restore()
        randomness.restore()


@contextmanager
def substituted(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Adding and subtracting a step would not restore the bits, and copying would invalidate kept graphs."""
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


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
