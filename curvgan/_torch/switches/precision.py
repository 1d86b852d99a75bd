"""The flags that decide how precise PyTorch's kernels are, and which kernels run."""

from contextlib import suppress
from typing import Any

import torch

from curvgan._torch.switches.holds import SharedSetting


def _precision_flags() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]


def _read_precision() -> tuple[tuple[bool, str] | None, list[str]]:
    """Read both of PyTorch's sets of precision flags. Reading the older set raises once the two disagree."""
    older = None
    with suppress(RuntimeError):
        older = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    return older, [flag.fp32_precision for flag in _precision_flags()]


def _write_precision(state: tuple[tuple[bool, str] | None, list[str]] | None) -> None:
    """Set the flags, where ``None`` means full precision. The older set is updated only if it could be read."""
    older, newer = state or (_read_precision()[0] and (False, "highest"), ["ieee"] * len(_precision_flags()))
    if older is not None:
        torch.backends.cudnn.allow_tf32 = older[0]
        torch.set_float32_matmul_precision(older[1])
    for flag, value in zip(_precision_flags(), newer, strict=True):
        flag.fp32_precision = "none"  # Clearing the flag first lets a value that was inherited stay inherited.
        if flag.fp32_precision != value:
            flag.fp32_precision = value


# TF32 alone moves a product by several per cent, and turns a small difference into noise.
FULL_PRECISION = SharedSetting(_read_precision, _write_precision, None)
