"""Runs a trainer to its last step, and keeps its folder up to date."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from curvgan._core import plots
from curvgan._core.errors import warn
from curvgan._core.files import write_atomically
from curvgan._core.metrics import Metrics
from curvgan._runs.loop.stepping import Keeper, advance_until
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.recipes.builtin import BuiltinSetup
from curvgan._runs.store.folder import EVENTS_SUFFIX, RunFolder
from curvgan._torch.private.trees import tensors_in, tree_map_only

OnStep = Callable[[Metrics], None]


def train(trainer: Trainer, folder: RunFolder, on_step: OnStep, *, is_new: bool) -> bool:
    """Train, and return whether the last step was reached. The last complete step is saved however training ends.

    A new run writes nothing, and so replaces no other run, until it has taken a step and drawn its samples.
    """
    settings = trainer.settings
    ranks = trainer.ranks
    with ExitStack() as stack:
        stop = stack.enter_context(_deferred_interrupts())
        start = tree_map_only(Tensor, Tensor.clone, trainer.weights()) if is_new and settings.snapshot_every else None
        first = trainer.advance() if is_new else None
        writer = None
        with ranks.together():
            if ranks.rank == 0:
                if first is not None:
                    with folder.replacing() as unfinished:
                        _begin(trainer, unfinished, start, first)
                writer = stack.enter_context(closing(_Writer(trainer, folder, on_step, is_new)))
                if first is not None:
                    writer.show(first)
        advance_until(lambda: trainer.step >= settings.steps or ranks.any(stop.is_set()), trainer, writer)
        with ranks.together():
            if writer is not None:
                writer.save()
                writer.draw()
    return trainer.step >= settings.steps


def _begin(trainer: Trainer, folder: RunFolder, start: Mapping[str, object] | None, first: Metrics) -> None:
    """Write a complete run of one step. ``start`` is the snapshot from before that step."""
    if (samples := trainer.sample()) is not None:
        plots.picture_of(samples)
    folder.write_state(folder.checkpoint, trainer.state())
    folder.write_settings(trainer.settings)
    folder.add_metrics(first)
    if start is not None:
        folder.write_state(folder.snapshot_at(0), start)
    if trainer.settings.snapshot_every == 1:
        folder.write_state(folder.snapshot_at(1), trainer.weights())


class _Writer(Keeper):
    """Also keeps snapshots, pictures and TensorBoard's log."""

    def __init__(self, trainer: Trainer, folder: RunFolder, on_step: OnStep, is_new: bool) -> None:
        self._on_step = on_step
        self._board: Any = None
        self._drawn_at: int | None = None
        # Only every n-th record is plotted, so that redrawing costs the same however long the run is.
        self._plotted: list[Metrics] = []
        self._stride = 1
        super().__init__(trainer, folder)
        if not is_new:
            self.save()
            folder.write_settings(trainer.settings)
        self._has_data_picture = folder.data_picture.exists()
        if isinstance(setup := trainer.setup, BuiltinSetup):
            with trainer.game.preserved():
                self._draw_data(torch.cat([own.preview(64 // len(setup.datasets)) for own in setup.datasets]))
        if trainer.settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            first = trainer.step + 1 - is_new
            self._board = SummaryWriter(str(folder.tensorboard), purge_step=first, filename_suffix=EVENTS_SUFFIX)

    def remember(self, record: Metrics) -> None:
        super().remember(record)
        if record["step"] % self._stride == 0:
            self._plotted.append(record)
        if len(self._plotted) > plots.MOST_PLOTTED:
            # An odd stride keeps a lazy penalty, as on every 16th step, from being in all plotted records or none.
            self._stride *= 3
            self._plotted = [kept for kept in self._plotted if kept["step"] % self._stride == 0]

    def keep(self, record: Metrics) -> None:
        step = self.trainer.step
        settings = self.trainer.settings
        super().keep(record)
        if settings.snapshot_every and step % settings.snapshot_every == 0:
            self.folder.write_state(self.folder.snapshot_at(step), self.trainer.weights())
        if step % settings.checkpoint_every == 0:
            self.save()
        self.show(record)

    def show(self, record: Metrics) -> None:
        step = self.trainer.step
        settings = self.trainer.settings
        for key, value in record.items() if self._board else ():
            for name, number in value.items() if isinstance(value, dict) else [("", value)]:
                if number is not None:
                    self._board.add_scalar(f"{key}/{name}".rstrip("/"), number, step)
        if not self._has_data_picture:
            self._draw_data(next(filter(plots.is_drawable, tensors_in(self.trainer.stream.last)), None))
        if step % settings.sample_every == 0:
            self.draw()
        for message in self.health.news():
            warn(message)
        self._on_step(record)

    def draw(self) -> None:
        step = self.trainer.step
        if step != self._drawn_at:
            self._drawn_at = step
            write_atomically(self.folder.curves, plots.loss_curves(self._plotted).savefig)
            if (samples := self.trainer.sample()) is not None:
                write_picture(self.folder.sample_at(step), samples)

    def _draw_data(self, real: Tensor | None) -> None:
        if real is not None:
            write_picture(self.folder.data_picture, real if real.dim() == 2 else real[:64])
        self._has_data_picture = True

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def write_picture(path: Path, samples: Tensor) -> None:
    picture = plots.picture_of(samples)
    write_atomically(path, lambda file: picture.save(file, "PNG"))


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event. A second Ctrl-C stops at once."""
    stop = threading.Event()

    def note(number: int, _: FrameType | None) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield stop
