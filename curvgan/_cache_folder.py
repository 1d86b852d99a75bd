"""Where the cache lies. Its entries are run as code, so nobody but this user may be able to write there."""

import atexit
import getpass
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from curvgan._errors import warn_once

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def cache_folder() -> Path:
    """It exists and is private. It lies in PyTorch's compiler cache, unless that is open to others."""
    wanted = pytorchs_folder() / "curvgan"
    # It is looked at each time, since a cleaner of old files may remove it, and another user then make it anew.
    if (fault := _fault_of(wanted)) is None:
        return wanted.resolve()
    spare = _spare_folder()
    warn_once(
        f"curvgan keeps its compiled code in {spare} and not in {wanted}, since {fault}. To choose the place, set "
        f"{_VARIABLE} to a folder that you alone can write to."
    )
    return spare


def pytorchs_folder() -> Path:
    """Asking PyTorch would load its whole compiler, which takes seconds, and raises if the folder cannot be made."""
    if named := os.environ.get(_VARIABLE):
        return Path(named).absolute()
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, ImportError, OSError):  # as in a container, whose user has no name
        user = f"uid_{os.getuid()}" if sys.platform != "win32" else "unknown_user"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")


def replace_an_impossible_folder() -> None:
    """If the variable names a folder that cannot be made, PyTorch raises from wherever it first loads its compiler."""
    if os.environ.get(_VARIABLE) and not os.path.isdir(named := pytorchs_folder()):
        folder = cache_folder()  # which makes the named one, if that can be done
        if not os.path.isdir(named):
            os.environ[_VARIABLE] = str(folder)


@contextmanager
def inductor_in_a_safe_folder() -> Iterator[None]:
    """Inductor loads code from its folder too. Outside Windows it also splits commands at a path's spaces."""
    folder = pytorchs_folder()
    before = os.environ.get(_VARIABLE)
    if _fault_of(folder) is None and _survives_splitting(folder):
        yield
        return
    spare = _spare_folder()
    os.environ[_VARIABLE] = str((spare if _survives_splitting(spare) else _temporary_folder()) / "inductor")
    try:
        yield
    finally:
        os.environ[_VARIABLE] = before or str(folder)


def is_private(status: os.stat_result) -> bool:
    """Of a file or a folder. Windows keeps each user's temporary folder apart, and has no such bits to read."""
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not _others_can_write(status))


def _spare_folder() -> Path:
    with suppress(RuntimeError):  # from a user without a home
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "curvgan")
        if _fault_of(folder) is None:
            return folder.resolve()
    return _temporary_folder()


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="curvgan-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _fault_of(folder: Path) -> str | None:
    """Why this folder cannot serve. If it can, it exists afterwards."""
    try:
        folder = folder.resolve()
        # From the root down, so that nothing is made in another user's folder.
        for part in reversed([folder, *folder.parents]):
            if not part.is_dir():
                part.mkdir(mode=0o700, exist_ok=True)
            if not (is_private(part.stat()) if part == folder else _guards_its_entries(part.stat())):
                return f"another user owns {part} or can write to it"
    except (OSError, RuntimeError) as error:  # the latter from links that form a loop
        return f"that cannot be made ({getattr(error, 'strerror', error)})"
    return None if os.access(folder, os.W_OK) else "that cannot be written to"


def _guards_its_entries(status: os.stat_result) -> bool:
    """Whether nobody else can swap a folder of ours in this one. In a sticky one, such as /tmp, only its owner can."""
    if sys.platform == "win32":
        return True
    is_sticky = bool(status.st_mode & stat.S_ISVTX)
    return status.st_uid in (0, os.geteuid()) and (is_sticky or not _others_can_write(status))


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_this_users_alone(status.st_gid)


def _is_this_users_alone(group_number: int) -> bool:
    """Many systems give each user a group of the same name, and let that group write to every new folder."""
    import grp  # which Windows lacks
    import pwd

    with suppress(KeyError):
        group = grp.getgrgid(group_number)
        user = pwd.getpwuid(os.geteuid()).pw_name
        return group.gr_name == user and set(group.gr_mem) <= {user}
    return False


def _survives_splitting(folder: Path) -> bool:
    return sys.platform == "win32" or not re.search(r"""[\s'"\\]""", str(folder))
