"""What a capture hands on: the user's calls as a graph, and the derivatives that are asked of it.

Every tensor in a graph is a *value* with a number. Inputs and results share one count, in order of appearance.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from curvgan._torch.copies import copy_all, takes_launches
from curvgan._torch.private.threads import current_casts

if TYPE_CHECKING:
    from torch.types import Number

Function = Callable[..., Any]


class TensorForm(NamedTuple):
    """Everything that a graph assumes about a tensor, which is everything but its values."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, tensor: Tensor) -> TensorForm:
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf)

    def blank(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def filled(self, values: Tensor | Number) -> Tensor:
        """Return a new tensor with exactly these strides, on which compiled code and the user's ``view`` both rely."""
        tensor = self.blank()
        distinct = without_repeats(self.strides)
        if isinstance(values, Tensor):
            (tensor[distinct] if distinct else tensor).copy_(values[distinct] if distinct else values)
        else:
            tensor[distinct].fill_(values)
        return tensor

    def __str__(self) -> str:
        kind = str(self.dtype).removeprefix("torch.")
        return f"{kind}{list(self.shape)}{', requires grad' if self.requires_grad else ''}"


def without_repeats(strides: Sequence[int]) -> tuple[slice, ...]:
    """Return an index that leaves out the repeats of an expanded tensor, since those cannot be written to."""
    return tuple(slice(None) if stride else slice(1) for stride in strides) if 0 in strides else ()


def in_order_of(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Return a dense tensor whose axes lie in the order of these strides. It is copied only if that is needed."""
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis] if all(strides) else axis)
    if order == sorted(order):
        return tensor.contiguous()
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.dim())])


def alike(tensor: Tensor) -> Tensor:
    """Return a detached copy with the very same strides."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    copy = tensor.clone()
    return copy if copy.stride() == tensor.stride() else TensorForm.of(tensor).filled(tensor)


def all_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Do what ``alike`` does for each tensor, in a few kernel launches."""
    if not (tensors and takes_launches(tensors[0])):
        return list(map(alike, tensors))
    copies = blanks_like(tensors)
    overwrite(copies, [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors])
    return copies


def with_copies(tensors: Sequence[Tensor], positions: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the tensors with a copy at each of these positions, and those copies."""
    replaced = list(tensors)
    copies = all_alike([tensors[place] for place in positions])
    for place, copy in zip(positions, copies, strict=True):
        replaced[place] = copy
    return replaced, copies


def blanks_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors]


def overwrite(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target. If a target is expanded, each of its entries is written only once."""
    targets = list(targets)
    sources = list(sources)
    for place, target in enumerate(targets):
        if distinct := without_repeats(target.stride()):
            targets[place] = target[distinct]
            sources[place] = sources[place][distinct]
    copy_all(targets, sources)


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands for a value among a call's arguments.

    With ``is_source``, it stands for the value as it was when its history began, which is the tensor to differentiate
    in.
    """

    number: int
    is_source: bool = False

    def __repr__(self) -> str:
        return f"{'source ' if self.is_source else ''}%{self.number}"


class Modes(NamedTuple):
    """The switches of the calling thread that change what a call computes."""

    grad: bool
    casts: tuple[tuple[str, torch.dtype], ...]  # This has an entry for each kind of device on which autocast is on.
    default_dtype: torch.dtype

    @classmethod
    def current(cls) -> Modes:
        return cls(torch.is_grad_enabled(), current_casts(), torch.get_default_dtype())

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            wanted = dict(self.casts)
            for kind in {*wanted, *dict(current_casts())}:
                stack.enter_context(torch.autocast(kind, wanted.get(kind), kind in wanted, cache_enabled=False))
            if (before := torch.get_default_dtype()) != self.default_dtype:
                stack.callback(torch.set_default_dtype, before)
                torch.set_default_dtype(self.default_dtype)
            yield


class Draw(NamedTuple):
    """Random numbers that a call needs, as an input. They leave the generator when the user's Python makes the call."""

    number: int
    operator: Function
    like: TensorForm | None  # This is the form of the operator's first argument, if that is a tensor.
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def make(self) -> Tensor:
        if self.like is None:
            return self.operator(*self.args, **self.kwargs)
        if self.operator is torch.ops.aten.native_dropout.default:
            return self.operator(self.like.filled(0), *self.args, **self.kwargs)[1]
        return self.operator(self.like.blank(), *self.args, **self.kwargs)


class Launches(NamedTuple):
    """About how many kernels a plain call launches on a GPU, and how many its backward pass does."""

    forward: int
    backward: int


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a PyTorch function by the user's code, and what it was seen to do.

    Attributes:
        args: Its positional arguments, with a ``Ref`` for each tensor. The same goes for ``kwargs``.
        operands: The values that it reads.
        inputs: Those of the operands and draws that enter the graph here.
        results: What it returns, in order. A result may be ``None``, or an operand.
        container: The type of the sequence that it returns, or ``None`` for a single result.
        made: The results that are new.
        written: The graph's inputs whose memory it changes.
        switched: The earlier values whose ``requires_grad`` it changes, with the new setting.
        is_view: Whether it only makes views of its operands.
        is_heavy: Whether it holds a convolution or a matrix product.
        has_effects: Whether it draws, writes or switches anything, or is a custom Function.
        place: The file and the line of the user's code that first made it.
        device: The device of its graph. It is ``None`` while that has only scalars on the host, which go with any.
        kind: The class of its results as the user's code gets them.
        recasts: Whether it returns an operand that lacks this class. PyTorch then returns an alias that has it.
    """

    function: Function
    args: tuple[object, ...]
    kwargs: dict[str, object]
    modes: Modes
    operands: tuple[int, ...]
    inputs: Mapping[int, TensorForm]
    draws: tuple[Draw, ...]
    results: tuple[int | None, ...]
    container: type | None
    made: Mapping[int, TensorForm]
    written: tuple[int, ...]
    switched: tuple[tuple[int, bool], ...]
    is_view: bool
    is_heavy: bool
    has_effects: bool
    place: tuple[str, int]
    device: torch.device | None
    launches: Launches
    kind: type[Tensor] = Tensor
    recasts: bool = False

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        results = ", ".join("None" if number is None else f"%{number}" for number in self.results)
        notes = ["no_grad"] * (not self.modes.grad) + [f"autocast to {dtype}" for _, dtype in self.modes.casts]
        notes += [f"draws %{draw.number}" for draw in self.draws] + [f"writes %{number}" for number in self.written]
        line = f"{results} = {name_of(self.function)}({', '.join(arguments)})"
        return f"{line}  # {', '.join(notes)}" if notes else line


def name_of(function: Function) -> str:
    """Return a function's name, without an operator's overload. A ``__get__`` or ``__set__`` has its property's."""
    name = getattr(function, "__name__", type(function).__name__).partition(".")[0]
    return function.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class Graph:
    """A sequence of calls between which Python needed no value. Its ``outputs`` are what Python holds at its end."""

    calls: tuple[Call, ...]
    outputs: tuple[int, ...]

    @property
    def inputs(self) -> dict[int, TensorForm]:
        return {number: form for call in self.calls for number, form in call.inputs.items()}

    @property
    def forms(self) -> dict[int, TensorForm]:
        """The form of every value, as it was made."""
        return {number: form for call in self.calls for number, form in (*call.inputs.items(), *call.made.items())}

    @property
    def written(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(number for call in self.calls for number in call.written))

    @property
    def device(self) -> torch.device:
        """The device on which the graph runs. Scalars may lie on the host beside the rest."""
        devices = (form.device for form in self.forms.values())
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def __str__(self) -> str:
        inputs = [f"%{number}: {form}" for number, form in self.inputs.items()]
        return "\n".join([*inputs, *map(str, self.calls), f"return {', '.join(f'%{n}' for n in self.outputs)}"])


class Request(NamedTuple):
    """A derivative that is asked of a graph.

    Attributes:
        key: Identifies the work. Its ``repr`` must also be the same in another process, for the cache.
        work: Takes the graph's ``Replay`` and the vectors. Results that are not tensors are the same at every call.
        twice: The gradients that it may differentiate, each as an output and its sources.
        after: The keys of the requests whose values it reads.
        guarded: The inputs and results that are checked to be unchanged whenever it is asked.
        reruns: Whether it makes some of the graph's calls again. Its last result then tells whether the conditions hold
            that those calls have assumed.
    """

    key: Hashable
    work: Callable[[Any, Sequence[Tensor]], Sequence[Any]]
    twice: Sequence[tuple[int, tuple[int, ...]]] = ()
    after: Sequence[Hashable] = ()
    guarded: frozenset[int] = frozenset()
    reruns: bool = False
