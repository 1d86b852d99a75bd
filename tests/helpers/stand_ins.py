"""What a CPU imitates where ``host_cuda`` cannot: beside the CUDA build of torch, and for Apple's MPS."""

import sys
from contextlib import contextmanager
from unittest import mock

import torch

from curvgan._torch.intercept import _operator_mode
from curvgan._torch.private.trees import tensors_in

_WIDE = torch.float64, torch.complex128


def take_the_gpus_branches(monkeypatch):
    """To the package, no tensor ``is_cpu``. PyTorch's own code is told the truth."""

    def is_cpu(tensor):
        return tensor.device.type == "cpu" and not sys._getframe(1).f_globals["__name__"].startswith("curvgan.")

    monkeypatch.setattr(torch.Tensor, "is_cpu", property(is_cpu))


@contextmanager
def without_float64():
    """As on Apple's MPS. A tensor is on the host if it is float64, or comes from ``.cpu()`` or from the host alone."""

    def is_on_the_host(tensor):
        return tensor.dtype in _WIDE or getattr(tensor.untyped_storage(), "is_on_the_host", False)

    def cpu(tensor):
        (tensor := tensor.clone()).untyped_storage().is_on_the_host = True
        return tensor

    # This mode is of curvgan's own kind, since nothing is compiled under a user's.
    class Device(_operator_mode()):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result, operands = op(*args, **(kwargs or {})), tensors_in((args, kwargs))
            if operands and all(map(is_on_the_host, operands)):
                for tensor in tensors_in(result):
                    tensor.untyped_storage().is_on_the_host = True
            elif operands and any(tensor.dtype in _WIDE for tensor in tensors_in(result)):
                raise TypeError(f"{op} asks MPS for float64.")
            return result

    places = {"is_cpu": property(is_on_the_host), "is_mps": property(lambda own: not is_on_the_host(own))}
    with mock.patch.multiple(torch.Tensor, cpu=cpu, **places), Device():
        yield
