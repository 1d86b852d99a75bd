"""How an ``nn.Module`` is called, and where it keeps its members."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, takewhile
from operator import attrgetter
from types import CodeType
from typing import Any

import torch
from torch import Tensor

_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_MODULE_PLUMBING = frozenset([*(name for name in vars(torch.nn.Module()) if name.startswith("_")), "_call_impl"])


def replace_module_call(module: torch.nn.Module, call: Callable[..., object]) -> None:
    """Make calls of the module go to ``call``, with the same arguments.

    Copies and pickles of the module keep the replacement.
    """
    vars(module).pop("_compiled_call_impl", None)  # Module.compile sets this attribute, which would take precedence.
    vars(module)["_call_impl"] = call


def module_call_of(module: torch.nn.Module) -> Any:
    """What ``replace_module_call`` has put there, or ``None``."""
    return vars(module).get("_call_impl")


def calling_module(call: object) -> torch.nn.Module:
    """Return the innermost running module that was given this ``call``.

    PyTorch passes on the arguments but not the module.
    """
    frame = sys._getframe(1)
    while True:
        if isinstance(module := frame.f_locals.get("self"), torch.nn.Module) and module_call_of(module) is call:
            return module
        frame = frame.f_back  # type: ignore[assignment]


def innermost_module(since: CodeType, skipped: int) -> torch.nn.Module | None:
    """Return the innermost module that this thread is running, among those called inside the function ``since``.

    The ``skipped`` innermost frames are known to be no module's.
    """
    frame: Any = sys._getframe(skipped + 1)
    while frame is not None and (code := frame.f_code) is not since:
        if code is _MODULE_CALL:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def running_modules(since: CodeType) -> list[torch.nn.Module]:
    """Return all such modules, with the outermost first."""
    frames = takewhile(lambda frame: frame.f_code is not since, (f for f, _ in traceback.walk_stack(sys._getframe())))
    return [frame.f_locals["self"] for frame in frames if frame.f_code is _MODULE_CALL][::-1]


def is_batch_norms_counter(tensor: Tensor) -> bool:
    """Whether the innermost running module counts its batches in this tensor, and does not read the count."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "forward":
            module = frame.f_locals.get("self")
            is_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.momentum is not None
            return is_norm and module.num_batches_tracked is tensor  # type: ignore[union-attr]
    return False


def plain_module_call(module: torch.nn.Module) -> Callable[..., object]:
    """Return the module's ordinary call, which is its ``forward`` with all hooks."""
    return type(module)._call_impl.__get__(module)


def families_of(modules: Iterable[torch.nn.Module]) -> Iterator[dict[object, object]]:
    """Return the dicts in which modules hold their children and their parameters, and not copies."""
    return chain.from_iterable(map(attrgetter("_modules", "_parameters"), modules))


def registries(modules: Iterable[torch.nn.Module], kind: str) -> list[dict[Any, Any]]:
    """Return the dicts in which modules hold their "parameters", "buffers", "modules" or one kind of hook, and not
    copies.
    """
    return list(map(attrgetter(f"_{kind}"), modules))


def is_module_plumbing(name: object) -> bool:
    """Whether every module has this private attribute, or a compiled one has it."""
    return name in _MODULE_PLUMBING
