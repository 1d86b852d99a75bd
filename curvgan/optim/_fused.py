"""A compiled step's update on a CPU: all parameters in one call, which changes nothing unless all of it is finite."""

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, starmap
from typing import Any

import torch
from torch import Tensor, optim

from curvgan._kernels import native
from curvgan._layout import Layout
from curvgan._torch_internals import has_step_hooks
from curvgan.optim._bases import PerPlayer, Subtract

_SGD, _RMSPROP, _ADAM = range(3)
_PLAIN: Any = Tensor, torch.nn.Parameter


class Update:
    """``is_made`` tells an interrupted step whether it has happened."""

    def __init__(self, table: "_Table", groups: list[float], direction: Tensor) -> None:
        self._table, self._groups, self.direction = table, array("d", groups), direction
        self._results: list[int] = []

    @property
    def is_made(self) -> bool:
        return any(self._results)

    def make(self) -> bool:
        table = self._table
        addresses = table.entries.buffer_info()[0], self._groups.buffer_info()[0], self.direction.data_ptr()
        torch.autograd.graph.increment_version(table.weights)
        # No line of Python runs between the call and the note of its result, so Ctrl-C cannot part them.
        self._results.extend(starmap(table.kernel, [(*addresses, len(table.weights), torch.get_num_threads())]))
        return self.is_made


class _Table:
    """Where the weights and their state lie. It holds all that it points to, so that no address or id is reused."""

    def __init__(self, kernel: Callable[..., int], mark: Any, held: list[Any]) -> None:
        self.kernel, self._mark, self._held = kernel, mark, held
        self.entries, self.weights = array("q"), list[Tensor]()
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []

    def holds_for(self, mark: Any) -> bool:
        tensors = self._tensors
        is_there = mark == self._mark and list(map(Tensor.data_ptr, tensors)) == self._addresses
        return is_there and all(map(Tensor.is_contiguous, tensors))

    def add(self, weight: Tensor, start: int, state: Mapping[str, Any], keys: Sequence[str], group: int) -> bool:
        """One ``struct Entry``, unless a tensor is missing or unusual."""
        forms = [(weight.shape, weight.dtype)] * len(keys) + [((), torch.float32)]
        self.entries.extend([weight.numel(), start, group])
        self.weights.append(weight)
        for t, form in zip([weight, *(state.get(key) if key else key for key in keys)], forms, strict=True):
            if isinstance(t, str):
                self.entries.append(0)
            elif t is not None and type(t) in _PLAIN and (t.shape, t.dtype) == form and t.is_cpu and t.is_contiguous():
                self._tensors.append(t)
                self._held.append(t.data)
                self._addresses.append(t.data_ptr())
                self.entries.append(t.data_ptr())
            else:
                return False
        return True


class Updates:
    """Makes one optimizer's updates, and lists its tensors again only after a change."""

    def __init__(self) -> None:
        self._tables: dict[Sequence[str], _Table] = {}  # by the players whose turn it is

    def __reduce__(self) -> Any:
        return Updates, ()

    def of(
        self, base: optim.Optimizer, layout: Layout, players: Sequence[str], used: set[int], direction: Tensor
    ) -> Update | None:
        """``None`` where the base must step itself: another class, a hook, a first step, or unusual tensors."""
        parts = base.parts if isinstance(base, PerPlayer) else [base]
        if type(direction) is not Tensor or not direction.is_cpu or any(map(has_step_hooks, {base, *parts})):
            return None
        groups = [group for part in parts for group in part.param_groups]
        described: Any = [_described(part, group) for part in parts for group in part.param_groups]
        if None in described or (library := native.library_of("update", layout.dtype)) is None:
            return None
        lists, keys = [group["params"] for group in groups], [keys for _, keys in described]
        states = [chain.from_iterable(map(dict.values, base.state.values()))] if any(map(any, keys)) else []
        held = list(chain(*lists, base.state, *states))
        mark = layout, used, keys, list(map(len, lists)), list(map(id, held))
        if (table := self._tables.get(players)) is None or not table.holds_for(mark):
            library.update.argtypes = (ctypes.c_void_p,) * 3 + (ctypes.c_int64,) * 2
            table, numbers = _Table(library.update, mark, held), {p: n for n, own in enumerate(lists) for p in own}
            start = 0
            for index in layout.indices(players):
                if (number := numbers.get(weight := layout.parameters[index])) is None:
                    return None
                if index in used and not table.add(weight, start, base.state.get(weight, {}), keys[number], number):
                    return None
                start += weight.numel()
            self._tables[players] = table
        return Update(table, [float(field) for fields, _ in described for field in fields], direction)


def _described(base: optim.Optimizer, g: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[str, ...]] | None:
    """The fields of ``struct Group``, and the keys of the state that ``struct Entry`` points to, empty if unused."""
    kind = type(base)
    if kind is Subtract:
        return (_SGD, 1, *[0] * 7), ("",) * 4
    if kind not in (optim.SGD, optim.RMSprop, optim.Adam, optim.AdamW) or g["maximize"] or g["differentiable"]:
        return None
    rates, buffer = (g["lr"], g["weight_decay"]), "momentum_buffer" * bool(g.get("momentum"))
    if kind is optim.SGD:
        return (_SGD, *rates, 0, g["momentum"], g["dampening"], g["nesterov"], 0, 0), (buffer, "", "", "")
    if kind is optim.RMSprop:
        keys = buffer, "square_avg", "grad_avg" * g["centered"], "step"
        return (_RMSPROP, *rates, 0, g["momentum"], 0, 0, g["alpha"], g["eps"]), keys
    keys = "exp_avg", "exp_avg_sq", "max_exp_avg_sq" * g["amsgrad"], "step"
    return (_ADAM, *rates, g["decoupled_weight_decay"], g["betas"][0], 0, 0, g["betas"][1], g["eps"]), keys
