"""The one way to watch or redirect PyTorch: at each function, at each ATen operator, or at each module."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from torch import nn
from torch.autograd import Function
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from curvgan._core.types import Args, Kwargs, Result, TorchFunction
from curvgan._torch.private.custom_functions import apply_custom_function
from curvgan._torch.private.modes import (
    dispatch_mode,
    dispatch_modes,
    function_modes,
    has_operator_modes,
    without_dispatch_modes,
    without_function_modes,
)
from curvgan._torch.private.operators import AtenOperator
from curvgan._torch.private.scripts import Script

# A handler takes ``(func, args, kwargs)``, makes the call itself, and returns its result.
Handler = Callable[[Any, Args, Kwargs], Any]

_EXTRA_HOOK_CALL = r"Using `torch.compile\(module\)` when there are global hooks"


def plainly(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
    return func(*args, **kwargs)


class OnEachCall(TorchFunctionMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(
        self, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self.handler(func, args, kwargs or {})


class Welcoming(OnEachCall):
    """A mode under which compiled functions stay compiled. Its handler then gets only the calls that they make eagerly.

    Their captures serve the ``caller``, if there is one.
    """

    def __init__(self, handler: Handler, caller: object = None) -> None:
        super().__init__(handler)
        self.caller = caller


class Listener(TorchFunctionMode):
    """A function mode that also hears of what PyTorch shows to no mode. ``patches`` reports those events.

    Each method here does what PyTorch would do without a listener.

    Attributes:
        defers_calls: Whether this is the compiler's capture.
    """

    defers_calls = False

    def custom_function(self, function: type[Function], args: Args, kwargs: Kwargs) -> object:
        return apply_custom_function(function, *args, **kwargs)

    def before_bound_function(self, function: type[Function]) -> None:
        """Hear of a call through an ``apply`` that was bound earlier, before PyTorch reads the arguments' histories."""

    def bound_function(
        self, node: Node, function: type[Function], verdict: Any, forward: Callable[[], Result]
    ) -> Result:
        """Run the forward pass of such a call."""
        return forward()

    def before_transform(self) -> None:
        """Hear that a ``torch.func`` transform is about to wrap its inputs."""

    def between_graphs(self, work: Callable[[], Result]) -> Result:
        """Do work that needs real tensors and their autograd graph."""
        return work()

    def script(self, script: Script, args: Args, kwargs: Kwargs, natively: Callable[[], object]) -> object:
        return natively()


def listeners() -> list[Listener]:
    """Return this thread's listeners, outermost first. One is missing from the list while it handles a call."""
    return list(filter(Listener.__instancecheck__, function_modes()))


def has_handlers() -> bool:
    """Whether this thread's calls of PyTorch pass through one of our handlers."""
    return any(map(OnEachCall.__instancecheck__, function_modes()))


def on_each_operator(handler: Handler, *, is_trace: bool = False) -> AbstractContextManager[object]:
    """``is_trace`` says that the handler records the operators, to run them again on other values."""
    mode = _operator_mode()()
    mode.is_curvgans_trace = is_trace
    mode.handler = handler
    return mode


def is_user_watching_operators() -> bool:
    """Whether a ``TorchDispatchMode`` other than ours is active. Such a mode may read or change every operator."""
    return has_operator_modes() and not all(isinstance(mode, _operator_mode()) for mode in dispatch_modes())


def unseen_by_the_user() -> AbstractContextManager[object]:
    """Return a block for work that a plain run would have done before the user's dispatch mode began."""
    return without_dispatch_modes() if is_user_watching_operators() else nullcontext()


@cache
def _operator_mode() -> type:
    class OnEachOperator(dispatch_mode()):  # type: ignore[misc]
        def __torch_dispatch__(
            self, op: AtenOperator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
        ) -> object:
            with without_function_modes():
                return self.handler(op, args, kwargs or {})

    return OnEachOperator


@contextmanager
def on_each_module(enter: Callable[[nn.Module, Any], None], leave: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Call ``enter`` with each module that this thread calls, and with its positional arguments."""
    # The filter is added only once, since any change to the filters makes Python repeat warnings that it has shown.
    if not any(message and message.pattern == _EXTRA_HOOK_CALL for _, message, *_ in warnings.filters):
        warnings.filterwarnings("ignore", _EXTRA_HOOK_CALL)
    before = _InThisThread(enter)
    after = _InThisThread(lambda *_: leave())
    with register_module_forward_pre_hook(before), register_module_forward_hook(after, always_call=True):
        yield


class _InThisThread:
    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook = hook
        self.thread = threading.get_ident()

    def __call__(self, *call: object) -> None:
        if threading.get_ident() == self.thread:
            self._hook(*call)
