"""Divides a compiled step's time between curvgan and the user's code.

The functions at which one side calls the other are wrapped for the duration of a profile, so that no step outside a
profile pays for it.
"""

import threading
from collections.abc import Callable

from curvgan._backends.evaluation.closure import Evaluation
from curvgan._compiler.calling import Compilation
from curvgan._core.types import Args, Kwargs, Result
from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan._rules.routing import Routing
from curvgan._torch.private.modes import Entry
from curvgan._torch.switches.holds import Hold, replaced_entries
from curvgan.measure import Clock
from curvgan.optim._base import DirectionOptimizer
from curvgan.optim._step import Step


class Sides:
    """Counts the milliseconds in which this thread runs curvgan's code, which includes all compiled code."""

    def __init__(self) -> None:
        self.ms = 0.0
        self._clock = Clock()
        self._thread = threading.get_ident()
        self._is_ours = False
        self._since = 0.0

    def counting(self) -> Hold:
        # These are imported here, since they register operators and take a second to load.
        from curvgan._compiler.autograd.backward import Backward
        from curvgan._compiler.capture.mode import Capture
        from curvgan._compiler.invocation import Invocation

        into_ours = [
            *((Compilation, "run"), (Capture, "__torch_function__"), (Capture, "end_graph")),
            *((Backward, "receive"), (Backward, "hand_out"), (Backward, "_end_sweep")),
            *((Step, "__init__"), (DirectionOptimizer, "_take"), (Game, "linearize"), (Linearization, "_checked")),
        ]
        # The last two make the operators and the backward passes that run eagerly.
        into_theirs = [(Evaluation, "call"), (Routing, "__call__"), (Evaluation, "gradients")]
        wrappers: dict[Entry, object] = {
            entry: self._on_side(getattr(*entry), entry in into_ours) for entry in (*into_ours, *into_theirs)
        }
        call = Invocation.call

        def calling_theirs(host: Invocation, function: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result:
            return call(host, self._on_side(function, False), args, kwargs)

        return replaced_entries(wrappers | {(Invocation, "call"): calling_theirs}).held()

    def _on_side(self, function: Callable[..., Result], is_ours: bool) -> Callable[..., Result]:
        def counted(*args: object, **kwargs: object) -> Result:
            if threading.get_ident() != self._thread:
                return function(*args, **kwargs)
            before = self._change_to(is_ours)
            try:
                return function(*args, **kwargs)
            finally:
                self._change_to(before)

        return counted

    def _change_to(self, is_ours: bool) -> bool:
        """Book the time since the last change, and return the side that was running."""
        now = self._clock.elapsed_ms()
        was_ours = self._is_ours
        if was_ours:
            self.ms += now - self._since
        self._is_ours = is_ours
        self._since = now
        return was_ours
