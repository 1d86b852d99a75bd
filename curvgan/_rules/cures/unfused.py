"""Layers whose fused kernel has no second derivative take theirs from PyTorch's own unfused path."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._rules.cures.grafting import all_grafted, cure, plain_value
from curvgan._rules.routing import Direct
from curvgan._torch.private.trees import tensors_in
from curvgan._torch.switches.holds import SharedSetting

_cuda: object = torch.backends.cuda
_KERNELS = "flash", "mem_efficient", "cudnn", "math"
_RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_LIBRARIES: tuple[Any, ...] = torch.backends.mkldnn, torch.backends.cudnn


def _choose_kernels(enabled: Sequence[bool]) -> None:
    for name, flag in zip(_KERNELS, enabled, strict=True):
        getattr(_cuda, f"enable_{name}_sdp")(flag)


def _choose_libraries(enabled: Sequence[bool]) -> None:
    for library, flag in zip(_LIBRARIES, enabled, strict=True):
        library.enabled = flag  # The libraries' flags() context would reset all their other settings too.


_MATH = SharedSetting(
    lambda: [getattr(_cuda, f"{name}_sdp_enabled")() for name in _KERNELS], _choose_kernels, (False, False, False, True)
)
_NATIVE = SharedSetting(lambda: [library.enabled for library in _LIBRARIES], _choose_libraries, (False, False))


def _unfused(setting: SharedSetting, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    # The only positional float of these functions is the rate of dropout, which a second call would draw anew.
    drops = kwargs.get("dropout_p") or kwargs.get("dropout") or any(isinstance(arg, float) and arg for arg in args)
    stock = None if drops or kwargs.get("need_weights") else plain_value(func, args, kwargs)
    with setting.held():
        twin = func(*args, **kwargs)
    return twin if stock is None else all_grafted(stock, twin, is_restated=True)


def _without_cudnn(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    """cuDNN reads a recurrent layer's weights from one stretch of memory, which a trace does not have."""
    if all(tensor.is_cpu for tensor in tensors_in((args, kwargs))):
        return NotImplemented
    with _NATIVE.held():
        return func(*args, **kwargs)


def _with_options(function: Callable[..., object], **options: object) -> Callable[..., object]:
    return lambda *args, **kwargs: function(*args, **(kwargs | options))


RULES: dict[object, Direct] = {
    **dict.fromkeys([F.scaled_dot_product_attention, F.multi_head_attention_forward], Direct(partial(_unfused, _MATH))),
    **dict.fromkeys(_RECURRENT, Direct(partial(_unfused, _NATIVE))),
}
# A trace applies these also where nothing is differentiated.
ALWAYS_TRACED = dict.fromkeys(_RECURRENT, Direct(_without_cudnn))
if hasattr(F, "linear_cross_entropy"):  # Its chunked form stores the gradient as a constant.
    RULES[F.linear_cross_entropy] = cure(_with_options(F.linear_cross_entropy, options=None))
