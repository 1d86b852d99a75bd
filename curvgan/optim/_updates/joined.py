"""The base's own update, on one flat tensor a group. That takes a few kernels, however many parameters there are."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvgan._torch_internals.tensors import add_to_each, copy_each, flattened, unflattened
from curvgan.optim._updates.listing import Entry, Group, Update

_MOST_KEPT = 1 << 16  # Flat tensors of up to this size are kept between steps, since making their views is slow.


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
        results = []
        olds = []
        pieces = []
        for number, joint in self._groups.items():
            flat = joint.advanced(groups[number], direction)
            results += flat.tensors
            olds += joint.olds
            pieces += flat.pieces
        calls: list[Any] = [(copy_each, olds, pieces)]
        calls += [(add_to_each, joint.counts, 1) for joint in joints if joint.counts]
        return Update(direction, calls, results)


class _Flat(NamedTuple):
    """A group's weights and each part of their state as one tensor, and views of those in the old shapes."""

    tensors: list[Tensor]
    pieces: list[Tensor]


class _Joint:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.tensors = {"": [entry.weight for entry in entries]}
        self.tensors |= {key: [entry.state[key] for entry in entries] for key in entries[0].state}
        self.counts = self.tensors.pop("step", [])
        self.olds = [tensor for tensors in self.tensors.values() for tensor in tensors]
        self._kept: _Flat | None = None
        self._stretches: list[slice] = []
        for weight, start, *_ in entries:
            first = self._stretches.pop().start if self._stretches and self._stretches[-1].stop == start else start
            self._stretches.append(slice(first, start + weight.numel()))

    def is_in_step(self) -> bool:
        return len(set(map(Tensor.item, self.counts))) <= 1

    def advanced(self, group: Group, direction: Tensor) -> _Flat:
        """Return the new values of the ``olds``. They last until the next call."""
        flat = self._joined()
        state = dict(zip(self.tensors, flat.tensors, strict=True))
        weight = state.pop("")
        weight.grad = torch.cat([direction[stretch] for stretch in self._stretches])
        state |= {"step": self.counts[0].clone()} if self.counts else {}
        twin = copy.copy(group.base)
        twin.param_groups = [{**group.settings, "params": [weight]}]
        twin.state = defaultdict(dict, {weight: state})
        twin.step()
        weight.grad = None
        return flat

    def _joined(self) -> _Flat:
        if self._kept is not None:
            copy_each(self._kept.pieces, self.olds)
            return self._kept
        lists = self.tensors.values()
        tensors = [flattened(own) if len(own) > 1 else own[0].flatten().clone() for own in lists]
        flat = _Flat(tensors, [view for new, own in zip(tensors, lists, strict=True) for view in unflattened(new, own)])
        if tensors[0].numel() <= _MOST_KEPT and not tensors[0].is_inference():
            self._kept = flat
        return flat
