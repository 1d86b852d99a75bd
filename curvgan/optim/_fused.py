"""A compiled step's update on a CPU: all parameters in one call, which changes nothing unless all of it is finite."""

import ctypes
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, optim

from curvgan._kernels import native
from curvgan._torch_internals import has_step_hooks
from curvgan.optim._bases import PerPlayer, Subtract

_SGD, _RMSPROP, _ADAM = range(3)
_PLAIN: Any = Tensor, torch.nn.Parameter


class Update:
    """``is_made`` tells an interrupted step whether it has happened."""

    def __init__(self, kernel: Callable[..., int], entries: list[int], groups: list[float], gradients: Any) -> None:
        self._kernel, self._tables, self._gradients = kernel, (array("q", entries), array("d", groups)), gradients
        self._results: list[int] = []

    @property
    def is_made(self) -> bool:
        return any(self._results)

    def make(self) -> bool:
        entries, groups = (table.buffer_info()[0] for table in self._tables)
        torch.autograd.graph.increment_version(list(self._gradients))
        # No line of Python runs between the call and the note of its result, so Ctrl-C cannot part them.
        self._results.extend(map(self._kernel, [entries], [len(self._gradients)], [groups], [torch.get_num_threads()]))
        return self.is_made


def update_of(base: optim.Optimizer, gradients: Mapping[Tensor, Tensor]) -> Update | None:
    """``None`` where the base must step itself: another class, a hook, a first step, or unusual tensors."""
    first = next(iter(gradients), None)
    if first is None or not first.is_cpu or (library := native.library_of("update", first.dtype)) is None:
        return None
    entries, groups = list[int](), list[float]()
    parts = base.parts if isinstance(base, PerPlayer) else [base]
    if any(has_step_hooks(part) for part in (base, *parts)):
        return None
    for number, (part, group) in enumerate((own, g) for own in parts for g in own.param_groups):
        if (described := _described(part, group)) is None:
            return None
        groups += map(float, described[0])
        counts, dtype = described[0][0] != _SGD, first.dtype
        for parameter in (parameter for parameter in group["params"] if parameter in gradients):
            state: Any = part.state.get(parameter, {})
            t: Any
            shape = parameter.shape
            entries.append(parameter.numel())
            for t in (parameter, gradients[parameter], *[state.get(key) if key else "" for key in described[1]]):
                if type(t) in _PLAIN and t.shape == shape and t.dtype == dtype and t.is_cpu and t.is_contiguous():
                    entries.append(t.data_ptr())
                elif type(t) is str:
                    entries.append(0)
                else:
                    return None
            if counts and not (
                type(steps := state.get("step")) is Tensor and steps.dtype == torch.float32 and steps.is_cpu
            ):
                return None
            entries += steps.data_ptr() if counts else 0, number
    library.update.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
    return Update(library.update, entries, groups, gradients) if len(entries) == 8 * len(gradients) else None


def _described(base: optim.Optimizer, g: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[str, ...]] | None:
    """The fields of ``struct Group``, and the keys of the state that ``struct Entry`` points to, empty if unused."""
    kind = type(base)
    if kind is Subtract:
        return (_SGD, 1, *[0] * 7), ("", "", "")
    if kind not in (optim.SGD, optim.RMSprop, optim.Adam, optim.AdamW) or g["maximize"] or g["differentiable"]:
        return None
    rates, buffer = (g["lr"], g["weight_decay"]), "momentum_buffer" * bool(g.get("momentum"))
    if kind is optim.SGD:
        return (_SGD, *rates, 0, g["momentum"], g["dampening"], g["nesterov"], 0, 0), (buffer, "", "")
    if kind is optim.RMSprop:
        keys = buffer, "square_avg", "grad_avg" * g["centered"]
        return (_RMSPROP, *rates, 0, g["momentum"], 0, 0, g["alpha"], g["eps"]), keys
    keys = "exp_avg", "exp_avg_sq", "max_exp_avg_sq" * g["amsgrad"]
    return (_ADAM, *rates, g["decoupled_weight_decay"], g["betas"][0], 0, 0, g["betas"][1], g["eps"]), keys
