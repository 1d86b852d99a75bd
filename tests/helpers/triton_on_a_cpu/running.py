"""Runs generated code on the host's tensors."""

import hashlib
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import scipy.special
import triton.language as tl
from triton.runtime import interpreter

from tests.helpers.triton_on_a_cpu import kernels

_ON_THE_HOST = {
    r"(?m)^from torch\._C import _cuda_getCurrentRawStream.*$": "",
    r"get_raw_stream\(0\)": "None",
    r"(?m)^async_compile = .*$": f"from {__name__} import Loader\nasync_compile = Loader(__file__)",
    r"empty_strided_cuda\(": "torch._C._dynamo.guards._empty_strided_cpu(",
    r"torch\.cuda\._DeviceGuard\(0\)": "torch.no_grad()",
    r"torch\.cuda\.set_device\(0\)": "pass",
    r"device\(type='cuda', index=0\)": "device('cpu')",
}
# Torch 2.16 writes each kernel into the wrapper itself, with its imports, where 2.11 hands over its text.
_INLINE_KERNEL = re.compile(r"^import os\n(?s:.*?)^def (triton_\w+)\(.*\n(?:(?: .*)?\n)+", re.MULTILINE)
# The interpreter lacks NVIDIA's library of functions.
_FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "isnan", "isinf", "floor")},
    "erf": scipy.special.erf,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "mul_rn": np.multiply,
    "add_rn": np.add,
}


def _on_blocks(function):
    def interpreted(*operands):
        values = function(*(own.handle.data if hasattr(own, "handle") else own for own in operands))
        # Arithmetic gives a new block of the right shape and type, whose entries are then replaced.
        block = sum(own * 1 for own in operands if hasattr(own, "handle"))
        block = block == 0 if values.dtype == bool else block
        block.handle.data = np.asarray(values, block.handle.data.dtype)
        return block

    return interpreted


def _welford(mean, squares, weight, axis):
    """Joins partial variances."""
    total = tl.sum(weight, axis, keep_dims=True)
    whole_mean = tl.sum(weight * mean, axis, keep_dims=True) / tl.maximum(total, 1)
    spread = squares + weight * (mean - whole_mean) * (mean - whole_mean)
    return tl.sum(whole_mean, axis), tl.sum(spread, axis), tl.sum(total, axis)


# The interpreter would take PyTorch's own entry by entry, for many minutes.
_REDUCTIONS = {"welford": _welford, "max2": tl.max, "min2": tl.min}


def _with_any_numpy(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6 reads a loop's bounds in a way that NumPy 2.4 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda own: int(own.handle.data.item()))


def _written(folder, kind, source):
    path = folder / f"{kind}_{hashlib.sha1(source.encode()).hexdigest()}.py"
    path.write_text(source)
    return path


class Loader:
    """In the place of Inductor's ``AsyncCompile``."""

    def __init__(self, file):
        self._folder = Path(file).parent

    def triton(self, name, source, device_str):
        assert device_str == "cuda"
        kernel = kernels.Kernel(_written(self._folder, "kernel", kernels.without_tuning(source)))
        kernel.module.libdevice = SimpleNamespace(**{name: _on_blocks(own) for name, own in _FUNCTIONS.items()})
        kernel.module.triton_helpers = SimpleNamespace(**vars(kernel.module.triton_helpers) | _REDUCTIONS)
        return kernel

    def wait(self, scope):
        pass


def runnable(source, folder):
    """Its kernels are left in the folder."""
    if "async_compile.triton(" not in source:
        source = _INLINE_KERNEL.sub(lambda own: f"{own[1]} = async_compile.triton('', {own[0]!r}, 'cuda')\n", source)
    for pattern, replacement in _ON_THE_HOST.items():
        source = re.sub(pattern, replacement, source)
    module = kernels.load(_written(folder, "wrapper", source))

    def call(*inputs):
        # Masked lanes hold anything.
        with np.errstate(all="ignore"), mock.patch.object(interpreter, "_patch_lang_tensor", _with_any_numpy):
            return list(module.call(list(inputs)))

    return call
