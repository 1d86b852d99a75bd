"""A graph's calls, made eagerly on stand-ins for its inputs, so that the user's own tensors stay as they are.

A rehearsal shows what each new call does, gives a graph its results until it has a plan, and is what a plan is
verified against. It runs the user's own calls, and nothing that a pass has changed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from curvgan import _rules
from curvgan._compiler.graph import Call, Function, Graph, TensorForm, alike
from curvgan._compiler.replay import Replay, with_history_of
from curvgan._evaluation.state import storage_of
from curvgan._rules.routing import Routing
from curvgan._rules.saving import Box
from curvgan._torch_internals import is_autograd_view, next_node_number, version

Storage = StorageWeakRef | None


class Rehearsal(Replay):
    """
    Attributes:
        saved: Each tensor that autograd has saved, as the number of the node that holds it and its storage.
        owners: The input that each storage belongs to.
        versions: Autograd's count of changes to each input, from before the first call.
        cut_off: The views whose history is apart from that of their memory's owner, as after ``detach``.
    """

    def __init__(self) -> None:
        super().__init__(Routing(_rules.REHEARSED, _rules.UNDER_TRANSFORMS, keep=None))
        self.saved: list[tuple[int, Storage]] = []
        self.owners: dict[Storage, int] = {}
        self.versions: dict[int, int] = {}
        self.cut_off: set[int] = set()

    @classmethod
    def of(cls, graph: Graph, inputs: Mapping[int, Tensor]) -> "Rehearsal":
        rehearsal = cls()
        for number, form in graph.inputs.items():
            rehearsal.stand_in(number, inputs[number], form)
        rehearsal.run(graph.calls, keep={*graph.outputs, *graph.borrowed})
        return rehearsal

    def stand_in(self, number: int, tensor: Tensor, form: TensorForm) -> None:
        """Whatever a call may write into is copied. That is everything but a trainable leaf."""
        if not form.requires_grad:
            self.take(number, alike(tensor))
        else:
            source = tensor.detach().requires_grad_()
            self.take(number, source if form.is_leaf else with_history_of(source, alike(tensor)), source)
        self.owners[storage_of(self.values[number])] = number
        self.versions[number] = version(self.values[number])

    def record(self, call: Call, results: Sequence[Tensor | None]) -> None:
        super().record(call, results)
        if call.is_view:
            inherits = not self.cut_off.isdisjoint(call.operands)
            self.cut_off.update(n for n in call.made if inherits or not is_autograd_view(self.values[n]))

    def invoke(self, function: Function, args: Any, kwargs: Any) -> Any:
        saved = self.saved  # or autograd's graph would hold this whole rehearsal, in a cycle that Python cannot see

        def pack(tensor: Tensor) -> Box:
            box = Box(tensor)
            saved.append((next_node_number() - 1, storage_of(box.tensor)))
            return box

        with torch.autograd.graph.saved_tensors_hooks(pack, Box.open):
            return super().invoke(function, args, kwargs)
