"""A custom autograd Function as one call of a graph. Its Python runs in rehearsals and traces only."""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from torch.autograd import Function

from curvgan._compiler.ir.purity import Reading


class CustomFunction:
    """A custom Function that is equal to another if their code and their constants are.

    The constructor raises ``ImpureError`` if the Function depends on anything else.
    """

    def __init__(self, function: type[Function]) -> None:
        reading = Reading(function)
        self.kind = function
        self.bindings = reading.bindings
        self.__name__ = function.__name__
        # The cache of plans identifies a function by this name.
        self.__qualname__ = hashlib.sha256(repr(reading.facts).encode()).hexdigest()

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.kind.apply(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self.__qualname__)

    def __eq__(self, other: object) -> bool:
        return type(other) is CustomFunction and other.__qualname__ == self.__qualname__

    def is_current(self) -> bool:
        """Whether each name that it uses still means what it did."""
        return all((now := own.read()) is own.value or _is_same_number(now, own.value) for own in self.bindings)


def _is_same_number(first: object, second: object) -> bool:
    return type(first) is type(second) and isinstance(first, int | float) and repr(first) == repr(second)


def are_current(functions: Iterable[CustomFunction]) -> bool:
    return all(map(CustomFunction.is_current, functions))


def as_recorded(functions: Collection[CustomFunction]) -> AbstractContextManager[None]:
    """Give the Functions' names their recorded values for a block.

    This is for a forward pass that is made again after the user's code has bound one of them anew.
    """
    return _rebinding(functions) if functions else nullcontext()


@contextmanager
def _rebinding(functions: Iterable[CustomFunction]) -> Iterator[None]:
    with ExitStack() as stack:
        for binding in (own for function in functions if not function.is_current() for own in function.bindings):
            if (now := binding.read()) is not binding.value:
                stack.callback(binding.write, now)
                binding.write(binding.value)
        yield
