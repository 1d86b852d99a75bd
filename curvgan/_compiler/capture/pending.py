"""The graph that is being collected: its calls so far, its inputs, and the placeholders that wait for it."""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curvgan._compiler.capture.draws import Draws
from curvgan._compiler.capture.learning import learn
from curvgan._compiler.capture.numbers import NUMBER_TYPES
from curvgan._compiler.capture.placeholders import LINK, Link, Placeholder, placeholder, settle
from curvgan._compiler.capture.tree import Branch
from curvgan._compiler.custom_functions import CustomFunction
from curvgan._compiler.graph import Call, Function, Ref, TensorForm, map_arguments
from curvgan._compiler.rehearsal import Rehearsal
from curvgan._compiler.timing import STOPWATCH
from curvgan._errors import CurvganError
from curvgan._rules.graph import nodes_behind
from curvgan._state.checksum import Checksum
from curvgan._torch_internals.hooks import has_any_hook, hooks_of
from curvgan._torch_internals.modes import without_subclass_overrides
from curvgan._torch_internals.tensors import dispatch_keys, version
from curvgan._types import Args, Kwargs

_CONSTANT_TYPES = frozenset(
    {
        *(type(None), type(...), bool, np.bool_, complex, str, range, torch.Size),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator, type(torch.FloatTensor)),
    }
)


class Operands:
    """One call's arguments, described in terms of the pending graph.

    Attributes:
        tokens: The arguments' part of the key in the tree: a number for each tensor, and a pair for anything else.
        real: The tensors that have values.
        fresh: Those real tensors that are not yet inputs of the graph, by the number that each would get.
        forms: The rest of the key, which is everything that a graph would assume about the fresh tensors.
        addresses: The addresses of the fresh tensors' storages.
        exposed: The fresh tensors whose memory may be a NumPy array's, and which nothing trains.
        waits: Whether one argument is a placeholder, or an input that the graph has written into.
        overlaps_a_write: Whether another argument shares memory with such a written input.
        is_unusual: Whether there is an argument that a graph cannot hold.
    """

    forms: tuple[Hashable, ...] = ()
    addresses: tuple[int, ...] = ()
    exposed: tuple[Tensor, ...] = ()
    waits = False
    overlaps_a_write = False
    is_unusual = False

    def __init__(self) -> None:
        self.tokens: list[object] = []
        self.real: list[Tensor] = []
        self.fresh: dict[int, Tensor] = {}

    @property
    def trains(self) -> bool:
        """Whether there is a parameter, or another real tensor that requires a gradient."""
        return any(type(tensor) is nn.Parameter or tensor.requires_grad for tensor in self.real)


