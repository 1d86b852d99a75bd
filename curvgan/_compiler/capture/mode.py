"""Decides for each PyTorch call whether it joins the pending graph, runs ahead of it, or ends it.

A call that has been made at the same point before passes a quick test, and joins the graph at once. Only the others
are described and decided on. Both ways extend the same pending graph, so they may take turns at any call.

Work on plain data, which nothing trains, *runs ahead*: it is done at once, while the graph still waits. So augmentation
and its random choices never add branches to the tree of known calls.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from curvgan._compiler.capture import numbers
from curvgan._compiler.capture.checkpoints import Checkpoints
from curvgan._compiler.capture.functions import FACTS, SWITCHES, Traits, traits_of
from curvgan._compiler.capture.matching import write_test
from curvgan._compiler.capture.operands import Operands
from curvgan._compiler.capture.pending import Pending
from curvgan._compiler.capture.placeholders import Placeholder, abandon, as_subclass, settle_shells
from curvgan._compiler.capture.scripts import interpreted
from curvgan._compiler.capture.sizes import Sizes
from curvgan._compiler.capture.subclasses import override_in
from curvgan._compiler.capture.substitutes import (
    SIZE_TAKING,
    SUBSTITUTES,
    columns_if_one_from_each_row,
    one_from_each_row,
    with_usual_sizes,
)
from curvgan._compiler.capture.tree import Branch, Tree
from curvgan._compiler.capture.volatile import Volatile
from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.caller import Caller
from curvgan._compiler.ir.custom_functions import CustomFunction, are_current, as_recorded
from curvgan._compiler.ir.graph import Call, Function, alike, name_of
from curvgan._compiler.ir.obstacles import NotDeferrableError, Reason, users_place
from curvgan._core.types import Args, Kwargs, Result, TorchFunction
from curvgan._rules.functions.applying import apply_with_verdict
from curvgan._rules.penalties import custom_nodes, watch_backward
from curvgan._rules.saving import is_checkpointing
from curvgan._torch.intercept import Listener, is_user_watching_operators, unseen_by_the_user
from curvgan._torch.memory import address_of, give_back_free_memory
from curvgan._torch.private.custom_functions import apply_custom_function, only_saves_checkpoint_inputs
from curvgan._torch.private.hooks import saved_tensor_hooks
from curvgan._torch.private.modes import (
    are_function_modes_off,
    function_modes,
    has_operator_modes,
    without_function_modes,
    without_innermost_mode,
    without_subclass_overrides,
)
from curvgan._torch.private.modules import is_batch_norms_counter
from curvgan._torch.private.scripts import Script
from curvgan._torch.private.tensors import DATA, REQUIRES_GRAD
from curvgan._torch.private.threads import thread_state
from curvgan._torch.private.transforms import in_transform
from curvgan._torch.private.trees import tensors_in, tree_map_only
from curvgan._torch.switches.blocks import OutsideModes
from curvgan._torch.undo.writes import write_targets

# A call gets at most this many branches that differ only in Python numbers which cannot become inputs.
MOST_VARIANTS = 4
_REGIONS = obstacles.TRANSFORM, obstacles.SAVED_TENSOR_HOOKS, obstacles.INFERENCE_MODE
_GRAD = torch.autograd.grad
_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]


class Host(Protocol):
    """The part of the runtime that runs the graphs, and the eager calls between them."""

    caller: Caller
    has_obstacles: bool

    def eager(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object: ...

    def finish(self, pending: Pending, blanks: Mapping[int, Tensor], *, directly: bool) -> None:
        """Give every placeholder its tensor. ``directly`` asks for plain eager calls in place of compiled code."""

    def note(self, reason: Reason) -> None: ...

    def reason_for_class(self, tensor: Tensor) -> Reason: ...

    def give_up(self) -> None:
        """Hear that the rest of this call runs eagerly, since its shapes are rare."""

    def take_guest(self, ledger: Any) -> None: ...


class Capture(Listener):
    """The function mode that intercepts PyTorch's calls during one call of the user's function."""

    defers_calls = True

    def __init__(self, tree: Tree, host: Host) -> None:
        super().__init__()
        self._tree = tree
        self._host = host
        self._caller = host.caller
        self._lock = threading.RLock()  # Another thread may ask a placeholder for its values.
        self._may_learn = False
        self._is_eager = False
        self._region: Reason | None = None  # This is the reason why the last call that ran eagerly did so.
        # These are the ids of the real tensors on which this call has switched requires_grad on.
        self._new_leaves: list[int] = []
        # These tensors came out of a graph in this call. Reading one is an obstacle even when nothing else is pending.
        self._produced: dict[int, weakref.ref[Tensor]] = {}
        self.read_eagerly: set[int] = (
            set()
        )  # These are the ids of the real tensors that calls outside a graph have had.
        self._volatile = Volatile(tree.volatile)
        self._checkpoints = Checkpoints(tree)
        # This is false while checkpoints or tensors that change through `.data` need a look at every call.
        self._may_follow = not self._volatile.exist
        self._stock = tree.take_stock()
        # The capture is held weakly. Otherwise a cycle would keep every input alive until the garbage collector runs.
        self._stock.end_graph.action = partial(type(self).before_unseen_use, weakref.proxy(self))
        self._pending = Pending(tree.root, self._stock)

    def close(self) -> None:
        """Hand the stock on, once the last graph has ended without an error."""
        self._stock.end_graph.action = None
        self._tree.stocks.append(self._stock)

    def __torch_function__(
        self, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func in FACTS:
            return self._fact(func, args, kwargs or {})
        with self._lock:
            if self._may_follow and not self._is_eager:
                pending = self._pending
                state = thread_state()
                for branch in pending.branch.recurring:
                    if branch.state == state and (fresh := branch.test(pending, func, args, kwargs)) is not None:
                        if branch.call.written and not self._may_write(branch.call, fresh):
                            break
                        return pending.append(branch, fresh)
            if func is Tensor.type and len(args) == 1 and not kwargs:
                return self._fact(func, args, {})
            if not self._is_eager:
                return self._handle(func, args, kwargs or {})
        return self._unwatched(func, args, kwargs or {})

    def _may_write(self, call: Call, fresh: Sequence[Tensor]) -> bool:
        return not (self._volatile.has_aliases or self._pending.would_write_shared_memory(call, fresh))

    @property
    def pending(self) -> Pending:
        return self._pending

    def end_with(self, finish: Callable[[Pending, dict[int, Tensor]], Result]) -> Result:
        """Start a new graph. ``finish`` gets the one that has ended, and must give its placeholders their tensors."""
        with self._lock:
            pending = self._pending
            self._pending = Pending(self._tree.root, self._stock)
            blanks = pending.take_outputs()
            pending.renewed = self._volatile.renewed
            pending.is_checkpointed = self._checkpoints.region is not None
            try:
                pending.require_unchanged()
                if self._new_leaves:
                    pending.drop_orphans(self._new_leaves)
                return finish(pending, blanks)
            finally:
                for blank in blanks.values():
                    abandon(blank)

    def end_graph(self, *, directly: bool = False) -> None:
        with self._lock:
            if self._pending.path:
                functions = self._pending.functions
                directly = directly or not are_current(functions)
                with OutsideModes(), unseen_by_the_user(), as_recorded(functions):
                    self.end_with(partial(self._finish, directly))
            settle_shells()

    def _finish(self, directly: bool, pending: Pending, blanks: dict[int, Tensor]) -> None:
        self._host.finish(pending, blanks, directly=directly)
        if self._host.has_obstacles:
            self._produced.update((id(output), weakref.ref(output)) for output in blanks.values())

    def _has_produced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._produced and self._produced[id(tensor)]() is tensor

    def take_guest(self, ledger: object) -> None:
        """Note that this function calls another compiled function, whose report is kept in ``ledger``."""
        self._host.take_guest(ledger)

    def before_transform(self) -> None:
        self._region = obstacles.TRANSFORM
        self._break(obstacles.TRANSFORM)

    def custom_function(self, function: type[torch.autograd.Function], args: Args, kwargs: Kwargs) -> object:
        """Handle a custom Function as any other call. If it must run eagerly, the calls inside it are watched."""
        if self._is_eager:
            return apply_with_verdict(function, args, kwargs)
        if only_saves_checkpoint_inputs(function):
            return self._save_checkpoint_inputs(function, args)
        known = self._tree.custom_function(function)
        if isinstance(known, Reason):
            self._host.note(known)
        elif function_modes()[-1] is self:
            with without_innermost_mode():
                if (result := self.__torch_function__(known, (), args, kwargs)) is not NotImplemented:
                    return result
        result = self.between_graphs(partial(apply_with_verdict, function, args, kwargs))
        if not self._caller.reads_autograd:
            with without_function_modes():
                for node in custom_nodes(tensor.grad_fn for tensor in tensors_in(result)):
                    watch_backward(node, function.__name__)
        return result

    def before_bound_function(self, function: type[torch.autograd.Function]) -> None:
        if not self._is_eager:
            self._break(obstacles.BOUND_APPLY.about(function.__name__))

    def bound_function(self, node: Node, function: type, _: object, forward: Callable[[], Result]) -> Result:
        result = self.between_graphs(forward)
        if not (self._caller.reads_autograd or self._is_eager):
            with without_function_modes():
                watch_backward(node, function.__name__)
        return result

    def script(self, script: Script, args: Args, kwargs: Kwargs, natively: Callable[[], object]) -> object:
        """Follow a call of TorchScript, or else make it between two graphs."""
        if are_function_modes_off():
            return natively()
        found = interpreted(script, args, kwargs)
        if not isinstance(found, Reason):
            return found()
        self._host.note(found)
        return self.between_graphs(natively)

    def _save_checkpoint_inputs(self, function: type, args: Args) -> object:
        if self._caller.keeps_saved_tensors:
            # This tensor has no history, so the region keeps its saved tensors.
            return args[0]
        return self.between_graphs(partial(apply_custom_function, function, *args))

    def between_graphs(self, work: Callable[[], Result]) -> Result:
        was_eager = self._is_eager
        self._follow_checkpoints()
        self.end_graph()
        try:
            self._is_eager = True
            with self._checkpoints.saving() if self._checkpoints.region is not None else nullcontext():
                return work()
        finally:
            self._is_eager = was_eager

    def before_unseen_use(self) -> None:
        self._break(obstacles.LEAVES_PYTHON)

    def _break(self, reason: Reason, *, directly: bool = False) -> None:
        self._host.note(reason)
        self.end_graph(directly=directly)

    def _fact(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if args and isinstance(args[0], Placeholder):
            with without_subclass_overrides():
                return func(*args, **kwargs)
        if self._pending.promoted and func == REQUIRES_GRAD.__get__ and id(args[0]) in self._pending.promoted:
            return True
        return func(*args, **kwargs)

    def _unwatched(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if type(func) is CustomFunction:
            return NotImplemented
        if targets := write_targets(traits_of(func).writes, args, kwargs):
            self._caller.before_write(targets)
        if self._checkpoints.region is None:
            return self._host.eager(func, args, kwargs)
        with self._checkpoints.saving():
            result = self._host.eager(func, args, kwargs)
        is_read_only = traits_of(func).is_norm and kwargs.get("training") is False
        self._checkpoints.note_call(tensors_in((args, kwargs)), () if is_read_only else targets, tensors_in(result))
        return result

    def _follow_checkpoints(self) -> None:
        """End the graph where a checkpointed region begins or ends, unless the caller keeps its tensors anyway."""
        if not self._caller.keeps_saved_tensors and self._checkpoints.has_moved():
            self.end_graph()
            self._checkpoints.move()
            self._may_follow = self._checkpoints.region is None and not self._volatile.exist

    def _handle(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        if is_user_watching_operators():
            self._break(obstacles.WATCHED)
            return self._unwatched(func, args, kwargs)
        is_saving = saved_tensor_hooks() is not None
        if is_saving or self._checkpoints.region is not None:
            self._follow_checkpoints()
            if self._checkpoints.region is not None and not self._checkpoints.are_compiled:
                self._note_eager_region(func)
                return self._unwatched(func, args, kwargs)
        pending = self._pending
        operands = pending.read(args, kwargs)
        if operands.overlaps_a_write:
            self._break(obstacles.SHARED_MEMORY.about(name_of(func)))
            return self._handle(func, args, kwargs)
        # The key holds everything that the decisions below depend on, so a call that is found in the tree skips them.
        key = func, thread_state(), operands.forms, *operands.tokens
        branch = pending.branch.children.get(key)
        is_ordinary = not (operands.is_unusual or operands.exposed or self._volatile.exist or func is _GRAD)
        if branch is not None and is_ordinary and "generator" not in kwargs and not branch.call.recasts:
            fresh = list(operands.fresh.values())
            if not branch.call.written or (self._checkpoints.region is None and self._may_write(branch.call, fresh)):
                if not (is_saving or has_operator_modes()):
                    branch.test = branch.test or write_test(pending, func, args, kwargs, operands)
                    pending.branch.expect(branch)
                pending.guard_shared(fresh)
                return pending.append(branch, fresh)
        if func is _GRAD and not are_current(pending.functions):
            return self._eagerly(func, args, kwargs, operands, obstacles.REBOUND)
        if func is Tensor.__getitem__ and operands.waits:
            columns = columns_if_one_from_each_row(args, pending.is_unwritten)
            if columns is not None:
                return self._handle(one_from_each_row, (args[0], columns), kwargs)
        if func in SIZE_TAKING and (usual := with_usual_sizes(func, args, pending.is_unwritten)) is not None:
            return self._handle(func, usual, kwargs)
        traits = traits_of(func)
        changed = self._volatile.found_in(func, args, kwargs, pending)
        self._may_follow = self._may_follow and not changed
        if any(map(pending.holds, changed)):
            self._break(obstacles.CHANGED_UNSEEN.about("An earlier call"), directly=True)
            return self._handle(func, args, kwargs)
        if func in SWITCHES and operands.real:
            return self._switch(func, args, kwargs, is_written=operands.waits)
        if not operands.waits and traits.barrier is None and self._runs_ahead(func, traits, args, kwargs, operands):
            return self._eagerly(func, args, kwargs, operands, None)
        if (reason := traits.barrier or self._barrier_here(func, args, kwargs, operands)) is not None:
            return self._eagerly(func, args, kwargs, operands, reason)
        if (generator := kwargs.get("generator")) is not None:
            self._caller.before_draw(generator)
        for tensor in operands.exposed:
            # Running statistics must not be copied, since the call writes into them.
            if not traits.is_norm or (args and tensor is args[0]):
                return self._defer_with_copy(func, args, kwargs, operands, tensor)
        if branch is None:
            return self._defer_unknown(func, args, kwargs, operands, key)
        return self._append(branch, func, args, kwargs, operands)

    def _note_eager_region(self, func: TorchFunction) -> None:
        if not self._checkpoints.are_tried and self._region is not obstacles.SAVED_TENSOR_HOOKS:
            self._region = obstacles.SAVED_TENSOR_HOOKS  # One report serves for the whole block.
            self._host.note(obstacles.SAVED_TENSOR_HOOKS.about(name_of(func)))

    def _runs_ahead(self, func: TorchFunction, traits: Traits, args: Args, kwargs: Kwargs, operands: Operands) -> bool:
        """Whether a call on real tensors is made at once.

        A write into one of the graph's inputs joins the graph instead, and so does an alias through which such a write
        is likely to follow.
        """
        if func == DATA.__get__:
            return True
        if func in (Tensor.detach, torch.detach):
            return not self._pending.holds(operands.real[0]) or operands.trains
        targets = write_targets(traits.writes, args, kwargs)
        if any(target.requires_grad and target.is_leaf for target in targets):
            return not torch.is_grad_enabled()
        if func is Tensor.add_ and is_batch_norms_counter(args[0]):
            # Every call of the layer counts, and a call that joins the graph costs less than one that runs ahead.
            return False
        return not (operands.trains or traits.is_heavy or any(map(self._pending.holds, targets)))

    def _barrier_here(self, func: TorchFunction, args: Args, kwargs: Kwargs, operands: Operands) -> Reason | None:
        if in_transform():
            return obstacles.TRANSFORM
        if (foreign := _foreign(operands)) is not None:
            return self._host.reason_for_class(foreign)
        if operands.is_unusual or (kwargs and (kwargs.get("sparse") or kwargs.get("sparse_grad"))):
            return obstacles.UNUSUAL_TENSOR
        if saved_tensor_hooks() is not None and not is_checkpointing():
            return obstacles.SAVED_TENSOR_HOOKS
        if torch.is_inference_mode_enabled():
            return obstacles.INFERENCE_MODE
        for tensor in operands.fresh.values():
            if tensor in self._volatile and torch.is_grad_enabled():
                return obstacles.CHANGED_UNSEEN
            if tensor.is_quantized or tensor.is_meta:
                return obstacles.UNUSUAL_TENSOR
            if tensor.is_inference():
                return obstacles.INFERENCE_MODE
        if func is _GRAD:
            if kwargs.get("is_grads_batched"):
                return obstacles.TRANSFORM
            if not self._pending.contains_every_path(args[1], operands):
                return obstacles.BACKWARD
        return None

    def _switch(self, func: TorchFunction, args: Args, kwargs: Kwargs, *, is_written: bool) -> object:
        """Handle ``requires_grad_`` on one of the user's own tensors, which takes effect at once."""
        tensor = args[0]
        flag = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
        if flag and not tensor.requires_grad:
            self._new_leaves.append(id(tensor))
        if is_written:
            self._break(obstacles.NEEDS_AUTOGRAD.about("requires_grad_"))
        if tensor.requires_grad and not flag and self._caller.reads_autograd:
            # The caller has to see every later call, to tell whether the frozen tensor is used.
            self._break(obstacles.FREEZES, directly=True)
            self._is_eager = True
        elif flag != tensor.requires_grad and self._pending.holds(tensor):
            if flag:
                self._pending.release(tensor)
            else:
                self._break(obstacles.FREEZES)
        return self._host.eager(func, args, kwargs)

    def _eagerly(
        self, func: TorchFunction, args: Args, kwargs: Kwargs, operands: Operands, reason: Reason | None
    ) -> object:
        """Make a call now.

        With no ``reason``, it is one that may run ahead, so the graph ends only if the call needs it to.
        """
        pending = self._pending
        traits = traits_of(func)
        targets = write_targets(traits.writes, args, kwargs)
        touched = operands.real if traits.exposes else targets
        overwrites = not operands.waits and any(map(pending.users_of, map(address_of, touched)))
        # A backward pass runs hooks and adds to .grad, either of which may change an input.
        differentiates = func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        ends = bool(pending.path) and (operands.waits or overwrites or differentiates)
        is_produced = bool(self._produced) and any(map(self._has_produced, operands.real))
        if reason in _REGIONS and reason is self._region and not pending.path:
            reason = None  # One report serves for the whole block.
        self._region = reason or self._region
        is_noted = ends or (reason is not None and is_produced)
        if reason is None and ends:
            reason = obstacles.WRITES_A_PARAMETER if operands.trains else obstacles.SHARED_MEMORY
        if reason is not None and is_noted:
            self._host.note(reason.about(name_of(func)))
        if ends:
            self.end_graph(directly=func == _GRAD_FN)
        self.read_eagerly.update(map(id, operands.real))
        result = self._unwatched(func, args, kwargs)
        if reason is None and type(result) is Tensor and not operands.is_unusual:
            self._caller.after_making(result, operands.real)
        if reason is None and is_produced and isinstance(result, Tensor):
            self._produced[id(result)] = weakref.ref(result)
        elif reason is not None and not is_noted and (traits.is_heavy or _has_history(result)):
            self._host.note(reason.about(name_of(func)))
        return result

    def _defer_with_copy(
        self, func: TorchFunction, args: Args, kwargs: Kwargs, operands: Operands, shared: Tensor
    ) -> object:
        """Defer a call on a copy of ``shared``.

        Memory that PyTorch cannot resize may be a NumPy array's, which Python could change before the graph runs.
        """
        if any(target is shared for target in write_targets(traits_of(func).writes, args, kwargs)):
            return self._eagerly(func, args, kwargs, operands, obstacles.SHARED_MEMORY)
        copy = alike(shared)
        return self._handle(
            func, *tree_map_only(Tensor, lambda value: copy if value is shared else value, (args, kwargs))
        )

    def _append(self, branch: Branch, func: TorchFunction, args: Args, kwargs: Kwargs, operands: Operands) -> object:
        pending = self._pending
        if branch.call.written and self._checkpoints.region is not None:
            self._tree.checkpoints_write = True
        fresh = list(operands.fresh.values())
        if not (branch.call.written and pending.would_write_shared_memory(branch.call, fresh)):
            pending.guard_shared(fresh)
            result = pending.append(branch, fresh)
            if branch.call.recasts:
                return self._handle(as_subclass, (result, branch.call.kind), {})
            return result
        pending.rehearsal = None
        if not pending.path:
            return self._eagerly(func, args, kwargs, operands, obstacles.SHARED_MEMORY)
        self._break(obstacles.SHARED_MEMORY.about(name_of(func)))
        return self._handle(func, args, kwargs)

    def _defer_unknown(
        self, func: TorchFunction, args: Args, kwargs: Kwargs, operands: Operands, key: tuple[Any, ...]
    ) -> object:
        parent = self._pending.branch
        tree = self._tree
        if (reason := tree.barred.get((parent.serial, key))) is not None:
            return self._barred(func, args, kwargs, operands, reason)
        site = tuple(token[0] if _is_number(token) else token for token in key)
        variants = [branch for branch in list(parent.children.values()) if branch.site == site]
        if (lifted := self._lifted(func, args, kwargs)) is not None:
            # The variants are dropped, since each line that varies would otherwise double the number of graphs.
            for variant in variants:
                if not numbers.LIFTS[func].keeps_its_number(variant.call.args, variant.call.kwargs):
                    parent.remove(variant)
            return self._handle(*lifted)
        if len(variants) >= MOST_VARIANTS:
            return self._eagerly(func, args, kwargs, operands, obstacles.CHANGING_NUMBER)
        sizes = Sizes.of(func, operands.fresh.values())
        if not self._may_learn and tree.admits(parent, key, sizes):
            self._may_learn = True
            give_back_free_memory()
        if not self._may_learn:
            self._host.give_up()
            self._break(obstacles.RARE_SHAPES, directly=True)
            self._is_eager = True
            return self._unwatched(func, args, kwargs)
        try:
            function = SUBSTITUTES[func](args, kwargs) if func in SUBSTITUTES else func
            with OutsideModes():
                call = self._pending.learn(function, args, kwargs, operands)
        except NotDeferrableError as error:
            tree.barred.note((parent.serial, key), reason := error.reason)
        except Exception:
            # The call is made again outside this handler, so that the user's error is not chained to one of ours.
            reason = None
        else:
            branch = parent.children.setdefault(key, Branch(key, site, thread_state(), call, sizes))
            return self._append(branch, func, args, kwargs, operands)
        if reason is not None:
            return self._barred(func, args, kwargs, operands, reason)
        self.end_graph(directly=True)
        result = self._unwatched(func, args, kwargs)
        self._host.note(obstacles.UNSUPPORTED_CALL.about(name_of(func)))
        return result

    def _barred(self, func: TorchFunction, args: Args, kwargs: Kwargs, operands: Operands, reason: Reason) -> object:
        """Make a call that cannot join the pending graph. One on another device starts the next graph."""
        if reason is not obstacles.OTHER_DEVICE:
            return self._eagerly(func, args, kwargs, operands, reason)
        self._break(reason.about(name_of(func)))
        return self._handle(func, args, kwargs)

    def _lifted(self, func: Function, args: Args, kwargs: Kwargs) -> numbers.LiftedCall | None:
        """Return the call with tensors in place of its numbers, if this line has been seen with other numbers."""
        lift = numbers.LIFTS.get(func)
        if lift is None or not (given := lift.numbers_in(args, kwargs)):
            return None
        line = users_place(), len(self._pending.path), func
        if (first := self._tree.numbers.get(line, given)) == given:
            self._tree.numbers.note(line, first)
            return None
        self._tree.numbers.note(line, None)
        return lift.lifted(args, kwargs)


def _is_number(token: Any) -> bool:
    return type(token) is tuple and len(token) == 2 and type(token[0]) is type and token[0] in numbers.NUMBER_TYPES


def _foreign(operands: Operands) -> Tensor | None:
    """Return an operand whose class may change what the call computes."""
    return next((tensor for tensor in operands.real if override_in(type(tensor))), None)


def _has_history(result: object) -> bool:
    return any(tensor.grad_fn is not None for tensor in tensors_in(result))
