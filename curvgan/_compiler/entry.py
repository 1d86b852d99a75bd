"""``curvgan.compile`` and ``curvgan.explain``."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from torch import nn

from curvgan._compiler.calling import Compilation
from curvgan._compiler.modules import compilation_of, compile_in_place
from curvgan._core.errors import CurvganError
from curvgan._core.types import Result

if TYPE_CHECKING:
    from curvgan._compiler.invocation import Compiler
    from curvgan._compiler.runtime.report import Explanation

Arguments = ParamSpec("Arguments")
Network = TypeVar("Network", bound=nn.Module)


@overload
def compile(target: Network, /, *, generate: bool = True, strict: bool = False) -> Network: ...


@overload
def compile(
    target: Callable[Arguments, Result], /, *, generate: bool = True, strict: bool = False
) -> Callable[Arguments, Result]: ...


def compile(target: Any, /, *, generate: bool = True, strict: bool = False) -> Any:
    """Compile a module in place, or compile a function such as a loss or a whole training step.

    Call it as before, and differentiate its results to any order. Its Python runs at every call, and its tensor work
    runs as compiled code from the second step on. It gives what the plain one gives, with PyTorch's wrong derivatives
    corrected. What cannot be compiled runs as under ``fast_double_backward()``, and ``explain`` names it.

    Args:
        target: A module or a function.
        generate: ``False`` runs the traced operators without generating machine code. That starts sooner and gains
            less.
        strict: Raise a ``CurvganError`` at the first part that would have to run eagerly.

    Returns:
        The same module, or a new function with the same arguments.

    Examples:
        >>> D = curvgan.compile(D)
        >>> curvgan.losses.r1_penalty(D, real).backward()
    """
    if isinstance(target, nn.Module):
        compile_in_place(target, generate, strict)
        return target
    if isinstance(target, type) and issubclass(target, nn.Module):
        raise CurvganError(f"compile takes a module, not its class. Pass {target.__name__}(...).")
    if not callable(target):
        raise CurvganError(
            f"compile takes a module or a function, not a {type(target).__name__}. Pass a loss without calling it."
        )
    return CompiledFunction(target, generate, strict)


def explain(compiled: object, /) -> Explanation:
    """Report how often something has run as compiled code, and what in your code stood in the way.

    Args:
        compiled: A compiled function, module or optimizer, after it has been called.

    Returns:
        A report to print, with ``calls``, ``compiled_calls``, ``obstacles`` and ``cures``.

    Examples:
        >>> critic = curvgan.compile(D, generate=False)
        >>> for _ in range(3):
        ...     critic(real).sum().backward()
        >>> print(curvgan.explain(critic))
        2 of 3 calls ran compiled code. No obstacles.
    """
    return compiler_of(compiled).ledger.explanation()


def compiler_of(compiled: object) -> Compiler:
    own = compilation_of(compiled) if isinstance(compiled, nn.Module) else None
    for candidate in (own, compiled, getattr(compiled, "forward", None)):
        candidate = getattr(candidate, "__func__", candidate)
        compiler = candidate.compiler if isinstance(candidate, Compilation) else getattr(candidate, "_compiler", None)
        if compiler is not None:
            return compiler
    raise CurvganError(
        f"This {type(compiled).__name__} is not compiled. Pass what curvgan.compile returned, or an optimizer after "
        "its compile()."
    )


class CompiledFunction(Compilation):
    """What ``compile`` returns for a function. A deep copy or a pickle copies the function, and compiles for itself."""

    def __init__(self, function: Callable[..., object], generate: bool, strict: bool) -> None:
        super().__init__(generate, strict)
        update_wrapper(self, function, updated=())
        self._function = function

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.run(self._function, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Bind to an instance, so that ``compile`` can decorate a method."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        """Pickle a decorated function by name, since it has taken over the name under which the plain one would be
        found.
        """
        name = vars(self).get("__qualname__", "")
        with suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        options = self.compiler.options
        return CompiledFunction, (self._function, options.generate, options.strict)

    def __repr__(self) -> str:
        return f"curvgan.compile({self._function!r})"
