"""Dispatches to a command, and turns failures into one short message."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import tyro

from curvgan._cli.check import Check
from curvgan._cli.compare import Compare
from curvgan._cli.doctor import Doctor
from curvgan._cli.hvp import Hvp
from curvgan._cli.profile import Profile
from curvgan._cli.sample import Sample, Score
from curvgan._cli.spectrum import Spectrum
from curvgan._cli.train import Train
from curvgan._core.errors import CurvganError, UsageError, is_out_of_memory
from curvgan._core.flags import spelled_as
from curvgan._core.origins import users_frame_in

COMMANDS: dict[str, Any] = {
    "hvp": Hvp,
    "profile": Profile,
    "check": Check,
    "train": Train,
    "compare": Compare,
    "sample": Sample,
    "score": Score,
    "spectrum": Spectrum,
    "doctor": Doctor,
}


def main(args: Sequence[str] | None = None) -> int:
    """Return 0, or 1 for a failed check or run, or 2 for bad usage."""
    args = list(sys.argv[1:] if args is None else args)
    if not args or args[0] not in COMMANDS:  # The call below then prints the help or names the mistake, and exits.
        tyro.extras.subcommand_cli_from_dict(
            COMMANDS, prog="curvgan", description="Second derivatives of GANs and other games.", args=args
        )
    kind = COMMANDS[args[0]]
    prog = f"curvgan {args[0]}"
    if hasattr(kind, "unknown"):  # A model or an optimizer may declare further flags.
        command, unknown = tyro.cli(kind, prog=prog, args=args[1:], return_unknown_args=True)
        command.typed = args[1:]
        command.unknown = unknown
    else:
        command = tyro.cli(kind, prog=prog, args=args[1:])
    # Under torchrun, every command but train runs on the first rank alone.
    if kind is not Train and int(os.environ.get("RANK", 0)) > 0:
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name must not end a run whose log is not in UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), spelled_as("flags"):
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
    if is_out_of_memory(error):
        return "The memory has run out. Lower --batch-size, or the model's --width or --image-size."
    frame = users_frame_in(error)
    place = "" if frame is None else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}. Add --traceback to see more."
