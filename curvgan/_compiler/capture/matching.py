"""Writes a quick test of whether a PyTorch call is the same as one that the tree knows.

Finding a call by its key means describing each of its arguments. A test only compares them, mostly by identity. It
passes for no call that has another key. It may fail for one that has the same key, which is then found by that key.
For ``linear(x, weight, None)`` on a placeholder and a new input, a test amounts to this:

    func == linear and len(args) == 3 and not kwargs
    and args[0] is pending.placeholders[4]
    and id(args[1]) not in pending.numbers and has_the_same_form(args[1]) and is_no_numpy_array(args[1])
    and args[2] is None
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor

from curvgan._compiler.capture.operands import Operands, token_of
from curvgan._compiler.capture.pending import Pending
from curvgan._compiler.capture.placeholders import Placeholder, link_of
from curvgan._compiler.capture.tree import Test
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._torch.private.tensors import form_check


def write_test(pending: Pending, func: TorchFunction, args: Args, kwargs: Kwargs, operands: Operands) -> Test:
    """Return the test for a call that has been read into ``operands``, and has not yet joined the graph."""
    writer = _TestWriter(pending)
    writer.require(f"func == {writer.name_for(func)}")
    writer.require(f"len(args) == {len(args)}")
    writer.require(f"kwargs and tuple(kwargs) == {writer.name_for(tuple(kwargs))}" if kwargs else "not kwargs")
    for position, value in enumerate(args):
        writer.compare(f"args[{position}]", value)
    for keyword, value in kwargs.items():
        writer.compare(f"kwargs[{writer.name_for(keyword)}]", value)
    return writer.finished(list(operands.fresh.values()))


class _TestWriter:
    """Collects the conditions of one test. Their text holds only names of our own, and no value of the user's."""

    def __init__(self, pending: Pending) -> None:
        self._pending = pending
        self._conditions: list[str] = []
        self._constants: list[object] = []
        self._fresh: dict[int, str] = {}  # This maps the id of each new input to the expression that gives it.

    def require(self, condition: str) -> None:
        self._conditions.append(condition)

    def name_for(self, constant: object) -> str:
        self._constants.append(constant)
        return f"c{len(self._constants) - 1}"

    def compare(self, path: str, value: object) -> None:
        """Require the expression ``path`` to give what stands in the same place of the graph as ``value`` does."""
        if isinstance(value, Tensor):
            self._compare_tensor(path, value)
        elif _is_immutable(value):
            # A layer passes the very same object each time, so the slower comparison is seldom reached.
            self.require(f"({path} is {self.name_for(value)} or {self._equality(path, value)})")
        else:
            self.require(f"type({path}) is {self.name_for(type(value))}")
            if not isinstance(value, slice):
                self.require(f"len({path}) == {len(_parts_of(value))}")
            for suffix, part in _parts_of(value).items():
                self.compare(path + suffix, part)

    def _equality(self, path: str, value: Any) -> str:
        kind = f"type({path}) is {self.name_for(type(value))}"
        if type(value) not in (tuple, slice):
            is_keyed_as_text = token_of(value)[1] is not value
            return f"{kind} and {f'str({path})' if is_keyed_as_text else path} == {self.name_for(token_of(value)[1])}"
        length = [f"len({path}) == {len(value)}"] if type(value) is tuple else []
        parts = [self._equality(path + suffix, part) for suffix, part in _parts_of(value).items()]
        return " and ".join([kind, *length, *parts])

    def _compare_tensor(self, path: str, tensor: Tensor) -> None:
        if isinstance(tensor, Placeholder):
            self.require(f"{path} is pending.placeholders[{self.name_for(link_of(tensor).number)}]")
        elif self._pending.holds(tensor):
            number = self.name_for(self._pending.numbers[id(tensor)])
            self.require(f"pending.numbers.get(id({path})) == {number}")
            self.require(f"{path}.data_ptr() == pending.starts[{number}]")
        elif id(tensor) in self._fresh:
            self.require(f"{path} is {self._fresh[id(tensor)]}")
        else:
            name = f"new{len(self._fresh)}"
            self._fresh[id(tensor)] = name
            self.require(f"id({name} := {path}) not in pending.numbers")

    def finished(self, fresh: list[Tensor]) -> Test:
        names = "".join(f"{name}, " for name in self._fresh.values())
        if fresh:
            self.require(f"{self.name_for(form_check(fresh))}({names})")
        for name, tensor in zip(self._fresh.values(), fresh, strict=True):
            if tensor.requires_grad:
                self.require(f"{name}.is_leaf is {tensor.is_leaf}")
            self.require(f"{name}.untyped_storage().resizable()")
            if self._pending.written:
                self.require(f"{name}.untyped_storage().data_ptr() not in pending.written_storages")
        constants = ", ".join(f"c{place}" for place in range(len(self._constants)))
        body = f"({names}) if {' and '.join(self._conditions)} else None"
        return _compiled(f"lambda {constants}: lambda pending, func, args, kwargs: {body}")(*self._constants)


@lru_cache(1024)
def _compiled(source: str) -> Callable[..., Test]:
    """Calls of the same kind share their code, which keeps it in the processor's caches."""
    return eval(compile(source, __file__, "eval"), {})


def _parts_of(value: Any) -> dict[str, object]:
    """Return what a tuple, a list or a slice holds, by the text that picks each part out."""
    if type(value) is slice:
        return {".start": value.start, ".stop": value.stop, ".step": value.step}
    return {f"[{position}]": part for position, part in enumerate(value)}


def _is_immutable(value: object) -> bool:
    if type(value) in (tuple, slice):
        return all(map(_is_immutable, _parts_of(value).values()))
    return not isinstance(value, Tensor | list)
