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
from curvgan._evaluation.state import Snapshot
from curvgan._intercept import OnEachCall
from curvgan._rules import UNDER_TRANSFORMS
from curvgan._rules.routing import Routing, Rules, uncompiled
from curvgan._rules.saving import KEEP


class Evaluation:
    """A closure that returns scalar losses, to be run once by a backend."""

    def __init__(
        self,
        closure: Callable[[], Sequence[Tensor]],
        parameters: Sequence[Tensor],
        snapshot: Snapshot,
        names: Mapping[int, str],
    ) -> None:
        self._closure = closure
        self.parameters = parameters
        self.layers = LayerTracker(names)
        self.snapshot = snapshot
        self.losses: Sequence[Tensor] = ()
        self.reach: list[set[int]] = []  # for each loss, the parameters that it depends on
        self.keep = KEEP  # how checkpointed regions save their tensors
        self.called: set[int] = set()  # the ids of the modules that ran
        self.dtypes: set[torch.dtype] = set()  # of the results that are differentiated

    def again(self) -> "Evaluation":
        return Evaluation(self._closure, self.parameters, self.snapshot, {})

    def run(self, rules: Rules, observer: AbstractContextManager[Any] | None = None) -> list[Node]:
        """Call the closure under ``rules``, and return its graph. ``observer`` sees what the rules do."""
        # A cast cached by an enclosing autocast block would be cut off from this run's graph.
        torch.clear_autocast_cache()
        routing = Routing({**rules, **guards.RULES}, UNDER_TRANSFORMS, self.keep)
        with (
            guards.explaining_slips(),
            torch.inference_mode(False),
            torch.enable_grad(),
            self.layers.tracking(self._on_call),
            observer or nullcontext(),
            uncompiled(),
            OnEachCall(routing),
        ):
            self.losses = self._closure()
        self.dtypes = routing.dtypes
        graphs = [nodes_behind([loss]) for loss in self.losses]
        self.reach = [reached(graph, self.parameters) for graph in graphs]
        return list(dict.fromkeys(node for graph in graphs for node in graph))

    def _on_call(self, module: nn.Module) -> None:
        guards.vet_module(module, self.layers.current)
        self.called.add(id(module))
        self.snapshot.keep_module(module)

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """The setting for any later pass: the caller's autocast and inference mode do not apply."""
        device = self.parameters[0].device.type
        with guards.explaining_slips(), torch.inference_mode(False), torch.autocast(device, enabled=False):
            yield
