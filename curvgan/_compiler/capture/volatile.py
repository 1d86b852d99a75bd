"""Finds the tensors that the user's code changes through ``.data``, as a hand-written spectral norm does.

Autograd does not notice such a change, so a plain backward pass reads the tensor as it is by then. Compiled code would
read it as it was. The calls that use such a tensor therefore run eagerly.
"""

from collections.abc import Sequence
from functools import cached_property
from weakref import WeakValueDictionary

from torch import Tensor

from curvgan._compiler.capture.functions import traits_of
from curvgan._compiler.capture.pending import Pending
from curvgan._compiler.capture.placeholders import Placeholder
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._torch.memory import address_of
from curvgan._torch.private.tensors import DATA
from curvgan._torch.undo.writes import write_targets


class Volatile:
    """Watches one call of a compiled function. ``known`` holds such tensors by id, from call to call.

    Attributes:
        has_aliases: Whether this call has taken a tensor's ``.data``, so that a write may be such a change.
        renewed: The ids of the trainable weights that this call has changed in that way before a graph used them, as a
            layer does that masks or normalises its own weight. Those stay compiled.
    """

    def __init__(self, known: WeakValueDictionary[int, Tensor]) -> None:
        self._known = known
        self.exist = bool(known)
        self.has_aliases = False
        self.renewed: set[int] = set()

    @cached_property
    def _owners(self) -> WeakValueDictionary[int, Tensor]:
        """The tensors whose ``.data`` has been taken, by the address of their memory."""
        return WeakValueDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return self.exist and id(tensor) in self._known

    def found_in(self, func: TorchFunction, args: Args, kwargs: Kwargs, pending: Pending) -> Sequence[Tensor]:
        """Return the tensors that this PyTorch call is the first to change through ``.data``."""
        if func == DATA.__get__ and not isinstance(args[0], Placeholder):
            self._owners[address_of(args[0])] = args[0]
            self.has_aliases = True
        if not (changed := self._changed_by(func, args, kwargs)):
            return ()
        self.renewed.update(id(t) for t in changed if t.requires_grad and not pending.holds(t))
        found = [t for t in changed if not t.requires_grad and t not in self]
        if found:
            self._known.update((id(tensor), tensor) for tensor in found)
            self.exist = True
        return found

    def _changed_by(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Sequence[Tensor]:
        if func == DATA.__set__:
            # Setting .data is no change if the tensor had no memory, as in a lazy module's first call, or keeps the
            # same memory, as in a move to the device where it already is.
            return [args[0]] if _address_if_real(args[0]) not in (0, _address_if_real(args[1])) else []
        if not self.has_aliases:
            return []
        targets = write_targets(traits_of(func).writes, args, kwargs)
        pairs = [(target, self._owners.get(_address_if_real(target))) for target in targets]
        return [owner for target, owner in pairs if owner is not None and owner is not target]


def _address_if_real(tensor: Tensor) -> int:
    return 0 if isinstance(tensor, Placeholder) else address_of(tensor)
