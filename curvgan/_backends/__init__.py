"""The backends. Each is a set of rules and a way to run: eager, replayed or compiled."""

from functools import partial

from curvgan import _rules
from curvgan._backends.compiled.backend import Compiled
from curvgan._backends.eager import Eager
from curvgan._backends.protocol import Backend
from curvgan._backends.replayed.finite_difference import FiniteDifference
from curvgan._backends.replayed.forward_mode import forward_over_reverse
from curvgan._core.errors import CurvganError
from curvgan._rules.speed.convolution import MEASURED_RULES

_REGISTRY = {
    backend.name: backend
    for backend in (
        Backend("autograd", _rules.STOCK, partial(Eager.run, way_out="fast")),
        Backend("func", _rules.REPLAYED, forward_over_reverse),
        Backend("finite-difference", _rules.REPLAYED, FiniteDifference()),
        Backend("fast", _rules.FAST, Eager.run_with_compiled_parts),
        Backend("compiled", _rules.FAST, Compiled()),
    )
}
BACKENDS: tuple[str, ...] = tuple(_REGISTRY)
"""The names of the backends, which ``backend=`` accepts besides ``"auto"``."""
EAGER_BACKENDS = tuple(name for name in BACKENDS if name != "compiled")
REPLAYING = "func", "finite-difference"
AUTO = "fast"
# The first-order methods use this. It gives gradients alone, and keeps no graph.
FIRST_ORDER = Backend("first-order", _rules.STOCK, partial(Eager.run_with_compiled_parts, way_out="fast", twice=False))

BackendChoice = str | FiniteDifference | Compiled | Backend


def resolve(choice: BackendChoice) -> Backend:
    if isinstance(choice, Backend):
        return choice
    if isinstance(choice, FiniteDifference | Compiled):
        return _REGISTRY["compiled" if isinstance(choice, Compiled) else "finite-difference"]._replace(run=choice)
    if choice not in ("auto", *BACKENDS):
        raise CurvganError(f"Unknown backend {choice!r}. Choose one of {', '.join(map(repr, ('auto', *BACKENDS)))}.")
    return _REGISTRY[AUTO if choice == "auto" else choice]


def with_timed_kernels(choice: BackendChoice) -> Backend:
    """Let ``fast`` take the derivatives of large convolutions on curvgan's kernels, where those are timed as faster.

    An optimizer's steps do without, so that a run repeats bit for bit whichever kernels win.
    """
    backend = resolve(choice)
    return backend._replace(rules={**backend.rules, **MEASURED_RULES}) if backend.name == "fast" else backend
