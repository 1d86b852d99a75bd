"""Runs TorchScript in Python, so that the capture sees its tensor work as it sees any other.

TorchScript's own interpreter shows nothing to a function mode. The one here takes the same graph, decides its branches
and loops at every call, and makes each tensor operation as a PyTorch call.
"""

import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import BuiltinFunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan import _rules
from curvgan._compiler.capture.placeholders import class_of
from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.obstacles import NotDeferrableError, Reason
from curvgan._core.types import Args, Kwargs
from curvgan._torch.private.modes import spreads_to_results, without_function_modes
from curvgan._torch.private.operators import AtenOperator, schema_names
from curvgan._torch.private.scripts import (
    Block,
    Script,
    Statement,
    body_of,
    keywords_of,
    script_arguments,
    takes_tensors,
)
from curvgan._torch.private.threads import is_any_autocast_on
from curvgan._torch.private.trees import tensors_in

Variables = dict[int, Any]
Action = Callable[..., Any]


def _fail(message: str, _kind: object = None) -> None:
    raise torch.jit.Error(message)


def _format(template: str, *values: object) -> str:
    first, *rest = template.split("{}")
    return first + "".join(f"{value}{text}" for value, text in zip(values, rest, strict=False))


def _gradient(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Any, retain: bool | None, create: bool, unused: bool
) -> list[Tensor]:
    return list(torch.autograd.grad(outputs, inputs, seeds, retain, create, allow_unused=unused))


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Make the call that ``torch.jit.trace`` has recorded as PyTorch's inner operator."""
    stride, padding, dilation, is_transposed, output_padding, groups, *_ = geometry
    if not is_transposed:
        return getattr(F, f"conv{weight.dim() - 2}d")(x, weight, bias, stride, padding, dilation, groups)
    return getattr(F, f"conv_transpose{weight.dim() - 2}d")(
        x, weight, bias, stride, padding, output_padding, groups, dilation
    )


def _has_a_spreading_class(tensor: Tensor) -> bool:
    return class_of(tensor) is not Tensor and spreads_to_results(class_of(tensor))


def _attribute(name: str, owner: Any) -> object:
    """Return a module's attribute. TorchScript takes no notice of a tensor's Python class."""
    value = owner.getattr(name)
    return value.as_subclass(Tensor) if isinstance(value, Tensor) and _has_a_spreading_class(value) else value


def _appended(entries: list[object], entry: object) -> list[object]:
    entries.append(entry)
    return entries


def _with_item(container: Any, key: object, entry: object) -> object:
    container[key] = entry
    return container


