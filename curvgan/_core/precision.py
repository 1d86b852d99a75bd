"""Float64, which Apple's MPS lacks."""

import torch
from torch import Tensor

from curvgan._core.errors import UsageError
from curvgan._core.flags import flag


def dtype_on(device: torch.device, name: str) -> torch.dtype:
    if name == "float64" and device.type == "mps":
        raise UsageError(f"Apple's MPS has no float64. Use {flag('dtype')} float32, or {flag('device')} cpu.")
    return getattr(torch, name)


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor in float64 or complex128. It moves to the CPU if its device lacks those dtypes."""
    tensor = tensor.cpu() if tensor.is_mps else tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
