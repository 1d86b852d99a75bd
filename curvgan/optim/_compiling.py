"""What ``optimizer.compile()`` puts in the place of the game's backend."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING

from curvgan import _rules
from curvgan._backends import FIRST_ORDER, REPLAYING
from curvgan._backends.compiled.backend import evaluate
from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.protocol import Backend, Derivatives, Fusing
from curvgan._rules.routing import Rules

if TYPE_CHECKING:
    from curvgan._compiler.invocation import Compiler


class CompiledSteps:
    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self._was_one_graph = False
        self._needs_own_backend = False

    def __reduce__(self) -> tuple[type[CompiledSteps], tuple[Compiler]]:
        return type(self), (self.compiler,)

    def backend(self, own: Backend, turn: Hashable) -> Backend:
        """Return the compiled backend that replaces the game's ``own``."""
        return Backend(own.name, _rules.FAST, partial(self._run, own, turn))

    def _run(self, own: Backend, turn: Hashable, evaluation: Evaluation, rules: Rules) -> Derivatives | Fusing:
        if not (self._needs_own_backend and own.name in REPLAYING):
            twice = own is not FIRST_ORDER
            hooked = not self._was_one_graph
            found = evaluate(self.compiler, evaluation, rules, hooked=hooked, purpose=turn, twice=twice)
            self._was_one_graph = isinstance(found, Fusing)
            if self._was_one_graph or own.name not in REPLAYING:
                return found
            # The user may have chosen a replaying backend for the very part that could not be compiled.
            self._needs_own_backend = True
            evaluation.snapshot.restore()
        return own.run(evaluation, own.rules)
