"""The base's own update, on one flat tensor a group. That takes a few kernels, however many parameters there are."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._torch.private.compilers import allow_uncaptured_steps
from curvgan._torch.private.tensors import add_to_each, copy_each, flattened, unflattened
from curvgan.optim._updates.listing import BareCall, Group, Update, UpdateEntry

_MOST_KEPT = 1 << 16  # Flat tensors of up to this size are kept between steps, since making their views is slow.


class Joined:
    def __init__(self, entries: Sequence[UpdateEntry]) -> None:
        numbers = dict.fromkeys(entry.group for entry in entries)
        self.joints = {number: Joint([entry for entry in entries if entry.group == number]) for number in numbers}

    def is_current(self) -> bool:
        return True

    def update(self, groups: Sequence[Group], direction: Tensor, unread: Sequence[Tensor]) -> Update | None:
        joints = self.joints.values()
        if not all(joint.is_in_step() for joint in joints):
            return None
        results = []
        olds = []
        pieces = []
        for number, joint in self.joints.items():
            flat = joint.joined_again()
            joint.advance(flat, groups[number], direction, joint.counts[0] if joint.counts else None)
            results += flat.tensors
            olds += joint.olds
            pieces += flat.pieces
        calls: list[BareCall] = [(copy_each, olds, pieces)]
        calls += [(add_to_each, joint.counts, 1) for joint in joints if joint.counts]
        return Update(direction, calls, results)


class FlatGroup(NamedTuple):
    """A group's weights and each part of their state as one tensor, and views of those in the old shapes."""

    tensors: list[Tensor]
    pieces: list[Tensor]


class Joint:
    """The weights of one group, with their state."""

    def __init__(self, entries: Sequence[UpdateEntry]) -> None:
        self.tensors = {"": [entry.weight for entry in entries]}
        self.tensors |= {key: [entry.state[key] for entry in entries] for key in entries[0].state}
        self.counts = self.tensors.pop("step", [])
        self.olds = [tensor for tensors in self.tensors.values() for tensor in tensors]
        self._kept: FlatGroup | None = None
        self._stretches: list[slice] = []
        for weight, start, *_ in entries:
            first = self._stretches.pop().start if self._stretches and self._stretches[-1].stop == start else start
            self._stretches.append(slice(first, start + weight.numel()))

    def is_in_step(self) -> bool:
        return len(set(map(Tensor.item, self.counts))) <= 1

    def advance(self, flat: FlatGroup, group: Group, direction: Tensor, count: Tensor | None) -> None:
        """Let the base take a step on the flat tensors, as if it had taken ``count`` steps before."""
        state = dict(zip(self.tensors, flat.tensors, strict=True))
        weight = state.pop("")
        weight.grad = torch.cat([direction[stretch] for stretch in self._stretches])
        state |= {} if count is None else {"step": count.clone()}
        twin = copy.copy(group.base)
        twin.param_groups = [{**group.settings, "params": [weight]}]
        twin.state = defaultdict(dict, {weight: state})
        allow_uncaptured_steps(twin)
        twin.step()
        weight.grad = None

    def joined(self) -> FlatGroup:
        """Return a copy of the ``olds``."""
        lists = self.tensors.values()
        tensors = [flattened(own) if len(own) > 1 else own[0].flatten().clone() for own in lists]
        return FlatGroup(
            tensors, [view for new, own in zip(tensors, lists, strict=True) for view in unflattened(new, own)]
        )

    def joined_again(self) -> FlatGroup:
        """Do what ``joined`` does, in memory that the next call may use again."""
        if self._kept is not None:
            copy_each(self._kept.pieces, self.olds)
            return self._kept
        flat = self.joined()
        if flat.tensors[0].numel() <= _MOST_KEPT and not flat.tensors[0].is_inference():
            self._kept = flat
        return flat
