"""Keeps generated plans for later processes, which then neither trace nor compile them."""

import io
import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from curvgan import _cache
from curvgan._backends.compiled.plans import COMPILER, Graph, Plan
from curvgan._settings import kernel_choices

_FIXED_MODULES = "torch", "_operator", "builtins", "math"


def generated_plan(graph: Graph, inputs: Sequence[Tensor], cast: torch.dtype | None) -> Plan:
    if (key := _key(graph, inputs, cast)) is None:
        return Plan(graph, inputs, cast, generate=True)
    if stored := _cache.read("plan", key):
        # PyTorch runs code from this folder anyway. Whatever it has dropped from there is generated again.
        with COMPILER, suppress(Exception):
            return pickle.loads(stored)
    plan = Plan(graph, inputs, cast, generate=True)
    with COMPILER, suppress(pickle.PicklingError):
        _Pickler(file := io.BytesIO()).dump(plan)
        _cache.write("plan", key, file.getvalue())
    return plan


def _key(graph: Graph, inputs: Sequence[Tensor], cast: torch.dtype | None) -> Any:
    """All that a plan follows from, or ``None`` if the graph's text does not tell what it computes."""
    if not all(map(_is_told_by_its_text, graph.module.graph.nodes)):
        return None
    device = graph.device
    return (
        graph.module.code,
        [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in inputs],
        [(key, [(like.shape, like.dtype) for like in likes]) for key, (_, likes) in graph.requests.items()],
        (
            cast,
            graph.repeats,
            kernel_choices(),
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.get_num_threads(),
        ),
        torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    )


def _is_told_by_its_text(node: fx.Node) -> bool:
    """A function or an operator of the user's may have changed under the same name, and a constant is not printed."""
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method", "output")
    home = getattr(node.target, "__module__", None) or ""
    is_foreign_operator = home.startswith("torch._ops") and not home.startswith("torch._ops.aten")
    return home.partition(".")[0] in _FIXED_MODULES and not is_foreign_operator


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_operator = hasattr(value, "overloadpacket") and not isinstance(value, type)
        return (_operator, tuple(str(value).split("."))) if is_operator else NotImplemented


def _operator(space: str, name: str, overload: str) -> Any:
    return getattr(getattr(getattr(torch.ops, space), name), overload)
