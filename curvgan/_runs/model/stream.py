"""The stream of batches that a run reads, and its place in them."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from curvgan._core.errors import CurvganError
from curvgan._core.ranks import Ranks
from curvgan._core.types import Batch
from curvgan._runs.model.setup import Setup, as_batch, seed_everything
from curvgan._torch.private.trees import tree_leaves, tree_map_only

_END = object()
_MOST_SAMPLED = 4096
_MOST_LEAVES = 16

# For each of a batch's tensors, a projection and the norm. They tell batches apart, but allow for rounding.
Sketch = list[tuple[float, float]]


class Position(NamedTuple):
    """A place in the stream. A *pass* is one iteration over the batches, or one call of a function that returns one.

    Attributes:
        pass_start: How many batches had been drawn when the present pass began.
        generators: The states that a ``DataLoader``'s own generators had then.
        last: A sketch of the last batch. Like the states, it is ``None`` in the checkpoints of earlier releases.
    """

    pass_start: int
    draws: int
    generators: list[Tensor] | None = None
    last: Sketch | None = None


class BatchStream:
    """Draws batches. Each draw seeds the global generators from its number.

    Attributes:
        last: The last batch, as the loss got it.
        sketches: With ``is_sketched``, those of the batches that were drawn since this list was last cleared.
    """

    def __init__(self, setup: Setup, seed: int, ranks: Ranks, *, is_sketched: bool = False) -> None:
        self._setup = setup
        self._seed = seed
        self._ranks = ranks
        self._is_sketched = is_sketched
        self._device = setup.game.parameters()[0].device
        self._iterator: Iterator[object] | None = None
        self._generators = _own_generators(setup.batches)
        self.position = Position(0, 0, self._generator_states())
        self.last: Batch = ()
        self.sketches: list[Sketch] = []

    def seek(self, position: Position, *, from_the_start: bool = False) -> bool:
        """Go to a position, and tell whether the batch before it has come out as it did at first.

        The batches are read again from the start of that pass. That is enough unless they have a memory of their own,
        which only reading them ``from_the_start`` of the run brings back.
        """
        loader = self._setup.batches
        keeps_workers = isinstance(loader, DataLoader) and loader.persistent_workers
        from_the_start |= position.generators is None and (keeps_workers or bool(self._generators))
        now = self.position
        is_on_the_way = now.draws <= position.draws and (from_the_start or now.pass_start == position.pass_start)
        if not is_on_the_way:
            start = Position(0, 0) if from_the_start else position
            if keeps_workers and start.pass_start:
                # The first pass draws a seed for the workers and later ones do not, so it shuffles differently.
                seed_everything(self._seed, 0)
                iter(loader)  # type: ignore[arg-type]
            for generator, state in zip(self._generators, start.generators or (), strict=False):
                generator.set_state(state)
            self._iterator = None
            self.position = Position(start.pass_start, start.pass_start)
        while self.position.draws < position.draws:
            self._draw()
        # A function's last batch may depend on the Setup's state of that time, and says nothing about its next one.
        is_comparable = self._iterator is not None and position.last is not None and self._ranks.rank == 0
        return not is_comparable or are_alike([self.position.last or []], [position.last or []])

    def __call__(self) -> Batch:
        with self._ranks.together():
            self.last = tree_map_only(Tensor, self._own_share, as_batch(self._draw()))
        if self.position.last is not None:
            self.sketches.append(self.position.last)
        # The loss's own random numbers differ from rank to rank.
        seed_everything(self._seed, self.position.draws, 1 + self._ranks.rank)
        return self.last

    def _draw(self) -> object:
        position = self.position
        seed_everything(self._seed, position.draws)
        batch = _END if self._iterator is None else next(self._iterator, _END)
        if batch is _END:
            source = self._setup.batches
            position = Position(position.draws, position.draws, self._generator_states())
            batch = iter(source) if isinstance(source, Iterable) else source()
            if isinstance(batch, Iterator):
                self._iterator = batch
                batch = next(batch, _END)
        if batch is _END:
            raise CurvganError("The batches have run out. Give Setup a function, or a collection that can start again.")
        self.position = position._replace(draws=position.draws + 1, last=_sketch(batch) if self._is_sketched else None)
        return batch

    def _generator_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _own_share(self, tensor: Tensor) -> Tensor:
        size = self._ranks.size
        if size > 1 and tensor.dim() and not self._setup.sharded:
            if len(tensor) < size:
                raise CurvganError(f"A batch of {len(tensor)} cannot be shared by {size} ranks. Use drop_last=True.")
            tensor = tensor[self._ranks.share(len(tensor))]
        return tensor.to(self._device)


def _own_generators(source: object) -> list[torch.Generator]:
    if not isinstance(source, DataLoader):
        return []
    owners = source, source.sampler, getattr(source.batch_sampler, "sampler", None)
    found = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys(own for own in found if isinstance(own, torch.Generator)))


def _sketch(batch: object) -> Sketch:
    sketch = []
    for leaf in tree_leaves(batch)[:_MOST_LEAVES]:
        values = np.nan_to_num(_sampled(leaf), posinf=0, neginf=0)
        sketch.append((float(values @ np.cos(np.arange(len(values)) ** 2)), float(np.linalg.norm(values))))
    return sketch


def _sampled(leaf: object) -> np.ndarray:
    """Return some of a value's entries, evenly spread. A value of an unknown kind has none."""
    if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
        entries = leaf.detach().reshape(-1)[:: leaf.numel() // _MOST_SAMPLED + 1].cpu()
        return (entries.abs() if entries.is_complex() else entries).double().numpy()
    if isinstance(leaf, np.ndarray | np.generic | int | float) and np.asarray(leaf).dtype.kind in "biuf":
        return np.ravel(leaf)[:: np.size(leaf) // _MOST_SAMPLED + 1].astype(np.float64)
    return np.array([float(zlib.crc32(leaf.encode(errors="replace")))] if isinstance(leaf, str) else [])


def are_alike(first: Sequence[Sketch], second: Sequence[Sketch]) -> bool:
    """Whether these are the sketches of the same batches."""
    ours, theirs = (np.array([pair for sketch in side for pair in sketch]).reshape(-1, 2) for side in (first, second))
    return ours.shape == theirs.shape and bool((abs(ours - theirs) <= 1e-5 * ours[:, 1:]).all())
