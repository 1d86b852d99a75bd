"""Decides how one call of a compiled function or module runs: under its own capture, inside another, or plainly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import torch

from curvgan import _rules
from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.caller import THE_USER
from curvgan._compiler.ir.timing import is_switched_off
from curvgan._core.errors import warn
from curvgan._core.types import Args, Kwargs, Result
from curvgan._rules.penalties import NO_GRAPH
from curvgan._rules.saving import is_checkpointing
from curvgan._torch.intercept import OnEachCall, Welcoming, has_handlers, listeners
from curvgan._torch.patches import Uncompiled
from curvgan._torch.private.engine import in_backward
from curvgan._torch.private.modes import function_modes, in_trace, replace_function_modes
from curvgan._torch.switches.interrupts import interruptible

if TYPE_CHECKING:
    from curvgan._compiler.capture.mode import Capture
    from curvgan._compiler.invocation import Compiler


def new_compiler(**options: Any) -> Compiler:
    # These are imported here, since they register operators and take a second to load.
    from curvgan._compiler.invocation import Compiler
    from curvgan._compiler.runtime.compiled_graph import Options

    return Compiler(Options(**options))


def running_capture() -> Capture | None:
    """Return the capture of the compiled function that this thread is inside, if there is one."""
    return cast("Capture | None", next(filter(attrgetter("defers_calls"), listeners()), None))


class Compilation:
    def __init__(self, generate: bool, strict: bool) -> None:
        self.compiler = new_compiler(generate=generate, strict=strict)

    def run(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if is_switched_off():
            return _run_cured(function, args, kwargs)
        modes = function_modes()
        ledger = self.compiler.ledger
        if modes and (capture := running_capture()) is not None:
            # A compiled caller is capturing, and collects this function's work with its own.
            capture.take_guest(ledger)
            return function(*args, **kwargs)
        if modes and in_backward() and has_handlers():
            # Activation checkpointing is repeating an eager call, and needs the same tensors to be saved again.
            return function(*args, **kwargs)
        ledger.count_call()
        if modes and isinstance(modes[-1], Welcoming):
            return self._run_as_guest(modes, function, args, kwargs)
        if self.compiler.can_capture():
            return self._run_alone(function, args, kwargs)
        return _run_cured(function, args, kwargs)

    @interruptible
    def _run_alone(self, function: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result:
        rules = _rules.added_line()
        with Uncompiled():
            result = self.compiler.invocation(rules).call(function, args, kwargs)
        if rules.adds_a_constant:
            warn(NO_GRAPH)
        return result

    @interruptible
    def _run_as_guest(
        self, modes: Sequence[Any], function: Callable[..., Result], args: Args, kwargs: Kwargs
    ) -> Result:
        """Run under a ``Welcoming`` mode. Its handler then makes the calls that are not deferred."""
        *outer, host = modes
        caller = host.caller or THE_USER
        try:
            replace_function_modes(outer)
            if not caller.keeps_saved_tensors and is_checkpointing():
                self.compiler.ledger.note(obstacles.WATCHED, obstacles.users_place())
            elif self.compiler.can_capture():
                return self.compiler.invocation(host.handler, caller, is_guest=True).call(function, args, kwargs)
        finally:
            replace_function_modes(modes)
        return function(*args, **kwargs)


@interruptible
def _run_cured(function: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result:
    """Make a call eagerly, with the derivatives that compiled code would give."""
    # A tracer would record the branch that a cure takes for these values, and replay it for all others.
    if has_handlers() or in_trace() or torch.jit.is_tracing():
        return function(*args, **kwargs)
    with OnEachCall(_rules.cures_alone()):
        return function(*args, **kwargs)
