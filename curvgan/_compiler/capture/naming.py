"""Names a tensor as the user's code knows it: by the argument, the parameter or the buffer that it is."""

import inspect
from collections.abc import Callable
from contextlib import suppress

from torch import Tensor, nn

from curvgan._core.types import Args, Kwargs
from curvgan._torch.private.modules import plain_module_call
from curvgan._torch.private.trees import tensors_in

UNNAMED = "A tensor on this line"


def name_of_class_in(function: Callable[..., object], args: Args, kwargs: Kwargs, kind: type[Tensor]) -> str:
    """Name the first tensor of this class that a call was given. The name begins a sentence."""
    owner = getattr(function, "__self__", None)
    module = owner if isinstance(owner, nn.Module) else None
    called = module.forward if module is not None and function == plain_module_call(module) else function
    given = {"args": args, **kwargs}
    with suppress(TypeError, ValueError):  # Some functions have no signature, and a hook may change the arguments.
        given = inspect.signature(called).bind(*args, **kwargs).arguments
    for name, value in given.items():
        if kind in map(type, tensors_in(value)):
            return f"The argument `{name}`" if isinstance(value, Tensor) else f"A tensor in the argument `{name}`"
    for name, tensor in () if module is None else (*module.named_parameters(), *module.named_buffers()):
        if type(tensor) is kind:
            return f"The module's tensor `{name}`"
    return UNNAMED
