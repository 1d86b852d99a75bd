"""``curvgan.compile`` and ``curvgan.explain``."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

from curvgan import _rules
from curvgan._errors import CurvganError, warn
from curvgan._rules.penalties import NO_GRAPH
from curvgan._rules.routing import uncompiled
from curvgan._settings import interruptible
from curvgan._torch_internals import function_modes

if TYPE_CHECKING:
    from curvgan._compiler.runtime.invocation import Compiler
    from curvgan._compiler.runtime.report import Explanation

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compile(
    function: Callable[Arguments, Result], /, *, generate: bool = True, strict: bool = False
) -> Callable[Arguments, Result]:
    """Compile a function of tensors, such as a loss with a gradient penalty. Call it as before.

    Its Python runs at every call, and its tensor work runs as compiled code from the second call on. It gives what the
    plain function gives. What cannot be compiled runs as under ``fast_double_backward()``, and ``explain`` names it.

    Args:
        generate: ``False`` runs the traces without generating machine code, for a quick start.
        strict: Raise a ``CurvganError`` at the first obstacle, where a part would run eagerly.
    """
    if not callable(function):
        raise CurvganError(
            f"compile takes a function, not a {type(function).__name__}. Pass the loss without calling it."
        )
    return CompiledFunction(function, generate, strict)


def explain(compiled: object, /) -> Explanation:
    """What a compiled function, module or optimizer has run as compiled code so far, and what stood in the way.

    The result prints, and has ``calls``, ``compiled_calls``, ``obstacles`` and ``to_dict()``.
    """
    for candidate in (compiled, getattr(compiled, "__func__", None), getattr(compiled, "forward", None)):
        compiler = getattr(getattr(candidate, "__func__", candidate), "_compiler", None)
        if compiler is not None:
            return compiler.ledger.explanation()
    raise CurvganError(
        f"This {type(compiled).__name__} is not compiled. Pass what curvgan.compile returned, or an optimizer after "
        "its compile()."
    )


def new_compiler(**options: Any) -> Compiler:
    # Here, since these register operators and take a second to import.
    from curvgan._compiler.runtime.compiled_graph import Options
    from curvgan._compiler.runtime.invocation import Compiler

    return Compiler(Options(**options))


class CompiledFunction:
    """A copy, by ``deepcopy`` or ``pickle``, holds a copy of the function and compiles for itself."""

    def __init__(self, function: Callable[..., Any], generate: bool, strict: bool) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._compiler = function, new_compiler(generate=generate, strict=strict)

    @interruptible
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        from curvgan._compiler.runtime.invocation import Capture, Invocation

        # A compiled function that calls this one collects its work with the rest.
        if torch.compiler.is_compiling() or any(isinstance(mode, Capture) for mode in function_modes()):
            return self._function(*args, **kwargs)
        self._compiler.ledger.count_call()
        if not self._compiler.can_capture():
            return self._function(*args, **kwargs)
        rules = _rules.added_line()
        with uncompiled(), Invocation(self._compiler, rules).capturing():
            result = self._function(*args, **kwargs)
        if rules.adds_a_constant:
            warn(NO_GRAPH)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a decorator of a method."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function has taken over the name under which ``pickle`` would look for the plain one."""
        name = vars(self).get("__qualname__", "")
        with suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        options = self._compiler.options
        return CompiledFunction, (self._function, options.generate, options.strict)

    def __repr__(self) -> str:
        return f"curvgan.compile({self._function!r})"
