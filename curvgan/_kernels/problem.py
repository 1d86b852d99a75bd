"""A convolution as the form ``<conv(large, weight), small>``, whose three derivatives the kernels compute."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from curvgan._core.text import shape

Pair = tuple[int, int]
Direction = Literal["to_small", "to_large", "to_weight"]


class Problem(NamedTuple):
    direction: Direction
    large: tuple[int, ...]  # The shapes of the large image, the small image and the weight.
    small: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def __str__(self) -> str:
        stride = f"/{max(self.stride)}" * (max(self.stride) > 1)
        return f"{self.direction} {shape(self.large)} * {shape(self.weight)}{stride}"

    @property
    def result(self) -> tuple[int, ...]:
        return getattr(self, self.direction.removeprefix("to_"))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.small) * math.prod(self.weight[1:])

    @property
    def group_channels(self) -> Pair:
        return self.large[1] // self.groups, self.small[1] // self.groups

    @property
    def place(self) -> int:
        """The position of the result among the large image, the small image and the weight."""
        return ("to_large", "to_small", "to_weight").index(self.direction)

    def fields(self, strides: Sequence[Sequence[int]], threads: int) -> list[int]:
        """Return the fields of ``struct Problem`` in ``common.h``, given the strides of the three operands."""
        images = [
            field
            for sizes, channels, own in zip((self.large, self.small), self.group_channels, strides, strict=False)
            for field in (channels, *sizes[2:], *own)
        ]
        geometry = *self.weight[2:], *self.stride, *self.padding, *self.dilation
        group_stride = self.group_channels[1] * strides[2][0]
        return [self.large[0], self.groups, threads, *images, *geometry, group_stride, *strides[2]]


def problem_of(
    x: Sequence[int], y: Sequence[int], weight: Sequence[int], geometry: Sequence[Any], *, for_weight: bool
) -> Problem:
    """Describe ``y = torch.convolution(x, weight, ...)`` from its shapes and its trailing arguments."""
    stride, padding, dilation, transposed, _, groups = geometry
    direction: Direction = "to_weight" if for_weight else "to_large" if transposed else "to_small"
    large, small = (y, x) if transposed else (x, y)
    return Problem(
        direction, tuple(large), tuple(small), tuple(weight), tuple(stride), tuple(padding), tuple(dilation), groups
    )


def as_image(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


def in_the_plane(geometry: Any) -> list[object]:
    """Return the geometry of a 1-D convolution as that of a 2-D one on images of one row."""
    neutral = 1, 0, 1, None, 0, None
    return [[n, *g] if n is not None and len(g) == 1 else g for g, n in zip(geometry, neutral, strict=True)]


def result_shape(x: Sequence[int], weight: Sequence[int], geometry: Sequence[Any]) -> tuple[int, ...]:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    axes = zip(x[2:], weight[2:], stride, padding, dilation, output_padding, strict=True)
    if transposed:
        return x[0], weight[1] * groups, *((n - 1) * s - 2 * p + d * (k - 1) + 1 + more for n, k, s, p, d, more in axes)
    return x[0], weight[0], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in axes)
