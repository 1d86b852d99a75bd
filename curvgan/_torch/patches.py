"""Every function of PyTorch's that curvgan replaces, since no hook or mode would tell it of the call.

| Patch | Replaces | So that |
|---|---|---|
| ``for_the_rules`` | ``Function.apply``, ``parallel_apply`` | Functions are tested, and replicas get the rules |
| ``for_captures`` | the entries of ``torch.func``, TorchScript and ``torch.nn.functional`` | a capture hears of them |
| ``for_distribution`` | the work around the module of ``DistributedDataParallel`` | it gets real tensors |
| ``EachBackward`` | the entry of the autograd engine | a profile sees each backward pass |
| ``Uncompiled`` | the stance of ``torch.compile`` | what it has compiled runs eagerly |

A patch is in place while any thread holds it, and in all other threads it does what the original does.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd import Function

from curvgan._core.types import Args, Kwargs
from curvgan._torch.intercept import Listener, has_handlers, listeners
from curvgan._torch.private.compilers import compiler_stance, set_compiler_stance, stance_named
from curvgan._torch.private.custom_functions import custom_function_entry, is_apply_native
from curvgan._torch.private.modes import (
    DISTRIBUTED_ENTRIES,
    ENGINE_ENTRY,
    FUNCTIONAL_ENTRY,
    REPLICAS_ENTRY,
    Entry,
    straight_to,
    transform_entries,
)
from curvgan._torch.private.scripts import SCRIPT_ENTRIES, Script
from curvgan._torch.private.threads import is_script_fusing, set_script_fusion
from curvgan._torch.switches.holds import Hold, SharedSetting, replaced_entries

Original = Callable[..., Any]
# This gets a function that runs the pass, the pass's outputs, their gradients, and whether it creates a graph.
BackwardHandler = Callable[[Callable[[], Any], Any, Any, bool], Any]


def _wrapping(entries: Sequence[Entry], wrapper: Callable[..., object]) -> dict[Entry, object]:
    """Return replacements that call ``wrapper`` with the original and its arguments."""

    def replacement(original: Original) -> Original:
        # Unlike a partial, a function binds as a method does.
        return lambda *args, **kwargs: wrapper(original, *args, **kwargs)

    return {entry: replacement(getattr(*entry)) for entry in entries}


def for_the_rules(apply: Callable[..., object], attribute: Callable[[type[Function], str], object]) -> SharedSetting:
    """``apply`` gets each call of a custom Function.

    Where ``apply`` is written in C++, ``attribute`` gets each look-up on a Function's class.
    """
    replacements = {custom_function_entry(): classmethod(apply), **_wrapping([REPLICAS_ENTRY], _replicas)}
    if is_apply_native():
        replacements[type(Function), "__getattribute__"] = attribute
    return replaced_entries(replacements)


def _replicas(
    original: Original,
    replicas: Sequence[nn.Module],
    inputs: Sequence[Args],
    keywords: Sequence[Kwargs],
    devices: Sequence[int | torch.device],
) -> object:
    """Run the replicas of ``DataParallel`` in this thread, since its own threads would have no rules.

    Kernel launches do not block, so one thread keeps all devices busy.
    """
    if not (has_handlers() or listeners()):
        return original(replicas, inputs, keywords, devices)
    results = []
    for device, replica, args, kwargs in zip(devices, replicas, inputs, keywords, strict=False):
        with torch.accelerator.device_index(device if isinstance(device, int) else None):
            results.append(replica(*args, **kwargs))
    return results


@cache
def for_captures() -> SharedSetting:
    shortened = straight_to(Listener, getattr(*FUNCTIONAL_ENTRY))
    announced = _wrapping(transform_entries(), _transform) | _wrapping(SCRIPT_ENTRIES, _script)
    return replaced_entries({**announced, FUNCTIONAL_ENTRY: shortened})


def _transform(original: Original, *args: object) -> object:
    for listener in listeners():
        listener.before_transform()
    return original(*args)


def _script(original: Original, script: Script, /, *args: object, **kwargs: object) -> object:
    natively = partial(original, script, *args, **kwargs)
    return found[0].script(script, args, kwargs, natively) if (found := listeners()) else natively()


@cache
def for_distribution() -> SharedSetting:
    return replaced_entries(_wrapping(DISTRIBUTED_ENTRIES, _between_graphs))


def _between_graphs(original: Original, /, *args: object, **kwargs: object) -> object:
    work = partial(original, *args, **kwargs)
    return found[0].between_graphs(work) if (found := listeners()) else work()


class EachBackward(Hold):
    """Passes this thread's calls of ``backward`` and ``grad`` to a handler.

    A function mode would see them too, but nothing is compiled under one.
    """

    def __init__(self, handler: BackwardHandler) -> None:
        super().__init__(_BACKWARD_PASSES)
        self.handler = handler


def _backward(
    original: Original,
    outputs: Sequence[Tensor],
    seeds: Sequence[Tensor],
    retain_graph: bool,
    create_graph: bool,
    *args: object,
    **kwargs: object,
) -> object:
    work = partial(original, outputs, seeds, retain_graph, create_graph, *args, **kwargs)
    for hold in _BACKWARD_PASSES.holds_of_this_thread():
        work = partial(cast(EachBackward, hold).handler, work, outputs, seeds, create_graph)
    return work()


_BACKWARD_PASSES = replaced_entries(_wrapping([ENGINE_ENTRY], _backward))


class Uncompiled(Hold):
    """Turns ``torch.compile`` and TorchScript's fusion off in this thread, since neither has a second derivative."""

    def __init__(self) -> None:
        # No compiled module exists before Dynamo, a slow import, is loaded.
        self._settings = (_STANCE,) if "torch._dynamo" in sys.modules else ()

    def __enter__(self) -> None:
        self._was_fusing = is_script_fusing()
        self._was_eager = bool(vars(_BY_THREAD)) and bool(_STANCE.holds_of_this_thread())
        super().__enter__()
        set_script_fusion(False)
        if self._settings:
            vars(_BY_THREAD).update(vars(stance_named("force_eager")))

    def __exit__(self, *_: object) -> None:
        if not self._was_eager:
            vars(_BY_THREAD).clear()
        set_script_fusion(self._was_fusing)
        super().__exit__()


class _StanceByThread(threading.local):
    """Dynamo has one stance for the whole process. This one is as it was, except where a thread has set its fields."""

    def __getattr__(self, name: str) -> object:
        # A block of the user's that began during an earlier hold may have put this very object back at its end.
        return getattr(stance_named("default") if _STANCE.before is self else _STANCE.before, name)


_BY_THREAD = _StanceByThread()
_STANCE: SharedSetting = SharedSetting(compiler_stance, set_compiler_stance, _BY_THREAD)
