"""``curvgan.load_run``."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from curvgan._errors import CurvganError
from curvgan._intercept import OnEachCall
from curvgan._ranks import Ranks
from curvgan._state.snapshot import Snapshot
from curvgan._torch_internals import tensors_in, tree_map_only
from curvgan._training.average import with_fitting_vectors
from curvgan._training.building import device_named, setup_for
from curvgan._training.reading import read_run
from curvgan._training.settings import Settings
from curvgan._training.setup import BatchStream, Setup, seed_everything
from curvgan._training.trainer import Trainer
from curvgan._training.user_files import edits_since
from curvgan._training.weights import load_weights, substituted, weights_of

MAX_SAMPLES = 100_000


class Run:
    """A training run at one step, from ``load_run``.

    Attributes:
        game: Its game. The modules are in the mode that they trained in.
        modules: The players' modules, by name, such as ``modules["G"]``.
        settings: What it was trained with.
        step: The step that the weights are from.
        steps: All the steps that can be loaded.
        state: The ``state`` of its ``Setup``, as it was at that step.
        edited_files: Those of its model that have changed since.
    """

    def __init__(self, setup: Setup, settings: Settings, state: Mapping[str, Any], steps: list[int]) -> None:
        self.game, self.modules, self.settings = setup.game, dict(setup.game.members), settings
        self.step, self.steps = int(state["step"]), steps
        self._setup, self._averaged = setup, state["averaged_players"]
        self.state, self.edited_files = setup.state, list[str]()
        self.has_samples = setup.sample is not None

    @classmethod
    def of(cls, trainer: Trainer) -> "Run":
        """A run under way, at its present step."""
        return cls(trainer.setup, trainer.settings, trainer.weights(), [trainer.step])

    def load(self, stored: Mapping[str, Any]) -> None:
        """Take the raw weights and the state of a checkpoint or snapshot, in the dtype that the game has now."""
        _load(self._setup, stored)

    def __repr__(self) -> str:
        return f"Run(model={self.settings.model!r}, optimizer={self.settings.optimizer!r}, step={self.step})"

    def sample(self, count: int, seed: int = 0) -> Tensor:
        """Images in [-1, 1], or points. A larger count continues the same samples."""
        return self._drawn(count, seed, lambda draw: draw())

    def interpolate(self, rows: int, seed: int = 0, *, frames: int = 8) -> Tensor:
        """``rows`` times ``frames`` samples. Each row walks on a great circle from one noise vector to another."""

        def walking(draw: Callable[[], Tensor]) -> Tensor:
            lengths: list[int] = []

            def walk(func: Any, args: Any, kwargs: Any) -> Any:
                result = func(*args, **kwargs)
                if func in (torch.randn, torch.randn_like) and result.dim() > 1 and len(result) >= frames:
                    lengths.append(len(result))
                    return _walks(result, frames)
                return result

            with OnEachCall(walk):
                samples = draw()
            if len(samples) not in lengths:
                raise CurvganError(
                    f"This model cannot be interpolated: its sample function must draw torch.randn with one row for "
                    f"each sample, and give at least {frames}."
                )
            return samples[: len(samples) // frames * frames]

        if not isinstance(frames, int) or frames < 2:
            raise CurvganError(f"frames must be an integer, 2 or more, not {frames!r}.")
        return self._drawn(rows * frames, seed, walking)

    def own_score(self) -> float | None:
        """What the model's ``Setup`` gives as its score, if it has one, with the weights that samples come from."""
        if self._setup.score is None:
            return None
        with substituted(self.game, self._averaged), self.game.preserved(), torch.enable_grad():
            seed_everything(0, -3)
            value = self._setup.score()
        if not isinstance(value, Real) and not (isinstance(value, Tensor) and value.numel() == 1):
            raise CurvganError(f"Setup's score returned a {type(value).__name__}. Return one number.")
        return float(value.detach() if isinstance(value, Tensor) else value)

    def batches(self, seed: int = 0) -> Callable[[], tuple[Any, ...]]:
        """A function that draws batches of the run's data, each as the arguments of its loss."""
        device = self.game.members.device()
        stream = BatchStream(self._setup, seed, Ranks(device, enabled=False))

        def draw() -> tuple[Any, ...]:
            with Snapshot(device=device):
                return stream()

        return draw

    def _drawn(self, count: int, seed: int, take: Callable[[Callable[[], Tensor]], Tensor]) -> Tensor:
        if self._setup.sample is None:
            raise CurvganError("This model's Setup has no sample function. Give it one.")
        if not isinstance(count, int) or not 1 <= count <= MAX_SAMPLES:
            raise CurvganError(f"The count of samples must be an integer from 1 to {MAX_SAMPLES:,}, not {count!r}.")
        parts: list[Tensor] = []
        while sum(map(len, parts)) < count:
            with substituted(self.game, self._averaged), self.game.preserved(), torch.no_grad():
                seed_everything(seed, -2, len(parts))
                parts.append(take(self._setup.sample))
            if not isinstance(parts[-1], Tensor) or not parts[-1].dim() or not len(parts[-1]):
                raise CurvganError("Setup's sample must return a tensor with one row for each sample.")
        return torch.cat(parts)[:count]


def _load(setup: Setup, stored: Mapping[str, Any]) -> None:
    trained, built = tensors_in(stored["players"])[0].dtype, tensors_in(weights_of(setup.game))[0].dtype
    state = stored["state"]
    if trained != built:
        state = tree_map_only(Tensor, lambda tensor: tensor.to(built) if tensor.dtype == trained else tensor, state)
    load_weights(setup.game, stored["players"])
    setup.kept_state().resume(state)


def _walks(noise: Tensor, frames: int) -> Tensor:
    """Independent Gaussian vectors are nearly orthogonal, so a quarter circle keeps the distribution."""
    whole, angles = len(noise) // frames * frames, torch.linspace(0, math.pi / 2, frames).to(noise)
    rows, angles = noise[:whole].unflatten(0, (-1, frames)), angles.view(-1, *[1] * (noise.dim() - 1))
    return torch.cat([(rows[:, :1] * angles.cos() + rows[:, -1:] * angles.sin()).flatten(0, 1), noise[whole:]])


def load_run(path: str | Path, step: int | None = None, *, average: bool | None = None, device: Any = "cpu") -> Run:
    """Open a run of ``curvgan train``. For a model of the user's own, this runs that model's file.

    Args:
        path: The run's folder, its ``checkpoint.pt``, or one of its snapshots.
        step: One that ``--snapshot-every`` kept. By default the last.
        average: ``True`` puts the moving average into the generator, and ``False`` leaves it unused. By default the
            modules have the raw weights, and samples come from the average if there is one.
    """
    return open_run(Path(path), step, average, device=str(device))


def open_run(path: Path, step: int | None, average: bool | None, **changes: Any) -> Run:
    state, steps = read_run(path, step)
    if average and not state["averaged_players"]:
        raise CurvganError(f"The run in {path} keeps no moving average. Train one with --ema, or use the raw weights.")
    settings = state["settings"]
    built = dataclasses.replace(settings, **{key: value for key, value in changes.items() if value is not None})
    place = device_named(built.device)
    with Snapshot(device=place):
        setup = setup_for(built, Ranks(place, enabled=False))
    _load(setup, state)
    averaged = {} if average is False else with_fitting_vectors(setup.game, state["averaged_players"])
    if average:
        load_weights(setup.game, averaged, whole=False)
    run = Run(setup, settings, state | {"averaged_players": {} if average else averaged}, steps)
    run.edited_files = edits_since(state["code"], built, ["model"])
    return run
