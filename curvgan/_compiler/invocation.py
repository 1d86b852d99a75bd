"""One call of the user's function under a capture. It runs each graph when the capture ends it."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan import _rules
from curvgan._compiler.autograd.backward import Backward
from curvgan._compiler.autograd.outputs import deliver
from curvgan._compiler.capture.mode import Capture
from curvgan._compiler.capture.naming import UNNAMED, name_of_class_in
from curvgan._compiler.capture.pending import Pending
from curvgan._compiler.capture.placeholders import Placeholder, become, link_of
from curvgan._compiler.capture.subclasses import override_in
from curvgan._compiler.capture.tree import Tree
from curvgan._compiler.eager.contract import contract_of
from curvgan._compiler.eager.replay import Replay
from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.caller import THE_USER, Caller
from curvgan._compiler.ir.graph import Call, Graph
from curvgan._compiler.ir.obstacles import Reason, users_place
from curvgan._compiler.ir.timing import is_switched_off
from curvgan._compiler.runtime.compiled_graph import CompiledGraph, Options
from curvgan._compiler.runtime.execution import Execution
from curvgan._compiler.runtime.launches import launches_saved
from curvgan._compiler.runtime.report import Ledger
from curvgan._core.errors import CurvganError
from curvgan._core.ranks import has_process_group
from curvgan._core.types import Args, Kwargs, Result
from curvgan._rules.cures.saturation import has_saturated
from curvgan._rules.functions.applying import WatchingFunctions
from curvgan._rules.penalties import Penalties
from curvgan._torch import cuda_graphs
from curvgan._torch.intercept import Handler, is_user_watching_operators
from curvgan._torch.patches import for_captures, for_distribution
from curvgan._torch.private.hooks import hooks_of
from curvgan._torch.private.modes import function_modes, in_trace, is_device_context
from curvgan._torch.private.tensors import requires_grad
from curvgan._torch.private.transforms import in_transform
from curvgan._torch.switches.blocks import OutsideModes

_RAW_MEMORY = (
    "An extension read the raw memory of a tensor that the compiled function had not computed yet. Call the extension "
    "inside a torch.autograd.Function, or call .data_ptr() on the tensor first, which computes it."
)
_CONSTRUCTED = (
    "The constructor of a subclass of Tensor got a tensor that the compiled function had not computed yet. Write "
    "tensor.as_subclass(TheClass) instead, which compiles."
)
# A graph between obstacles needs a convolution or a matrix product. Each but the first such graph of a call also needs
# this many calls, or this large a result of one of those.
_FEWEST_CALLS = 6
_LARGE_RESULT = 1 << 12
# On a GPU it must save this many launches, since each graph also takes time on the host and a pool of memory.
_FEWEST_SAVED = 8
_IS_LEAF = attrgetter("is_leaf")

_log = logging.getLogger("curvgan")


class Compiler:
    """All that one compiled function or optimizer keeps. It holds no tensor of the user's, and a copy starts afresh."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.ledger = Ledger(strict=options.strict)
        self.tree = Tree(is_rationed=not options.on_demand)

    def __reduce__(self) -> tuple[type["Compiler"], tuple[Options]]:
        return type(self), (self.options,)

    def invocation(self, eager: Handler, caller: Caller = THE_USER, *, is_guest: bool = False) -> "Invocation":
        return Invocation(self, eager, caller, is_guest)

    def can_capture(self) -> bool:
        """Whether a capture can start here. If not, the reason is noted as an obstacle."""
        if is_switched_off():
            return False
        reason = None
        if in_transform():
            reason = obstacles.TRANSFORM
        elif (
            in_trace()
            or is_user_watching_operators()
            or torch.jit.is_tracing()
            or torch.is_anomaly_enabled()
            or not all(map(is_device_context, function_modes()))
        ):
            reason = obstacles.WATCHED
        if reason is not None:
            self.ledger.note(reason, users_place())
        return reason is None


class WholeLoss(NamedTuple):
    """Some losses as one graph, whose derivatives need no autograd around it.

    Attributes:
        losses: Each loss's number in the graph, or ``None`` for a constant.
        read_elsewhere: The ids of the tensors that the loss has also used outside the graph, or ``None`` if those are
            not known. What it made of them enters the graph as constants.
    """

    execution: Execution
    inputs: Mapping[int, Tensor]
    losses: tuple[int | None, ...]
    read_elsewhere: Set[int] | None


