"""A compiled step's update on a GPU, as two CUDA graphs: one finds and checks the new values, and one writes them.

A graph keeps every Python number that it was captured with, and two of them change from step to step. So the count of
steps and the learning rate lie on the device. The base steps at a fixed rate, and its move is then scaled.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import starmap
from operator import call
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._compiler.runtime import captured_phases
from curvgan._game.finite import extremes_of
from curvgan._torch import cuda_graphs
from curvgan._torch.cuda_graphs import Captured
from curvgan._torch.private.tensors import add_to_each, copy_each
from curvgan._torch.switches.blocks import OutsideModes, PlainState
from curvgan.optim._bases import Subtract
from curvgan.optim._updates.joined import FlatGroup, Joined, Joint
from curvgan.optim._updates.listing import BareCall, Group, Update, UpdateEntry

_MOST_GRAPHS = 3  # Each pair of graphs keeps several copies of the weights.


class _Graphs(NamedTuple):
    advance: captured_phases.CapturedPhase
    write: Captured


class _Number:
    """A number on the device, which is only sent there when it is not there yet."""

    def __init__(self, device: torch.device) -> None:
        with OutsideModes():
            self.tensor = torch.empty((), dtype=torch.float64, device=device)
        self.value = math.nan

    def set(self, value: float) -> None:
        if value != self.value:
            self.value = math.nan  # After an interrupt here, the next value is sent in any case.
            self.tensor.fill_(value)
            self.value = value


class ReplayedTable(Joined):
    def __init__(self, entries: Sequence[UpdateEntry]) -> None:
        super().__init__(entries)
        self._device = entries[0].weight.device
        self._olds = [old for joint in self.joints.values() for old in joint.olds]
        self._counts = [count for joint in self.joints.values() for count in joint.counts]
        # Holding the memory keeps its addresses from being reused.
        self._memory = [tensor.data for tensor in self._olds]
        self._places = _places_of(self._olds)
        self._shares = {number: _Number(self._device) for number in self.joints}
        self._steps = {number: _Number(self._device) for number, joint in self.joints.items() if joint.counts}
        self._graphs: dict[Hashable, _Graphs | None] = {}
        self._last_key: Hashable = None

    def is_current(self) -> bool:
        return _places_of(self._olds) == self._places

    def update(self, groups: Sequence[Group], direction: Tensor, unread: Sequence[Tensor]) -> Update | None:
        if not all(map(Joint.is_in_step, self.joints.values())) or any(map(_has_a_tensor_as_setting, groups)):
            return super().update(groups, direction, unread)
        fixed = {number: _at_a_fixed_rate(groups[number]) for number in self.joints}
        with OutsideModes(), PlainState(self._device):
            for number, group in fixed.items():
                is_scaled = not isinstance(group.base, Subtract)
                self._shares[number].set(groups[number].settings["lr"] / group.settings["lr"] if is_scaled else 1.0)
            for number, steps in self._steps.items():
                steps.set(self.joints[number].counts[0].item())
            summary, calls = self._run(fixed, [direction, *unread])
        calls += [(add_to_each, self._counts, 1)] if self._counts else []
        calls += [(setattr, steps, "value", steps.value + 1) for steps in self._steps.values()]
        return Update(direction, calls, summary=summary, changed=self._olds)

    def _run(self, groups: Mapping[int, Group], given: Sequence[Tensor]) -> tuple[Tensor, list[BareCall]]:
        """Find the new values. Return their summary, and the calls that write them."""
        settings = [{**group.settings, "params": None} for group in groups.values()]
        key = repr(settings), *((tensor.shape, tensor.dtype) for tensor in given)
        # Settings that change at every step, as a cycling momentum does, never get a graph.
        is_settled = key == self._last_key
        self._last_key = key
        may_replay = cuda_graphs.can_replay_now(self._device)
        if may_replay and (graphs := self._graphs.get(key)) is not None:
            return graphs.advance(given)[0], [(graphs.write.replay_in_c(),)]
        if may_replay and is_settled and key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            summary, *news = self._capture(key, groups, given)
        else:
            summary, *news = self._advanced(groups, *given)
        return summary, self._writing(news)

    def _capture(self, key: Hashable, groups: Mapping[int, Group], given: Sequence[Tensor]) -> Sequence[Tensor]:
        """Do what ``_advanced`` does, and try to capture both graphs."""
        self._graphs[key] = None
        code = captured_phases.Capturable(partial(self._advanced, groups), results=1 + len(self._olds), obstacle=None)
        pool = cuda_graphs.GraphPool()
        outputs, advance = captured_phases.first_run(code, [], given, self._device, pool)
        if advance is not None:
            calls = self._writing(outputs[1:])
            with code.giving_up_on_failure():
                write = cuda_graphs.capture(lambda: list(starmap(call, calls)), self._device, pool)
                self._graphs[key] = _Graphs(advance, write)
        return outputs

    def _advanced(self, groups: Mapping[int, Group], direction: Tensor, *unread: Tensor) -> list[Tensor]:
        """Return the summary of an ``Update``, and then the new value of each weight and of each tensor of state."""
        flats: list[FlatGroup] = []
        for number, joint in self.joints.items():
            flats.append(flat := joint.joined())
            weight = flat.tensors[0]
            before = weight.clone()
            count = self._steps[number].tensor if number in self._steps else None
            joint.advance(flat, groups[number], direction, count)
            torch.lerp(before, weight, self._shares[number].tensor.to(weight.dtype), out=weight)
        extremes = extremes_of([direction, *(tensor for flat in flats for tensor in flat.tensors)])
        return [torch.hstack([*unread, *extremes]), *(piece for flat in flats for piece in flat.pieces)]

    def _writing(self, news: Sequence[Tensor]) -> list[BareCall]:
        counting = [(add_to_each, [steps.tensor for steps in self._steps.values()], 1)] if self._steps else []
        return [(copy_each, self._olds, news), *counting]


def _places_of(tensors: Sequence[Tensor]) -> tuple[list[int], list[tuple[int, ...]]]:
    return list(map(Tensor.data_ptr, tensors)), list(map(Tensor.stride, tensors))


def _has_a_tensor_as_setting(group: Group) -> bool:
    return any(isinstance(value, Tensor) for value in (*group.settings.values(), *group.settings.get("betas", ())))


def _at_a_fixed_rate(group: Group) -> Group:
    """Scaling a move down adds no rounding error to speak of, so the fixed rate is never below the true one."""
    rate = max(group.settings["lr"], 1.0)
    return group._replace(settings={**group.settings, "lr": rate, "capturable": True, "foreach": False, "fused": False})
