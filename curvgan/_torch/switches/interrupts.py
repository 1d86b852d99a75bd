"""Cleaning up after Ctrl-C, which can land in the middle of a context manager."""

import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import wraps
from typing import ParamSpec

from curvgan._core.types import Result
from curvgan._torch.private.threads import thread_settings
from curvgan._torch.switches.holds import current_holds, release_holds_since

Arguments = ParamSpec("Arguments")


def interruptible(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function restore PyTorch's settings after Ctrl-C, even if that lands inside a context manager's entry or
    exit.
    """

    @wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        restore = thread_settings()
        held = current_holds()
        earlier = sys.exception()
        try:
            return function(*args, **kwargs)
        except BaseException as last:
            # A context that was cut short may raise an error of its own on exit, which then hides the interrupt.
            errors = list(_chain(last, earlier))
            if (interrupt := next((e for e in errors if isinstance(e, KeyboardInterrupt)), None)) is None:
                # Otherwise this frame and the error would keep each other alive, and the graphs with them.
                errors.clear()
                raise
            # The frames keep half-entered contexts alive, which would otherwise exit at some later time.
            for error in errors:
                traceback.clear_frames(error.__traceback__)
            gc.collect()
            restore()
            release_holds_since(held)
            raise interrupt from None

    return guarded


def _chain(error: BaseException | None, until: BaseException | None) -> Iterator[BaseException]:
    while error is not None and error is not until:
        yield error
        error = error.__context__
