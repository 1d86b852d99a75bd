"""Chooses each convolution's kernel by timing them all."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from curvgan._kernels import native, races, stock
from curvgan._kernels.problem import Problem
from curvgan._kernels.races import STOCK, Times

Solver = Callable[[Tensor, Tensor], Tensor]

LEAST_FLOPS = 2_000_000  # Below this many FLOPs, no kernel is worth building.
# From this many multiplications on, the compiler turns a float32 matrix product into a convolution, since it may gain
# more from our kernels than their call costs.
LARGE_PRODUCT = 4_000_000
LEAST_EAGER_FLOPS = 20_000_000  # The limit is higher for eager code, whose caller has not asked to wait for a compiler.
# Below the first limit, generated code takes the first of these kernels that fits, without timing it.
_UNMEASURED = "spread", "matrix", "direct", "depthwise"
_LEAST_FOR_EVERY_KERNEL = 100_000_000
_MARGIN = 0.95  # A kernel must beat PyTorch's by more than the noise.
# Inside a step, PyTorch's call costs this many times what it does when timed alone, since its memory and its code are
# then out of the cache.
_FRESH_PAGES = 1.5
_WIDENING = 1.25  # Our kernels cost this many times more if their operands must be converted from bfloat16.
LAST = torch.channels_last

_solvers: dict[object, Solver | None] = {}  # An entry is None where PyTorch's kernel wins.


def solve(p: Problem, first: Tensor, second: Tensor) -> Tensor:
    """Solve a problem from its two operands, given in the order large image, small image, weight.

    The result has the layout that ``blank`` gives.
    """
    first = first.contiguous(memory_format=LAST)
    second = second.contiguous(memory_format=LAST) if p.direction == "to_weight" or not second.is_cpu else second
    if not first.is_cpu or p.flops < LEAST_FLOPS or torch.are_deterministic_algorithms_enabled():
        return by_pytorch(p, first, second)
    return _chosen(p, first, second, partial(by_pytorch, p), solver_from)(first, second)


def solve_eagerly(p: Problem, first: Tensor, second: Tensor, plain: Solver) -> Tensor:
    """Compute what ``plain`` does, in its layout. Our kernels are used only if they win with layout changes counted."""
    # PyTorch's row-major depthwise kernels leave most lanes of a vector idle, so far less work is worth timing.
    idle_lanes = 16 if p.group_channels == (1, 1) else 1
    if p.flops * idle_lanes < LEAST_EAGER_FLOPS or torch.are_deterministic_algorithms_enabled():
        return plain(first, second)
    return _chosen(p, first, second, plain, _converting)(first, second)


def _converting(library: native.Library, p: Problem, first: Tensor, second: Tensor) -> Solver:
    def converted(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        is_image = p.direction == "to_weight"
        return native.laid_out(first, LAST), native.laid_out(second, LAST) if is_image else second

    solver = solver_from(library, p, *converted(first, second))
    stays_last = any(t.is_contiguous(memory_format=LAST) and not t.is_contiguous() for t in (first, second))
    return lambda *given: native.laid_out(solver(*converted(*given)), LAST if stays_last else torch.contiguous_format)


def blank(like: Tensor, shape: Sequence[int], *, is_weight: bool) -> Tensor:
    """Allocate a result.

    Images are channels-last, and on a GPU so are weights, for cuDNN. On a CPU weights stay row-major, as flat vectors
    have them.
    """
    layout = torch.contiguous_format if is_weight and like.is_cpu else LAST
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def by_pytorch(p: Problem, first: Tensor, second: Tensor) -> Tensor:
    """Solve by PyTorch's kernel.

    The strides are set outright, since the memory format is ambiguous beside a 1x1 map.
    """
    result = stock.solve(p, first, second)
    _, channels, height, width = p.result
    if p.direction == "to_weight" and first.is_cpu:
        return result.contiguous().as_strided(p.result, (channels * height * width, height * width, width, 1))
    return result.contiguous(memory_format=LAST).as_strided(p.result, stock.channels_last_strides(p.result))


def solver_from(library: native.Library, p: Problem, first: Tensor, second: Tensor) -> Solver:
    place = p.place
    is_weight = p.direction == "to_weight"

    def with_result(*operands: Tensor) -> tuple[Tensor, ...]:
        return *operands[:place], blank(operands[0], p.result, is_weight=is_weight), *operands[place:]

    kernel = native.bound(library, p, *with_result(first, second))

    def solver(first: Tensor, second: Tensor) -> Tensor:
        kernel(*(operands := with_result(first, second)))
        return operands[place]

    return solver


def threads_for(flops: int) -> int:
    return torch.get_num_threads() if flops >= LEAST_FLOPS else 1


def _worth_building(p: Problem, dtype: torch.dtype) -> dict[str, native.Library]:
    """Return the kernels to choose among. Each of Winograd's takes seconds to build, so a small problem tries one."""
    candidates = native.candidates(p, dtype)
    winograds = [name for name in candidates if name.startswith("winograd")]
    spared = winograds[1:] if p.flops < _LEAST_FOR_EVERY_KERNEL else []
    return {name: library for name, library in candidates.items() if name not in spared}


