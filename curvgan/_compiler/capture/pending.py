"""The graph that is being collected: its calls so far, its inputs, and the placeholders that wait for it."""

import weakref
from collections.abc import Collection, Hashable, Iterable, Sequence, Set
from dataclasses import replace
from itertools import filterfalse, islice
from typing import Any

import torch
from torch import Tensor, nn

from curvgan._compiler.capture.draws import Draws
from curvgan._compiler.capture.learning import learn
from curvgan._compiler.capture.operands import CONSTANT_TYPES, Operands, token_of
from curvgan._compiler.capture.placeholders import Placeholder, class_of, link_of, settle
from curvgan._compiler.capture.stock import Stock, held_elsewhere, marked
from curvgan._compiler.capture.subclasses import class_of_results, override_in
from curvgan._compiler.capture.substitutes import alias
from curvgan._compiler.capture.tree import Branch
from curvgan._compiler.eager.rehearsal import Rehearsal
from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.custom_functions import CustomFunction
from curvgan._compiler.ir.graph import Call, Function, Ref, TensorForm
from curvgan._compiler.ir.obstacles import NotDeferrableError
from curvgan._compiler.ir.timing import STOPWATCH
from curvgan._core.errors import CurvganError
from curvgan._core.types import Args, Kwargs
from curvgan._rules.graph import nodes_behind
from curvgan._torch.memory import address_of
from curvgan._torch.private.hooks import has_any_hook, hooks_of
from curvgan._torch.private.modes import without_subclass_overrides
from curvgan._torch.private.tensors import dispatch_keys, version
from curvgan._torch.private.trees import tree_map_only
from curvgan._torch.undo.checksum import Checksum


