"""Names for the types that many layers pass around."""

from collections.abc import Callable, Mapping, Sequence
from types import NotImplementedType
from typing import Any, TypeVar

from torch import Tensor

Result = TypeVar("Result")

# An intercepted call. Its arguments are the user's own, and their types depend on the function.
TorchFunction = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]

# A rule returns NotImplemented to leave a call to PyTorch.
RuleResult = Tensor | NotImplementedType

# What an autograd node takes or returns. None stands for a gradient that is zero or not needed.
Gradients = tuple[Tensor | None, ...]

# One or several axes of a tensor, as PyTorch's reductions take them. None stands for all axes.
Dims = int | Sequence[int] | None

# The arguments of one call of the user's loss.
Batch = tuple[object, ...]
