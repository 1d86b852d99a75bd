"""Runs a trainer to its last step, and keeps its folder up to date."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from curvgan import _plots
from curvgan._training.folder import RunFolder, write_atomically
from curvgan._training.trainer import Trainer


def train(trainer: Trainer, folder: RunFolder, on_step: Callable[[Mapping[str, Any]], None]) -> bool:
    """Returns whether it reached the last step. However it ends, the last whole step is saved."""
    settings, ranks = trainer.settings, trainer.ranks
    with ExitStack() as stack:
        stop = stack.enter_context(_deferred_interrupts())
        with ranks.together():
            writer = stack.enter_context(closing(_Writer(trainer, folder))) if ranks.rank == 0 else None
        try:
            while trainer.step < settings.steps and not ranks.any(stop.is_set()):
                record = trainer.advance()
                with ranks.together():
                    if writer is not None:
                        writer.after_step(record)
                        on_step(record)
        except Exception:
            if writer is not None:
                with suppress(OSError):  # the first error says more
                    writer.save()
            raise
        with ranks.together():
            if writer is not None:
                writer.save()
                writer.draw()
    return trainer.step >= settings.steps


class _Writer:
    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self._trainer, self._folder = trainer, folder
        self._board: Any = None
        self._drawn_at: int | None = None
        folder.write_settings(trainer.settings)
        folder.cut_metrics(trainer.step)
        self.save()
        if trainer.settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder.tensorboard), purge_step=trainer.step + 1)

    def after_step(self, record: Mapping[str, Any]) -> None:
        step, settings = self._trainer.step, self._trainer.settings
        self._folder.add_metrics(record)
        for key, value in record.items() if self._board else ():
            for name, number in value.items() if isinstance(value, dict) else [("", value)]:
                self._board.add_scalar(f"{key}/{name}".rstrip("/"), number, step)
        if step % settings.checkpoint_every == 0:
            self.save()
        if step % settings.sample_every == 0:
            self.draw()

    def save(self) -> None:
        self._folder.write_checkpoint(self._trainer.state())

    def draw(self) -> None:
        step = self._trainer.step
        if step != self._drawn_at:
            self._drawn_at = step
            write_atomically(self._folder.curves, _plots.loss_curves(self._folder.read_metrics()).savefig)
            if (samples := self._trainer.sample()) is not None:
                picture = _plots.picture_of(samples)
                write_atomically(self._folder.samples / f"step_{step:07d}.png", lambda file: picture.save(file, "PNG"))

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event. A second Ctrl-C stops at once."""
    stop = threading.Event()

    def note(number: int, _: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield stop
