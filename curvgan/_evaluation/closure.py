"""One run of the user's loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from curvgan._evaluation import guards
from curvgan._evaluation.graph import nodes_behind, reached
from curvgan._evaluation.layers import LayerTracker
from curvgan._evaluation.state import ModuleState
from curvgan._rules.checkpointing import KEEP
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
        self.keep = KEEP  # how checkpointed regions save their tensors
        self.called: set[int] = set()  # the ids of the modules that ran
        self.dtypes: set[torch.dtype] = set()  # of the results that are differentiated

    def again(self) -> "Evaluation":
        return Evaluation(self._closure, self.parameters, (), {})

    def run(self, rules: Rules, observer: AbstractContextManager[Any] | None = None) -> list[Node]:
        """Call the closure under ``rules``, and return its graph. ``observer`` sees what the rules do."""
        # A cast cached by an enclosing autocast block would be cut off from this run's graph.
        torch.clear_autocast_cache()
        with (
            guards.explaining_slips(),
            torch.inference_mode(False),
            torch.enable_grad(),
            self.layers.tracking(self._on_call),
            observer or nullcontext(),
            routed({**rules, **guards.RULES}, self.keep) as routing,
        ):
            self.losses = self._closure()
        self.dtypes = routing.dtypes
        graphs = [nodes_behind([loss]) for loss in self.losses]
        self.reach = [reached(graph, self.parameters) for graph in graphs]
        return list(dict.fromkeys(node for graph in graphs for node in graph))

    def _on_call(self, module: nn.Module) -> None:
        guards.vet_module(module, self.layers.current)
        self.called.add(id(module))
        self.state_before.add(module)

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """The setting for any later pass: the caller's autocast and inference mode do not apply."""
        device = self.parameters[0].device.type
        with guards.explaining_slips(), torch.inference_mode(False), torch.autocast(device, enabled=False):
            yield
