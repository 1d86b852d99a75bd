"""Builds and calls the C++ kernels."""

import ctypes
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.resources import files
from itertools import chain, compress
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from curvgan._core.errors import warn_once
from curvgan._kernels import winograd
from curvgan._kernels.building import has_threads, load_cpp
from curvgan._kernels.problem import Problem
from curvgan._kernels.toolchain import BuildError, NoCompilerError, usable_cores
from curvgan._torch.memory import with_huge_pages

# A kernel takes the large image, the small one and the weight, and fills the one that the problem asks for.
Kernel = Callable[[Tensor, Tensor, Tensor], object]

Name = TypeVar("Name")

_TYPES = {torch.float32: "float", torch.float64: "double"}
_HEADERS = {
    "direct": ["filters.h"],
    "winograd": ["filters.h", "winograd.h", "winograd_windows.h"],
    "winograd_wide": ["filters.h", "winograd.h", "winograd_windows.h"],
}
_MOST_PIXELS = 2**30  # The kernels count pixels in 32 bits.
_MOST_PADDING = 1.45  # Padding the channels may raise the number of multiplications by at most this factor.
LEAST_SIDE = 16  # A matrix with a shorter side is not worth transposing by vectors.


class Workspace(list[Tensor]):
    """Scratch memory that lasts while someone holds this."""


_workspaces: WeakValueDictionary[int, Workspace] = WeakValueDictionary()


def workspace() -> Workspace:
    return _workspaces.setdefault(threading.get_ident(), Workspace())


_unbuilt: set[str] = set()  # These are the libraries whose build has failed in this process.


def shortcomings() -> object:
    """Describe what this process has failed to build.

    That belongs in the key of each choice of kernel, so that no process inherits a choice among fewer than it has.
    """
    return has_threads(), sorted(_unbuilt)


@cache
def library_of(name: str, dtype: torch.dtype, definitions: str = "") -> ctypes.CDLL | None:
    """Load a file of kernels, or return ``None`` if it cannot be built. PyTorch's own kernels then do the work."""
    if dtype not in _TYPES:
        return None
    names = "common.h", *_HEADERS.get(name, ()), f"{name}.cpp"
    source = "".join(files(__package__).joinpath(file).read_text("utf-8") for file in names)
    try:
        return load_cpp(f"using T = {_TYPES[dtype]};\n{definitions}{source}")
    except NoCompilerError:
        return None
    except BuildError as error:
        _unbuilt.add(name)
        warn_once(
            f"A kernel of curvgan's could not be built, so PyTorch's own does the work, with the same results. {error}"
        )
        return None


class Library(NamedTuple):
    """One file of kernels. Each takes its description, three operands and scratch memory."""

    name: str
    dtype: torch.dtype
    definitions: str = ""

    def load(self) -> Any:
        return library_of(*self)

    def function(self, symbol: str) -> Any:
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)((symbol, self.load()))

    def scratch_for(self, symbol: str, fields: Sequence[int]) -> int:
        return self.function(symbol)((ctypes.c_int64 * len(fields))(*fields), None, None, None, None)


def candidates(problem: Problem, dtype: torch.dtype) -> dict[str, Library]:
    """Return the libraries that can solve this problem on channels-last images, with the likeliest winner first."""
    pixels = max(math.prod((shape[0], *shape[2:])) for shape in (problem.large, problem.small))
    if pixels > _MOST_PIXELS or (direct := Library("direct", dtype)).load() is None:
        return {}
    found: dict[str, Library] = {}
    lanes = direct.load().lanes()
    if problem.group_channels == (1, 1) and problem.groups > 1:
        return {"depthwise": Library("depthwise", dtype)}
    if not any(channels % lanes for channels in problem.group_channels):
        for scheme in winograd.schemes(problem):
            for name in winograd.kernels(problem, scheme):
                found[f"{name} {scheme}"] = Library(name, dtype, winograd.definitions(scheme))
    is_product = (problem.weight[2:], problem.stride, problem.padding, problem.groups) == ((1, 1), (1, 1), (0, 0), 1)
    if is_product:
        found["matrix"] = Library("matrix", dtype)
    if is_product and (blas := Library("blas", dtype)).load() is not None and blas.load().is_usable():
        found["blas"] = blas
    if _has_a_thin_result(problem, lanes):
        found["spread"] = Library("spread", dtype)
    skips_phases = any(s > 1 and d > 1 for s, d in zip(problem.stride, problem.dilation, strict=True))
    return found if problem.direction == "to_large" and skips_phases else found | {"direct": direct}


