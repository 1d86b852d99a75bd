"""Makes a graph's calls again with other values for some inputs, and shares the work that does not depend on those."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from curvgan._compiler.eager.replay import Replay, State
from curvgan._compiler.ir.graph import Call, Ref, alike
from curvgan._torch.private.trees import tree_leaves


class Reruns:
    """The outputs of a replay that has kept its ``log``, as a differentiable function of the ``changing`` inputs."""

    def __init__(self, replay: Replay, changing: Collection[int]) -> None:
        assert replay.log is not None
        self._replay = replay
        self._log = replay.log
        # A gradient inside the graph, such as a penalty's, must not pass through the new inputs, whose history may hold
        # its very targets. So each rerun gets targets of its own.
        self._targets = _targets_in(self._log.calls)
        self._positions, self._renewed = self._affected({*changing, *self._targets})
        if not self._may_share():
            self._positions = list(range(len(self._log.calls)))
            self._renewed = set(self._log.before_writes)

    def outputs_at(self, inputs: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        """Return the graph's values by number, where these tensors take the places of the changing inputs."""
        replay = self._replay
        calls = self._log.calls
        stale = {number for position in self._positions for number in calls[position].made}
        values = {number: value for number, value in replay.values.items() if number not in stale}
        values |= {number: alike(self._log.before_writes[number]) for number in self._renewed}
        with torch.enable_grad():
            aliases = {n: replay.source(n).view_as(replay.source(n)) for n in self._targets.difference(stale)}
        with replay.branching({**values, **aliases, **inputs}, {**replay.sources, **aliases, **inputs}):
            for position in self._positions:
                replay.done = position
                replay.make(calls[position])
            return replay.values

    def _affected(self, changing: set[int]) -> tuple[list[int], set[int]]:
        """Return the positions of the calls to repeat, and the written inputs of which those need a fresh copy."""
        calls = self._log.calls
        renewed: set[int] = set()
        while True:
            positions = _downstream(calls, changing | renewed)
            touched = {number for position in positions for number in self._written_behind(calls[position])}
            if touched <= renewed:
                return positions, renewed
            renewed |= touched

    def _written_behind(self, call: Call) -> set[int]:
        """Return the written inputs that a call uses, directly or through views."""
        numbers = {*call.operands, *call.written}
        for earlier in reversed(self._log.calls):
            if earlier.is_view and not numbers.isdisjoint(earlier.made):
                numbers.update(earlier.operands)
        return numbers.intersection(self._log.before_writes)

    def _may_share(self) -> bool:
        """Whether every shared value is still as the repeated calls first found it."""
        log = self._log
        own = {*self._renewed, *(number for position in self._positions for number in log.calls[position].made)}
        return all(
            number in own or state == State.of(self._replay.values[number])
            for position in self._positions
            for number, state in log.found[position].items()
        )


def _targets_in(calls: Sequence[Call]) -> set[int]:
    """Return the values that the graph's own calls of ``autograd.grad`` differentiate in."""
    targets = tree_leaves([call.args[1] for call in calls if call.function is torch.autograd.grad])
    return {target.number for target in targets if isinstance(target, Ref)}


def _downstream(calls: Sequence[Call], numbers: Collection[int]) -> list[int]:
    """Return the positions of the calls that make these values or depend on them."""
    reached = set(numbers)
    positions = []
    for position, call in enumerate(calls):
        if not reached.isdisjoint((*call.operands, *call.made)):
            reached.update(call.made)
            positions.append(position)
    return positions