# These are spelt out in Python, because they are asked of autograd or of a placeholder, or because a rule applies.
_IN_PYTHON: dict[str, Action] = {
    "aten::size": lambda tensor, *axis: tensor.size(*axis) if axis else list(tensor.shape),
    "aten::len": len,
    "aten::dim": Tensor.dim,
    "aten::numel": Tensor.numel,
    "aten::is_floating_point": Tensor.is_floating_point,
    "aten::requires_grad_": Tensor.requires_grad_,
    "aten::detach": Tensor.detach,
    "aten::grad": _gradient,
    "aten::_convolution": _convolution,
    "aten::leaky_relu": F.leaky_relu,
    "aten::leaky_relu_": partial(F.leaky_relu, inplace=True),
    "aten::format": _format,
    "aten::warn": lambda message, _level: warnings.warn(message, stacklevel=2),
    "prim::RaiseException": _fail,
    **{f"prim::{name}": operator.attrgetter(name) for name in ("data", "grad", "requires_grad", "device", "is_cuda")},
}
# TorchScript's own operators would work on copies of Python's containers.
_ON_CONTAINERS: dict[str, Action] = {
    "prim::ListConstruct": lambda *entries: list(entries),
    "prim::TupleConstruct": lambda *entries: entries,
    "prim::DictConstruct": lambda *pairs: dict(zip(pairs[::2], pairs[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::unchecked_cast": lambda value: value,
    "aten::__getitem__": operator.getitem,
    "aten::__contains__": operator.contains,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::add": operator.add,
    "aten::list": list,
    "aten::keys": list,
    "aten::values": lambda table: list(table.values()),
    "aten::items": lambda table: list(table.items()),
    "aten::slice": lambda entries, *ends: entries[slice(*ends)],
    "aten::append": _appended,
    "aten::_set_item": _with_item,
}
_CHANGING = {"aten::append", "aten::_set_item"}
_UNPACKING = "prim::ListUnpack", "prim::TupleUnpack"
_FORM_READING = "prim::dtype", "prim::layout", "prim::is_nested", "aten::is_contiguous", "aten::stride"
_OF_AUTOGRAD = "aten::backward", "aten::retain_grad", "aten::detach_"


class _Instruction(NamedTuple):
    """A statement that is ready to run. ``dead`` are the variables that nothing reads after it."""

    action: Action
    operands: Sequence[int]
    results: Sequence[int]
    takes_variables: bool
    gives_many: bool
    dead: Sequence[int]


class _Routine:
    """A block that is ready to run."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._steps: list[_Instruction] = []
        # A placeholder that is still held when its graph ends becomes an output, so each is dropped after its last use.
        unread = {number for statement in block.statements for number in statement.results}.difference(block.results)
        for statement in reversed(block.statements):
            used = {number for own in _statements_in(statement) for number in _read_by(own)}
            dead = unread & used.union(statement.results)
            unread -= dead
            gives_many = len(statement.results) != 1 or bool(statement.blocks) or statement.name in _UNPACKING
            step = _Instruction(
                _action(statement), statement.operands, statement.results, bool(statement.blocks), gives_many, [*dead]
            )
            self._steps.insert(0, step)

    def __call__(self, variables: Variables, *args: object) -> list[Any]:
        variables.update(zip(self._block.parameters, args, strict=True))
        for step in self._steps:
            _take(step, variables)
        return [variables[number] for number in self._block.results]


def _take(step: _Instruction, variables: Variables) -> None:
    operands = map(variables.__getitem__, step.operands)
    found = step.action(variables, *operands) if step.takes_variables else step.action(*operands)
    if step.results:
        variables.update(zip(step.results, found if step.gives_many else [found], strict=True))
    for number in step.dead:
        del variables[number]


def _statements_in(statement: Statement) -> Iterator[Statement]:
    yield statement
    for block in statement.blocks:
        for inner in block.statements:
            yield from _statements_in(inner)


def _read_by(statement: Statement) -> list[int]:
    return [*statement.operands, *(number for block in statement.blocks for number in block.results)]


def _branch(first: _Routine, second: _Routine, variables: Variables, condition: bool) -> list[Any]:
    return first(variables) if condition else second(variables)


def _loop(body: _Routine, variables: Variables, most: int, goes_on: bool, *carried: object) -> Sequence[object]:
    for turn in range(most):
        if not goes_on:
            break
        goes_on, *carried = body(variables, turn, *carried)  # type: ignore[assignment]
    return carried


def _action(statement: Statement) -> Action:
    """Return what the statement does, or raise if that is not known."""
    name = statement.name
    if "NamedTupleType" in statement.kinds or name in _OF_AUTOGRAD:
        raise NotDeferrableError(_reason("a named tuple" if name.startswith("prim") else name))
    if name == "prim::If":
        return partial(_branch, _Routine(statement.blocks[0]), _Routine(statement.blocks[1]))
    if name == "prim::Loop":
        return partial(_loop, _Routine(statement.blocks[0]))
    if name == "prim::Constant":
        return statement.detail.copy if isinstance(statement.detail, list | dict) else lambda: statement.detail
    if name == "prim::GetAttr":
        return partial(_attribute, statement.detail)
    if name in _UNPACKING:
        return list
    if name in _IN_PYTHON:
        return _IN_PYTHON[name]
    if statement.operator is not None:
        return _operation(name, statement.operator)
    if name in _ON_CONTAINERS:
        return _ON_CONTAINERS[name]
    raise NotDeferrableError(_reason(name))


def _operation(name: str, overload: AtenOperator) -> Action:
    keywords = keywords_of(overload)
    count = len(schema_names(overload)) - len(keywords)
    function = _with_a_rule(name, overload) or overload

    def call(*values: object) -> object:
        return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    def call_unseen(*values: object) -> object:
        with without_function_modes():
            return call(*values)

    return call if takes_tensors(overload) and name not in _FORM_READING else call_unseen


def _with_a_rule(name: str, overload: AtenOperator) -> Action | None:
    """Return the public function that takes the operator's arguments, if one of our rules applies to it."""
    names = schema_names(overload)
    # TorchScript passes a dtype as a number, which only the operator accepts.
    for owner in (torch, F) if name.startswith("aten::") and not {"dtype", "out"}.intersection(names) else ():
        function = getattr(owner, name.removeprefix("aten::"), None)
        if isinstance(function, BuiltinFunctionType) and function in _rules.TRACED and takes_tensors(overload):
            return function
    return None


def _reason(what: str) -> Reason:
    return obstacles.OPAQUE_SCRIPT.about(what.rpartition("::")[2])


_known: WeakKeyDictionary[Script, _Routine | Reason] = WeakKeyDictionary()


def _routine_of(script: Script) -> _Routine:
    body = body_of(script)
    statements = [inner for statement in body.statements for inner in _statements_in(statement)]
    # Python gets a copy of a module's list or dict, so a change to it would be lost.
    has_containers = any(own.name == "prim::GetAttr" and own.kinds[0] in ("ListType", "DictType") for own in statements)
    if has_containers and not _CHANGING.isdisjoint(own.name for own in statements):
        raise NotDeferrableError(_reason("a module's list or dict that it may change"))
    return _Routine(body)


def interpreted(script: Script, args: Args, kwargs: Kwargs) -> Callable[[], object] | Reason:
    """Return a function that makes this call of a script in Python, or else the reason why TorchScript must."""
    if script not in _known:
        try:
            _known[script] = _routine_of(script)
        except NotDeferrableError as error:
            _known[script] = error.reason
    if isinstance(routine := _known[script], Reason):
        return routine
    # TorchScript has rules of its own for autocast and for subclasses.
    if is_any_autocast_on():
        return _reason("autocast")
    if any(_has_a_spreading_class(tensor) for tensor in tensors_in((args, kwargs))):
        return _reason("a subclass of Tensor")
    if (arguments := script_arguments(script, args, kwargs)) is None:
        return _reason("an argument of another type than it declares")
    return lambda: routine({}, *arguments)[0]
