"""PyTorch's own switches, left as they were found: by several threads at once, and after Ctrl-C."""

import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from curvgan._torch_internals import (
    Entry,
    are_function_modes_off,
    function_modes,
    replace_function_modes,
    suspend_saved_tensor_hooks,
    thread_settings,
    with_function_modes,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_UNSET, _INHERITED = object(), object()
_lock = threading.RLock()
_holders: dict[object, tuple["SharedSetting", int]] = {}  # with the thread of each


class SharedSetting:
    """A switch of the whole process. The first holder sets it, and the last one, in whatever thread, puts it back."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> None:
        self._read, self._write, self._value, self._before = read, write, value, _UNSET
        _all.append(self)

    @contextmanager
    def held(self) -> Iterator[None]:
        token = object()
        try:
            _holders[token] = self, threading.get_ident()
            self.settle()
            yield
        finally:
            _holders.pop(token, None)
            self.settle()

    def settle(self) -> None:
        with _lock:
            if any(setting is self for setting, _ in _holders.copy().values()):
                self._before = self._read() if self._before is _UNSET else self._before
                self._write(self._value)
            elif self._before is not _UNSET:
                self._write(self._before)
                self._before = _UNSET


_all: list[SharedSetting] = []


def replaced_entries(entries: Sequence[Entry], replacements: Sequence[object]) -> SharedSetting:
    """While it is held, these functions of PyTorch's are replaced."""

    def read() -> list[Any]:
        return [vars(owner).get(name, _INHERITED) for owner, name in entries]

    def write(values: Sequence[Any]) -> None:
        for (owner, name), value in zip(entries, values, strict=True):
            if value is not _INHERITED:
                setattr(owner, name, value)
            elif name in vars(owner):  # Ctrl-C may have cut an earlier write short
                delattr(owner, name)

    return SharedSetting(read, write, replacements)


def interruptible(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Ctrl-C can land between a context's entry and its block, or in its exit. This then does what that left undone."""

    @wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        restore, held, earlier = thread_settings(), set(_holders.copy()), sys.exception()
        try:
            return function(*args, **kwargs)
        except BaseException as last:
            # A context that was cut short may raise an error of its own on exit, which then hides the interrupt.
            errors = list(_chain(last, earlier))
            if (interrupt := next((e for e in errors if isinstance(e, KeyboardInterrupt)), None)) is None:
                errors.clear()  # or this frame and the error would keep each other, and the graphs, alive
                raise
            # The frames keep half-entered contexts alive, which would otherwise exit at some later time.
            for error in errors:
                traceback.clear_frames(error.__traceback__)
            gc.collect()
            restore()
            for token, (_, thread) in _holders.copy().items():
                if token not in held and thread == threading.get_ident():
                    del _holders[token]
            for setting in _all:
                setting.settle()
            raise interrupt from None

    return guarded


def _chain(error: BaseException | None, until: BaseException | None) -> Iterator[BaseException]:
    while error is not None and error is not until:
        yield error
        error = error.__context__


def _precision_flags() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]


def _read_precision() -> tuple[Any, list[str]]:
    """PyTorch has an older and a newer set of flags, and reading the older raises once the two disagree."""
    older = None
    with suppress(RuntimeError):
        older = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    return older, [flag.fp32_precision for flag in _precision_flags()]


def _write_precision(state: tuple[Any, list[str]] | None) -> None:
    """``None`` is full precision. The older flags are kept in agreement where they are, and else left alone."""
    older, newer = state or (_read_precision()[0] and (False, "highest"), ["ieee"] * len(_precision_flags()))
    if older is not None:
        torch.backends.cudnn.allow_tf32 = older[0]
        torch.set_float32_matmul_precision(older[1])
    for flag, value in zip(_precision_flags(), newer, strict=True):
        flag.fp32_precision = "none"  # so that a value which was inherited goes on being so
        if flag.fp32_precision != value:
            flag.fp32_precision = value


# TF32 alone moves a product by several per cent, and turns a small difference into noise.
FULL_PRECISION = SharedSetting(_read_precision, _write_precision, None)


def kernel_choices() -> tuple[Any, ...]:
    """The switches that compiled code and captured graphs take as constant."""
    cudnn, precisions = torch.backends.cudnn, (flag.fp32_precision for flag in _precision_flags())
    return (
        *precisions,
        torch.are_deterministic_algorithms_enabled(),
        cudnn.deterministic,
        cudnn.benchmark,
        cudnn.enabled,
    )


class PlainState:
    """A block without gradients or autocast. PyTorch's own two contexts take several times as long."""

    def __init__(self, device: torch.device) -> None:
        self._kind = device.type

    def __enter__(self) -> None:
        self._before = torch.is_grad_enabled(), torch.is_autocast_enabled(self._kind)
        self._set(False, False)

    def __exit__(self, *_: object) -> None:
        self._set(*self._before)

    def _set(self, grad: bool, casts: bool) -> None:
        if grad != torch.is_grad_enabled():
            torch.set_grad_enabled(grad)
        torch.set_autocast_enabled(self._kind, casts)


class OutsideModes:
    """A block that the caller's function modes, saved-tensor hooks and inference mode do not reach."""

    def __enter__(self) -> None:
        self._modes, self._resume = function_modes(), suspend_saved_tensor_hooks()
        replace_function_modes(())
        self._stack = None
        if torch.is_inference_mode_enabled() or are_function_modes_off():
            self._stack = ExitStack()
            self._stack.enter_context(torch.inference_mode(False))
            self._stack.enter_context(with_function_modes())

    def __exit__(self, *_: object) -> None:
        if self._stack is not None:
            self._stack.close()
        replace_function_modes(self._modes)
        self._resume()
