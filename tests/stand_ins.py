"""What a CPU can imitate of a GPU. docs/gpu.md says what these cannot show."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from curvgan._intercept import _operator_mode
from curvgan._torch_internals.trees import tensors_in

aten = torch.ops.aten
_WIDE = torch.float64, torch.complex128

# A mode that stands for a device is of curvgan's own kind, since nothing is compiled under a user's.
Hardware = _operator_mode()


@contextmanager
def backward_on_a_worker_thread():
    """As on a GPU, the thread gets PyTorch's modes and hooks and nothing else. Yields the threads that were used.

    Unlike there, this happens even with multithreading switched off.
    """
    run, threads, C = torch.autograd._engine_run_backward, set(), torch._C

    def work(functions, operators, hooks, args, kwargs):
        threads.add(threading.get_ident())
        with ExitStack() as stack:
            for mode in functions:
                C._push_on_torch_function_stack(mode), stack.callback(C._pop_torch_function_stack)
            for mode in operators:
                C._push_on_torch_dispatch_stack(mode), stack.callback(C._pop_torch_dispatch_stack, None)
            if hooks:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            return run(*args, **kwargs)

    def elsewhere(*args, **kwargs):
        if threading.get_ident() in threads:  # a reentrant pass stays where it is
            return run(*args, **kwargs)
        modes = torch.overrides._get_current_function_mode_stack(), _get_current_dispatch_mode_stack()
        return worker.submit(work, *modes, C._autograd._top_saved_tensors_default_hooks(False), args, kwargs).result()

    with ThreadPoolExecutor(1) as worker, mock.patch.object(torch.autograd, "_engine_run_backward", elsewhere):
        yield threads


class TF32(Hardware):
    """Rounds the float32 operands of convolutions to ten bits. Unless ``always``, cuDNN's flag can turn that off."""

    def __init__(self, always=False):
        super().__init__()
        self.always = always

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        count = {aten.convolution.default: 2, aten.convolution_backward.default: 3}.get(op, 0)
        if (
            count
            and args[0].dtype == torch.float32
            and (self.always or torch.backends.cudnn.conv.fp32_precision == "tf32")
        ):
            rounded = [((t.contiguous().view(torch.int32) + 4096) & -8192).view(torch.float32) for t in args[:count]]
            args = (*rounded, *args[count:])
        return op(*args, **(kwargs or {}))


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a device. Optimizers keep their step counts on the host, in float32."""

    NAMES = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "equal", "allclose", "nonzero"}

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in self.NAMES and args[0].dtype != torch.float32
        return func(*args, **(kwargs or {}))


def count_reads(monkeypatch):
    """Lists what ``HostReads`` would count. That is a function mode, under which nothing is compiled."""
    reads = []
    for name in HostReads.NAMES:

        def read(tensor, *args, name=name, plain=getattr(torch.Tensor, name)):  # noqa: B008
            reads.extend([name] * (tensor.dtype != torch.float32))
            return plain(tensor, *args)

        monkeypatch.setattr(torch.Tensor, name, read)
    return reads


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

    class Device(Hardware):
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
