"""Layers whose fused kernel has no second derivative, run on PyTorch's own unfused path."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def _without_vendor_libraries() -> Iterator[None]:
    libraries: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    before = [library.enabled for library in libraries]
    try:
        for library in libraries:
            library.enabled = False  # their flags() would reset every other setting too
        yield
    finally:
        for library, enabled in zip(libraries, before, strict=True):
            library.enabled = enabled


def _with_options(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **(kwargs | options))


RULES: dict[Any, Any] = {
    **{f: sdpa_kernel(SDPBackend.MATH)(f) for f in (F.scaled_dot_product_attention, F.multi_head_attention_forward)},
    **{f: _without_vendor_libraries()(f) for f in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
}
if hasattr(F, "linear_cross_entropy"):  # its chunked form stores the gradient as a constant
    RULES[F.linear_cross_entropy] = _with_options(F.linear_cross_entropy, options=None)
