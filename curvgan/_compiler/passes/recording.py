"""Records the ATen operators that a function runs.

PyTorch's ``make_fx`` does the same, and also follows symbolic shapes, modules and stacks. That takes it about a
millisecond for each operator, which would be most of the wait for compiled code.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from curvgan._compiler.passes.decompositions import DECOMPOSITIONS
from curvgan._core.types import Args, Kwargs
from curvgan._torch.intercept import on_each_operator
from curvgan._torch.private.compilers import graph_module, without_memory
from curvgan._torch.private.operators import AtenOperator

aten = torch.ops.aten
Note = Callable[[fx.Node], object]


def recorded(
    function: Callable[..., Any], inputs: Sequence[Tensor], note: Note, *, keeps_values: bool
) -> fx.GraphModule:
    """Call a function of distinct tensors, and return its operators. ``note`` gets each node as it is made.

    With ``keeps_values``, each node holds its result as ``meta["val"]``. That is meant for tensors without memory.
    """
    recorder = _Recorder(note, keeps_values)
    for place, tensor in enumerate(inputs):
        recorder.bind(recorder.graph.placeholder(f"input_{place}"), tensor)
    with on_each_operator(recorder, is_trace=True):
        results = function(*inputs)
    recorder.graph.output(fx.node.map_aggregate(results, recorder.argument))
    return graph_module(recorder.constants, recorder.graph)


def retraced(function: Callable[..., Any], like: Sequence[Tensor], note: Note) -> fx.GraphModule:
    """Record a function that changes nothing in place, without its dead terms, and with each node's form."""
    with without_memory(like) as inputs:
        module = recorded(function, inputs, note, keeps_values=True)
    module.graph.eliminate_dead_code()
    return module


class _Recorder:
    def __init__(self, note: Note, keeps_values: bool) -> None:
        self.graph = fx.Graph()
        self.constants: dict[str, Tensor] = {}
        self._note = note
        self._keeps_values = keeps_values
        self._nodes = WeakIdKeyDictionary()

    def __call__(self, operator: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError(f"{operator} reads a tensor's values, which a trace would keep as constants.")
        if operator in DECOMPOSITIONS:
            with on_each_operator(self, is_trace=True):
                if (decomposed := DECOMPOSITIONS[operator](*args, **kwargs)) is not NotImplemented:
                    return decomposed
        # A constant must be copied at each run, since later operators may write into it.
        operator = aten.lift_fresh_copy.default if operator is aten.lift_fresh.default else operator
        result = operator(*args, **kwargs)
        if result is None or isinstance(result, Tensor | list | tuple):
            self.bind(self._node(operator, *fx.node.map_aggregate((args, kwargs), self.argument)), result)
        return result

    def _node(self, target: Any, args: Any, kwargs: Any = None) -> fx.Node:
        name = getattr(target, "overloadpacket", target).__name__
        self._note(node := self.graph.create_node("call_function", target, args, kwargs, name))
        return node

    def bind(self, node: fx.Node, value: object) -> None:
        """Let a node stand for a value from now on."""
        if self._keeps_values:
            node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[value] = node
        elif isinstance(value, list | tuple):
            for place, part in enumerate(value):
                if isinstance(part, Tensor):
                    self.bind(self._node(getitem, (node, place)), part)

    def argument(self, value: Any) -> Any:
        """Return a tensor's node. One that no operator has made is a constant."""
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            self.constants[name := f"constant_{len(self.constants)}"] = value
            self.bind(self.graph.create_node("get_attr", name), value)
        return self._nodes[value]
