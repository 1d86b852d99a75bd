"""Builds C++ text, and loads it as a library."""

import ctypes
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from curvgan._kernels import disk_cache
from curvgan._kernels.cache_folder import cache_folder
from curvgan._kernels.toolchain import BuildError, CppCompiler, NoCompilerError, compiler

# This probe builds and loads only where OpenMP's runtime can be found.
_USES_THREADS = """
extern "C" void fill(int* entries, int count) {
#pragma omp parallel for
  for (int i = 0; i < count; i++) entries[i] = i;
}
"""


class Threading(NamedTuple):
    """A way to build OpenMP's directives: with these flags, and beside these files of this package."""

    flags: tuple[str, ...]
    files: tuple[str, ...] = ()


ONE_THREAD = Threading(("-fopenmp-simd",))


def load_cpp(*sources: str) -> ctypes.CDLL:
    """Build a library once for all processes, and load it. Whatever prevents that raises a ``BuildError``."""
    own = compiler()
    return _library(own, threading_of(own), *sources)


def has_threads() -> bool:
    """Whether the code that is built here runs on several threads."""
    try:
        return threading_of(compiler()) != ONE_THREAD
    except NoCompilerError:
        return False


def described_compiler() -> str:
    try:
        own = compiler()
    except NoCompilerError as error:
        return str(error)
    threads = "on one thread, for want of" if threading_of(own) == ONE_THREAD else "with"
    return f"{' '.join([*own.version.splitlines()[:1], *own.options])}, {threads} OpenMP"


def ways_to_thread(own: CppCompiler) -> list[Threading]:
    """List the ways to build OpenMP's directives, best first.

    With clang, no runtime is linked and PyTorch's is used, since a second one would slow both down or abort the
    process.
    """
    if not own.is_clang:
        return [Threading(("-fopenmp",))]
    unlinked = "-Xclang", "-fopenmp"
    if sys.platform == "darwin":
        return [Threading((*unlinked, "-undefined", "dynamic_lookup"))]
    return [Threading(unlinked), Threading(unlinked, ("on_gnu_openmp.cpp",))]


@cache
def threading_of(own: CppCompiler) -> Threading:
    for way in ways_to_thread(own):
        with suppress(BuildError):
            _library(own, way, _USES_THREADS)
            return way
    return ONE_THREAD


@cache
def _library(own: CppCompiler, threading: Threading, *texts: str) -> ctypes.CDLL:
    flags = [*own.flags(), *threading.flags]
    sources = [*texts, *(files(__package__).joinpath(name).read_text("utf-8") for name in threading.files)]
    try:
        # The library is loaded from the cache's folder, since the system's temporary one may forbid running code.
        with tempfile.TemporaryDirectory(dir=cache_folder(), ignore_cleanup_errors=True) as folder:
            code = disk_cache.remembered("library", (flags, sources), lambda _: own.build(sources, flags, Path(folder)))
            (path := Path(folder, "checked.so")).write_bytes(code)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"A library could not be written or loaded: {error}. If the cache's disk is full or forbids running code, "
            "set TORCHINDUCTOR_CACHE_DIR to a folder on another."
        ) from error
