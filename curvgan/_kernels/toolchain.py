"""The C++ compiler that builds our kernels and generated code, and how it is called."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

_USUAL_NAMES = ("clang++",) if sys.platform == "darwin" else ("g++", "clang++", "c++")
_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-w"),
    "-ffp-contract=off",  # Generated loops must round as PyTorch's operators do.
    *("-fno-math-errno", "-fno-trapping-math"),  # Without these, few loops would be vectorised.
)
_MOST_AT_ONCE = 8
_SHOWN_LINES = 8  # An error shows this many lines of a failed compiler's output.


class BuildError(RuntimeError):
    """No library could be built. The message says why, in whole sentences."""


class NoCompilerError(BuildError):
    """There was no compiler to try."""


class CppCompiler(NamedTuple):
    """A C++ compiler.

    Attributes:
        options: The options that follow the program's name in ``CXX``.
        version: Everything that ``--version`` prints.
    """

    program: str
    options: tuple[str, ...]
    version: str

    @property
    def is_clang(self) -> bool:
        return "clang" in self.version or "oneAPI" in self.version

    def flags(self) -> list[str]:
        # GCC's vectoriser takes long over kernels that are vectors already. Generated loops turn it on for themselves.
        own = [] if self.is_clang else ["-fno-tree-loop-vectorize"]
        names_a_processor = any(option.startswith(("-march", "-mcpu")) for option in self.options)
        return [*_FLAGS, *own, *(() if names_a_processor else _this_processor())]

    def build(self, sources: Sequence[str], flags: Sequence[str], folder: Path) -> bytes:
        """Compile the sources side by side, and return the shared library."""
        files = [folder / f"code{number}.cpp" for number in range(len(sources))]
        for file, source in zip(files, sources, strict=True):
            file.write_text(source, encoding="utf-8")
        if len(files) > 1:
            with ThreadPoolExecutor(usable_cores()) as pool:
                files = list(pool.map(lambda file: self._built(file.with_suffix(".o"), ["-c", *flags], [file]), files))
        return self._built(folder / "code.so", flags, files).read_bytes()

    def _built(self, target: Path, flags: Sequence[str], files: Sequence[Path]) -> Path:
        """Run the compiler. No shell reads the command, so a path may hold any character."""
        result = _run([self.program, *self.options, *flags, *map(str, files), "-o", str(target)])
        if result.returncode or not target.exists():
            lines = result.stdout.replace(f"{target.parent}{os.sep}", "").strip().splitlines()
            telling = [line for line in lines if "error" in line.lower()] or lines
            output = "\n".join(telling[:_SHOWN_LINES]) or "(no output)"
            raise BuildError(
                f"The compiler {self.program} ended with the status {result.returncode}. To use another, set CXX to "
                f"GCC or clang. It said:\n{output}"
            )
        return target


def usable_cores() -> int:
    """Return how many compilers may run at once. Each takes about 150 MB."""
    return min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, _MOST_AT_ONCE)


def builds_here() -> bool:
    """Whether this platform can build our C++. It uses GCC's vector types, which Microsoft's compiler lacks."""
    return sys.platform != "win32"


def compiler() -> CppCompiler:
    """Return the compiler that ``CXX`` names, or else the first of the usual compilers that runs."""
    if not builds_here():
        raise NoCompilerError("curvgan's own C++ is not built on Windows.")
    wanted = os.environ.get("CXX", "").strip()
    for command in [wanted] if wanted else _USUAL_NAMES:
        if (found := _compiler_called(command)) is not None:
            return found
    if wanted:
        raise NoCompilerError(f"CXX is {wanted!r}, which does not run. Unset it, or set it to GCC or clang.")
    raise NoCompilerError(f"No C++ compiler was found. Install {' or '.join(_USUAL_NAMES[:2])}, or set CXX to one.")


@cache
def _compiler_called(command: str) -> CppCompiler | None:
    """Return the compiler, or ``None`` if it does not run.

    As in a Makefile, the command may hold options or start with a wrapper such as ccache.
    """
    try:
        program, *options = [command] if shutil.which(command) else shlex.split(command)
        result = _run([program, *options, "--version"])
    except (OSError, ValueError):
        return None
    return None if result.returncode else CppCompiler(shutil.which(program) or program, tuple(options), result.stdout)


def _this_processor() -> list[str]:
    """Return the flags that target this processor.

    Outside x86 none are needed, since the kernels then use 128-bit vectors.
    """
    return ["-march=native"] if platform.machine().lower() in ("x86_64", "amd64") else []


def _run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
