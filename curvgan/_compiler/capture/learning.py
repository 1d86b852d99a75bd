"""Finds out what a call does, by making it once in a rehearsal and watching each operator that it runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from curvgan._compiler.capture.functions import SWITCHES, is_shaped_by_values
from curvgan._compiler.capture.probing import probe
from curvgan._compiler.eager.rehearsal import Rehearsal, Storage
from curvgan._compiler.eager.replay import is_draw
from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.custom_functions import CustomFunction
from curvgan._compiler.ir.graph import Call, Draw, Function, Launches, Modes, Ref, TensorForm, name_of
from curvgan._compiler.ir.obstacles import NotDeferrableError, Reason
from curvgan._core.types import Args, Kwargs
from curvgan._torch.intercept import on_each_operator
from curvgan._torch.memory import storage_of
from curvgan._torch.private.operators import AtenOperator, family, is_alias
from curvgan._torch.private.trees import tensors_in, tree_leaves
from curvgan._torch.undo.generators import rewinder_of
from curvgan._torch.undo.writes import advanced_statistics, operator_targets

aten = torch.ops.aten

_HEAVY = {"convolution", "convolution_backward", "mm", "bmm", "addmm", "baddbmm", "_trilinear"}
# The gradients of these operators are views of the gradient that they receive.
_FREE_BACKWARD = {"add", "sub", "cat", "stack", "clone", "copy", "sum"}
# These operators are never deferred. The first two raise errors that the user's code may catch, and the others'
# derivatives must be refused where singular values or eigenvalues tie.
_CHECKING = "_assert", "_linalg_check_errors", "_linalg_svd", "_linalg_eig", "linalg_eig"
# Our rules for these functions declare their writes to running statistics in a trace.
_RULED_NORMS = {"batch_norm", "instance_norm", "_batch_norm"}


def learn(
    rehearsal: Rehearsal,
    function: Function,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    inputs: Mapping[int, TensorForm],
    first_free: int,
) -> Call:
    """Make a new call in the rehearsal, and return a record of what it does.

    The arguments hold a ``Ref`` in place of each tensor. ``inputs`` are the graph's new inputs, which the rehearsal has
    taken already. The random generators are left as they were. After an error the rehearsal is of no further use.
    """
    refs = tree_leaves((args, kwargs))
    operands = {ref.number: rehearsal.values[ref.number] for ref in refs if type(ref) is Ref}
    if type(function) is CustomFunction:
        probe(function, *rehearsal.resolved((args, kwargs)))
    before = {number: _Before(tensor) for number, tensor in operands.items()}
    flags = {number: value.requires_grad for number, value in rehearsal.values.items()}
    watcher = _Watcher(rehearsal, function, first_free)
    modes = Modes.current()
    try:
        # Entering the modes anew turns autocast's cache of weights off.
        with on_each_operator(watcher), modes.entered():
            found = rehearsal.invoke(function, args, kwargs)
    finally:
        watcher.rewind_generators()

    results = list(found) if isinstance(found, tuple | list) else [found]
    numbers = {id(tensor): number for number, tensor in operands.items()}
    made: dict[int, Tensor] = {}
    for result in results:
        if result is not None and id(result) not in numbers:
            _require(isinstance(result, Tensor), obstacles.READS_VALUES)
            _require(type(result) is Tensor, obstacles.UNUSUAL_TENSOR)
            _require(result.layout == torch.strided and not result.is_nested, obstacles.UNUSUAL_TENSOR)
            numbers[id(result)] = first_free + len(watcher.draws) + len(made)
            made[numbers[id(result)]] = result
    _require(bool(results) and (any(r is not None for r in results) or watcher.works or function in SWITCHES))
    for number, tensor in operands.items():
        _require(before[number].has_window_of(tensor))
        _require(number not in rehearsal.cut_off or before[number].node is tensor.grad_fn)
    is_view = _is_view(function, watcher, [*operands.values()], results, [*made.values()])
    switched = tuple((n, not flag) for n, flag in flags.items() if rehearsal.values[n].requires_grad != flag)

    call = Call(
        function=function,
        args=args,
        kwargs=kwargs,
        modes=modes,
        operands=tuple(operands),
        inputs={**inputs, **watcher.drawn},
        draws=tuple(watcher.draws),
        results=tuple(None if result is None else numbers[id(result)] for result in results),
        container=type(found) if isinstance(found, tuple | list) else None,
        made={number: TensorForm.of(tensor) for number, tensor in made.items()},
        written=tuple(watcher.written),
        switched=switched,
        is_view=is_view,
        is_heavy=watcher.is_heavy,
        has_effects=bool(watcher.draws or watcher.written or switched) or type(function) is CustomFunction,
        place=obstacles.users_place(),
        device=_device_of([*operands.values()], [result for result in results if result is not None]),
        launches=Launches(watcher.launches, watcher.backward_launches if modes.grad else 0),
    )
    rehearsal.record(call, results)
    return call


def _require(condition: bool, reason: Reason = obstacles.UNSUPPORTED_CALL) -> None:
    if not condition:
        raise NotDeferrableError(reason)


def _device_of(operands: Sequence[Tensor], results: Sequence[Tensor]) -> torch.device | None:
    """Return the device on which a call works. It may bring tensors from the host, but from nowhere else."""
    devices = {tensor.device for tensor in (*operands, *results) if not tensor.is_cpu}
    if not devices:
        return torch.device("cpu") if any(tensor.dim() for tensor in (*operands, *results)) else None
    # A call without results writes into its first operand.
    targets = results or operands[:1]
    _require(len(devices) == 1 and not any(tensor.is_cpu for tensor in targets), obstacles.CHANGES_DEVICE)
    return devices.pop()


class _Before:
    def __init__(self, tensor: Tensor) -> None:
        self._window = (tensor.shape, tensor.stride(), storage_of(tensor))
        self.node = tensor.grad_fn

    def has_window_of(self, tensor: Tensor) -> bool:
        return self._window == (tensor.shape, tensor.stride(), storage_of(tensor))


def _is_view(
    function: Function, watcher: "_Watcher", operands: Sequence[Tensor], results: Sequence[Any], made: Sequence[Tensor]
) -> bool:
    """Whether the call only makes views of its operands.

    This also refuses a call that shares memory in another way, or that reads an operand without running an operator on
    it.
    """
    if function is torch.autograd.grad or function in SWITCHES:
        return False
    given = set(map(storage_of, operands))
    returned = {storage_of(result) for result in results if result is not None}
    name = name_of(function)
    takes_a_form = name.endswith("_as") or name == "to"
    read = operands[:1] if takes_a_form else operands[1:] if name in ("new", "new_tensor") else operands
    _require(all(storage_of(t) in watcher.read or storage_of(t) in returned for t in read), obstacles.READS_VALUES)
    shared = [storage_of(tensor) in given for tensor in made]
    if made and all(shared) and not watcher.works:
        return True
    _require(not any(shared) and len(set(map(storage_of, made))) == len(made))
    return False


class _Watcher:
    """Watches each operator of a call, and raises before one runs that cannot be deferred."""

    def __init__(self, rehearsal: Rehearsal, function: Function, first_free: int) -> None:
        self._rehearsal = rehearsal
        self._function = function
        self._first_free = first_free
        self._rewinds: list[Callable[[], object]] = []
        self.draws: list[Draw] = []
        self.drawn: dict[int, TensorForm] = {}
        self.read: set[Storage] = set()
        self.written: dict[int, None] = {}
        self.works = False
        self.is_heavy = False
        self.launches = 0
        self.backward_launches = 0

    def __call__(self, operator: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        name = family(operator)
        _require(operator.namespace == "aten", obstacles.FOREIGN_FUNCTION)
        _require(torch.Tag.data_dependent_output not in operator.tags, obstacles.READS_VALUES)
        _require(not is_shaped_by_values(operator, args, kwargs), obstacles.SHAPED_BY_VALUES)
        _require(not name.startswith(_CHECKING), obstacles.CHECKS_VALUES)
        if not is_alias(operator):
            self.works = True
            self.is_heavy = self.is_heavy or name in _HEAVY or "attention" in name
            operands = tensors_in((args, kwargs))
            self._count_launches(name, operands)
            self.read.update(map(storage_of, operands))
        _require(name != "batch_norm_update_stats")
        _require(name_of(self._function) in _RULED_NORMS or not advanced_statistics(operator, args, kwargs))
        for target in operator_targets(operator, args, kwargs):
            self._note_write(target)
        return self._draw(operator, args, kwargs) if is_draw(operator, args, kwargs) else operator(*args, **kwargs)

    def _count_launches(self, name: str, operands: Sequence[Tensor]) -> None:
        if "empty" not in name:
            self.launches += 1
            trained = sum(operand.requires_grad for operand in operands)
            self.backward_launches += trained if name in _HEAVY else trained and name not in _FREE_BACKWARD

    def _note_write(self, target: Tensor) -> None:
        number = self._rehearsal.owners.get(storage_of(target))
        if number is not None:
            value = self._rehearsal.values[number]
            _require(value is not self._rehearsal.sources.get(number), obstacles.WRITES_A_PARAMETER)
            self.written[number] = None

    def _draw(self, operator: AtenOperator, args: Args, kwargs: Kwargs) -> object:
        drops = operator is aten.native_dropout.default
        name = operator.overloadpacket.__name__
        tensors = tensors_in((args, kwargs))
        takes_a_form = drops or name.endswith(("_", "_like"))
        _require(not tensors or (len(tensors) == 1 and takes_a_form), obstacles.DRAWS_BY_VALUES)
        like = TensorForm.of(tensors[0]) if tensors else None
        device = like.device if like else torch.device(kwargs.get("device") or "cpu")
        self._rewinds.append(rewinder_of(kwargs.get("generator") or device))
        result = operator(*args, **kwargs)
        draw = Draw(self._first_free + len(self.draws), operator, like, tuple(args[len(tensors) :]), dict(kwargs))
        self.draws.append(draw)
        self.drawn[draw.number] = TensorForm.of(result[1] if drops else result)._replace(
            requires_grad=False, is_leaf=True
        )
        return result

    def rewind_generators(self) -> None:
        for rewind in reversed(self._rewinds):
            rewind()
