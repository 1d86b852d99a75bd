"""Which operands a call may change in place: a function's by its name and keywords, and an operator's by its schema."""

from enum import Enum, auto
from functools import lru_cache

from torch import Tensor

from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._torch.private.operators import AtenOperator, arguments_of, family, written_tensors
from curvgan._torch.private.tensors import DATA
from curvgan._torch.private.trees import tensors_in

_OPERATORS = "add sub mul matmul div truediv floordiv mod pow and or xor lshift rshift"
_ASSIGNING = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_FUSED = "_fused_", "fused_", "_amp_", "rrelu_with_noise"

_ADVANCING_STATISTICS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}


class Writes(Enum):
    NOTHING = auto()
    FIRST = auto()
    STATISTICS = auto()  # PyTorch's kernels advance running statistics without declaring it.
    ANY = auto()


@lru_cache(4096)
def writes_of(function: TorchFunction) -> Writes:
    name = getattr(function, "__name__", "").partition(".")[0]
    if name.startswith(_FUSED):
        return Writes.ANY
    if "batch_norm" in name or "instance_norm" in name:
        return Writes.STATISTICS
    if name.endswith("__"):
        return Writes.FIRST if name in _ASSIGNING or function == DATA.__set__ else Writes.NOTHING
    return Writes.FIRST if name.endswith("_") and name != "requires_grad_" else Writes.NOTHING


def write_targets(writes: Writes, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Return the operands that a call may change in place."""
    if writes is Writes.NOTHING and not kwargs:
        return []
    if writes is Writes.ANY or kwargs.get("max_norm") is not None:  # An embedding with max_norm rescales its table.
        return tensors_in((args, kwargs))
    if writes is Writes.STATISTICS:
        return [tensor for tensor in tensors_in((args[1:], kwargs)) if not tensor.requires_grad]
    if writes is Writes.FIRST or kwargs.get("inplace"):
        return [args[0]] if args and isinstance(args[0], Tensor) else tensors_in(args[0] if args else kwargs)
    return tensors_in(kwargs["out"]) if "out" in kwargs else []


def operator_targets(operator: AtenOperator, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Return the operands that an ATen operator changes in place."""
    return [*written_tensors(operator, args, kwargs), *advanced_statistics(operator, args, kwargs)]


def advanced_statistics(operator: AtenOperator, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Return the running statistics that an operator advances, which its schema does not declare."""
    if family(operator) not in _ADVANCING_STATISTICS:
        return []
    _, _, _, mean, variance, is_training, *_ = arguments_of(operator, args, kwargs)
    return tensors_in([mean, variance]) if is_training else []
