"""The convolution of kernel 4, stride 2 and padding 1 on a CPU, in 1.8 or 2.6 times fewer multiplications.

That of kernel 3, stride 1 and padding 1 takes 4 times fewer, by F(4x4, 3x3) in the same way.

The former is a 2x2 convolution over the four phases of its input, and Winograd's F(m x m, 2x2) turns that into
``(m + 1)^2`` matrix products. With ``V``, ``U`` and ``Y`` the tile transforms of the large image, the weight and the
small image, ``<conv(x, w), y> = sum V(x) U(w)^T Y(y)``. So each of the three derivatives of that form is two
transforms, one batched product and the adjoint of the third transform. Images should be channels-last.
"""

import ctypes
import math
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from curvgan._errors import UnsupportedError
from curvgan._torch_internals import load_cpp

LANES = 16
_CHUNK_BYTES = 8 << 20  # of transformed input at a time, so that it stays in cache
_POINTS = 0, 1, -1, 2, -0.5  # where the polynomials are evaluated, besides infinity


@cache
def library() -> Any:
    return load_cpp(files(__package__).joinpath("winograd.cpp").read_text())


@cache
def is_available() -> bool:
    """Without a C++ compiler, or with one that lacks GCC's vector types, PyTorch's own kernels do the work."""
    try:
        return library() is not None
    except (OSError, RuntimeError):
        return False


def tile_size(small: Sequence[int], channels: int, kernel: int = 4) -> int | None:
    """For a small image of this shape and a large one of ``channels``, the best ``m``, if any pays."""
    batch, filters, height, width = small
    if filters % LANES or channels % LANES:
        return None
    # Larger tiles save more multiplications but enlarge the weight more, so they need more tiles to pay.
    for m, least_tiles, least_channels in ((4, 100, 32), (2, 32, 64)) if kernel == 4 else ((4, 64, 32),):
        if (
            channels >= least_channels
            and height % m == width % m == 0
            and batch * height * width >= least_tiles * m * m
        ):
            return m
    return None


class Workspace(dict[str, Tensor]):
    """Temporaries that last while someone holds this. Fresh memory costs more in page faults than the transforms do."""


_workspaces: WeakValueDictionary[int, Workspace] = WeakValueDictionary()


def workspace() -> Workspace:
    return _workspaces.setdefault(threading.get_ident(), Workspace())


def _scratch(slot: str, like: Tensor, *shape: int) -> Tensor:
    space, size = workspace(), math.prod(shape) * like.itemsize
    if slot not in space or len(space[slot]) < size:
        space.pop(slot, None)
        space[slot] = torch.empty(size, dtype=torch.uint8, device=like.device)
    return space[slot][:size].view(like.dtype).view(shape)


def _product(first: Tensor, second: Tensor, slot: str) -> Tensor:
    return torch.bmm(first, second, out=_scratch(slot, first, *first.shape[:2], second.shape[2]))


class _Transform(NamedTuple):
    matrix: np.ndarray
    step: int
    phases: int
    pad: int

    def __call__(self, images: Tensor, slot: str) -> Tensor:
        points, (rows, columns) = len(self.matrix) ** 2, self._tiles(images)
        # Tile by tile in memory, so that the kernel writes one stream.
        spectra = _scratch(slot, images, len(images) * rows * columns, points, self.phases**2 * images.shape[1])
        return self._run(images, spectra.transpose(0, 1), adjoint=False)

    def adjoint(self, spectra: Tensor, *, into: Tensor) -> None:
        self._run(into, spectra, adjoint=True)

    def _tiles(self, images: Tensor) -> tuple[int, int]:
        height, width = (side // self.phases // self.step for side in images.shape[2:])
        return height, width

    def _run(self, images: Tensor, spectra: Tensor, *, adjoint: bool) -> Tensor:
        assert images.is_contiguous() or images.is_contiguous(memory_format=torch.channels_last)
        fields = (
            *images.permute(0, 2, 3, 1).shape,
            *images.permute(0, 2, 3, 1).stride()[1:],
            *self._tiles(images),
            *(self.step, self.phases, self.pad),
            *spectra.stride()[:2],
            *self.matrix.shape,
            *(adjoint, images.dtype == torch.float64, torch.get_num_threads()),
        )
        pointers = map(ctypes.c_void_p, (self.matrix.ctypes.data, images.data_ptr(), spectra.data_ptr()))
        if not library().transform_tiles((ctypes.c_int64 * len(fields))(*fields), *pointers):
            raise UnsupportedError(f"There is no Winograd transform of size {self.matrix.shape}. Use backend='fast'.")
        return spectra


@cache
def _transforms(m: int, kernel: int) -> tuple[_Transform, _Transform, _Transform]:
    phases, taps = (2, 2) if kernel == 4 else (1, 3)

    def evaluation(coefficients: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: m + taps - 2], coefficients, increasing=True), np.eye(coefficients)[-1]])

    interpolation = np.ascontiguousarray(np.linalg.inv(evaluation(m + taps - 1)).T)
    return (
        _Transform(interpolation, m, phases, 1),
        _Transform(evaluation(taps), taps, phases, 0),
        _Transform(evaluation(m), m, 1, 0),
    )


def _chunks(large: Tensor, small: Tensor, m: int) -> Iterator[tuple[Tensor, Tensor]]:
    count = -(-int(large.nbytes * (1 + 1 / m) ** 2) // _CHUNK_BYTES)
    return zip(large.chunk(count), small.chunk(count), strict=True)


def to_small(large: Tensor, weight: Tensor, m: int, *, into: Tensor) -> None:
    V, U, Y = _transforms(m, weight.shape[-1])
    filters = U(weight, "U").mT
    for x, y in _chunks(large, into, m):
        Y.adjoint(_product(V(x, "V"), filters, "Y"), into=y)


def to_large(small: Tensor, weight: Tensor, m: int, *, into: Tensor) -> None:
    V, U, Y = _transforms(m, weight.shape[-1])
    filters = U(weight, "U")
    for x, y in _chunks(into, small, m):
        V.adjoint(_product(Y(y, "Y"), filters, "V"), into=x)


def to_weight(large: Tensor, small: Tensor, m: int, *, into: Tensor) -> None:
    V, U, Y = _transforms(m, into.shape[-1])
    total = None
    for x, y in _chunks(large, small, m):
        factors = Y(y, "Y").mT, V(x, "V")
        total = _product(*factors, "U") if total is None else total.baddbmm_(*factors)
    assert total is not None
    U.adjoint(total, into=into)
