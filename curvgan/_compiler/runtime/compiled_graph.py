"""All that is kept about one graph from call to call: its contract, its requests and its verified plans."""

import logging
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._compiler.eager.contract import Contract
from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.custom_functions import CustomFunction
from curvgan._compiler.ir.graph import Graph, Request
from curvgan._compiler.ir.obstacles import Place, Reason
from curvgan._compiler.passes.trace import Job
from curvgan._compiler.runtime.cache import plan_for
from curvgan._compiler.runtime.cures import cures_in
from curvgan._compiler.runtime.lessons import note_lesson
from curvgan._compiler.runtime.plan import Plan, Target
from curvgan._compiler.runtime.pullbacks import Pullbacks
from curvgan._compiler.runtime.report import Ledger
from curvgan._compiler.runtime.verification import EagerReference, NotedRequest, VectorKind
from curvgan._core.errors import DisagreementWarning, warn
from curvgan._torch.memory import give_back_free_memory
from curvgan._torch.private.compilers import kernel_choices

MOST_REQUESTS = 48
_MOST_PLANS = 8
_MOST_POSTPONEMENTS = 3

_log = logging.getLogger("curvgan")


class Options(NamedTuple):
    """The settings of one compiler.

    Attributes:
        generate: Whether plans are machine code, or traces that run operator by operator.
        on_demand: For points that may take any products. Each product is compiled when it is first asked for, together
            with those that its point has taken. Otherwise a plan holds every request that has ever been made.
    """

    generate: bool = True
    strict: bool = False
    on_demand: bool = False
    product_dtype: torch.dtype | None = None


@dataclass(eq=False)
class _Kept:
    """A plan, and the settings that it was made for. It can only be verified once its assumptions have held."""

    plan: Plan
    settings: Hashable
    is_verified: bool = False


