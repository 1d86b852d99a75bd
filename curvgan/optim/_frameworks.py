"""What other libraries do to an optimizer: Lightning wraps its step, and GradScaler expects gradients in ``.grad``."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.optim import Optimizer

from curvgan._core.errors import CurvganError
from curvgan._core.types import Result
from curvgan._torch.private.hooks import is_step_observed

NO_CLOSURE = "step() takes the batch, not a closure: the game calls its own loss. Use step(*batch)."
FORWARDED = "curvgan_batch"


def adapt_lightning_wrapper(kind: Any) -> None:
    """Lightning derives a class from its wrapper and the optimizer. Its ``step`` forwards only keywords."""
    if kind.__bases__[0].__name__ == "LightningOptimizer":
        kind.step = lambda self, *batch, **keywords: super(kind, self).step(**{FORWARDED: batch}, **keywords)


def observable(step: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap a ``step`` as PyTorch does for hooks and its profiler, but skip that slow wrapper without either."""
    observed = Optimizer.profile_hook_step(step)

    @wraps(step)
    def either(optimizer: Optimizer, /, *args: object, **kwargs: object) -> Result:
        return (observed if is_step_observed(optimizer) else step)(optimizer, *args, **kwargs)

    return either


def run_closure(closure: Any) -> None:
    """Run the closure that Lightning passes even in manual optimisation, where it only runs hooks.

    Refuse any other closure.
    """
    package = getattr(getattr(closure, "func", closure), "__module__", "").partition(".")[0]
    if package not in ("lightning", "pytorch_lightning"):
        raise CurvganError(NO_CLOSURE)
    if closure() is not None:
        raise CurvganError(f"{NO_CLOSURE} In Lightning, set self.automatic_optimization = False.")


def refuse_grad_scaler(optimizer: Any) -> None:
    """Raise if a GradScaler is calling the step. It sets these two attributes on the optimizer meanwhile."""
    if "found_inf" in vars(optimizer):
        del optimizer.found_inf, optimizer.grad_scale
        raise CurvganError(
            "GradScaler does not apply: the game takes its own gradients, skips no step silently, and scales its "
            "products itself. Call step(*batch) directly, with the loss under torch.autocast. Prefer bfloat16."
        )