def address_of(tensor: Tensor) -> int:
    """Return the address of the tensor's whole storage, or zero if it has none of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):  # A lazy module's parameter raises the ValueError.
        return 0


def _is_bare_leaf(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf and not has_any_hook(tensor)


class Pending:
    """The calls that have been deferred since the last graph ended.

    Attributes:
        inputs: The user's own tensors, by number.
        users: For each storage's address, the inputs that lie in it.
        promoted: The ids of the inputs that will require a gradient once the graph has written into them.
        orphans: The inputs that require a gradient only for the sake of a penalty inside the graph.
        renewed: The ids of the weights that the call has changed through ``.data`` before using them.
        functions: The custom Functions among the calls.
        draws: The graph's random numbers, which must be settled before the inputs are read.
        layers: While a profile is taken, the layer that made each call.
        rehearsal: The eager run of the calls. It exists from the first call that the tree does not know.
    """

    def __init__(self, root: Branch, end_graph: Callable[[], None]) -> None:
        self.branch = root
        self.end_graph = end_graph
        self.path: list[Branch] = []
        self.inputs: dict[int, Tensor] = {}
        self.users: dict[int, list[int]] = {}
        self.promoted: set[int] = set()
        self.orphans: set[int] = set()
        self.renewed: Set[int] = frozenset()
        self.functions: set[CustomFunction] = set()
        self.draws = Draws()
        self.is_checkpointed = False
        self.rehearsal: Rehearsal | None = None
        self.layers: list[Hashable] = []
        self._stopwatch = STOPWATCH.get()
        self._numbers: dict[int, int] = {}  # This maps each input's id to its number.
        self._placeholders: dict[int, weakref.ref[Tensor]] = {}
        self._written_inputs: set[int] = set()
        self._written: set[int] = set()  # These are the addresses of the written inputs' storages.
        self._versions: dict[int, int] = {}
        self._starts: dict[int, int] = {}  # These are the addresses of the inputs' first entries.
        self._was_swapped = False
        # These are for the trainable inputs whose memory may be a NumPy array's. Other such inputs are copied.
        self._checksums: list[Checksum] = []
        self._count = 0

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(branch.call for branch in self.path)

    def alive(self) -> dict[int, Tensor]:
        """Return the placeholders that Python still holds."""
        return {number: blank for number, ref in self._placeholders.items() if (blank := ref()) is not None}

    def weights(self) -> list[int]:
        """Return the inputs that an optimizer may update. A frozen parameter is one, since it may be another's."""
        return [
            number
            for number, tensor in self.inputs.items()
            if type(tensor) is nn.Parameter or (tensor.requires_grad and tensor.is_leaf)
        ]

    def drop_orphans(self, candidates: Collection[int]) -> None:
        """Find the leaves, among those with these ids, that nothing else holds.

        Nobody can read their ``.grad``, so it need not be computed.
        """
        for number in {self._numbers[key] for key in candidates if key in self._numbers}:
            if _is_bare_leaf(self.inputs[number]):
                original = weakref.ref(self.inputs[number])
                self.inputs[number] = self.inputs[number].detach().requires_grad_()
                if (held := original()) is None:
                    self.orphans.add(number)
                else:
                    self.inputs[number] = held

    def require_unchanged(self) -> None:
        """Raise if an input has changed.

        A write that the capture sees ends the graph first, so this catches the rest.
        """
        is_intact = all(
            version(self.inputs[number]) == seen and self.inputs[number].data_ptr() == self._starts[number]
            for number, seen in self._versions.items()
        )
        if self._was_swapped or not is_intact or not all(checksum.holds() for checksum in self._checksums):
            raise CurvganError(
                "NumPy, swap_tensors, TorchScript, an extension or another thread changed a tensor that a compiled "
                "function had yet to read. Make that change before or after the compiled call, or use a copy."
            )
        self._checksums = []

    def is_waiting(self, tensor: Tensor) -> bool:
        return type(tensor) is Placeholder and tensor.__dict__[LINK].end_graph is self.end_graph

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._numbers

    def is_unwritten(self, tensor: Tensor) -> bool:
        return self._numbers.get(id(tensor)) not in self._written_inputs

    def release(self, tensor: Tensor) -> None:
        """Forget that this tensor is an input, so that its next use makes it a new one."""
        del self._numbers[id(tensor)]

    def read(self, args: Args, kwargs: Kwargs) -> Operands:
        operands = Operands()
        self._read(args, operands)
        if kwargs:
            operands.tokens.append(("keywords", tuple(kwargs)))
            self._read(kwargs.values(), operands)
        return operands

    def _read(self, values: Iterable[Any], operands: Operands) -> None:
        tokens = operands.tokens
        for value in values:
            kind = type(value)
            if kind is Placeholder:
                link = value.__dict__[LINK]
                if link.end_graph is self.end_graph:
                    tokens.append(link.number)
                    operands.waits = True
                    continue
                settle(value)
                kind = Tensor
            if kind is Tensor or kind is nn.Parameter:
                number = self._numbers.get(id(value))
                if number is None:
                    number = self._read_fresh(value, operands)
                else:
                    operands.waits |= number in self._written_inputs
                    self._was_swapped |= value.data_ptr() != self._starts[number]
                tokens.append(number)
                operands.real.append(value)
            elif kind in NUMBER_TYPES:
                # The number is keyed as text where equality would mislead: 0.0 equals -0.0, and NaN differs from
                # itself.
                tokens.append((kind, value if value and value == value else str(value)))
            elif kind in _CONSTANT_TYPES:
                tokens.append((kind, value))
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
            operands.overlaps_a_write |= address_of(value) in self._written
        elif isinstance(value, slice):
            self._read((value.start, value.stop, value.step), operands)
        elif isinstance(value, tuple | list | dict):
            self._read(value.values() if isinstance(value, dict) else value, operands)

    def _read_fresh(self, tensor: Tensor, operands: Operands) -> int:
        for number, other in operands.fresh.items():
            if other is tensor:
                return number
        operands.fresh[number := self._count + len(operands.fresh)] = tensor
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
        operands.addresses += (address,)
        if not trains and not storage.resizable():
            operands.exposed += (tensor,)
        if address in self._written:
            operands.overlaps_a_write = True
        return number

    def learn(self, function: Function, args: Args, kwargs: Kwargs, operands: Operands) -> Call:
        numbers = self._numbers | {id(tensor): number for number, tensor in operands.fresh.items()}

        def as_ref(value: object) -> object:
            if type(value) is Placeholder:
                return Ref(value.__dict__[LINK].number)
            return Ref(numbers[id(value)]) if isinstance(value, Tensor) else value

        rehearsal = self.rehearsed()
        # If the call fails, the rehearsal is spoiled. So it is only put back once the call has succeeded.
        self.rehearsal = None
        forms = {number: TensorForm.of(tensor) for number, tensor in operands.fresh.items()}
        for number, tensor in operands.fresh.items():
            rehearsal.stand_in(number, tensor, forms[number])
        args, kwargs = map_arguments(as_ref, (args, kwargs))
        call = learn(rehearsal, function, args, kwargs, inputs=forms, first_free=self._count + len(forms))
        self.rehearsal = rehearsal
        return call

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
        held = self._placeholders
        rehearsal.forget([number for number in rehearsal.values if number in held and held[number]() is None])
        self.rehearsal = rehearsal
        return rehearsal

    def would_write_shared_memory(self, call: Call, operands: Operands) -> bool:
        """Whether the call writes into an input that overlaps another.

        A graph treats its inputs as separate tensors, so the other input would miss that write.
        """
        for number in call.written:
            address = address_of(operands.fresh[number] if number in operands.fresh else self.inputs[number])
            if address and len(self.users.get(address, ())) + operands.addresses.count(address) > 1:
                return True
        return False

    def append(self, branch: Branch, operands: Operands) -> object:
        """Add the branch's call, and return what the user's code gets from it."""
        call: Call = branch.call
        if call.inputs:
            for (number, tensor), address in zip(operands.fresh.items(), operands.addresses, strict=True):
                self.inputs[number] = tensor
                self._numbers[id(tensor)] = number
                self.users.setdefault(address, []).append(number)
                self._versions[number] = version(tensor)
                self._starts[number] = tensor.data_ptr()
                if tensor.requires_grad and not tensor.untyped_storage().resizable():
                    self._checksums.append(Checksum([tensor]))
            for draw in call.draws:
                self.inputs[draw.number] = self.draws.take(call, draw)
        for number in call.written:
            self._written_inputs.add(number)
            # An empty storage has the address zero, and overlaps nothing.
            self._written.add(address_of(self.inputs[number]) or -1)
        for number, flag in call.switched:
            self._switch(number, flag)
        if type(call.function) is CustomFunction:
            self.functions.add(call.function)
        self.branch = branch
        self.path.append(branch)
        if self._stopwatch is not None:
            self.layers.append(self._stopwatch.current_layer())
        self._count += len(call.inputs) + len(call.made)
        if call.container is None:
            return self._result(call, call.results[0])
        return call.container([self._result(call, number) for number in call.results])

    def _result(self, call: Call, number: int | None) -> Tensor | None:
        if number is None or number not in call.made or number in self._placeholders:
            return self._earlier(number)
        blank = placeholder(call.made[number], Link(self.end_graph, number))
        self._placeholders[number] = weakref.ref(blank)
        return blank

    def _earlier(self, number: int | None) -> Tensor | None:
        if number is None:
            return None
        return self.inputs[number] if number in self.inputs else self._placeholders[number]()

    def _switch(self, number: int, flag: bool) -> None:
        if number in self.inputs:
            self.promoted.add(id(self.inputs[number]))
        elif (blank := self._earlier(number)) is not None:
            with without_subclass_overrides():
                blank.requires_grad_(flag)

    def contains_every_path(self, targets: Sequence[Tensor], operands: Operands) -> bool:
        """Whether a gradient in ``targets`` flows through this graph alone, and meets no hook."""
        real = [target for target in targets if type(target) is not Placeholder]
        if any(hooks_of(target) or target.retains_grad for target in real):
            return False
        computed = [t for t in (*self.inputs.values(), *operands.fresh.values()) if t.grad_fn is not None]
        for target in real if computed else ():
            nodes = nodes_behind([tensor for tensor in computed if tensor is not target])
            if any(node is target.grad_fn or getattr(node, "variable", None) is target for node in nodes):
                return False
        return True
