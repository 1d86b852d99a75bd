"""Tells the user's own code from that of Python and of installed packages."""

import sys
import sysconfig
from functools import lru_cache
from pathlib import Path

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# These are libraries wherever they lie, as in a clone that is installed in editable mode.
_LIBRARIES = frozenset({"curvgan", "torch", "numpy", "scipy"})
_NOT_THE_USERS = sys.stdlib_module_names | _LIBRARIES


@lru_cache(4096)
def is_users_file(module: str, file: str) -> bool:
    """Whether a file is the user's own. ``module`` is the dotted name under which it is imported."""
    if (package := module.partition(".")[0]) in _LIBRARIES:
        return False
    if (path := Path(file).resolve()).is_relative_to(_STANDARD_LIBRARY):
        return False
    if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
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
