"""C++ text as a loaded library."""

import ctypes
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

from curvgan import _cache
from curvgan._torch_internals import build_cpp, compiler_cache


@cache
def load_cpp(source: str) -> Any:
    """It is built once for all processes. Without a compiler this raises an ``OSError`` or a ``RuntimeError``."""
    # Where PyTorch loads its own code from, since the system's folder may forbid that.
    with tempfile.TemporaryDirectory(dir=compiler_cache(), ignore_cleanup_errors=True) as folder:
        code = _cache.remembered("library", source, partial(build_cpp, source, Path(folder)))
        (path := Path(folder, "checked.so")).write_bytes(code)
        return ctypes.CDLL(str(path))
