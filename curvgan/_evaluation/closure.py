"""One run of the user's loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from curvgan._errors import CurvganError
from curvgan._evaluation.graph import nodes_behind, reached
from curvgan._evaluation.layers import LayerTracker
from curvgan._evaluation.state import ModuleState
from curvgan._rules.scope import Rules, routed


class Evaluation:
    """A closure that returns scalar losses, to be run once by a backend."""

    def __init__(
        self,
        closure: Callable[[], Sequence[Tensor]],
        parameters: Sequence[Tensor],
        roots: Sequence[nn.Module],
        names: Mapping[int, str],
    ) -> None:
        self._closure = closure
        self.parameters = parameters
        self.layers = LayerTracker(names)
        self.state_before = ModuleState(roots)
        self.losses: Sequence[Tensor] = ()
        self.reach: list[set[int]] = []  # for each loss, the parameters that it depends on

    def run(self, rules: Rules, observer: AbstractContextManager[Any] | None = None) -> None:
        """Call the closure under ``rules``. ``observer`` is entered first, so it sees what the rules do."""
        # A cast cached by an enclosing autocast block would be cut off from this run's graph.
        torch.clear_autocast_cache()
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            self.layers.tracking(self.state_before.add),
            observer or nullcontext(),
            routed(rules, recompute=False),
        ):
            self.losses = self._closure()
        self.reach = [reached(nodes_behind([loss]), self.parameters) for loss in self.losses]

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """The setting for any later pass: the caller's autocast and inference mode do not apply."""
        device = self.parameters[0].device.type
        try:
            with torch.inference_mode(False), torch.autocast(device, enabled=False):
                yield
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                raise CurvganError(
                    "A tensor that the loss used was changed in place, inside the loss or after it ran. Use an "
                    "out-of-place operation or a copy, or linearize again after changing the batch."
                ) from error
            raise