class CompiledGraph:
    """One graph, with the derivatives that have been asked of it and the plans that answer them.

    Attributes:
        place: The user's line at which the graph ended.
        failure: Why it will never have a plan, once that is known.
        repeats: Whether one call's requests have come twice, or out of their first order.
        is_vetted: Whether its caller has run it under all its checks, and found nothing to refuse.
        last_asked: The keys of the requests of the last execution that made any.
        first_backward: The ``Backward`` of its first execution, until a backward pass has taken a last derivative.
        named_leaves: The inputs that are leaves, and that a call of ``autograd.grad`` has named.
        blank_vector: A dummy for a request that needs no vector, but has to be a phase of its own.
    """

    def __init__(self, graph: Graph, contract: Contract, options: Options, ledger: Ledger, place: Place) -> None:
        self.graph = graph
        self.contract = contract
        self.options = options
        self.ledger = ledger
        self.place = place
        self.device = graph.device
        self.functions = {call.function for call in graph.calls if type(call.function) is CustomFunction}
        self.requests: dict[Hashable, NotedRequest] = {}
        self.failure: Reason | None = None
        self.repeats = options.on_demand
        self.is_vetted = False
        self.pullbacks = Pullbacks(first_free=max(graph.forms) + 1)
        self.blank_vector = torch.zeros(1, device=self.device)
        self.named_leaves: set[int] = set()
        self.last_asked: Collection[Hashable] = ()
        # A compiler that works on demand serves the whole process, so there each architecture gets its own allowance of
        # compilations.
        weights = [form for form in contract.inputs.values() if form.requires_grad]
        self._account = hash((*(call.function for call in graph.calls), *weights)) if options.on_demand else None
        self.first_backward: weakref.ref[object] | None = None
        self._kept: list[_Kept] = []  # The plan that was used last comes first.
        self._visits = 0
        self._last_visit = -1
        self._postponements = 0
        self._is_cautious = False
        self._can_be_cautious = True

    @property
    def has_a_plan(self) -> bool:
        return bool(self._kept)

    def visit(self) -> bool:
        """Count a use, and tell whether it is time for a plan.

        The first use only shows which derivatives are wanted.
        """
        self._visits += self._last_visit != self.ledger.calls
        self._last_visit = self.ledger.calls
        if self.failure is not None:
            self.ledger.note(self.failure, self.place)
            return False
        if not self._kept:
            note_lesson()
        if self._visits > 1 and not self.is_worth_compiling():
            self.ledger.note(obstacles.RARE_SHAPES, self.place)
            return False
        if self._visits == 2 and self.first_backward is not None and self.first_backward() is not None:
            return False  # No derivative is known yet, as when a step calls its critic twice before the backward pass.
        return bool(self._kept) or (self._visits > 1 and (bool(self.last_asked) or not self.options.on_demand))

    def is_worth_compiling(self) -> bool:
        if self.failure is not None or self._kept:
            return self.failure is None
        return self._visits >= self.ledger.rations.visits_to_compile(self._account, self.ledger.calls)

    def note(self, request: Request, vectors: Sequence[Tensor]) -> bool:
        """Note a request, and tell whether later plans may hold it."""
        if request.key not in self.requests:
            if len(self.requests) >= MOST_REQUESTS:
                self.ledger.note(obstacles.MANY_DERIVATIVES, self.place)
                return False
            note_lesson()
            self.requests[request.key] = NotedRequest(request, [VectorKind.of(vector) for vector in vectors])
        return True

    def plan(self, inputs: Mapping[int, Tensor], keys: Collection[Hashable]) -> Plan | None:
        """Return a verified plan that answers these requests, or ``None`` if this call has to run eagerly."""
        # Code for several threads would wait for ever in a forked process, which has only one.
        settings = kernel_choices(), torch.get_num_threads(), self.repeats, self._is_cautious
        for kept in self._kept:
            if kept.settings == settings and all(map(kept.plan.signature.answers.__contains__, keys)):
                if kept is not self._kept[0]:
                    self._kept = [kept, *(other for other in self._kept if other is not kept)]
                return kept.plan if kept.is_verified else self._verified(kept, inputs, keys, None)
        return self._new_plan(inputs, keys, settings)

    def become_cautious(self) -> bool:
        """Switch to plans that assume nothing, after a plan's assumptions have failed.

        Tell whether that is possible.
        """
        if not self._can_be_cautious:
            self.ledger.note(obstacles.SINGULAR_POINT, self.place)
        self._is_cautious = self._can_be_cautious
        return self._is_cautious

    def _new_plan(
        self, inputs: Mapping[int, Tensor], keys: Collection[Hashable], settings: Hashable, *, generate: bool = True
    ) -> Plan | None:
        give_back_free_memory()
        trial = self._trial(inputs, keys)
        if not trial.is_telling and self._postponements < _MOST_POSTPONEMENTS:
            self._postponements += 1
            return None
        job = Job(self.graph, self.contract, inputs, trial.examples, self._is_cautious, self.options.product_dtype)
        try:
            plan = plan_for(job, Target(generate and self.options.generate, self.repeats))
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception:
            _log.info("curvgan: tracing failed.", exc_info=True)
            plan = None
        if plan is None and self._is_cautious:
            self._is_cautious = False
            self._can_be_cautious = False
            self.ledger.note(obstacles.SINGULAR_POINT, self.place)
            return None
        if plan is None:
            return self._give_up(obstacles.NOT_TRACEABLE)
        if not self._kept:
            self.ledger.rations.spend(self._account, self.ledger.calls)
        answers = plan.signature.answers.keys()
        others = [k for k in self._kept if k.settings != settings or not k.plan.signature.answers.keys() <= answers]
        self._kept = [_Kept(plan, settings), *others][:_MOST_PLANS]
        self.ledger.note_cures(cures_in(self.graph, trial))
        return self._verified(self._kept[0], inputs, keys, trial)

    def _verified(
        self, kept: _Kept, inputs: Mapping[int, Tensor], keys: Collection[Hashable], trial: EagerReference | None
    ) -> Plan | None:
        give_back_free_memory()
        try:
            call = kept.plan.start([inputs[number].detach() for number in self.contract.inputs])
            agrees = None
            if call.holds:
                trial = trial or self._trial(inputs, kept.plan.signature.answers)
                agrees = trial.agrees_with(call, self.options.product_dtype)
            kept.is_verified = bool(agrees)
            holds = agrees is not None
            del call
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception:
            _log.info("curvgan: a plan failed at its first use.", exc_info=True)
            holds = True
        if not holds:
            return self.plan(inputs, keys) if self.become_cautious() else None
        if kept.is_verified:
            return kept.plan
        self._kept.remove(kept)
        warn(
            f"Compiled code gave other results than the calls that it stands for ({self.place.file}, line "
            f"{self.place.line}), and was dropped. The results are right, and slower. Please report this as a bug.",
            DisagreementWarning,
        )
        if kept.plan.code.is_generated:
            return self._new_plan(inputs, keys, kept.settings, generate=False)
        return self._give_up(obstacles.DISAGREED)

    def _trial(self, inputs: Mapping[int, Tensor], keys: Collection[Hashable]) -> EagerReference:
        return EagerReference(
            self.graph, self.contract, inputs, [own for key, own in self.requests.items() if key in keys]
        )

    def _give_up(self, reason: Reason) -> Plan | None:
        self.failure = reason
        self._kept = []
        self.ledger.note(reason, self.place)
        return None
