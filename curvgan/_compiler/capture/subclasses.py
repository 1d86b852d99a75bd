"""Tells which subclasses of ``Tensor`` compute as ``Tensor`` does, and which class the results of a call then have.

A graph computes on ordinary tensors. Only its placeholders, and the outputs that they become, have the user's class.
"""

from collections.abc import Iterable
from functools import lru_cache

from torch import Tensor, nn

from curvgan._torch.private.modes import spreads_to_results

# A subclass may define these names of Tensor's anew, since they make, move, store or describe a tensor.
_NOT_ARITHMETIC = """
    __new__ __init__ __repr__ __str__ __deepcopy__ __reduce__ __reduce_ex__ __getstate__ __setstate__
    __module__ __doc__ __dict__ __weakref__ __annotations__ __annotate_func__ __firstlineno__ __static_attributes__
    to cpu cuda float double half bfloat16 pin_memory new_empty numpy
"""
# Tensor lacks these names, but a placeholder could not inherit them safely.
_MEDDLING = "__del__", "__getattr__"


@lru_cache(256)
def override_in(kind: type) -> str | None:
    """Return the name by which a subclass may change what PyTorch computes, or ``None`` if it has no such name."""
    if type(kind) not in (type(Tensor), type(nn.Parameter)):
        return "a metaclass"
    owners = [owner for owner in kind.__mro__ if owner not in nn.Parameter.__mro__]
    names = {name for owner in owners for name in vars(owner)}.difference(_NOT_ARITHMETIC.split())
    if not spreads_to_results(kind):
        names.discard("__torch_function__")
    return min((name for name in names if hasattr(Tensor, name) or name in (*_MEDDLING, "__slots__")), default=None)


def class_of_results(kinds: Iterable[type[Tensor]]) -> type[Tensor] | None:
    """Return the class that PyTorch gives the results of a call on such operands, or ``None`` if it refuses them."""
    spreading: list[type[Tensor]] = [Tensor, *(kind for kind in kinds if spreads_to_results(kind))]
    return next((kind for kind in spreading if all(issubclass(kind, other) for other in spreading)), None)
