"""The raw events of PyTorch's profiler."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def profiler_events(**options: Any) -> Iterator[list[Any]]:
    """Profile the block, then fill the list with the raw events. The public summary is far slower to build."""
    events: list[object] = []
    profiler = torch.autograd.profiler.profile(**options)
    with _muted_stderr():
        profiler.__enter__()
    try:
        yield events
    finally:
        with _muted_stderr():
            profiler.__exit__(None, None, None)
    assert profiler.kineto_results is not None
    events += sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())


@contextmanager
def _muted_stderr() -> Iterator[None]:
    """The profiler logs each start and stop from C++, and reads its log level only while torch is imported."""
    with ExitStack() as stack:
        saved = os.dup(2)
        stack.callback(os.close, saved)
        stack.callback(os.dup2, saved, 2)
        os.dup2(stack.enter_context(open(os.devnull, "w")).fileno(), 2)
        yield
