"""The state of a run in memory, and its step."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from curvgan._backends import resolve
from curvgan._compiler.runtime.lessons import lessons_so_far
from curvgan._core.errors import CurvganError, NotFiniteError, warn
from curvgan._core.flags import flag
from curvgan._core.metrics import Metrics
from curvgan._runs.loop.average import Average
from curvgan._runs.model.setup import Setup, seed_everything
from curvgan._runs.model.stream import BatchStream, Position
from curvgan._runs.model.weights import load_plain, load_weights, weights_of
from curvgan._runs.recipes.optimizers import make_optimizer, with_optimizer_defaults
from curvgan._runs.settings.fields import Settings, as_stored
from curvgan._runs.sources.fingerprints import code_of, live_code_of
from curvgan._runs.sources.objects import name_or_object
from curvgan._runs.sources.user_files import is_users
from curvgan._runs.store.checkpoint import Checkpoint
from curvgan._runs.store.reading import read_start
from curvgan._runs.store.witness import Outcome, Witnesses
from curvgan._torch.private.trees import tree_map_only
from curvgan.measure import timed
from curvgan.optim import StepInfo
from curvgan.optim._base import share_compiler

MAX_SKIPS = 10
_MOST_LESSONS = 64


class Trainer:
    """A game, its optimizer and its data, which advance together. ``builtin_trainer`` returns one.

    Attributes:
        game: The game, whose players have the current weights.
        settings: The settings, with every default filled in.
        step: The number of steps that have been taken.
        seconds: The time that those steps took.

    Examples:
        >>> from curvgan import studies
        >>> trainer = studies.builtin_trainer(studies.Settings(data="ring"))
        >>> trainer.step, list(trainer.game.players)
        (0, ['G', 'D'])
    """

    def __init__(
        self, setup: Setup, settings: Settings, data: str | None = None, files: Mapping[str, str] = {}
    ) -> None:
        self.setup = setup
        self.game = setup.game
        self.ranks = self.game.members.ranks(self.game.distributed)
        self._device = self.game.members.device()
        backend = settings.backend or self.game.backend
        self.game.backend = backend
        named = resolve(backend).name if isinstance(backend, str) else None
        settings = dataclasses.replace(with_optimizer_defaults(settings), backend=named)
        self.settings = settings
        self.is_users = is_users(name_or_object(settings, "model")) or is_users(name_or_object(settings, "optimizer"))
        self.stream = BatchStream(setup, settings.seed, self.ranks, is_sketched=self.is_users)
        self._optimizer = make_optimizer(self.game, settings, self.stream)
        if settings.compile:
            self._optimizer.compile()
        self._average = Average(self.game, settings.ema)
        self._kept = setup.kept_state()
        self._kept_values = self._kept.stored()  # This is the state after the last complete step.
        self._kept.require_loadable(self._kept_values)
        self.conditions = f"{self.ranks.size} x {self._device.type}"
        self._witnesses = Witnesses(self.conditions)
        self._lessons: list[dict[str, object]] = []
        self.outcome = Outcome(batches=[], losses=[], gradient_norms=[])  # This is that of the last step.
        self.code = code_of(settings)
        self._position = self.stream.position  # This is the position after the last complete step.
        self.step = 0
        self.seconds = 0.0
        self.data = data  # A digest of the files that it trains on.
        self.files = dict(files)  # Digests of those that the model's own flags name.

    def advance(self, *, counts_time: bool = True) -> Metrics:
        """Take one step. A batch that gives a loss or a gradient that is not finite is skipped.

        Args:
            counts_time: Add the step's time to ``seconds``.

        Returns:
            The step's metrics, as a run writes them to ``metrics.jsonl``.

        Examples:
            >>> from curvgan import studies
            >>> trainer = studies.builtin_trainer(studies.Settings(data="ring"))
            >>> trainer.advance()["step"]
            1
        """
        lessons = lessons_so_far()
        self.stream.sketches = []
        (info, skipped), ms = timed(self._first_finite_step, self._device)
        if lessons != lessons_so_far() and len(self._lessons) < _MOST_LESSONS:
            self._lessons.append({"step": self.step, **self._place()})
        self.step += 1
        self.seconds += counts_time * ms / 1e3
        self._position = self.stream.position
        self._average.update(self.step)
        self._kept_values = self._kept.stored()
        aux = {name or "aux": value if math.isfinite(value) else None for name, value in _numbers_in(info.aux)}
        metrics = Metrics(
            step=self.step,
            losses={player: float(loss) for player, loss in info.losses.items()},
            gradient_norms=info.gradient_norms,
            products=info.products,
            iterations=info.iterations,
            residual=info.residual,
            converged=info.converged,
            skipped_batches=skipped,
            time=self.seconds,
        )
        if aux:
            metrics["aux"] = aux
        losses = list(metrics["losses"].values())
        self.outcome = Outcome(
            batches=self.stream.sketches, losses=losses, gradient_norms=[*info.gradient_norms.values()]
        )
        if self.is_users:
            self._witnesses.note(self.step, self.outcome, self.turning_point)
        return metrics

    def _first_finite_step(self) -> tuple[StepInfo, int]:
        for skipped in range(MAX_SKIPS):
            batch = self.stream()
            before = self._kept.stored()
            try:
                with self._autocast():
                    return self._optimizer.step(*batch, **self.setup.keywords_at(self.step)), skipped
            except NotFiniteError as error:
                cause = error
                self._kept.load(before)
                warn("A batch gave a loss, gradient or step that is not finite. It is skipped; see skipped_batches.")
        raise CurvganError(
            f"{MAX_SKIPS} batches in a row were not finite after step {self.step}. Start a run with a lower "
            f"{flag('lr')}, or find the layer with curvgan check --checkpoint. The last said: {cause}"
        ) from cause

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self.settings.amp)

    def start_from_stored(self) -> str | None:
        # This loads the weights that init_from names, if any, and returns a sentence that says what they were.
        if self.settings.init_from is None:
            return None
        path = Path(self.settings.init_from)
        is_run, stored = read_start(path)
        if is_run:
            load_weights(self.game, stored["players"])
        loaded = [] if is_run else load_plain(self.game, stored, path)
        self._average = Average(self.game, self.settings.ema)
        if is_run:
            return f"Starting from the weights of {path} at step {stored['step']}."
        return f"Starting {' and '.join(loaded)} from {path}."

    def sample(self) -> Tensor | None:
        """Return samples from the averaged weights and from fixed noise, or ``None`` if the model has no samples.

        Examples:
            >>> from curvgan import studies
            >>> trainer = studies.builtin_trainer(studies.Settings(data="ring"))
            >>> trainer.sample().shape[1]
            2
        """
        if self.setup.sample is None:
            return None
        with self._average.in_place(), self.game.preserved(), torch.no_grad():
            seed_everything(self.settings.seed, -1)
            return self.setup.sample()

    def weights(self) -> dict[str, object]:
        # A snapshot holds exactly these entries.
        self._kept.require_loadable(self._kept_values)
        return {
            "settings": as_stored(self.settings),
            "step": self.step,
            "seconds": self.seconds,
            "data": self.data,
            "code": self.code | live_code_of(self.settings),
            "files": self.files,
            "state": self._kept_values,
            "players": weights_of(self.game),
            "averaged_players": self._average.state_dicts(),
        }

    def state(self) -> dict[str, object]:
        resuming = {**self._place(), "optimizer": self._optimizer.state_dict(), "average": self._average.values}
        return self.weights() | resuming | {"witness": self._witnesses.latest, "lessons": self._lessons}

    def turning_point(self) -> Any:
        # This is a copy of all that decides the next steps, on the host, in the form that load takes.
        state = {
            "players": weights_of(self.game),
            "optimizer": self._optimizer.state_dict(),
            "state": self._kept_values,
        }
        state = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), state)
        unused = {"average": {}, "seconds": 0.0, "witness": None, "lessons": []}
        return {**state, **unused, **self._place(), "step": self.step}

    def _place(self) -> dict[str, object]:
        return {"position": self._position[:2], "stream": self._position[2:]}

    def load(self, state: Checkpoint, *, from_the_start: bool = False, keeps_witness: bool = True) -> bool:
        # This returns what BatchStream.seek does. The function resume also makes sure that nothing is lost.
        load_weights(self.game, state["players"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._average.load(state["average"])
        self.step = state["step"]
        self.seconds = state["seconds"]
        self._witnesses = Witnesses(self.conditions, state["witness"] if keeps_witness else None)
        self._lessons = list(state["lessons"])
        is_same_batch = self.stream.seek(Position(*state["position"], *state["stream"]), from_the_start=from_the_start)
        self._position = self.stream.position
        # The state is loaded last, since drawing the batches again may have changed it.
        self._kept.resume(state["state"])
        self._kept_values = self._kept.stored()
        return is_same_batch

    def take_compiler_of(self, other: "Trainer") -> None:
        share_compiler(other._optimizer, self._optimizer)  # noqa: SLF001


def _numbers_in(aux: Any, name: str = "") -> Iterator[tuple[str, float]]:
    """The single numbers, by their path. Images and the like are passed over."""
    if isinstance(aux, Real) or (isinstance(aux, Tensor) and aux.numel() == 1 and not aux.is_complex()):
        yield name, float(aux)
        return
    if dataclasses.is_dataclass(aux):
        aux = {field.name: getattr(aux, field.name) for field in dataclasses.fields(aux)}
    elif isinstance(aux, tuple | list):
        aux = dict(zip(getattr(aux, "_fields", range(len(aux))), aux, strict=True))
    for key, value in aux.items() if isinstance(aux, Mapping) else ():
        yield from _numbers_in(value, f"{name}/{key}" if name else str(key))