def with_whole_vectors(problem: Problem, dtype: torch.dtype) -> Problem:
    """Pad the problem's channels to whole vectors, if that costs little and lets Winograd's kernels take it."""
    direct = Library("direct", dtype).load()
    if direct is None or problem.groups > 1 or not winograd.schemes(problem):
        return problem
    lanes = direct.lanes()
    large, small = (-(-channels // lanes) * lanes for channels in problem.group_channels)
    if large * small > _MOST_PADDING * math.prod(problem.group_channels):
        return problem
    return problem._replace(
        large=(problem.large[0], large, *problem.large[2:]),
        small=(problem.small[0], small, *problem.small[2:]),
        weight=(small, large, *problem.weight[2:]),
    )


def _has_a_thin_result(problem: Problem, lanes: int) -> bool:
    is_plain = problem.groups == 1 and problem.dilation == (1, 1)
    can_spread = problem.direction == "to_large" or (problem.direction == "to_small" and problem.stride == (1, 1))
    return is_plain and can_spread and problem.result[1] < lanes


def built(libraries: Mapping[Name, Library]) -> dict[Name, Library]:
    """Build the libraries side by side, and return those that load."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        return dict(compress(libraries.items(), pool.map(Library.load, libraries.values())))


def bound(library: Library, problem: Problem, *operands: Tensor) -> Kernel:
    """Prepare a kernel for operands with these strides, at the present number of threads."""
    fields = problem.fields([operand.stride() for operand in operands], torch.get_num_threads())
    described = (ctypes.c_int64 * len(fields))(*fields)
    function = library.function(problem.direction)
    size = library.scratch_for(problem.direction, fields)

    def kernel(large: Tensor, small: Tensor, weight: Tensor) -> None:
        space = workspace()
        if not space or len(space[0]) < size:
            space.clear()
            space.append(with_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu")))
        with_huge_pages((large, small, weight)[problem.place])
        function(described, large.data_ptr(), small.data_ptr(), weight.data_ptr(), space[0].data_ptr())

    return kernel


def transposition(shape: Sequence[int], source: Sequence[int], result: Sequence[int]) -> list[int]:
    """Return the fields of ``struct Matrices`` in ``layout.cpp``, for a copy between two sets of strides.

    Each has a stride of one along an axis of its own. There may be up to three further axes.
    """
    axes = [axis for axis in zip(shape, source, result, strict=True) if axis[0] > 1]
    rows, columns = (next(axis for axis in axes if axis[side] == 1) for side in (2, 1))
    others = [axis for axis in axes if axis not in (rows, columns)]
    return [torch.get_num_threads(), *chain(rows, columns, *others, *[(1, 0, 0)] * (3 - len(others)))]


def laid_out(image: Tensor, layout: torch.memory_format) -> Tensor:
    """Do what ``image.contiguous(memory_format=layout)`` does, but by vectors and not one entry at a time."""
    if image.is_contiguous(memory_format=layout):
        return image
    count = len(image)
    channels = image.shape[1]
    pixels = math.prod(image.shape[2:])
    is_dense = image.is_contiguous() or image.is_contiguous(memory_format=torch.channels_last)
    library = Library("layout", image.dtype)
    if not is_dense or min(channels, pixels) < LEAST_SIDE or library.load() is None:
        return image.contiguous(memory_format=layout)
    result = with_huge_pages(torch.empty_like(image, memory_format=layout))
    fields = transposition((count, channels, pixels), *(own.flatten(2).stride() for own in (image, result)))
    described = (ctypes.c_int64 * len(fields))(*fields)
    library.function("transposed")(described, image.data_ptr(), result.data_ptr(), None, None)
    return result
