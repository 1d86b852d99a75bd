"""A graph's calls, made eagerly on stand-ins for its inputs, so that the user's own tensors stay as they are.

A rehearsal shows what each new call does, gives a graph its results until it has a plan, and is what a plan is
verified against. It runs the user's own calls, and nothing that a pass has changed.
"""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from curvgan import _rules
from curvgan._compiler.eager.replay import Replay
from curvgan._compiler.ir.graph import Call, Function, Graph, Request, TensorForm, alike
from curvgan._core.types import Args, Kwargs
from curvgan._rules.graph import with_history_of
from curvgan._rules.routing import Routing, Rules
from curvgan._rules.saving import Box
from curvgan._torch.memory import storage_of
from curvgan._torch.private.engine import next_node_number
from curvgan._torch.private.tensors import bare, is_autograd_view, version

Storage = StorageWeakRef | None
BASE = -1  # This number names the graph itself, where other numbers name its extensions.


class Saved(NamedTuple):
    """A tensor that autograd has saved, with the number of the node that holds it."""

    node: int
    storage: Storage


class Rehearsal(Replay):
    """An eager run of a graph that notes what autograd saves, and what each call writes.

    Attributes:
        saved: The tensors that autograd has saved, for the graph and for each extension of it, in order.
        thread: The thread that made the rehearsal. Each thread has its own numbering of autograd nodes.
        owners: The input that each storage belongs to.
        versions: Autograd's count of changes to each input, from before the first call.
        cut_off: The views whose history is separate from that of their memory's owner, as after ``detach``.
    """

    def __init__(self, rules: Rules = _rules.REHEARSED) -> None:
        super().__init__(Routing(rules, _rules.UNDER_TRANSFORMS, keep=None))
        self._saving: list[Saved] = []
        self.saved = {BASE: self._saving}
        self.thread = threading.get_ident()
        self.owners: dict[Storage, int] = {}
        self.versions: dict[int, int] = {}
        self.cut_off: set[int] = set()

    @classmethod
    def of(
        cls, graph: Graph, inputs: Mapping[int, Tensor], requests: Iterable[Request], rules: Rules = _rules.REHEARSED
    ) -> "Rehearsal":
        """Run a graph, so that it can answer these requests."""
        rehearsal = cls(rules)
        for number, form in graph.inputs.items():
            rehearsal.stand_in(number, inputs[number], form)
        rehearsal.run_for(graph, requests)
        return rehearsal

    def stand_in(self, number: int, tensor: Tensor, form: TensorForm) -> None:
        """Take a stand-in for an input. Whatever a call may write into is copied, which is all but a trainable leaf."""
        (tensor,) = bare([tensor])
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

    @contextmanager
    def extending(self, name: int) -> Iterator[None]:
        self._saving = []
        self.saved[name] = self._saving
        try:
            yield
        finally:
            self._saving = self.saved[BASE]

    def invoke(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        # The hook must not refer to self. Autograd's graph would then hold this whole rehearsal, in a cycle that
        # Python's collector cannot see.
        saved = self._saving

        def pack(tensor: Tensor) -> Box:
            box = Box(tensor)
            saved.append(Saved(next_node_number() - 1, storage_of(box.tensor)))
            return box

        with torch.autograd.graph.saved_tensors_hooks(pack, Box.open):
            return super().invoke(function, args, kwargs)
