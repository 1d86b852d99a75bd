"""Dispatches to a command, and turns failures into one short message."""

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import tyro

from curvgan._cli.check import Check
from curvgan._cli.hvp import Hvp
from curvgan._cli.options import UsageError
from curvgan._cli.profile import Profile
from curvgan._errors import CurvganError

COMMANDS: dict[str, Any] = {"hvp": Hvp, "profile": Profile, "check": Check}
_LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, Path(__file__).parent))


def main(args: Sequence[str] | None = None) -> int:
    """Return 0, or 1 for a failed check or run, or 2 for bad usage."""
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS, prog="curvgan", description="Second derivatives of GANs and other games.", args=args
    )
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            return command.run()
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130
        except Exception as error:
            if command.traceback:
                raise
            print(f"error: {_summary(error)}", file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1


def _summary(error: Exception) -> str:
    if isinstance(error, CurvganError):
        return str(error)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith((*_LIBRARIES, "<"))]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}. Add --traceback to see more."
