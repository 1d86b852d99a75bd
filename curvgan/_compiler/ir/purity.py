"""Reads the bytecode of a custom Function, to tell whether its Python can be skipped.

It can if all that it does follows from its arguments. So it may name only PyTorch's operators, a few builtins,
constants, and other code of that kind. Whatever it names is noted, since a name can be bound anew.
"""

import builtins
import dis
import inspect
import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import Function

from curvgan._rules.functions.bound import read_unnoticed

_BUILTINS = """
    abs all any bool dict divmod enumerate float int isinstance len list map max min pow range reversed round slice
    sorted sum tuple zip AssertionError NotImplementedError RuntimeError TypeError ValueError
"""
_HARMLESS = (
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(torch.Tensor, torch.Size, torch.finfo, torch.is_tensor, torch.autograd.grad, np.prod),
    *(torch.no_grad, torch.enable_grad, torch.is_grad_enabled),
)
_OPERATOR_HOMES = (
    *("torch.functional", "torch.nn.functional", "torch.nn.grad", "torch._ops.aten"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"),
)
_CONSTANT_TYPES = int, float, str, np.number, torch.dtype, torch.device, torch.memory_format
_CHANGING = "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_STEPS = "forward", "setup_context", "backward", "vjp"
_ABSENT = object()


class ImpureError(Exception):
    """A Function's Python cannot be skipped. The argument is the name through which it may meet other state."""


class Binding(NamedTuple):
    """A name as it was read. Its ``owner`` is a module's dict, a closure's cell, a module or a class."""

    owner: object
    name: str
    value: object

    def read(self) -> Any:
        if type(self.owner) is dict:
            return self.owner.get(self.name, _ABSENT)
        return read_unnoticed(self.owner, self.name, _ABSENT)

    def write(self, value: object) -> None:
        if type(self.owner) is dict:
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)


class Reading:
    """What one Function's code, and all the code that it calls, was found to use.

    Attributes:
        facts: Its code and its constants, which are equal for two Functions only if those do the same.
    """

    def __init__(self, function: type[Function]) -> None:
        self.bindings: list[Binding] = []
        self.facts: list[object] = []
        self._seen: list[object] = []
        self._read_function_class(function)

    def _is_new(self, code: object) -> bool:
        is_new = code not in self._seen
        self._seen += [code] * is_new
        self.facts.append(self._seen.index(code))
        return is_new

    def _read_function_class(self, function: type[Function]) -> None:
        if function.__module__.startswith("torch.") or function.apply.__func__ is not Function.apply.__func__:  # type: ignore[attr-defined]
            raise ImpureError("apply")
        for step in _STEPS if self._is_new(function) else ():
            if (own := read_unnoticed(function, step)) is not read_unnoticed(Function, step):
                self.facts.append(step)
                self.bindings.append(Binding(function, step, own))
                self._read_function(own, may_store=step in _STEPS[:2])

    def _read_function(self, function: FunctionType, *, may_store: bool = False) -> None:
        """Read one Python function.

        Only a forward pass ``may_store`` attributes, which then belong to its own context.
        """
        if not isinstance(function, FunctionType):
            raise ImpureError(getattr(function, "__name__", type(function).__name__))
        if not self._is_new(function):
            return
        # This is a wrapper made by custom_fwd or custom_bwd.
        if function.__globals__.get("__name__") == "torch.amp.autocast_mode":
            options = inspect.getclosurevars(function).nonlocals.values()
            self.facts += [option for option in options if _is_constant(option)]
            self._read_function(function.__wrapped__, may_store=may_store)  # type: ignore[attr-defined]
            return
        if function.__globals__.get("__name__", "").startswith("torch."):
            raise ImpureError(function.__code__.co_qualname.partition(".")[0])
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not _is_constant(defaults):
            raise ImpureError(f"a default of {function.__name__}")
        self.facts.append(defaults)
        for code in _with_nested(function.__code__):
            self._read_code(code, function, may_store=may_store)

    def _read_code(self, code: CodeType, function: FunctionType, *, may_store: bool) -> None:
        constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
        self.facts += code.co_code, code.co_names, code.co_varnames, constants
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        instructions = [own for own in dis.get_instructions(code) if own.opname != "EXTENDED_ARG"]
        for place, instruction in enumerate(instructions):
            operation = instruction.opname
            name = instruction.argval
            is_free = operation.endswith("_DEREF") and name in cells and name in code.co_freevars
            changes = operation in _CHANGING or (is_free and operation != "LOAD_DEREF")
            escapes = operation in _ATTRIBUTES and name.startswith("__")
            if changes or escapes or (operation == "STORE_ATTR" and not may_store):
                raise ImpureError(name)
            if is_free or operation == "LOAD_GLOBAL":
                following = takewhile(lambda own: own.opname in _ATTRIBUTES, instructions[place + 1 :])
                owner, key = (cells[name], "cell_contents") if is_free else (function.__globals__, name)
                self._read_name(name, Binding(owner, key, None), [own.argval for own in following])

    def _read_name(self, name: str, place: Binding, attributes: Sequence[str]) -> None:
        value = place.read()
        self.bindings.append(place._replace(value=value))
        value = getattr(builtins, name, _ABSENT) if value is _ABSENT else value
        is_function_class = isinstance(value, type) and issubclass(value, Function)
        if is_function_class and attributes and attributes[0] == "apply":
            self._read_function_class(value)
        elif attributes and isinstance(value, ModuleType | type) and not _is_among(value, _HARMLESS):
            self._read_name(f"{name}.{attributes[0]}", Binding(value, attributes[0], None), attributes[1:])
        elif value is not None and not isinstance(value, bool) and _is_constant(value):
            # Booleans do not get here, since a flag is there to be switched and so is no constant.
            self.facts.append(value)
        elif _is_among(value, _HARMLESS) or _is_operator(value):
            self.facts.append((getattr(value, "__module__", None), value.__name__))
        elif isinstance(value, FunctionType) and not attributes:
            self._read_function(value)
        else:
            raise ImpureError(name)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _is_among(value: object, others: Sequence[object]) -> bool:
    return any(value is other for other in others)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, _CONSTANT_TYPES)


def _is_operator(value: Any) -> bool:
    if isinstance(value, np.ufunc):
        return True
    if isinstance(value, type) or not callable(value):
        return False
    is_builtin = isinstance(value, BuiltinFunctionType)
    if is_builtin and (value.__self__ is math or value.__qualname__.startswith("_VariableFunctionsClass.")):
        return True
    return getattr(value, "__module__", None) in _OPERATOR_HOMES
