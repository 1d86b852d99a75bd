"""Ends the pending graph where tensors are about to enter C++ without a function mode's notice.

Custom Functions and ``torch.func`` wrap their arguments before any call that a mode sees. ``DistributedDataParallel``
broadcasts buffers, and reads its output's graph. TorchScript runs all its code there. PyTorch offers no hook for these.
So while a capture runs, in any thread, those few entries first tell the capture of their own thread.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Protocol

from curvgan._core.ranks import has_process_group
from curvgan._core.types import Args, Kwargs, Result
from curvgan._rules.functions.applying import WatchingFunctions
from curvgan._torch.private.modes import FUNCTIONAL_ENTRY, function_modes, straight_to, unannounced_entries
from curvgan._torch.private.scripts import SCRIPT_ENTRIES, Script
from curvgan._torch.switches.holds import SharedSetting, replaced_entries


class Listener(Protocol):
    def before_transform(self) -> None: ...

    def between_graphs(self, work: Callable[[], Result]) -> Result: ...

    def script(self, script: Script, args: Args, kwargs: Kwargs, natively: Callable[[], object]) -> object: ...


def _is_listener(mode: object) -> bool:
    return hasattr(type(mode), "before_transform")


def _listener() -> Listener | None:
    return next(filter(_is_listener, function_modes()), None)


def _announced(entry: Callable[..., object]) -> Callable[..., object]:
    def enter(*args: object) -> object:
        if (listener := _listener()) is not None:
            listener.before_transform()
        return entry(*args)

    return enter


def _between_graphs(entry: Callable[..., object]) -> Callable[..., object]:
    def enter(*args: object, **kwargs: object) -> object:
        listener = _listener()
        work = partial(entry, *args, **kwargs)
        return work() if listener is None else listener.between_graphs(work)

    return enter


def _scripted(entry: Callable[..., object]) -> Callable[..., object]:
    def enter(script: Script, /, *args: object, **kwargs: object) -> object:
        listener = _listener()
        natively = partial(entry, script, *args, **kwargs)
        return natively() if listener is None else listener.script(script, args, kwargs, natively)

    return enter


@cache
def _settings() -> tuple[SharedSetting, SharedSetting]:
    transforming, distributing = unannounced_entries()
    announced = [_announced(getattr(*entry)) for entry in transforming]
    separated = [_between_graphs(getattr(*entry)) for entry in distributing]
    shortened = straight_to(_is_listener, getattr(*FUNCTIONAL_ENTRY))
    scripted = [_scripted(getattr(*entry)) for entry in SCRIPT_ENTRIES]
    always = replaced_entries([*transforming, *SCRIPT_ENTRIES, FUNCTIONAL_ENTRY], [*announced, *scripted, shortened])
    return always, replaced_entries(distributing, separated)


def announcing_entries() -> WatchingFunctions:
    always, distributed = _settings()
    return WatchingFunctions(always, distributed) if has_process_group() else WatchingFunctions(always)
