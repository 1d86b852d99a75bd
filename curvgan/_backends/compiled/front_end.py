"""Turns a Python loss into a graph, through Dynamo, whose guards notice whatever Python state the graph rests on."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from curvgan._backends.compiled.passes import UntraceableError, device_of
from curvgan._backends.compiled.plans import Graph
from curvgan._backends.compiled.sessions import Session, session_of
from curvgan._errors import warn
from curvgan._evaluation.state import Snapshot
from curvgan._torch_internals import (
    dynamo_failures,
    dynamo_settings,
    is_opaque_call,
    known_graphs_only,
    python_random_inputs,
)

MAX_GRAPHS = 16
MAX_MISSES = 8

_NO_GRAPH = object()


def _call(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return _NO_GRAPH
    return function(*[_own(value) for value in args], **{name: _own(value) for name, value in keywords.items()})


def _own(value: Any) -> Any:
    """Dynamo follows ``requires_grad_()`` on an alias of an argument, and not on the argument itself."""
    return value.detach() if isinstance(value, Tensor) and not value.requires_grad else value


class FrontEnd:
    """Calls functions through their graphs. ``finish`` turns each run of one into the tensors that the caller gets."""

    def __init__(self, generate: bool, finish: Callable[[Session], Sequence[Tensor]]) -> None:
        self._generate, self._finish = generate, finish
        self._entry: Callable[..., Any] | None = None
        self._snapshot: Snapshot | None = None
        self._misses = 0
        self._lock = threading.RLock()
        self.is_given_up = False

    def __call__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        snapshot: Snapshot | None = None,
    ) -> Any:
        """Raises ``UntraceableError`` before the function has had any effect, but for its random draws.

        ``snapshot`` keeps the tensors that it writes.
        """
        if self._entry is None:
            # Dynamo keeps its graphs with the code object, so each front end has a copy of its own.
            entry = FunctionType(_call.__code__.replace(), globals())
            self._settings, self._known = dynamo_settings(MAX_GRAPHS), known_graphs_only(entry)
            self._entry = torch.compile(entry, backend=self._take, fullgraph=True, dynamic=False)
        failures: tuple[type[Exception], ...] = (UntraceableError, *dynamo_failures())
        try:
            with self._lock:
                try:
                    self._snapshot = snapshot
                    if (result := self._known(function, args, keywords)) is _NO_GRAPH:
                        with self._settings():
                            result = self._entry(function, args, keywords)
                finally:
                    self._snapshot = None
        except failures as error:
            self._misses += 1
            if not getattr(error, "is_passing", False) or self._misses >= MAX_MISSES:
                self._give_up(error)
            raise UntraceableError(str(error)) from error
        if result is _NO_GRAPH:
            raise UntraceableError("Dynamo is switched off")
        self._misses = 0
        return result

    def _give_up(self, error: Exception) -> None:
        self.is_given_up = True
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        cause = lines[0].rstrip(".") if lines else type(error).__name__
        if "limit" in f"{type(error).__name__} {cause}".lower():
            cause = (
                f"it has needed {MAX_GRAPHS} graphs, as a changing Python number or shape does. Pass numbers as tensors"
            )
        elif detail := next((line for line in lines if line.startswith("Explanation:")), None):
            cause = f"{cause} ({detail.removeprefix('Explanation:').strip().rstrip('.')})"
        places = [line for line in lines if line.startswith("File ") and __file__ not in line]
        place = f" See {places[-1]}." if places else ""
        warn(f"The loss is not compiled, and runs eagerly with the same results: {cause}.{place}")

    def _take(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Sequence[Tensor]]:
        """The guards keep every later input of its example's type, layout and device."""
        device = device_of(t for t in examples if isinstance(t, Tensor))
        return partial(self._run, Graph(module, device, self._generate, _obstacle_in(module, examples)))

    def _run(self, graph: Graph, *inputs: Any) -> Sequence[Tensor]:
        return self._finish(session_of(graph, inputs, self._snapshot))

    def __getstate__(self) -> dict[str, Any]:
        return {"generate": self._generate, "finish": self._finish}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FrontEnd.__init__(self, **state)


def _obstacle_in(module: fx.GraphModule, examples: Sequence[Any]) -> str | None:
    if python_random_inputs(module):
        return "it draws from Python's random module"
    for node in module.graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        name = getattr(node.target, "__name__", node.target)
        if name == "set_":  # a trace runs on aliases, so the tensor itself would keep its old memory
            return "it assigns to a tensor's .data. Write into the tensor instead, with .data.copy_()"
        if is_opaque_call(node.target):
            return f"it has a custom Function, a hook, a checkpoint or a read of a tensor's value ({name})"
    dense = all(type(t) in (Tensor, torch.nn.Parameter) and t.layout == torch.strided for t in examples)
    return None if dense else "it takes a sparse tensor or a tensor subclass"
