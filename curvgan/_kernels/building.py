"""C++ text as a loaded library."""

import ctypes
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from curvgan import _cache
from curvgan._cache_folder import cache_folder
from curvgan._toolchain import BuildError, Compiler, NoCompilerError, compiler

# It builds and loads only where OpenMP's runtime can be found.
_USES_THREADS = """
extern "C" void fill(int* entries, int count) {
#pragma omp parallel for
  for (int i = 0; i < count; i++) entries[i] = i;
}
"""


def load_cpp(source: str) -> ctypes.CDLL:
    """It is built once for all processes. Whatever prevents that is raised as a ``BuildError``."""
    own = compiler()
    return _library(own, (*own.flags(), *threading_flags(own)), source)


def described_compiler() -> str:
    try:
        own = compiler()
    except NoCompilerError as error:
        return str(error)
    threads = "with" if "-fopenmp" in threading_flags(own) else "on one thread, for want of"
    return f"{' '.join([*own.version.splitlines()[:1], *own.options])}, {threads} OpenMP"


@cache
def threading_flags(own: Compiler) -> Sequence[str]:
    *with_threads, without = own.ways_to_thread()
    for flags in with_threads:
        with suppress(BuildError):
            _library(own, (*own.flags(), *flags), _USES_THREADS)
            return flags
    return without


@cache
def _library(own: Compiler, flags: tuple[str, ...], source: str) -> ctypes.CDLL:
    try:
        # In the cache's folder, since the system's temporary one may forbid running code.
        with tempfile.TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True) as folder:
            code = _cache.remembered("library", (flags, source), partial(own.build, source, flags, Path(folder)))
            (path := Path(folder, "checked.so")).write_bytes(code)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"A library could not be written or loaded: {error}. If the cache's disk is full or forbids running code, "
            "set TORCHINDUCTOR_CACHE_DIR to a folder on another."
        ) from error
