"""One run of the user's loss."""

from collections.abc import Callable, Collection, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from itertools import chain, compress, filterfalse
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from curvgan._backends.evaluation import guards
from curvgan._backends.evaluation.audit import Audit
from curvgan._backends.evaluation.guarded_caller import GuardedCaller
from curvgan._backends.evaluation.hooks import GradientHooks
from curvgan._backends.evaluation.layers import LayerTracker, describe
from curvgan._backends.evaluation.modules import KnownModules, ModuleWatch
from curvgan._compiler.ir.caller import Vettable
from curvgan._core.errors import CurvganError, UnsupportedError, warn
from curvgan._core.types import Args, Gradients, Kwargs, Result, TorchFunction
from curvgan._rules import UNCURED, UNDER_TRANSFORMS
from curvgan._rules.cures.matrices import TIED, is_tied
from curvgan._rules.functions.applying import WatchingFunctions
from curvgan._rules.functions.guessing import guessed_verdict
from curvgan._rules.functions.verdicts import Judged, is_trusted, judged_on, note, why_false, why_stale
from curvgan._rules.graph import nodes_behind, reached
from curvgan._rules.marks import Kind, Mark, marks_on
from curvgan._rules.penalties import NO_GRAPH, Penalties, custom_nodes, function_name
from curvgan._rules.routing import Routing, Rules
from curvgan._rules.saving import KEEP
from curvgan._torch.intercept import Handler, OnEachCall, Welcoming
from curvgan._torch.patches import Uncompiled
from curvgan._torch.private.custom_functions import function_of
from curvgan._torch.private.engine import gradients, holds_a_spectrum, next_node_number, node_number
from curvgan._torch.private.tensors import requires_grad
from curvgan._torch.switches.blocks import Differentiable
from curvgan._torch.undo.snapshot import Snapshot

_NOTES = attrgetter("metadata")
_NAME = methodcaller("name")


class _Guards:
    """The handlers through which each eager PyTorch call of the loss goes, from the outermost inwards."""

    def __init__(self, rules: Rules, parameters: Sequence[Tensor], snapshot: Snapshot, layers: LayerTracker) -> None:
        snapshot.guard(parameters)
        self.routing = Routing(rules, {} if rules is UNCURED else UNDER_TRANSFORMS, KEEP)
        self.penalties = Penalties(self.routing, layers.name_of)
        self.gradient_hooks = GradientHooks(layers, parameters)
        self.audit = Audit(self.penalties, parameters, layers.place, self.gradient_hooks)


