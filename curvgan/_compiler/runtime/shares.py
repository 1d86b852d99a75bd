"""Divides a phase's time among its operators, where the phase runs as one piece, as on a GPU.

The operators are timed one by one. Fusion makes the small ones cheaper than that, so they get somewhat too much.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, fx

from curvgan._compiler.ir.graph import Ref
from curvgan._compiler.ir.sources import source_of
from curvgan._compiler.ir.timing import Share, Source, Workload
from curvgan._compiler.passes.convolutions import flops_of
from curvgan._torch.private.operators import family, flop_formula, is_alias
from curvgan._torch.private.trees import tree_map_only
from curvgan.measure import timed


class _Timed(NamedTuple):
    """One operator. ``arguments`` are its positional and named ones, with a ``Ref`` for each earlier value."""

    operator: Callable[..., object]
    arguments: object
    source: Source
    freed: Sequence[int]


class OneByOne:
    """A phase's operators as plain data, which a stored plan can hold. Values are numbered as the nodes are."""

    def __init__(self, module: fx.GraphModule) -> None:
        numbers = {node: number for number, node in enumerate(module.graph.nodes)}
        last_use = {operand: node for node in module.graph.nodes for operand in node.all_input_nodes}
        self._inputs = [numbers[node] for node in numbers if node.op == "placeholder"]
        self._constants = {numbers[n]: attrgetter(str(n.target))(module) for n in numbers if n.op == "get_attr"}
        self._operations = {
            numbers[node]: _Timed(
                # Eager kernels do not always choose the strides that the trace foresaw.
                torch.ops.aten.reshape.default if node.target is torch.ops.aten.view.default else node.target,
                tree_map_only(fx.Node, lambda operand: Ref(numbers[operand]), (node.args, node.kwargs)),
                source_of(node),
                [numbers[operand] for operand in node.all_input_nodes if last_use[operand] is node],
            )
            for node in numbers
            if callable(node.target)
        }

    def shares(self, inputs: Sequence[Tensor], device: torch.device) -> list[Share]:
        self._laps(inputs, device)  # This first run is thrown away, since a kernel's first call may tune it.
        laps = self._laps(inputs, device)
        total = sum(ms for _, ms in laps)
        return [Share(work, ms / total) for work, ms in laps]

    def _laps(self, inputs: Sequence[Tensor], device: torch.device) -> list[tuple[Workload, float]]:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        laps = []
        for number, (operator, arguments, source, freed) in self._operations.items():
            args, kwargs = tree_map_only(Ref, lambda own: values[own.number], arguments)
            values[number], ms = timed(partial(operator, *args, **kwargs), device)
            if hasattr(operator, "tags") and not is_alias(operator):
                count = flop_formula(operator)
                flops = count(*args, **kwargs, out_val=values[number]) if count else flops_of(operator, args)
                laps.append((Workload("pytorch", family(operator), flops, 0, (source,)), ms))
            for operand in freed:
                del values[operand]
        return laps
