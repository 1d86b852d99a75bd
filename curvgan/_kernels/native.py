"""Builds and calls the C++ kernels."""

import ctypes
import math
import threading
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from curvgan._kernels import winograd
from curvgan._kernels.problem import Problem
from curvgan._torch_internals import load_cpp

# Takes the large image, the small one and the weight, and fills the one that the problem asks for.
Kernel = Callable[[Tensor, Tensor, Tensor], object]

_TYPES = {torch.float32: "float", torch.float64: "double"}
_HUGE_PAGE = 2 << 20
_MOST_PIXELS = 2**30  # they are counted in 32 bits


class Workspace(list[Tensor]):
    """Scratch memory that lasts while someone holds this. Fresh memory costs much in page faults."""


_workspaces: WeakValueDictionary[int, Workspace] = WeakValueDictionary()


def workspace() -> Workspace:
    return _workspaces.setdefault(threading.get_ident(), Workspace())


@cache
def library_of(name: str, dtype: torch.dtype, definitions: str = "") -> Any:
    """``None`` without a C++ compiler that has GCC's vector types. PyTorch's own kernels then do the work."""
    common, own = (files(__package__).joinpath(file).read_text() for file in ("common.h", f"{name}.cpp"))
    try:
        return load_cpp(f"using T = {_TYPES[dtype]};\n{definitions}{common}{own}") if dtype in _TYPES else None
    except (OSError, RuntimeError):
        return None


def candidates(problem: Problem, dtype: torch.dtype) -> dict[str, Callable[[], Any]]:
    """Those that can solve this problem on channels-last images, the likeliest to win first. Each gives its library."""
    pixels = max(math.prod((shape[0], *shape[2:])) for shape in (problem.large, problem.small))
    if pixels > _MOST_PIXELS or (direct := library_of("direct", dtype)) is None:
        return {}
    found: dict[str, Callable[[], Any]] = {}
    if problem.group_channels == (1, 1) and problem.groups % direct.lanes() == 0:
        return {"depthwise": partial(library_of, "depthwise", dtype)}
    if not any(channels % direct.lanes() for channels in problem.group_channels):
        for scheme in winograd.schemes(problem):
            found[f"winograd {scheme}"] = partial(library_of, "winograd", dtype, winograd.definitions(scheme))
    skips_phases = any(s > 1 and d > 1 for s, d in zip(problem.stride, problem.dilation, strict=True))
    return found if problem.direction == "to_large" and skips_phases else found | {"direct": lambda: direct}


def bound(library: Any, problem: Problem, large: Tensor, small: Tensor, weight: Tensor) -> Kernel:
    """For operands with these strides, at the present count of threads."""
    fields = problem.fields(large, small, weight, torch.get_num_threads())
    described, function = (ctypes.c_int64 * len(fields))(*fields), getattr(library, problem.direction)
    function.argtypes, function.restype = [ctypes.c_void_p] * 5, ctypes.c_int64
    advise, advise.argtypes = library.prefer_huge_pages, (ctypes.c_void_p, ctypes.c_int64)
    size = function(described, None, None, None, None)

    def kernel(large: Tensor, small: Tensor, weight: Tensor) -> None:
        space = workspace()
        if not space or len(space[0]) < size:
            space.clear()
            space.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
            advise(space[0].data_ptr(), size)
        result = small if problem.direction == "to_small" else large if problem.direction == "to_large" else weight
        if result.nbytes > _HUGE_PAGE:
            advise(result.data_ptr(), result.nbytes)
        function(described, large.data_ptr(), small.data_ptr(), weight.data_ptr(), space[0].data_ptr())

    return kernel