def _is_bare_leaf(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf and not has_any_hook(tensor)


class Pending:
    """The calls that have been deferred since the last graph ended.

    Attributes:
        inputs: The user's own tensors, by number.
        numbers: Each input's number, by its id.
        starts: The address of each input's first entry.
        written: The inputs that the calls write into.
        written_storages: The addresses of their storages.
        placeholders: All that the calls have returned, by number.
        promoted: The ids of the inputs that will require a gradient once the graph has written into them.
        orphans: The inputs that require a gradient only for the sake of a penalty inside the graph.
        renewed: The ids of the weights that the call has changed through ``.data`` before using them.
        functions: The custom Functions among the calls.
        draws: The graph's random numbers, which must be settled before the inputs are read.
        layers: While a profile is taken, the layer that made each call.
        rehearsal: The eager run of the calls. It exists from the first call that the tree does not know.
    """

    renewed: Set[int] = frozenset()
    orphans: Set[int] = frozenset()
    promoted: Set[int] = frozenset()
    functions: Set[CustomFunction] = frozenset()
    is_checkpointed = False
    rehearsal: Rehearsal | None = None
    _was_swapped = False
    # These are for the trainable inputs whose memory may be a NumPy array's. Other such inputs are copied.
    _checksums: Sequence[Checksum] = ()
    _switched: Sequence[int] = ()  # These placeholders no longer have the form in which their calls return them.

    def __init__(self, root: Branch, stock: Stock) -> None:
        self.branch = root
        self.path: list[Branch] = []
        self.inputs: dict[int, Tensor] = {}
        self.numbers: dict[int, int] = {}
        self.starts: dict[int, int] = {}
        self.written: dict[int, Tensor] = {}
        self.written_storages: set[int] = set()
        self.placeholders: dict[int, Tensor] = {}
        self.draws = Draws()
        self.layers: list[Hashable] = []
        self._stock = stock
        self._stopwatch = STOPWATCH.get()
        self._versions: list[int] = []  # These are in the order of `starts`.
        self._storages: list[int] = []  # These addresses are in that order too, and are read on demand.

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(branch.call for branch in self.path)

    @property
    def device(self) -> torch.device | None:
        """The one device on which the calls work, once that is known."""
        return self.branch.call.device if self.path else None

    def users_of(self, address: int) -> int:
        """Return how many of the user's tensors among the inputs lie in the storage at this address."""
        if len(self._storages) < len(self.starts):
            new = map(self.inputs.__getitem__, islice(self.starts, len(self._storages), None))
            self._storages += map(torch.UntypedStorage.data_ptr, map(Tensor.untyped_storage, new))
        return self._storages.count(address)

    def alive(self) -> dict[int, Tensor]:
        """Return the placeholders that Python still holds."""
        return held_elsewhere(self.placeholders)

    def take_outputs(self) -> dict[int, Tensor]:
        """Return the placeholders that Python still holds. They leave the stock, with all that cannot serve again."""
        outputs = self.alive()
        for number in {*outputs, *marked(self.placeholders), *self._switched}:
            del self._stock[link_of(self.placeholders[number]).place]
        return outputs

    def weights(self) -> list[int]:
        """Return the inputs that an optimizer may update. A frozen parameter is one, since it may be another's."""
        return [
            number
            for number, tensor in self.inputs.items()
            if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
        ]

    def drop_orphans(self, candidates: Collection[int]) -> None:
        """Find the leaves, among those with these ids, that nothing else holds.

        Nobody can read their ``.grad``, so it need not be computed.
        """
        for number in {self.numbers[key] for key in candidates if key in self.numbers}:
            if _is_bare_leaf(self.inputs[number]):
                original = weakref.ref(self.inputs[number])
                self.inputs[number] = self.inputs[number].detach().requires_grad_()
                if (held := original()) is None:
                    self.orphans = {*self.orphans, number}
                else:
                    self.inputs[number] = held

    def require_unchanged(self) -> None:
        """Raise if an input has changed.

        A write that the capture sees ends the graph first, so this catches the rest.
        """
        given = list(map(self.inputs.__getitem__, self.starts))
        has_moved = self._was_swapped or list(map(Tensor.data_ptr, given)) != list(self.starts.values())
        if has_moved or list(map(version, given)) != self._versions or not all(map(Checksum.holds, self._checksums)):
            raise CurvganError(
                "NumPy, swap_tensors, an extension or another thread changed a tensor that a compiled "
                "function had yet to read. Make that change before or after the compiled call, or use a copy."
            )
        self._checksums = ()

    def is_waiting(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Placeholder) and link_of(tensor).end_graph is self._stock.end_graph

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self.numbers

    def is_unwritten(self, tensor: Tensor) -> bool:
        return self.numbers.get(id(tensor)) not in self.written

    def release(self, tensor: Tensor) -> None:
        """Forget that this tensor is an input, so that its next use makes it a new one."""
        del self.numbers[id(tensor)]

    def read(self, args: Args, kwargs: Kwargs) -> Operands:
        operands = Operands()
        self._read(args, operands)
        if kwargs:
            operands.tokens.append(("keywords", tuple(kwargs)))
            self._read(kwargs.values(), operands)
        if operands.kinds:
            operands.is_unusual |= class_of_results(operands.kinds) is None
        return operands

    def _read(self, values: Iterable[Any], operands: Operands) -> None:
        tokens = operands.tokens
        for value in values:
            kind = type(value)
            if isinstance(value, Placeholder):
                link = link_of(value)
                if link.end_graph is self._stock.end_graph:
                    tokens.append(link.number)
                    operands.waits = True
                    if kind is not Placeholder:
                        operands.kinds += (class_of(value),)
                    continue
                settle(value)
                kind = type(value)
            if kind is Tensor or kind is nn.Parameter or (issubclass(kind, Tensor) and not override_in(kind)):
                if kind is not Tensor and kind is not nn.Parameter:
                    operands.kinds += (kind,)
                number = self.numbers.get(id(value))
                if number is None:
                    number = self._read_fresh(value, operands)
                else:
                    operands.waits |= number in self.written
                    self._was_swapped |= value.data_ptr() != self.starts[number]
                tokens.append(number)
                operands.real.append(value)
            elif kind in CONSTANT_TYPES:
                tokens.append(token_of(value))
            elif kind is tuple or kind is list:
                tokens.append((kind, len(value)))
                self._read(value, operands)
            elif kind is slice and not any(isinstance(end, Tensor) for end in (value.start, value.stop, value.step)):
                tokens.append((kind, 3))
                self._read((value.start, value.stop, value.step), operands)
            else:
                self._read_unusual(value, operands)

    def _read_unusual(self, value: object, operands: Operands) -> None:
        operands.is_unusual = True
        if isinstance(value, Tensor):
            operands.real.append(value)
            operands.overlaps_a_write |= address_of(value) in self.written_storages
        elif isinstance(value, slice):
            self._read((value.start, value.stop, value.step), operands)
        elif isinstance(value, tuple | list | dict):
            self._read(value.values() if isinstance(value, dict) else value, operands)

    def _read_fresh(self, tensor: Tensor, operands: Operands) -> int:
        for number, other in operands.fresh.items():
            if other is tensor:
                return number
        operands.fresh[number := self._count() + len(operands.fresh)] = tensor
        try:
            storage = tensor.untyped_storage()
            shape = tensor.shape
            strides = tensor.stride()
            address = storage.data_ptr()
        except RuntimeError:  # The tensor is sparse or nested, or it is a transform's wrapper.
            operands.is_unusual = True
            return number
        trains = tensor.requires_grad
        operands.forms += shape, strides, tensor.dtype, tensor.device, trains, tensor.is_leaf, dispatch_keys(tensor)
        operands.forms += (class_of_results([type(tensor)]),)
        if not trains and not storage.resizable():
            operands.exposed += (tensor,)
        if address in self.written_storages:
            operands.overlaps_a_write = True
        return number

    def _count(self) -> int:
        return len(self.inputs) + len(self.placeholders)

    def learn(self, function: Function, args: Args, kwargs: Kwargs, operands: Operands) -> Call:
        numbers = self.numbers | {id(tensor): number for number, tensor in operands.fresh.items()}
        given: dict[int | None, Tensor] = {}

        def as_ref(value: Tensor) -> Ref:
            number = link_of(value).number if isinstance(value, Placeholder) else numbers[id(value)]
            given[number] = value
            return Ref(number)

        rehearsal = self.rehearsed()
        # If the call fails, the rehearsal is spoiled. So it is only put back once the call has succeeded.
        self.rehearsal = None
        forms = {number: TensorForm.of(tensor) for number, tensor in operands.fresh.items()}
        for number, tensor in operands.fresh.items():
            rehearsal.stand_in(number, tensor, forms[number])
        args, kwargs = tree_map_only(Tensor, as_ref, (args, kwargs))
        call = learn(rehearsal, function, args, kwargs, inputs=forms, first_free=self._count() + len(forms))
        if call.device is not None and self.device not in (None, call.device):
            raise NotDeferrableError(obstacles.OTHER_DEVICE)
        self.rehearsal = rehearsal
        kind: Any = args[1] if function is alias else class_of_results(operands.kinds)
        returned = given.get(call.results[0]) if call.container is None else None
        recasts = returned is not None and not isinstance(returned, kind)
        return replace(call, device=call.device or self.device, kind=kind, recasts=recasts)

    def rehearsed(self) -> Rehearsal:
        """Return the rehearsal, brought up to the last call."""
        self.draws.settle()
        rehearsal = self.rehearsal or Rehearsal()
        self.rehearsal = None
        if rehearsal.done < len(self.path):
            for branch in self.path[rehearsal.done :]:
                for number, form in branch.call.inputs.items():
                    rehearsal.stand_in(number, self.inputs[number], form)
            rehearsal.run(self.calls, keep=self.alive())
        rehearsal.forget(list((self.placeholders.keys() & rehearsal.values.keys()).difference(self.alive())))
        self.rehearsal = rehearsal
        return rehearsal

    def would_write_shared_memory(self, call: Call, fresh: Sequence[Tensor]) -> bool:
        """Whether the call writes into an input that overlaps another. ``fresh`` are the inputs that it brings.

        A graph treats its inputs as separate tensors, so the other input would miss that write.
        """
        addresses = list(map(address_of, fresh)) if fresh else []
        # An input that is written already has been looked at, and no later one may overlap it.
        for number in filterfalse(self.written.__contains__, call.written):
            is_known = number in self.inputs
            address = address_of(self.inputs[number]) if is_known else addresses[number - self._count()]
            if address and self.users_of(address) + addresses.count(address) > 1:
                return True
        return False

    def append(self, branch: Branch, fresh: Sequence[Tensor]) -> object:
        """Add the branch's call with the inputs that it brings, and return what the user's code gets from it."""
        if fresh:
            for number, tensor in zip(branch.call.inputs, fresh, strict=False):
                self.inputs[number] = tensor
                self.numbers[id(tensor)] = number
                self.starts[number] = tensor.data_ptr()
                self._versions.append(version(tensor))
        # The writes are noted first. After Ctrl-C the path's calls still run, and a rollback must know of their writes.
        if branch.call.has_effects:
            self._note_effects(branch.call)
        self.branch = branch
        self.path.append(branch)
        if self._stopwatch is not None:
            self.layers.append(self._stopwatch.current_layer())
        if (made := branch.only_result) is None:
            return self._all_results(branch)
        blank = self._stock[made]
        self.placeholders[made.number] = blank
        return blank

    def guard_shared(self, fresh: Sequence[Tensor]) -> None:
        """Take a checksum of each new input that trains, and whose memory may be a NumPy array's."""
        for tensor in fresh:
            if tensor.requires_grad and not tensor.untyped_storage().resizable():
                self._checksums = [*self._checksums, Checksum([tensor])]

    def _all_results(self, branch: Branch) -> object:
        call: Call = branch.call
        for made in branch.made:
            self.placeholders[made.number] = self._stock[made]
        if call.container is None:
            return self._value(call.results[0])
        return call.container(list(map(self._value, call.results)))

    def _value(self, number: int | None) -> Tensor | None:
        if number is None:
            return None
        return self.inputs[number] if number in self.inputs else self.placeholders[number]

    def _note_effects(self, call: Call) -> None:
        for draw in call.draws:
            self.inputs[draw.number] = self.draws.take(call, draw)
        for number in filterfalse(self.written.__contains__, call.written):
            self.written[number] = self.inputs[number]
            # An empty storage has the address zero, and overlaps nothing.
            self.written_storages.add(address_of(self.inputs[number]) or -1)
        for number, flag in call.switched:
            if number in self.inputs:
                self.promoted = {*self.promoted, id(self.inputs[number])}
            else:
                self._switched = [*self._switched, number]
                with without_subclass_overrides():
                    self.placeholders[number].requires_grad_(flag)
        if type(call.function) is CustomFunction:
            self.functions = {*self.functions, call.function}

    def contains_every_path(self, targets: Sequence[Tensor], operands: Operands) -> bool:
        """Whether a gradient in ``targets`` flows through this graph alone, and meets no hook."""
        real = [target for target in targets if not isinstance(target, Placeholder)]
        if any(hooks_of(target) or target.retains_grad for target in real):
            return False
        computed = [t for t in (*self.inputs.values(), *operands.fresh.values()) if t.grad_fn is not None]
        for target in real if computed else ():
            nodes = nodes_behind([tensor for tensor in computed if tensor is not target])
            if any(node is target.grad_fn or getattr(node, "variable", None) is target for node in nodes):
                return False
        return True