class Invocation:
    """Runs the graphs of one call.

    ``eager`` makes the calls that are not deferred. A *guest* is a call under a ``Welcoming`` mode, where that
    same handler also serves the code around it.
    """

    def __init__(self, compiler: Compiler, eager: Handler, caller: Caller, is_guest: bool) -> None:
        self._compiler = compiler
        self.caller = caller
        self._is_guest = is_guest
        self.eager: Handler = eager
        self.has_obstacles = False
        self._has_ended_a_graph = False
        self._has_a_heavy_graph = False
        self._is_divided = False  # This is true once there has been an obstacle other than a backward pass.
        # These are the ledgers of the compiled functions that the pending graph has called.
        self._guests: list[Ledger] = []
        self._name_of: Callable[[type[Tensor]], str] = lambda _: UNNAMED
        self._classes: dict[type[Tensor], Reason] = {}
        self._told: set[Reason] = set()  # These reasons are reported only where this call first meets them.

    def call(self, function: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result:
        """Make the call under a capture. No placeholder outlives it, unless its own calls raise an error."""
        self._name_of = partial(name_of_class_in, function, args, kwargs)
        return self._captured(Capture(self._compiler.tree, self), function, args, kwargs)

    def call_loss(self, closure: Callable[[], Sequence[Tensor]]) -> WholeLoss | None:
        """Do the same for some losses. Return them as one graph, if their derivatives all lie in the last one."""
        capture = Capture(self._compiler.tree, self)
        return self._captured(capture, self._whole_loss, (capture, closure), {})

    def _captured(self, capture: Capture, function: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result:
        try:
            with _patched(), capture:
                result = function(*args, **kwargs)
        except BaseException as error:
            capture.end_graph(directly=True)  # If this raises, a plain run would have raised the same error first.
            if isinstance(error, RuntimeError) and "Cannot access data pointer" in str(error):
                raise CurvganError(_RAW_MEMORY) from None
            if isinstance(error, RuntimeError) and "Creating a new Tensor subclass" in str(error):
                raise CurvganError(_CONSTRUCTED) from None
            raise
        capture.end_graph()
        capture.close()
        return result

    def note(self, reason: Reason) -> None:
        """Note an obstacle. A backward pass is not reported, since it ends a graph but is compiled with it."""
        if reason not in (obstacles.BACKWARD, obstacles.RARE_SHAPES) and obstacles.is_in_an_optimizer():
            reason = obstacles.OPTIMIZER_STEP
        self.has_obstacles = True
        self._is_divided |= reason != obstacles.BACKWARD
        if reason != obstacles.BACKWARD and reason not in self._told:
            self._compiler.ledger.note(reason, users_place())
            if reason in self._classes.values():
                self._told.add(reason)
        self.caller.on_obstacle()

    def reason_for_class(self, tensor: Tensor) -> Reason:
        """Return the one reason that serves all of this call's work on tensors of this class."""
        if (kind := type(tensor)) not in self._classes:
            names = {"tensor": self._name_of(kind), "override": str(override_in(kind))}
            self._classes[kind] = obstacles.FOREIGN_CLASS.about(kind.__name__, **names)
        return self._classes[kind]

    def give_up(self) -> None:
        """Leave the speed rules out, since they would time kernels for shapes that will not come back."""
        if isinstance(self.eager, Penalties) and not self._is_guest:
            self.eager.inner = _rules.cures_alone()

    def take_guest(self, ledger: Ledger) -> None:
        """Count a call of another compiled function. Its calls that fall into one graph count as one."""
        if ledger is not self._compiler.ledger and ledger not in self._guests:
            ledger.count_call()
            self._guests.append(ledger)

    def finish(self, pending: Pending, blanks: Mapping[int, Tensor], *, directly: bool) -> None:
        self._has_ended_a_graph = True
        directly = directly or self.caller.needs_every_node
        directly = directly or not self._is_worth_a_plan(pending, blanks)
        execution = self._run(pending, blanks, lambda: None if directly else self._unsaturated(pending, blanks))
        if execution is not None:
            has_history = bool(execution.compiled.contract.histories)
            backward = _backward(execution, pending) if has_history else None
            deliver(execution, pending.inputs, blanks, backward)
            if backward is not None and not execution.compiled.requests and not execution.is_planned:
                execution.compiled.first_backward = execution.compiled.first_backward or weakref.ref(backward)
            if pending.is_checkpointed:
                execution.forget()

    def _is_worth_a_plan(self, pending: Pending, blanks: Mapping[int, Tensor]) -> bool:
        """Whether a graph has enough work to repay the fixed cost of compiled code."""
        if (device := pending.device) is not None and cuda_graphs.has_graphs(device):
            return self._compiler.options.strict or self._saves_launches(pending, tuple(blanks))
        return not self.has_obstacles or self._is_heavy_enough(pending.calls)

    def _saves_launches(self, pending: Pending, outputs: tuple[int, ...]) -> bool:
        savings = pending.branch.savings
        if outputs not in savings:
            savings[outputs] = launches_saved(Graph(pending.calls, outputs))
        if self._is_divided:
            return savings[outputs] >= _FEWEST_SAVED
        if savings[outputs] < 0 and not self.has_obstacles:
            self._compiler.ledger.note(obstacles.FEW_LAUNCHES, users_place())
        return savings[outputs] >= 0

    def _is_heavy_enough(self, calls: Sequence[Call]) -> bool:
        sizes = [form.shape.numel() for call in calls if call.is_heavy for form in call.made.values()]
        if sizes and self._is_divided and self._has_a_heavy_graph:
            return max(sizes) >= _LARGE_RESULT or sum(not call.is_view for call in calls) >= _FEWEST_CALLS
        self._has_a_heavy_graph |= bool(sizes)
        return bool(sizes)

    def _whole_loss(self, capture: Capture, closure: Callable[[], Sequence[Tensor]]) -> WholeLoss | None:
        losses = closure()
        with OutsideModes():
            numbers = _numbers_if_whole(capture.pending, losses)
            elsewhere = None if self.has_obstacles or self._has_ended_a_graph else capture.read_eagerly
            return None if numbers is None else capture.end_with(partial(self._finish_whole, numbers, elsewhere))

    def _finish_whole(
        self, losses: tuple[int | None, ...], elsewhere: Set[int] | None, pending: Pending, blanks: Mapping[int, Tensor]
    ) -> WholeLoss | None:
        """Run a graph that holds the losses. If it has no plan, they get autograd's history."""
        execution = None

        def planned() -> Execution | None:
            nonlocal execution
            compiled = self._compiled(pending, blanks, is_whole=True)
            execution = Execution(compiled, pending.inputs, pending.layers)
            pending.rehearsal = None
            is_admitted = self.caller.admits(compiled)
            try:
                return execution if compiled.visit() and is_admitted and execution.run_plan() else None
            finally:
                execution.copy_exposed()

        self._run(pending, blanks, planned)
        if execution is None:
            return None
        if execution.is_planned:
            histories = execution.compiled.contract.histories
            is_kept = not histories.keys().isdisjoint({*blanks, *pending.written}.difference(losses))
            backward = _backward(execution, pending) if is_kept else None
            deliver(execution, pending.inputs, blanks, backward)
            # An output such as weight norm's weight lasts until the next step, and must not keep the plan's memory.
            if backward is not None:
                backward.execution = execution.without_code()
        else:
            execution.seal({})
        return WholeLoss(execution, pending.inputs, losses, elsewhere)

    def _run(
        self, pending: Pending, blanks: Mapping[int, Tensor], execute: Callable[[], Execution | None]
    ) -> Execution | None:
        """Run a graph by ``execute``.

        If that declines or fails, the calls are made eagerly, and raise what a plain run would.
        """
        try:
            execution = execute()
            has_failed = False
        except BaseException as error:
            if not isinstance(error, Exception) or isinstance(error, CurvganError | Warning | torch.OutOfMemoryError):
                self._run_directly(pending, blanks)
                raise
            _log.info("curvgan: a graph failed, and runs eagerly.", exc_info=True)
            execution = None
            has_failed = True
        guests = self._guests
        self._guests = []
        if execution is None:
            self._run_directly(pending, blanks)
        else:
            if pending.written:
                self.caller.before_write(list(pending.written.values()), map(execution.copy_of, pending.written))
            for ledger in guests if execution.is_planned else ():
                ledger.count_compiled_call()
        # The eager calls have succeeded, so the failure was not due to a value such as an index out of range.
        if has_failed:
            self.note(obstacles.NOT_TRACEABLE)
        return execution

    def _compiled(self, pending: Pending, blanks: Mapping[int, Tensor], *, is_whole: bool) -> CompiledGraph:
        compiler = self._compiler
        pending.draws.settle()
        endings = pending.branch.endings
        ending = tuple(blanks), self.caller.purpose, is_whole, torch.get_default_dtype()
        if ending not in endings:
            graph = Graph(pending.calls, tuple(blanks))
            options = compiler.options if is_whole else compiler.options._replace(on_demand=False, product_dtype=None)
            contract = contract_of(graph, pending.rehearsed(), pending.weights())
            endings[ending] = CompiledGraph(graph, contract, options, compiler.ledger, users_place())
            if any(call.modes.default_dtype != torch.get_default_dtype() for call in graph.calls):
                endings[ending].failure = obstacles.UNSUPPORTED_CALL.about("set_default_dtype")
        compiler.tree.use(pending.path, ending)
        return endings[ending]

    def _unsaturated(self, pending: Pending, blanks: Mapping[int, Tensor]) -> Execution | None:
        """Run a graph, unless a sigmoid in it saturates.

        The cure of a later logarithm needs the logits of that probability, and only an eager run leaves those.
        """
        execution = self._execution(pending, blanks)
        if execution is None or not (self._is_guest or self.has_obstacles):
            return execution
        if any(has_saturated(execution.results[number]) for number in execution.compiled.contract.probabilities):
            self._compiler.ledger.note(obstacles.SINGULAR_POINT, users_place())
            return None
        return execution

    def _execution(self, pending: Pending, blanks: Mapping[int, Tensor]) -> Execution | None:
        compiled = self._compiled(pending, blanks, is_whole=False)
        if not self.caller.admits(compiled):
            return None
        execution = Execution(compiled, pending.inputs, pending.layers)
        if compiled.visit():
            pending.rehearsal = None
            return execution if execution.run_plan() else None
        if compiled.failure is not None:
            return None
        execution.rehearse(pending.rehearsal and pending.rehearsed())
        return execution

    def _run_directly(self, pending: Pending, blanks: Mapping[int, Tensor]) -> None:
        if not pending.branch.endings:  # This registers the branch, so that it is dropped in time like any other.
            self._compiler.tree.use(pending.path, None)
        self.caller.before_write(list(pending.written.values()))
        pending.rehearsal = None
        calls = pending.calls
        replay = Replay(self.eager, pending.draws.for_eager_calls(calls))
        for call in calls:
            for number, form in call.inputs.items():
                tensor = pending.inputs[number]
                replay.take(number, tensor.detach() if tensor.requires_grad and not form.requires_grad else tensor)
        try:
            replay.run(calls, keep=blanks)
        finally:
            for number, blank in blanks.items():
                if number in replay.values and isinstance(blank, Placeholder):
                    become(blank, replay.values[number])


def _patched() -> WatchingFunctions:
    return WatchingFunctions(for_captures(), *([for_distribution()] if has_process_group() else []))


def _backward(execution: Execution, pending: Pending) -> Backward:
    return Backward(execution, pending.inputs, pending.orphans, pending.renewed)


def _numbers_if_whole(pending: Pending, losses: Sequence[Tensor]) -> tuple[int | None, ...] | None:
    """Return each loss's number, or ``None`` for a constant.

    Return ``None`` for all if a gradient would have to pass through anything outside the graph.
    """
    numbers = []
    for loss in losses:
        is_waiting = pending.is_waiting(loss)
        if not is_waiting and loss.requires_grad:
            return None
        numbers.append(link_of(loss).number if is_waiting else None)
    trained = list(filter(requires_grad, pending.inputs.values()))
    is_closed = all(map(_IS_LEAF, trained)) and not any(map(hooks_of, trained))
    return tuple(numbers) if pending.path and is_closed else None
