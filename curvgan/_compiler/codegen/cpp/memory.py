"""Places each buffer. Those that are never alive together share memory, which saves page faults and cache misses."""

from bisect import bisect_left
from collections.abc import Sequence, Set

from curvgan._compiler.codegen.cpp.instructions import End, Instruction, Routine, arguments_in
from curvgan._compiler.codegen.cpp.values import Buffer, View

ALIGNMENT = 64


class Memory:
    """The plan of a program's memory.

    Attributes:
        lives: The first and the last instruction that uses each buffer, except those made in another's place.
        offsets: Where the buffers that lie in the arena begin.
        kept: The size of the arena's first part, which holds all that lasts from phase to phase.
        scratch: For each phase, how much it needs beyond that. Calls that wait for a later phase hold none.
    """

    def __init__(self, instructions: Sequence[Instruction], repeats: bool) -> None:
        """With ``repeats``, later phases may run again, so whatever they read from an earlier one stays to the end."""
        self.lives = {view.buffer: (0, 0) for view in next(own for own in instructions if isinstance(own, End)).given}
        last_end = -1
        for number, instruction in enumerate(instructions):
            for view in arguments_in(instruction):
                first = self.lives.get(view.buffer, (number,))[0]
                self.lives[view.buffer] = first, len(instructions) if repeats and first <= last_end else number
            if isinstance(instruction, End):
                for view in instruction.given:  # An input may go unused until a later phase reads it.
                    self.lives.setdefault(view.buffer, (number, number))
                last_end = number
        self._moved: dict[Buffer, Buffer] = {}
        for number, instruction in enumerate(instructions):
            if isinstance(instruction, Routine):
                for target in instruction.in_place:
                    self._overwrite(number, target, instruction.reads)
        ends = [number for number, instruction in enumerate(instructions) if isinstance(instruction, End)]
        lives = {own: life for own, life in self.lives.items() if own.form is None}
        phases = {own: {bisect_left(ends, moment) for moment in life} for own, life in lives.items()}
        lasting = {own for own in lives if len(phases[own]) > 1}
        if repeats:
            # Any later phase may run between the one that makes such a buffer and the one that reads it.
            lives |= {own: (min(lives[own][0], ends[0]), lives[own][1]) for own in lasting}
        self.offsets, self.kept = _packed(lives, lasting)
        self.scratch = [0] * len(ends)
        for own, offset in self.offsets.items():
            phase = min(phases[own])
            self.scratch[phase] = max(self.scratch[phase], offset + _aligned(own.size) - self.kept)

    def home(self, buffer: Buffer) -> Buffer:
        while buffer in self._moved:
            buffer = self._moved[buffer]
        return buffer

    def _overwrite(self, now: int, target: View, operands: Sequence[View]) -> None:
        """Make an operand in its result's place, if it dies here and is read only at the index that is written."""
        if self.lives[target.buffer][0] < now:
            return
        for buffer in dict.fromkeys(view.buffer for view in operands if view.buffer not in self._moved):
            reads = [view for view in operands if view.buffer is buffer]
            lies_alike = all(v.is_whole and v.dtype == target.dtype and target.form.matches(v.strides) for v in reads)
            if buffer.form is None and lies_alike and self.lives[buffer][1] == now:
                self.lives[target.buffer] = self.lives.pop(buffer)[0], self.lives[target.buffer][1]
                self._moved[buffer] = target.buffer
                return


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _packed(lives: dict[Buffer, tuple[int, int]], lasting: Set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset, and the offset at which the ``lasting`` ones end. No buffer lies across that.

    Each goes into the lowest gap that is free throughout its life: the lasting ones first, and large before small.
    """
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int, int, int]] = []
    border = 0
    for buffer in sorted(lives, key=lambda buffer: (buffer not in lasting, -buffer.size)):
        first, last = lives[buffer]
        size = _aligned(buffer.size)
        offset = 0
        busy = [(start, end) for start, end, born, dies in taken if born <= last and first <= dies]
        for start, end in sorted(busy if buffer in lasting else [*busy, (border, border)]):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        taken.append((offset, offset + size, first, last))
        border = max(border, offset + size) if buffer in lasting else border
    return offsets, border
