"""Tells the user's own code from that of Python, of PyTorch and of curvgan."""

import sys
import sysconfig
import traceback
from functools import lru_cache
from pathlib import Path
from types import FrameType

import numpy
import torch

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# These are libraries wherever they lie, as in a clone that is installed in editable mode.
_LIBRARIES = frozenset({"curvgan", "torch", "numpy", "scipy"})
_HOMES = tuple(Path(file).resolve().parent for file in (Path(__file__).parent, torch.__file__, numpy.__file__))
_NOT_THE_USERS = sys.stdlib_module_names | _LIBRARIES


@lru_cache(4096)
def is_plumbing(file: str) -> bool:
    """Whether a file is Python's, PyTorch's, NumPy's or ours. A message names the innermost line of any other."""
    if file.startswith("<"):  # Such code has no file, as when it was typed at a prompt.
        return file.startswith("<frozen")
    path = Path(file).resolve()
    is_standard = path.is_relative_to(_STANDARD_LIBRARY) and not _is_installed(path)
    return is_standard or any(map(path.is_relative_to, _HOMES))


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def files_up_to_the_users() -> list[tuple[str, int]]:
    """Return the running files and lines, from the caller's outwards. The last is the user's innermost, if any."""
    places = []
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None:
        places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back if is_plumbing(frame.f_code.co_filename) else None
    return places


def users_frame_in(error: BaseException) -> traceback.FrameSummary | None:
    """Return the innermost line of the user's through which an error has passed."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame for frame in frames if not is_plumbing(frame.filename)), None)


@lru_cache(4096)
def is_users_file(module: str, file: str) -> bool:
    """Whether the user may edit a file, which is so unless it is plumbing or an installed package.

    ``module`` is the dotted name under which it is imported.
    """
    package = module.partition(".")[0]
    path = Path(file).resolve()
    if package in _LIBRARIES or is_plumbing(file) or _is_installed(path):
        return False
    # `pip install --target` leaves its records beside the packages.
    homes = (folder.parent for folder in path.parents if folder.name == package)
    return not any(any(home.glob("*.dist-info")) for home in homes)


def is_users_module(name: str) -> bool:
    """Whether a module is the user's own. Code without a file, as in a notebook, counts as the user's."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None:
        return name.partition(".")[0] not in _NOT_THE_USERS
    return is_users_file(name, file)