class Evaluation:
    """A closure that returns scalar losses, to be run once by a backend.

    A loss that runs wholly as compiled code makes no eager call. So all that guards such calls is built on demand.

    Attributes:
        reach: For each loss, the indices of the parameters that it depends on.
        results: For each of some networks, what its calls have returned. The closure fills these lists, if at all.
            A result of compiled code is a tensor, and any other is its place in the autograd graph.
        called: The ids of the modules that may have run.
        dtypes: The dtypes of the results that are differentiated.
        unvetted: The compiler's graphs that have run eagerly, so that the guards could see them.
        marks: The marks that rules have left on the graph.
        owns_its_graph: Whether the closure made the whole graph, so that nobody else may need a part of it.
    """

    losses: Sequence[Tensor] = ()
    reach: Sequence[set[int]] = ()
    results: Sequence[list[Tensor | GradientEdge]] = ()
    called: Collection[int] = ()
    dtypes: Set[torch.dtype] = frozenset()
    marks: Sequence[Mark] = ()
    owns_its_graph = False
    _modules: ModuleWatch | None = None
    _refusal: str | None = None  # This says why no backend can take a second derivative.
    # This says why a backend that uses PyTorch's own second-derivative formulas cannot.
    _formula_refusal: str | None = None
    # The gradients of such Functions are marked, and a product refuses marked gradients.
    _has_stale_functions = False

    def __init__(
        self,
        closure: Callable[[], Sequence[Tensor]],
        parameters: Sequence[Tensor],
        snapshot: Snapshot,
        known: KnownModules,
    ) -> None:
        self._closure = closure
        self._known = known
        self.parameters = parameters
        self.snapshot = snapshot
        self.unvetted: list[Vettable] = []

    @cached_property
    def layers(self) -> LayerTracker:
        return LayerTracker(self._known.names)

    @cached_property
    def _guards(self) -> _Guards:
        guards = _Guards(self._rules, self.parameters, self.snapshot, self.layers)
        self.dtypes = guards.routing.dtypes
        return guards

    @property
    def needs_the_hook(self) -> bool:
        """Whether the closure has to be watched from its start by a hook on every module."""
        return self._known.need_the_hook

    def again(self) -> "Evaluation":
        return Evaluation(self._closure, self.parameters, self.snapshot, KnownModules({}))

    def run(self, rules: Rules, observer: AbstractContextManager[object] | None = None) -> None:
        """Call the closure under ``rules``. ``observer`` sees what the rules do."""
        needs_the_hook = observer is not None or self.needs_the_hook
        self.run_by(partial(self._call_under, OnEachCall(self._handler()), observer), rules, hooked=needs_the_hook)

    def run_with_compiled_parts(self, rules: Rules, *, twice: bool) -> None:
        """Do what ``run`` does, but let what the user has compiled stay compiled.

        That code is checked for this game.
        """
        purpose = twice, hash(tuple(map(id, self.parameters)))
        mode = Welcoming(self._handler(), GuardedCaller(purpose, self.snapshot, self.unvetted))
        self.run_by(partial(self._call_under, mode, None), rules, hooked=self._known.need_the_hook)

    def run_by(self, caller: Callable[[], Result], rules: Rules, *, hooked: bool) -> Result:
        """Set up everything that the closure runs under. ``caller`` must call ``call``, and pass each eager PyTorch
        call to ``eager``. With ``hooked``, every module is watched from the start.
        """
        # A cast cached by an enclosing autocast block would be cut off from this run's graph.
        torch.clear_autocast_cache()
        self._rules = rules
        self._first_node = next_node_number()
        try:
            with guards.ExplainingSlips(), Differentiable(), Uncompiled():
                if hooked:
                    self.watch_modules()
                result = caller()
        finally:
            if self._modules is not None:
                self._modules.close()
            if "_guards" in vars(self):  # Only an eager call can freeze a parameter.
                for parameter in filterfalse(requires_grad, self.parameters):
                    parameter.requires_grad_(True)
        self._known.were_watched |= hooked
        self.called = self._modules.called if hooked and self._modules else self._known.names.keys()
        return result

    def _call_under(self, mode: OnEachCall, observer: AbstractContextManager[object] | None) -> None:
        with WatchingFunctions(), observer or nullcontext(), mode:
            self.call()

    def call(self) -> Sequence[Tensor]:
        """Call the closure, and return its losses, followed by those results that are tensors."""
        self.losses = self._closure()
        return [*self.losses, *filter(torch.is_tensor, chain(*self.results))] if self.results else self.losses

    def eager(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        """Make one of the closure's PyTorch calls, under the rules and all the guards."""
        return self.snapshot.watch(self._guards.audit, func, args, kwargs)

    def _handler(self) -> Handler:
        """Return what ``eager`` is for a closure that makes all its calls eagerly. It also looks at the modules."""
        look = self._module_watch().look

        def handler(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
            look()
            return self.eager(func, args, kwargs)

        return handler

    def watch_modules(self) -> None:
        """From now until the closure returns, name and vet each module that is called, and keep its state."""
        self._module_watch().add_the_hook()

    def _module_watch(self) -> ModuleWatch:
        if self._modules is None:
            self._modules = ModuleWatch(self._known, self.layers, self.snapshot, Evaluation.run_by.__code__)
        return self._modules

    def vet_graphs(self, *, twice: bool) -> bool:
        """Tell whether compiled code may stand in for the graphs that have run eagerly. Call this after ``inspect``."""
        is_vetted = not twice or self.is_twice_differentiable
        while self.unvetted:
            self.unvetted.pop().is_vetted = is_vetted
        return is_vetted

    def inspect(self) -> list[Node]:
        """Read the graph that the closure has left, and return those of its nodes that a check may concern."""
        graphs = [nodes_behind([loss]) for loss in self.losses]
        self.reach = [reached(graph, self.parameters) for graph in graphs]
        nodes = dict.fromkeys(chain(*graphs))
        for results in self.results:  # One that no loss uses would only keep its graph alive.
            results[:] = [own for own in results if isinstance(own, Tensor) or own.node in nodes]
        notable = _notable(nodes)
        self._vet(nodes, notable)
        # These nodes were made before the closure ran.
        earlier = list(compress(nodes, map(self._first_node.__gt__, map(node_number, nodes))))
        self.owns_its_graph = not earlier
        for node in earlier:
            self._guards.gradient_hooks.note_node(node)
        self._refusal = self._guards.audit.refusal(nodes) or self._judge_functions(notable)
        return notable

    @property
    def is_twice_differentiable(self) -> bool:
        return self._refusal is None and self._formula_refusal is None and not self._has_stale_functions

    def require_twice_differentiable(self, *, by_formulas: bool) -> None:
        """Raise if a second derivative would be wrong.

        Gradients are still what a plain call gives, so only a product calls this, once it has its gradient.
        """
        if refusal := self._refusal or self._guards.gradient_hooks.refusal:
            raise CurvganError(refusal)
        if by_formulas and self._formula_refusal:
            raise UnsupportedError(self._formula_refusal)

    def has(self, kind: Kind) -> bool:
        return any(mark.kind is kind for mark in self.marks)

    def _vet(self, nodes: Collection[Node], notable: Sequence[Node]) -> None:
        penalties = self._guards.penalties
        for node, mark in marks_on(notable):
            if mark.kind is Kind.BROKEN:
                raise CurvganError(f"A gradient penalty in the loss cannot be trained. {mark.text}")
            self.marks = [*self.marks, mark._replace(text=describe(mark.text, self.layers.maker(node)))]
        if penalties.adds_a_constant:
            if any(root in nodes for root in penalties.freed):
                raise CurvganError(NO_GRAPH)
            warn(NO_GRAPH)
        with guards.ExplainingSlips():
            tied = next(filter(is_tied, notable), None)
        self._formula_refusal = guards.refusal_of_third_derivative(notable)
        if tied is not None:
            self._formula_refusal = f"{describe('A matrix', self.layers.maker(tied))} {TIED}"

    def _judge_functions(self, nodes: Collection[Node]) -> str | None:
        """Say why a custom Function leaves the graph without a right second derivative, if one does."""
        for node in custom_nodes(nodes):
            if judged_on(node) is None and not is_trusted(function_of(node)):
                with guards.ExplainingSlips():
                    note(node, Judged(function_name(node), guessed_verdict(node)))
        refusal = None
        for node in nodes:
            if (finding := judged_on(node)) is not None:
                name = describe(finding.name, self.layers.maker(node))
                self._has_stale_functions |= finding.verdict.is_stale
                if finding.verdict.is_false:
                    refusal = refusal or why_false(name)
                # This node is not the Function's own, so its gradients cannot be marked.
                elif finding.verdict.is_stale and not custom_nodes([node]):
                    self._formula_refusal = why_stale(name)
        return refusal

    def gradients(self, outputs: Any, inputs: Any, seeds: Sequence[Tensor], way_out: str, **options: bool) -> Gradients:
        """Call ``autograd.grad``, and explain its failures."""
        try:
            with self.differentiating(), self._guards.gradient_hooks.watching():
                return gradients(outputs, inputs, seeds, **options)
        except (CurvganError, Warning, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UnsupportedError(guards.explain_backward(error, way_out)) from error

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Set up a backward pass, to which the caller's autocast and inference mode must not apply."""
        device = self.parameters[0].device.type
        uncast = torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
        with guards.ExplainingSlips(), Differentiable(), uncast:
            yield


def _notable(nodes: Collection[Node]) -> list[Node]:
    """Return the nodes that carry a note, belong to a custom Function, or are of a kind that may be refused."""
    kinds = map(_is_suspect, map(type, nodes), map(_NAME, nodes))
    return list(compress(nodes, map(any, zip(kinds, map(_NOTES, nodes), strict=True))))


@lru_cache(1024)
def _is_suspect(kind: type, name: str) -> bool:
    return issubclass(kind, BackwardCFunction) or holds_a_spectrum(name) or guards.is_stock_norm_gradient(name)
