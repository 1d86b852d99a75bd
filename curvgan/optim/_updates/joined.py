"""The base's own update, on one flat tensor a group. That takes a few kernels, however many parameters there are."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from curvgan._torch_internals.tensors import add_to_each, copy_each, flattened, unflattened
from curvgan.optim._updates.listing import Entry, Group, Update


class Joined:
    def __init__(self, entries: Sequence[Entry]) -> None:
        numbers = dict.fromkeys(entry.group for entry in entries)
        self._groups = {number: _Joint([entry for entry in entries if entry.group == number]) for number in numbers}

    def is_current(self) -> bool:
        return True

    def update(self, groups: Sequence[Group], direction: Tensor) -> Update | None:
        joints = self._groups.values()
        if not all(joint.is_in_step() for joint in joints):
            return None
        results = [new for number, joint in self._groups.items() for new in joint.advanced(groups[number], direction)]
        olds = [tensors for joint in joints for tensors in joint.tensors.values()]
        pieces = [piece for new, tensors in zip(results, olds, strict=True) for piece in unflattened(new, tensors)]
        calls: list[Any] = [(copy_each, [tensor for tensors in olds for tensor in tensors], pieces)]
        calls += [(add_to_each, joint.counts, 1) for joint in joints if joint.counts]
        return Update(direction, calls, results)


class _Joint:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.tensors = {"": [entry.weight for entry in entries]}
        self.tensors |= {key: [entry.state[key] for entry in entries] for key in entries[0].state}
        self.counts = self.tensors.pop("step", [])
        self._stretches: list[slice] = []
        for weight, start, *_ in entries:
            first = self._stretches.pop().start if self._stretches and self._stretches[-1].stop == start else start
            self._stretches.append(slice(first, start + weight.numel()))

    def is_in_step(self) -> bool:
        return len(set(map(Tensor.item, self.counts))) <= 1

    def advanced(self, group: Group, direction: Tensor) -> list[Tensor]:
        """The new values of each list of ``tensors``."""
        state = {key: flattened(own) if len(own) > 1 else own[0].flatten().clone() for key, own in self.tensors.items()}
        results = list(state.values())
        weight = state.pop("")
        twin = copy.copy(group.base)
        weight.grad = torch.cat([direction[stretch] for stretch in self._stretches])
        state |= {"step": self.counts[0].clone()} if self.counts else {}
        twin.param_groups = [{**group.settings, "params": [weight]}]
        twin.state = defaultdict(dict, {weight: state})
        twin.step()
        weight.grad = None
        return results
