"""Puts a kernel off until its result is read, where that result would take more memory meanwhile than its operands.

A second backward pass computes one term of each layer's gradient on its way up, and needs it only on its way down.
"""

from collections import Counter
from collections.abc import Sequence

from curvgan._compiler.codegen.cpp.instructions import End, Instruction, KernelCall
from curvgan._compiler.codegen.cpp.values import Buffer


def postponed(instructions: Sequence[Instruction]) -> list[Instruction]:
    readers: dict[Buffer, list[int]] = {}
    for place, instruction in enumerate(instructions):
        for view in instruction.reads:
            readers.setdefault(view.buffer, []).append(place)
    writers = Counter(view.buffer for instruction in instructions for view in instruction.writes)
    ends = [place for place, instruction in enumerate(instructions) if isinstance(instruction, End)]
    given = {view.buffer for end in instructions if isinstance(end, End) for view in end.given}

    def turn(place: int) -> float:
        if not isinstance(call := instructions[place], KernelCall):
            return place
        # A later write may be meant to cover this one, so their order must stay.
        if writers[result := call.writes[0].buffer] > 1:
            return place
        needed_at = min(readers[result][0], next(end for end in ends if end > place))
        held = {view.buffer for view in call.reads if readers[view.buffer][-1] < needed_at} - given
        saves_memory = sum(buffer.size for buffer in held) < result.size
        # If the reader is a kernel, it may be moved itself. At a phase's end there is nothing to gain.
        return needed_at - 0.5 if saves_memory and not isinstance(instructions[needed_at], KernelCall | End) else place

    return [instructions[place] for place in sorted(range(len(instructions)), key=turn)]
