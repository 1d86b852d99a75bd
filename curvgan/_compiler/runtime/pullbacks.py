"""The pullbacks that backward passes ask of one graph.

A pullback's seeds are values with numbers, and so are its results if it creates a graph. It then *extends* the graph:
later pullbacks may start from those results, and read all that it computed on the way.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._compiler.eager.contract import Groups, History
from curvgan._compiler.eager.replay import Replay, pull_back
from curvgan._compiler.ir.graph import Ref, Request, TensorForm

_MOST_KEPT = 256


class Question(NamedTuple):
    """Asks for the gradients in ``wrt`` and then in ``stops``, given one seed for each of the outputs in ``heads``.

    Attributes:
        seeds: The number of each seed that an earlier pullback has brought, or ``None`` for one that comes now.
        tracked: If it creates a graph, whether each seed requires a gradient.
        occurrence: Tells apart the extensions that answer the same question, and are alive together.
    """

    heads: tuple[int, ...]
    seeds: tuple[int | None, ...]
    wrt: tuple[int, ...]
    stops: tuple[int, ...]
    tracked: tuple[bool, ...] | None = None
    occurrence: int = 0


@dataclass(eq=False)
class Pullback:
    """A question with numbers for its values.

    Attributes:
        sources: The seeds that require a gradient.
        results: The numbers of its results. It is empty unless the pullback creates a graph.
        passed: For each part, a bit mask of the nodes that plain autograd would run.
        after: The keys of the requests that it builds on.
        guarded: The values that the ports of its heads check to be unchanged.
        is_known: Whether the fields below have been read off its first rehearsal.
        forms: The forms of the results that are not ``None``.
    """

    question: Question
    seeds: tuple[int, ...]
    sources: frozenset[int]
    results: tuple[int, ...]
    passed: Mapping[int, int]
    after: tuple[Hashable, ...]
    guarded: frozenset[int]
    is_known: bool = False
    forms: Mapping[int, TensorForm] = field(default_factory=dict)
    histories: Mapping[int, History] = field(default_factory=dict)
    groups: Groups = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.key = repr((self.question, self.seeds, self.results))

    @property
    def request(self) -> Request:
        return Request(self.key, self.answer, after=self.after, guarded=self.guarded)

    def answer(self, replay: Replay, vectors: Sequence[Tensor]) -> list[Tensor | None]:
        question = self.question
        new = [number for number, earlier in zip(self.seeds, question.seeds, strict=True) if earlier is None]
        for number, vector in zip(new, vectors, strict=False):
            replay.take_seed(number, vector, is_source=number in self.sources)
        # In a trace, our rule for ReLUs may have left out an earlier result that is zero.
        pairs = [(head, seed) for head, seed in zip(question.heads, self.seeds, strict=True) if head in replay.values]
        refs = (
            [Ref(head) for head, _ in pairs],
            [Ref(seed) for _, seed in pairs],
            [Ref(number, is_source=True) for number in question.wrt],
            [Ref(number) for number in question.stops],
        )
        if not self.results:
            return pull_back(*replay.resolved(refs))
        with torch.enable_grad(), replay.extending(self.results[0]):
            found = replay.invoke(_gradients, refs, {})
        replay.values |= {n: result for n, result in zip(self.results, found, strict=True) if result is not None}
        return [None if result is None else result.detach() for result in found]


def _gradients(
    heads: Sequence[Tensor], seeds: Sequence[Tensor], wrt: Sequence[Tensor], stops: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return the gradients, each in memory of its own, since the engine may pass a seed through unchanged."""
    return [None if found is None else found.clone() for found in pull_back(heads, seeds, wrt, stops)]


class Pullbacks:
    """The pullbacks of one graph. The numbers of their values follow the graph's own."""

    def __init__(self, first_free: int) -> None:
        self._numbers = count(first_free)
        self._known: dict[Question, Pullback] = {}

    def known(self, question: Question) -> Pullback | None:
        return self._known.get(question)

    def new(self, question: Question, histories: Sequence[History], after: Sequence[Hashable]) -> Pullback:
        """Number a new question's values. ``histories`` are those of its heads."""
        seeds = tuple(next(self._numbers) if number is None else number for number in question.seeds)
        sources = frozenset(n for n, is_tracked in zip(seeds, question.tracked or (), strict=False) if is_tracked)
        results = () if question.tracked is None else islice(self._numbers, len(question.wrt) + len(question.stops))
        passed: dict[int, int] = {}
        for history in histories:
            for part, nodes in history.nodes_towards(question.wrt).items():
                passed[part] = passed.get(part, 0) | nodes
        guarded = frozenset(number for history in histories for number in history.saved)
        pullback = Pullback(question, seeds, sources, tuple(results), passed, tuple(after), guarded)
        if len(self._known) < _MOST_KEPT:
            self._known[question] = pullback
        return pullback
