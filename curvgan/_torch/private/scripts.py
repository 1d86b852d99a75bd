"""Reads TorchScript's graphs and schemas into plain records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan._core.types import Args, Kwargs
from curvgan._torch.private.modes import Entry
from curvgan._torch.private.operators import AtenOperator

Script = Any  # This is a scripted function, or a method of a scripted module.

_DEEPEST = 32
SCRIPT_ENTRIES: list[Entry] = [(torch.jit.ScriptFunction, "__call__"), (torch.ScriptMethod, "__call__")]


class Block(NamedTuple):
    """Statements, with the numbers of the variables that they take and return."""

    parameters: Sequence[int]
    statements: Sequence["Statement"]
    results: Sequence[int]


class Statement(NamedTuple):
    """One node of a graph.

    Attributes:
        name: Its kind, such as ``aten::add`` or ``prim::If``.
        operator: The overload that it calls, if that takes nothing which it could share with Python but tensors.
        detail: A constant's value, or an attribute's name.
        kinds: The kind of each result's type, such as ``ListType``.
    """

    name: str
    operator: AtenOperator | None
    operands: Sequence[int]
    results: Sequence[int]
    blocks: Sequence[Block]
    detail: Any
    kinds: Sequence[str]


def body_of(script: Script) -> Block:
    """Return a script's code, with that of its submodules and helpers in place."""
    graph = script.inlined_graph
    # While TorchScript's optimisations are off, each pass puts only one level of calls in place.
    for _ in range(_DEEPEST):
        if graph.findNode("prim::CallFunction") or graph.findNode("prim::CallMethod"):
            torch._C._jit_pass_inline(graph)
    return _block(graph)


def _block(block: Any) -> Block:
    statements = [_statement(node) for node in block.nodes()]
    return Block(_numbers(block.inputs()), statements, _numbers(block.outputs()))


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _statement(node: Any) -> Statement:
    kinds = [_kind(value.type()) for value in node.outputs()]
    detail = node.s("name") if node.kind() == "prim::GetAttr" else None
    if node.kind() == "prim::Constant" and kinds != ["FunctionType"]:
        detail = node.output().toIValue()
    blocks = [_block(block) for block in node.blocks()]
    return Statement(
        node.kind(), _operator(node), _numbers(node.inputs()), _numbers(node.outputs()), blocks, detail, kinds
    )


def _kind(kind: Any) -> str:
    return (
        "NamedTupleType" if kind.kind() == "TupleType" and not kind.annotation_str.startswith("Tuple") else kind.kind()
    )


def _operator(node: Any) -> AtenOperator | None:
    if node.schema() == "(no schema)":
        return None
    schema = torch._C.parse_schema(node.schema())
    changes_a_container = any(own.is_write and own.type.kind() in ("ListType", "DictType") for own in schema.arguments)
    is_generic = any(_is_generic(own.type) for own in (*schema.arguments, *schema.returns))
    if changes_a_container or is_generic or len(schema.arguments) != len(list(node.inputs())):
        return None
    space, name = schema.name.split("::")
    return getattr(getattr(getattr(torch.ops, space), name, None), schema.overload_name or "default", None)


def _is_generic(kind: Any) -> bool:
    return kind.kind() in ("VarType", "AnyType", "ClassType") or any(map(_is_generic, kind.containedTypes()))


def keywords_of(operator: AtenOperator) -> list[str]:
    """Return the names of the last arguments, which must be passed by keyword."""
    return [argument.name for argument in operator._schema.arguments if argument.kwarg_only]


def takes_tensors(operator: AtenOperator) -> bool:
    """Whether the operator takes or returns a tensor."""
    return any("Tensor" in str(own.type) for own in (*operator._schema.arguments, *operator._schema.returns))


def script_arguments(script: Script, args: Args, kwargs: Kwargs) -> list[object] | None:
    """Return a value for each of a script's parameters, or ``None`` unless each has the declared type already."""
    owner = [script.owner] if isinstance(script, torch.ScriptMethod) else []
    declared = script.schema.arguments[len(owner) :]
    given = {own.name: own.default_value for own in declared if own.has_default_value()}
    positional = dict(zip((own.name for own in declared), args, strict=False))
    given |= {**positional, **kwargs}
    if len(args) > len(declared) or len(given) != len(declared) or not positional.keys().isdisjoint(kwargs):
        return None
    try:
        return [*owner, *(_as_declared(given[own.name], own.type) for own in declared)]
    except (KeyError, TypeError):
        return None


def _as_declared(value: Any, declared: Any) -> object:
    """Convert a value as TorchScript does, which copies containers. Raise a ``TypeError`` for any other conversion."""
    kind = declared.kind()
    inner = declared.containedTypes()
    if kind == "OptionalType":
        return None if value is None else _as_declared(value, inner[0])
    if kind == "ListType" and isinstance(value, list | tuple):
        return [_as_declared(entry, inner[0]) for entry in value]
    if kind == "TupleType" and type(value) is tuple and len(value) == len(inner):
        return tuple(map(_as_declared, value, inner))
    if kind == "DictType" and isinstance(value, dict):
        return {_as_declared(key, inner[0]): _as_declared(entry, inner[1]) for key, entry in value.items()}
    if kind == "FloatType" and isinstance(value, int | float):
        return float(value)
    if kind == "TensorType" and isinstance(value, Tensor):
        return value
    if kind != {int: "IntType", bool: "BoolType", str: "StringType", torch.device: "DeviceObjType"}.get(type(value)):
        raise TypeError
    return value
