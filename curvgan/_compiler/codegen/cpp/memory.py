"""Where each buffer lies. Those that are never alive together share memory, which saves page faults and cache."""

from collections.abc import Sequence

from curvgan._compiler.codegen.cpp.instructions import End, Instruction, Loop, OperatorCall
from curvgan._compiler.codegen.cpp.values import Buffer, View

ALIGNMENT = 64


class Memory:
    """
    Attributes:
        lives: The first and the last instruction of each buffer that is its own ``home``.
        offsets: Of those in the arena.
    """

    def __init__(self, instructions: Sequence[Instruction], repeats: bool) -> None:
        """If later phases may repeat, what they read of an earlier one's outlives them all."""
        self.lives = {view.buffer: (0, 0) for view in next(own for own in instructions if isinstance(own, End)).given}
        last_end = -1
        for number, instruction in enumerate(instructions):
            results = instruction.results if isinstance(instruction, OperatorCall) else ()
            for view in filter(None, (*instruction.views, *results)):
                first = self.lives.get(view.buffer, (number,))[0]
                self.lives[view.buffer] = first, len(instructions) if repeats and first <= last_end else number
            if isinstance(instruction, End):
                for view in instruction.given:  # a later phase may be the first to read one
                    self.lives.setdefault(view.buffer, (number, number))
                last_end = number
        self._moved: dict[Buffer, Buffer] = {}
        for number, instruction in enumerate(instructions):
            if isinstance(instruction, Loop) and instruction.is_elementwise:
                self._overwrite(number, *instruction.views)
        self.offsets, self.size = _packed({own: life for own, life in self.lives.items() if own.form is None})

    def home(self, buffer: Buffer) -> Buffer:
        while buffer in self._moved:
            buffer = self._moved[buffer]
        return buffer

    def _overwrite(self, now: int, target: View, *operands: View) -> None:
        """An operand that dies here, and is read only where the result is written, is made in the result's place."""
        if self.lives[target.buffer][0] < now:
            return
        for buffer in dict.fromkeys(view.buffer for view in operands):
            reads = [view for view in operands if view.buffer is buffer]
            lies_alike = all(v.is_whole and v.dtype == target.dtype and target.form.matches(v.strides) for v in reads)
            if buffer.form is None and lies_alike and self.lives[buffer][1] == now:
                self.lives[target.buffer] = self.lives.pop(buffer)[0], self.lives[target.buffer][1]
                self._moved[buffer] = target.buffer
                return


def _packed(lives: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """The largest first, each into the lowest gap that is free throughout its life."""
    offsets, taken = dict[Buffer, int](), list[tuple[int, int, int, int]]()
    for buffer in sorted(lives, key=lambda buffer: -buffer.size):
        (first, last), size, offset = lives[buffer], -(-buffer.size // ALIGNMENT) * ALIGNMENT, 0
        for start, end, *_ in sorted(own for own in taken if own[2] <= last and first <= own[3]):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        taken.append((offset, offset + size, first, last))
    return offsets, max((end for _, end, *_ in taken), default=0)
