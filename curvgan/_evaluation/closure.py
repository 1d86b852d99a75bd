"""One run of the user's loss."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from curvgan._errors import CurvganError, UnsupportedError, warn
from curvgan._evaluation import guards
from curvgan._evaluation.audit import Audit
from curvgan._evaluation.hooks import GradientHooks
from curvgan._evaluation.layers import LayerTracker, describe
from curvgan._intercept import Handler, OnEachCall, Welcoming
from curvgan._rules import UNCURED, UNDER_TRANSFORMS
from curvgan._rules.cures.matrices import TIED, is_tied
from curvgan._rules.functions.applying import watching_functions
from curvgan._rules.functions.guessing import guessed_verdict
from curvgan._rules.functions.verdicts import Finding, finding_on, is_trusted, note, why_false, why_stale
from curvgan._rules.graph import nodes_behind, reached
from curvgan._rules.marks import Kind, Mark, marks_on
from curvgan._rules.penalties import NO_GRAPH, Penalties, custom_nodes, function_name
from curvgan._rules.routing import Replicas, Routing, Rules, uncompiled
from curvgan._rules.saving import KEEP
from curvgan._state.snapshot import Snapshot
from curvgan._torch_internals.custom_functions import function_of
from curvgan._torch_internals.engine import next_node_number, node_number
from curvgan._types import Gradients


class Vettable(Protocol):
    is_vetted: bool


class GameHooks(NamedTuple):
    """What a game needs of a compiler's capture.

    Attributes:
        purpose: Graphs with different purposes are compiled apart, so that no player's turn computes another's
            gradients.
        snapshot: Keeps the user's tensors and generators that are about to change.
        on_obstacle: Is called before anything runs eagerly.
        unvetted: Collects the graphs that have not yet passed the game's checks, and so run eagerly under them.
    """

    purpose: Hashable
    snapshot: Snapshot
    on_obstacle: Callable[[], None]
    unvetted: list[Vettable]


class Evaluation:
    """A closure that returns scalar losses, to be run once by a backend."""

    def __init__(
        self,
        closure: Callable[[], Sequence[Tensor]],
        parameters: Sequence[Tensor],
        snapshot: Snapshot,
        names: Mapping[int, str],
    ) -> None:
        self._closure = closure
        self._names = names
        self.parameters = parameters
        self.layers = LayerTracker(names)
        self.snapshot = snapshot
        self.losses: Sequence[Tensor] = ()
        self.reach: list[set[int]] = []  # For each loss, this has the indices of the parameters that it depends on.
        self.called: set[int] = set()  # These are the ids of the modules that ran.
        self.dtypes: set[torch.dtype] = set()  # These are the dtypes of the results that are differentiated.
        self.marks: list[Mark] = []  # These are the marks that rules have left on the graph.
        # This is true if the closure made the whole graph, so that nobody else may need a part of it.
        self.owns_its_graph = False
        self._unvetted: list[Vettable] = []
        self._refusal: str | None = None  # This says why no backend can take a second derivative.
        # This says why a backend that uses PyTorch's own second-derivative formulas cannot.
        self._formula_refusal: str | None = None
        # The gradients of such Functions are marked, and a product refuses marked gradients.
        self._has_stale_functions = False

    def again(self) -> "Evaluation":
        return Evaluation(self._closure, self.parameters, self.snapshot, {})

    def run(self, rules: Rules, observer: AbstractContextManager[object] | None = None) -> None:
        """Call the closure under ``rules``. ``observer`` sees what the rules do."""
        with self.watching(rules) as handler, ExitStack() as stack:
            self.watch_modules(stack)
            with watching_functions(), observer or nullcontext(), OnEachCall(handler):
                self.call()

    def run_with_compiled_parts(self, rules: Rules, *, twice: bool) -> None:
        """Do what ``run`` does, but let what the user has compiled stay compiled.

        That code is checked for this game.
        """
        purpose = twice, hash(tuple(map(id, self.parameters)))
        with self.watching(rules) as handler, ExitStack() as stack:
            self.watch_modules(stack)
            with watching_functions(), Welcoming(handler, self.hooks(purpose)):
                self.call()

    def hooks(self, purpose: Hashable, on_obstacle: Callable[[], None] = lambda: None) -> GameHooks:
        return GameHooks(purpose, self.snapshot, on_obstacle, self._unvetted)

    def vet_graphs(self, *, twice: bool) -> bool:
        """Tell whether compiled code may stand in for the graphs that have run eagerly. Call this after ``inspect``."""
        is_vetted = not twice or self.is_twice_differentiable
        while self._unvetted:
            self._unvetted.pop().is_vetted = is_vetted
        return is_vetted

    def call(self) -> Sequence[Tensor]:
        self.losses = self._closure()
        return self.losses

    @contextmanager
    def watching(self, rules: Rules) -> Iterator[Handler]:
        """Set up everything that the closure runs under. Each eager PyTorch call must go through the handler."""
        # A cast cached by an enclosing autocast block would be cut off from this run's graph.
        torch.clear_autocast_cache()
        self.snapshot.guard(self.parameters)
        routing = Routing(rules, {} if rules is UNCURED else UNDER_TRANSFORMS, KEEP)
        self._penalties = Penalties(routing, self.layers.name_of)
        self.dtypes = routing.dtypes
        self.gradient_hooks = GradientHooks(self.layers)
        self._audit = Audit(self._penalties, self.parameters, self.layers.place, self.gradient_hooks)
        self._first_node = next_node_number()
        self._replicas: Replicas | None = None
        with guards.explaining_slips(), _in_this_thread(), self._audit.thawing(), torch.enable_grad(), uncompiled():
            yield partial(self.snapshot.watch, self._audit)

    def watch_modules(self, stack: ExitStack) -> None:
        """From now until ``stack`` closes, name and vet each module that is called, and keep its state."""
        if self._replicas is None:
            self._replicas = stack.enter_context(Replicas())
            stack.enter_context(self.layers.tracking(self._on_call))

    def assume_all_called(self) -> None:
        self.called = set(self._names)

    def inspect(self) -> list[Node]:
        """Read the graph that the closure has left, and return it."""
        graphs = [nodes_behind([loss]) for loss in self.losses]
        self.reach = [reached(graph, self.parameters) for graph in graphs]
        nodes = dict.fromkeys(node for graph in graphs for node in graph)
        self._vet(nodes, self._penalties)
        # These nodes were made before the closure ran.
        earlier = [node for node in nodes if node_number(node) < self._first_node]
        self.owns_its_graph = not earlier
        for node in earlier:
            self.gradient_hooks.note_node(node)
        self._refusal = self._audit.refusal(nodes) or self._judge_functions(nodes)
        return list(nodes)

    @property
    def is_twice_differentiable(self) -> bool:
        return self._refusal is None and self._formula_refusal is None and not self._has_stale_functions

    def require_twice_differentiable(self, *, by_formulas: bool) -> None:
        """Raise if a second derivative would be wrong.

        Gradients are still what a plain call gives, so only a product calls this, once it has its gradient.
        """
        if refusal := self._refusal or self.gradient_hooks.refusal:
            raise CurvganError(refusal)
        if by_formulas and self._formula_refusal:
            raise UnsupportedError(self._formula_refusal)

    def has(self, kind: Kind) -> bool:
        return any(mark.kind is kind for mark in self.marks)

    def _vet(self, nodes: Collection[Node], penalties: Penalties) -> None:
        for node, mark in marks_on(nodes):
            if mark.kind is Kind.BROKEN:
                raise CurvganError(f"A gradient penalty in the loss cannot be trained. {mark.text}")
            self.marks.append(mark._replace(text=describe(mark.text, self.layers.maker(node))))
        if penalties.adds_a_constant:
            if any(root in nodes for root in penalties.freed):
                raise CurvganError(NO_GRAPH)
            warn(NO_GRAPH)
        with guards.explaining_slips():
            tied = next(filter(is_tied, nodes), None)
        self._formula_refusal = guards.refusal_of_third_derivative(nodes)
        if tied is not None:
            self._formula_refusal = f"{describe('A matrix', self.layers.maker(tied))} {TIED}"

    def _judge_functions(self, nodes: Collection[Node]) -> str | None:
        """Say why a custom Function leaves the graph without a right second derivative, if one does."""
        for node in custom_nodes(nodes):
            if finding_on(node) is None and not is_trusted(function_of(node)):
                with guards.explaining_slips():
                    note(node, Finding(function_name(node), guessed_verdict(node)))
        refusal = None
        for node in nodes:
            if (finding := finding_on(node)) is not None:
                name = describe(finding.name, self.layers.maker(node))
                self._has_stale_functions |= finding.verdict.is_stale
                if finding.verdict.is_false:
                    refusal = refusal or why_false(name)
                # This node is not the Function's own, so its gradients cannot be marked.
                elif finding.verdict.is_stale and not custom_nodes([node]):
                    self._formula_refusal = why_stale(name)
        return refusal

    def _on_call(self, module: nn.Module) -> None:
        guards.vet_module(module, self.layers.current)
        self.called.add(id(module))
        self.snapshot.keep_module(module)
        assert self._replicas is not None
        self._replicas.notice(module)

    def gradients(self, outputs: Any, inputs: Any, seeds: Sequence[Tensor], way_out: str, **options: bool) -> Gradients:
        """Call ``autograd.grad``, and explain its failures."""
        try:
            with self.differentiating(), self.gradient_hooks.watching():
                return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, **options)
        except (CurvganError, Warning, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UnsupportedError(guards.explain_backward(error, way_out)) from error

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Set up a backward pass, to which the caller's autocast and inference mode must not apply."""
        device = self.parameters[0].device.type
        uncast = torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
        with guards.explaining_slips(), _in_this_thread(), uncast:
            yield


@contextmanager
def _in_this_thread() -> Iterator[None]:
    """Keep backward passes in this thread.

    A GPU's backward thread has its own numbering of nodes, so the order of later passes would change between runs.
    """
    # The order matters, since leaving inference mode turns multithreading on.
    with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
        yield
