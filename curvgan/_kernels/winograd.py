"""The matrices of Winograd's minimal filtering, as C++ constants.

Along each axis, a convolution of stride ``s`` is one of stride 1 with ``r = ceil(kernel / s)`` taps over the ``s``
phases of its input. ``F(m, r)`` gives ``m`` results of that in ``m + r - 1`` multiplications. With ``V``, ``U`` and
``Y`` the transforms of the large image, the weight and the small image, ``<conv(x, w), y> = sum V(x) U(w)^T Y(y)``.
So each derivative of that form is two transforms, one product for each point, and the third transform's adjoint.
"""

import math

import numpy as np

from curvgan._kernels.problem import Pair, Problem

# Where the polynomials are evaluated, besides infinity. More points would round far worse.
_POINTS = 0, 1, -1, 2, -0.5
# The errors of two axes multiply. So a kernel that is long along only one can afford these, and round no worse.
_POINTS_OF_A_LINE = *_POINTS, -2, 0.5
_LEAST_SAVING = 1.3
_NEARLY_WIDE = 0.6
# The wide kernel also reads the weight only once, where the direct kernel reads it three times.
_LEAST_WIDE_SAVING = 1.1

Scheme = tuple[Pair, ...]  # The m and the r of F(m, r) along each axis.


def schemes(problem: Problem) -> list[Scheme]:
    """Return the schemes that save enough multiplications, with the largest saving first."""
    taps = [-(-kernel // stride) for kernel, stride in zip(problem.weight[2:], problem.stride, strict=True)]
    points = len(_POINTS_OF_A_LINE if 1 in taps else _POINTS)
    if problem.dilation != (1, 1) or max(taps) > points:
        return []

    def saving(scheme: Scheme) -> float:
        axes = zip(scheme, problem.small[2:], problem.stride, strict=True)
        ours = math.prod(-(-size // m) * (m + r - 1) * stride for (m, r), size, stride in axes)
        return math.prod((*problem.small[2:], *problem.weight[2:])) / ours

    def least_saving(scheme: Scheme) -> float:
        return _LEAST_WIDE_SAVING if _weight_share(problem, scheme) >= 1 else _LEAST_SAVING

    found = (tuple((1 if r == 1 else min(most, points + 2 - r), r) for r in taps) for most in (4, 2))
    worthwhile = [scheme for scheme in dict.fromkeys(found) if saving(scheme) >= least_saving(scheme)]
    # Smaller tiles enlarge the weight less, which pays only where few tiles share it.
    has_many_tiles = problem.small[0] * math.prod(problem.small[2:]) > 4096
    return sorted(worthwhile, key=saving, reverse=True)[: 1 if has_many_tiles else 2]


def kernels(problem: Problem, scheme: Scheme) -> list[str]:
    """Return the names of the Winograd kernels that are worth timing.

    ``winograd`` keeps the whole transformed weight in memory, and ``winograd_wide`` keeps the transformed images.
    Keeping the smaller of the two is faster.
    """
    share = _weight_share(problem, scheme)
    return ["winograd"] * (share < 1) + ["winograd_wide"] * (share >= _NEARLY_WIDE)


def _weight_share(problem: Problem, scheme: Scheme) -> float:
    """Return the transformed weight's size over that of both transformed images.

    It is 0 with groups, which the wide kernel does not support.
    """
    tiles = problem.small[0] * math.prod(-(-size // m) for size, (m, _) in zip(problem.small[2:], scheme, strict=True))
    depth = problem.large[1] * math.prod(problem.stride)
    filters = problem.small[1]
    return depth * filters / (tiles * (depth + filters)) if problem.groups == 1 else 0


def definitions(scheme: Scheme) -> str:
    return "".join(
        _as_struct(f"{name}{axis}", matrix)
        for axis, (m, r) in enumerate(scheme)
        for name, matrix in zip(("Large", "Weight", "Small"), _matrices(m, r), strict=True)
    )


def _matrices(m: int, r: int) -> tuple[np.ndarray, ...]:
    def evaluation(coefficients: int) -> np.ndarray:
        at_points = np.vander(_POINTS_OF_A_LINE[: m + r - 2], coefficients, increasing=True)
        return np.vstack([at_points, np.eye(coefficients)[-1]])

    # Each row's denominator moves to the weight, which leaves exact halves, ones and zeros for the image.
    interpolation = np.linalg.inv(evaluation(m + r - 1)).T
    scales = np.array([[row[abs(row) > 1e-9][-1]] for row in interpolation])
    return (interpolation / scales).round(9), evaluation(r) * scales, evaluation(m)


def _as_struct(name: str, matrix: np.ndarray) -> str:
    rows, columns = matrix.shape
    return (
        f"struct {name} {{\n  static constexpr int rows = {rows}, columns = {columns};\n"
        f"  static constexpr double entries[] = {{{', '.join(map(repr, matrix.ravel().tolist()))}}};\n"
        "  static constexpr double entry(int row, int column) { return entries[row * columns + column]; }\n};\n"
    )
