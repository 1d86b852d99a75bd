"""Finds the cures that make a graph's derivatives differ from plain PyTorch's, by running it without them."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from curvgan import _rules
from curvgan._compiler.ir.graph import Function, Graph, name_of
from curvgan._compiler.runtime.verification import EagerReference


class Cure(NamedTuple):
    """A function whose derivative PyTorch gets wrong in your code, so that the compiled run differs from a plain one.

    Attributes:
        file: The file of your own code that first calls it.
        line: The line in that file.
        function: Its name.
        difference: The relative size of the difference in a derivative, taken along a random vector. It is ``None`` if
            PyTorch gives NaN or raises an error.

    Examples:
        >>> length = curvgan.compile(lambda x: x.square().sum().sqrt(), generate=False)
        >>> for _ in range(2):
        ...     length(torch.zeros(3, requires_grad=True)).backward()
        >>> curvgan.explain(length).cures[0].function
        'sqrt'
    """

    file: str
    line: int
    function: str
    difference: float | None

    def __str__(self) -> str:
        harm = (
            "give NaN or an error"
            if self.difference is None
            else f"make a result wrong by {100 * self.difference:.2g}%"
        )
        return f"PyTorch's own derivatives of {self.function} would {harm}. curvgan corrects them."


def cures_in(graph: Graph, trial: EagerReference) -> Iterator[Cure]:
    """Yield each cure that matters on the trial's inputs. Usually none does, which takes one eager run to tell."""
    first_calls = {call.function: call for call in reversed(graph.calls) if call.function in _rules.CORRECTED}

    def difference_without(functions: Collection[Function]) -> float | None:
        return trial.difference_under({own: rule for own, rule in _rules.REHEARSED.items() if own not in functions})

    if not first_calls or (of_all := difference_without(first_calls)) == 0:
        return
    for function, call in reversed(first_calls.items()):
        if (difference := of_all if len(first_calls) == 1 else difference_without([function])) != 0:
            yield Cure(*call.place, name_of(function).strip("_"), difference)
