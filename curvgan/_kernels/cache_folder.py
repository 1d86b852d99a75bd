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

from curvgan._core.errors import warn_once

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def cache_folder() -> Path:
    """Return the cache's folder, which exists and is private.

    It lies in PyTorch's compiler cache, unless that is open to other users.
    """
    wanted = pytorchs_folder() / "curvgan"
    # The folder is checked each time, since a cleaner of old files may remove it, and another user may then make it
    # anew.
    if (fault := _fault_of(wanted)) is None:
        return wanted.resolve()
    spare = _spare_folder()
    warn_once(
        f"curvgan keeps its compiled code in {spare} and not in {wanted}, since {fault}. To choose the place, set "
        f"{_VARIABLE} to a folder that you alone can write to."
    )
    return spare


def pytorchs_folder() -> Path:
    """Return the folder of PyTorch's compiler cache.

    Asking PyTorch for it would load its whole compiler, which takes seconds, and raises if the folder cannot be made.
    """
    if named := os.environ.get(_VARIABLE):
        return Path(named).absolute()
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, ImportError, OSError):  # In a container, the user may have no name.
        user = f"uid_{os.getuid()}" if sys.platform != "win32" else "unknown_user"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")


def replace_an_impossible_folder() -> None:
    """Point the environment variable elsewhere if it names a folder that cannot be made.

    PyTorch would otherwise raise from whichever call first loads its compiler.
    """
    if os.environ.get(_VARIABLE) and not os.path.isdir(named := pytorchs_folder()):
        folder = cache_folder()  # This call makes the named folder, if that can be done.
        if not os.path.isdir(named):
            os.environ[_VARIABLE] = str(folder)


@contextmanager
def inductor_in_a_safe_folder() -> Iterator[None]:
    """Move Inductor's cache for this block, if its folder is unsafe or its path would break a command.

    Inductor loads code from there, and outside Windows it splits its commands at the spaces in a path.
    """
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
    """Whether only this user can write to a file or a folder.

    Windows has no such bits to read, and keeps each user's temporary folder apart.
    """
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not _others_can_write(status))


def _spare_folder() -> Path:
    with suppress(RuntimeError):  # Path.home() raises for a user without a home.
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
    """Say why this folder cannot hold the cache. If it can, create it and return ``None``."""
    try:
        folder = folder.resolve()
        # The folders are checked from the root down, so that nothing is made inside another user's folder.
        for part in reversed([folder, *folder.parents]):
            if not part.is_dir():
                part.mkdir(mode=0o700, exist_ok=True)
            if not (is_private(part.stat()) if part == folder else _guards_its_entries(part.stat())):
                return f"another user owns {part} or can write to it"
    except (OSError, RuntimeError) as error:  # A RuntimeError comes from links that form a loop.
        return f"that cannot be made ({getattr(error, 'strerror', error)})"
    return None if os.access(folder, os.W_OK) else "that cannot be written to"


def _guards_its_entries(status: os.stat_result) -> bool:
    """Whether no other user can replace a subfolder of ours in this folder.

    In a sticky folder such as /tmp, only an entry's owner can do that.
    """
    if sys.platform == "win32":
        return True
    is_sticky = bool(status.st_mode & stat.S_ISVTX)
    return status.st_uid in (0, os.geteuid()) and (is_sticky or not _others_can_write(status))


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_this_users_alone(status.st_gid)


def _is_this_users_alone(group_number: int) -> bool:
    """Whether a group has this user as its only member.

    Many systems give each user such a group, and let it write to every new folder.
    """
    import grp  # These are imported here, since Windows lacks them.
    import pwd

    with suppress(KeyError):
        group = grp.getgrgid(group_number)
        user = pwd.getpwuid(os.geteuid()).pw_name
        return group.gr_name == user and set(group.gr_mem) <= {user}
    return False


def _survives_splitting(folder: Path) -> bool:
    return sys.platform == "win32" or not re.search(r"""[\s'"\\]""", str(folder))
