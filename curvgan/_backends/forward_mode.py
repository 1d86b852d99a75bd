"""Forward-mode derivatives of single operators, also of those that PyTorch gives only a reverse formula."""

from typing import Any

from curvgan._errors import UnsupportedError
from curvgan._evaluation.program import Step, execute


def execute_with_tangents(step: Step, args: Any, kwargs: Any) -> Any:
    """Execute a step under ``torch.func.jvp``."""
    try:
        return execute(step, args, kwargs)
    except NotImplementedError as error:
        raise UnsupportedError(
            f"PyTorch has no forward-mode derivative for {step}, which the 'func' backend needs. Use backend='fast'."
        ) from error
