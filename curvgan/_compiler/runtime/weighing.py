"""Finds out whether a function is faster compiled than plain. On a small network the capture costs more than it saves.

This is called *weighing*. Nothing extra is run for it: the ``Cost`` of the user's own calls is measured for a while,
separately for each set of argument shapes.
"""

from collections.abc import Callable, Hashable, Sequence
from statistics import median

import torch
from torch import Tensor

from curvgan import _rules
from curvgan._compiler.capture.mode import Capture, Host
from curvgan._compiler.capture.tree import Notes, Tree
from curvgan._compiler.runtime.costs import Cost
from curvgan._rules.cures.matrices import DECOMPOSING
from curvgan._torch_internals.compilers import in_torch_compile
from curvgan._types import Args, Kwargs, Result, TorchFunction

WEIGHED_CALLS = 12
_LASTS = 4096  # A verdict holds for this many calls and is then made anew, since a network may have grown meanwhile.
_TOLERATED = 0.02  # Compiling may lose this fraction of a call's time before it is given up.
_DISPATCH = 4e-6  # PyTorch takes about this many seconds to hand a call to a mode, which no clock of ours can see.


class Verdict:
    """How the calls with one set of shapes are to run.

    Attributes:
        is_plain: Whether they run as plain PyTorch.
        needs_cures: Whether they then still need the cures.
    """

    def __init__(self) -> None:
        self.is_plain = False
        self.needs_cures = False
        self._costs: list[Cost] = []
        self._calls_left = 0

    def next_call(self) -> Cost | None:
        """Return the record to fill in if this call is to be weighed, and else ``None``."""
        if not self._calls_left:
            self._costs = [cost for cost in self._costs if cost.is_usual]
            if len(self._costs) < WEIGHED_CALLS:
                self.is_plain = False
                self._costs.append(Cost())
                return self._costs[-1]
            self._decide()
        self._calls_left -= 1
        return None

    def _decide(self) -> None:
        costs = self._costs
        self._costs = []
        self._calls_left = _LASTS
        loses = median(cost.ours - cost.plain - _TOLERATED * cost.whole for cost in costs) > 0
        self.is_plain = loses and not any(cost.needs_watching for cost in costs)
        self.needs_cures = any(cost.needs_cures for cost in costs)


class Scales:
    def __init__(self) -> None:
        self._verdicts = Notes[Verdict]()

    def verdict_for(self, args: Args, kwargs: Kwargs) -> Verdict:
        tensors = [value for value in (*args, *kwargs.values()) if type(value) is Tensor and not value.is_nested]
        key: Hashable = torch.is_grad_enabled(), *[(tensor.shape, tensor.requires_grad) for tensor in tensors]
        if (verdict := self._verdicts.get(key)) is None:
            self._verdicts.note(key, verdict := Verdict())
        return verdict


class WeighedCapture(Capture):
    def __init__(self, tree: Tree, host: Host, cost: Cost) -> None:
        super().__init__(tree, host)
        self.cost = cost

    def __torch_function__(
        self, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        cost = self.cost
        cost.ours += _DISPATCH
        cost.needs_cures = cost.needs_cures or _rules.needs_a_cure(func, args)
        cost.needs_watching = cost.needs_watching or func in DECOMPOSING or in_torch_compile()
        return cost.add(super().__torch_function__, func, types, args, kwargs)

    def custom_function(self, function: type[torch.autograd.Function], args: Args, kwargs: Kwargs) -> object:
        return self.cost.add(super().custom_function, function, args, kwargs)

    def before_unseen_use(self) -> None:
        """Keep all the rules on, since TorchScript would otherwise fuse graphs that have no second derivative."""
        self.cost.needs_watching = True
        super().before_unseen_use()

    def between_graphs(self, work: Callable[[], Result]) -> Result:
        """Keep all the rules on, since an eager custom Function may have a backward that must be refused."""
        self.cost.needs_watching = True
        return super().between_graphs(work)