def build_ahead(problems: Iterable[tuple[Problem, torch.dtype]]) -> None:
    """Build the kernels that will be timed on these problems. All at once, that keeps every core busy."""
    if not torch.are_deterministic_algorithms_enabled():
        timed = [(p, dtype) for p, dtype in problems if p.flops >= LEAST_FLOPS]
        native.built({library: library for own in timed for library in _worth_building(*own).values()})


def library_for(p: Problem, dtype: torch.dtype, strides: Sequence[Sequence[int]]) -> native.Library | None:
    """Choose a kernel for generated code, which gives it memory that is in use already. ``None`` means PyTorch's.

    In bfloat16, PyTorch's kernel competes with our float32 ones.
    """
    wide = torch.promote_types(dtype, torch.float32)
    candidates = {} if torch.are_deterministic_algorithms_enabled() else _worth_building(p, wide)
    if p.flops < LEAST_FLOPS:
        return next((own for name, own in candidates.items() if name in _UNMEASURED and own.load()), None)

    def times() -> Times:
        shapes = zip((p.large, p.small, p.weight), strides, strict=True)
        operands = [torch.empty_strided(*own, dtype=wide, device="cpu").fill_(0.5) for own in shapes]
        given = [operand.to(dtype) for place, operand in enumerate(operands) if place != p.place]
        kernels = {name: native.bound(own, p, *operands) for name, own in native.built(candidates).items()}
        ours = {name: partial(kernel, *operands) for name, kernel in kernels.items()}
        return races.race({STOCK: partial(by_pytorch, p, *given), **ours})

    margin = _FRESH_PAGES if dtype == wide else _FRESH_PAGES / _WIDENING
    return _fastest((p, dtype, strides, torch.get_num_threads()), candidates, times, margin)


def _chosen(p: Problem, first: Tensor, second: Tensor, plain: Solver, ours: Callable[..., Solver]) -> Solver:
    key = p, first.dtype, first.stride(), second.stride(), torch.get_num_threads(), ours.__name__
    if key not in _solvers:
        candidates = _worth_building(p, first.dtype)

        def times() -> Times:
            solvers = {name: ours(own, p, first, second) for name, own in native.built(candidates).items()}
            return races.race({name: partial(own, first, second) for name, own in {STOCK: plain, **solvers}.items()})

        library = _fastest(key, candidates, times, margin=_MARGIN)
        _solvers[key] = library and ours(library, p, first, second)
    return _solvers[key] or plain


def _fastest(
    key: object, candidates: dict[str, native.Library], measure: Callable[[], Times], margin: float
) -> native.Library | None:
    library = candidates.get(races.winner(key, measure, margin)) if candidates else None
    return library if library and library.load() else None
