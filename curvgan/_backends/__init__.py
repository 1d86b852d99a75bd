"""The backends by name. A new one is a file with a ``Derivatives`` subclass, and a line here."""

from curvgan._backends.autograd import AutogradDerivatives
from curvgan._backends.compiled import Compiled
from curvgan._backends.fast import FastDerivatives
from curvgan._backends.finite_difference import FiniteDifference
from curvgan._backends.func import FuncDerivatives
from curvgan._backends.protocol import Backend
from curvgan._errors import CurvganError

_REGISTRY: dict[str, Backend] = {
    "autograd": AutogradDerivatives,
    "func": FuncDerivatives,
    "finite-difference": FiniteDifference(),
    "fast": FastDerivatives,
    "compiled": Compiled(),
}
BACKENDS = tuple(_REGISTRY)
EAGER_BACKENDS = tuple(name for name in BACKENDS if name != "compiled")
AUTO = "fast"

BackendChoice = str | FiniteDifference | Compiled


def resolve(choice: BackendChoice) -> Backend:
    if isinstance(choice, FiniteDifference | Compiled):
        return choice
    if choice not in ("auto", *BACKENDS):
        raise CurvganError(f"Unknown backend {choice!r}. Choose one of {', '.join(map(repr, ('auto', *BACKENDS)))}.")
    return _REGISTRY[AUTO if choice == "auto" else choice]


def name_of(choice: BackendChoice) -> str:
    if isinstance(choice, str):
        return AUTO if choice == "auto" else choice
    return "finite-difference" if isinstance(choice, FiniteDifference) else "compiled"
