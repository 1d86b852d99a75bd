"""The package's error and warning types."""

import errno
import warnings
from functools import cache

import torch

from curvgan._core.origins import files_up_to_the_users


class CurvganError(Exception):
    """The base of every error that curvgan raises on purpose. Its message names the cause and the fix.

    Examples:
        >>> try:
        ...     game.parameters("critic")
        ... except curvgan.CurvganError as error:
        ...     print(error)
        Unknown player 'critic'. Name one of 'G', 'D'.
    """


class CurvganWarning(UserWarning):
    """The base of every warning that curvgan gives.

    Examples:
        >>> import warnings
        >>> warnings.simplefilter("error", curvgan.CurvganWarning)
    """


class DisagreementWarning(CurvganWarning):
    """Compiled or replayed code gave other results than what it stands for, and was dropped."""


class NoMachineCodeWarning(CurvganWarning):
    """No machine code could be generated, so a trace runs operator by operator."""


class UsageError(CurvganError):
    """The command line, or a setting of a run, is wrong."""


class UnsupportedError(CurvganError):
    """One backend cannot differentiate this loss, though the game may be sound."""


class NotFiniteError(CurvganError):
    """A loss, gradient, product or step holds NaN or infinity."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error says that memory has run out, in Python's, the system's or PyTorch's way."""
    is_refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return (
        is_refused or isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def warn(message: str, kind: type[CurvganWarning] = CurvganWarning) -> None:
    """Warn at the caller's line outside this package."""
    warnings.warn(message, kind, stacklevel=len(files_up_to_the_users()))


@cache
def warn_once(message: str) -> None:
    """Warn only once in this process, from whichever line it is called."""
    warn(message)
