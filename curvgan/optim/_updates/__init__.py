"""The update of SGD, RMSprop or Adam over all parameters at once. It changes nothing unless all of it is finite."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from curvgan._torch import cuda_graphs
from curvgan._torch.layout import Layout
from curvgan._torch.private.hooks import has_step_hooks
from curvgan.optim._bases import Several
from curvgan.optim._updates import joined, native
from curvgan.optim._updates.listing import Group, Update, UpdateEntry, UpdateTable, state_keys

# On a CPU, above this many entries, joining the tensors costs more than updating each with a call of its own.
_MOST_JOINED = 1 << 18
# A graph is bound to its tensors' addresses. If those keep moving, new captures would cost more than they save.
_MOST_REPLAYED = 32
_PLAIN = Tensor, torch.nn.Parameter


class Updates:
    """Makes one optimizer's updates, and lists its tensors again only after a change."""

    def __init__(self) -> None:
        # The table for each set of players that takes a turn. The listed objects are held too, so that their ids cannot
        # be reused.
        self._known: dict[Sequence[str], tuple[object, list[object], UpdateTable]] = {}
        self._replayed = 0

    def __reduce__(self) -> tuple[object, ...]:
        return Updates, ()

    def of(
        self,
        base: torch.optim.Optimizer,
        layout: Layout,
        players: Sequence[str],
        used: set[int],
        direction: Tensor,
        *,
        natively: bool,
        replays: bool = False,
        unread: Sequence[Tensor] = (),
    ) -> Update | None:
        """Prepare an update, ``natively`` in machine code on a CPU, and in CUDA graphs on a GPU if it ``replays``.

        Return ``None`` if the base must step by itself: for another class, a hook, a first step, or unusual tensors.
        """
        parts = base.parts if isinstance(base, Several) else [base]
        groups = [Group(part, own, state_keys(part, own)) for part in parts for own in part.param_groups]
        keys = [group.keys for group in groups]
        lists = [group.settings["params"] for group in groups]
        if None in keys or type(direction) is not Tensor or any(map(has_step_hooks, {base, *parts})):
            return None
        states = [base.state, *map(dict.values, base.state.values())] if any(keys) else []
        held = list(chain(*lists, *states))
        mark = layout, used, natively, replays, keys, list(map(len, lists)), list(map(id, held))
        known, _, table = self._known.get(players, (None, None, None))
        if table is None or known != mark or not table.is_current():
            self._known.pop(players, None)
            entries = _entries(base, groups, layout, players, used)
            if not entries or (table := self._table(entries, layout.size(players), natively, replays)) is None:
                return None
            self._known[players] = mark, held, table
        return table.update(groups, direction, unread)

    def _table(self, entries: Sequence[UpdateEntry], size: int, natively: bool, replays: bool) -> UpdateTable | None:
        weight = entries[0].weight
        fits_a_graph = weight.element_size() >= 4 and size * weight.element_size() <= cuda_graphs.MOST_BYTES
        if replays and cuda_graphs.has_graphs(weight.device) and fits_a_graph and self._replayed < _MOST_REPLAYED:
            # This is imported here, since it loads the compiler's runtime.
            from curvgan.optim._updates.replayed import ReplayedTable

            self._replayed += 1
            return ReplayedTable(entries)
        may_join = not weight.is_cpu or size <= _MOST_JOINED
        if (natively or not may_join) and (table := native.table_of(entries)):
            return table
        return joined.Joined(entries) if may_join else None


def _entries(
    base: torch.optim.Optimizer, groups: Sequence[Group], layout: Layout, players: Sequence[str], used: set[int]
) -> list[UpdateEntry] | None:
    numbers = {id(weight): number for number, group in enumerate(groups) for weight in group.settings["params"]}
    entries = []
    start = 0
    for index in layout.indices(players):
        if (number := numbers.get(id(weight := layout.parameters[index]))) is None:
            return None
        if index in used:
            state: Any = {key: base.state.get(weight, {}).get(key) for key in groups[number].keys or ()}
            if type(weight) not in _PLAIN or not all(_fits(key, value, weight) for key, value in state.items()):
                return None
            entries.append(UpdateEntry(weight, start, number, state))
        start += weight.numel()
    return entries


def _fits(key: str, value: object, weight: Tensor) -> bool:
    form = ((), torch.float32, torch.device("cpu")) if key == "step" else (weight.shape, weight.dtype, weight.device)
    return type(value) is Tensor and value.layout == torch.strided and (value.shape, value.dtype, value.device) == form
