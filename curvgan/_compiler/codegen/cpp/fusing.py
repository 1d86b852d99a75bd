"""Drops the work that no result needs, and joins loops that pass over the same memory."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import torch

from curvgan._compiler.codegen.cpp.instructions import End, Instruction, Loop, OperatorCall, Reduction, Store
from curvgan._compiler.codegen.cpp.values import Buffer, Sizes, View, views_in

_FARTHEST = 48  # A loop may move up past this many instructions to join another.
_MOST_STREAMS = 12  # This limits the large views in one loop. With more, the processor no longer prefetches them all.
_MOST_OUTPUTS = 12
_SMALL = 1 << 16  # A buffer of up to this many bytes is small enough to be allocated earlier than it is needed.


def optimised(instructions: Sequence[Instruction]) -> list[Instruction]:
    joined: list[Instruction] = []
    for instruction in _needed(instructions):
        if not (isinstance(instruction, Loop) and _join_an_earlier(joined, instruction)):
            joined.append(instruction)
    return _needed(joined)


def _buffers(views: Iterable[View]) -> set[Buffer]:
    return {view.buffer for view in views}


def _needed(instructions: Sequence[Instruction]) -> list[Instruction]:
    kept: list[Instruction] = []
    read: set[Buffer] = set()
    for instruction in reversed(instructions):
        if _has_an_effect(instruction) or not read.isdisjoint(_buffers(instruction.writes)):
            kept.append(_with_local_stores(instruction, read) if isinstance(instruction, Loop) else instruction)
            read |= _buffers(instruction.reads)
    return kept[::-1]


def _has_an_effect(instruction: Instruction) -> bool:
    """Whether an instruction must run although nothing reads it.

    An operator without results is a check, and a random one advances the generator. Attention is tagged as random, but
    on a CPU it draws nothing.
    """
    if not isinstance(instruction, OperatorCall):
        return isinstance(instruction, End)
    draws = torch.Tag.nondeterministic_seeded in instruction.operator.tags
    return not instruction.writes or (draws and "flash_attention" not in instruction.operator.name())


def _with_local_stores(loop: Loop, read_later: set[Buffer]) -> Loop:
    outputs = (
        own._replace(is_written=own.target.buffer in read_later) if isinstance(own, Store) else own
        for own in loop.outputs
    )
    return loop._replace(outputs=tuple(outputs))


def _join_an_earlier(done: list[Instruction], loop: Loop) -> bool:
    """Merge a loop into an earlier one, if possible.

    The small loops that it depends on move up with it. A loop that stores something large does not move past a kernel,
    since that would raise the peak memory.
    """
    takes_memory = any(isinstance(own, Store) and own.target.buffer.size > _SMALL for own in loop.outputs)
    own_buffers = _buffers([*loop.reads, *loop.writes])
    awaited: set[Buffer] = set()
    moving: list[int] = []
    for place in reversed(range(max(len(done) - _FARTHEST, 0), len(done))):
        earlier = done[place]
        written = _buffers(done[place].writes)
        if isinstance(earlier, Loop) and written.isdisjoint(awaited) and (both := _joined(earlier, loop)):
            staying = [done[other] for other in range(place + 1, len(done)) if other not in moving]
            done[place:] = [*(done[other] for other in reversed(moving)), both, *staying]
            return True
        if not written.isdisjoint(own_buffers | awaited):
            if not isinstance(earlier, Loop) or any(buffer.size > _SMALL for buffer in written):
                return False
            moving.append(place)
            awaited |= written | _buffers(earlier.reads)
        elif isinstance(earlier, End) or (takes_memory and not isinstance(earlier, Loop)):
            return False
    return False


def _joined(first: Loop, second: Loop) -> Loop | None:
    """Return two loops as one, or ``None``.

    They must share a large view, and the second may read what the first writes only at the index where it has just been
    stored.
    """
    if (shape := _common_shape(first.shape, second.shape)) is None:
        return None
    if _buffers(second.reads).isdisjoint(_buffers([*first.reads, *first.writes])):
        return None
    first = _refined(first, shape)
    second = _refined(second, shape)
    stored = {own.target for own in first.outputs if isinstance(own, Store)}
    written = _buffers(first.writes)
    if any(view.buffer in written and view not in stored for view in second.reads):
        return None
    if not written.isdisjoint(_buffers(second.writes)):
        return None
    both = Loop(first.outputs + second.outputs, first.origins + second.origins)
    entries = math.prod(shape)
    streams = [{view for view in (*own.reads, *own.writes) if view.footprint == entries} for own in (first, second)]
    fits = len(streams[0] | streams[1]) <= _MOST_STREAMS and len(both.outputs) <= _MOST_OUTPUTS
    return both if fits and streams[0] & streams[1] and _keeps_its_vectors(both, first, second) else None


def _keeps_its_vectors(both: Loop, *parts: Loop) -> bool:
    """Whether joining keeps the parts vectorised.

    A loop that runs along its memory loses by joining one that strides across it, or whose rows are very short.
    """

    def is_smooth(loop: Loop) -> bool:
        views = [view for own in loop.outputs for view in (own.target, *views_in(own.value))]
        rows = loop.in_order_of(_row_major(loop))
        has_long_rows = rows.shape[-1] >= 16 or not any(isinstance(own, Reduction) for own in loop.outputs)
        return has_long_rows and all(view.strides[-1] <= 1 for view in views)

    return is_smooth(both) or not any(map(is_smooth, parts))


def _row_major(loop: Loop) -> View:
    return loop.writes[0]._replace(strides=tuple(range(len(loop.shape), 0, -1)))


def _common_shape(first: Sizes, second: Sizes) -> Sizes | None:
    """Return the shape that both become when some of their axes are split, if there is one."""
    if first == second:
        return first
    if math.prod(first) != math.prod(second):
        return None
    counts = sorted({1, *itertools.accumulate(first, operator.mul), *itertools.accumulate(second, operator.mul)})
    steps = list(itertools.pairwise(counts))
    return None if any(more % fewer for fewer, more in steps) else tuple(more // fewer for fewer, more in steps)


def _refined(loop: Loop, shape: Sizes) -> Loop:
    if shape == loop.shape:
        return loop
    ends = list(itertools.accumulate(loop.shape, operator.mul))
    sources = []
    for count in itertools.accumulate(shape, operator.mul):
        axis = next(axis for axis, end in enumerate(ends) if end >= count)
        sources.append((axis, ends[axis] // count))
    return loop.over(shape, lambda view: tuple(view.strides[axis] * step for axis, step in sources))
