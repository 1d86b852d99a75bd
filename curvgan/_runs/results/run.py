"""A training run at one step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count as numbers
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from curvgan._backends import BackendChoice
from curvgan._core.errors import CurvganError, UsageError
from curvgan._core.flags import flag
from curvgan._core.metrics import Metrics
from curvgan._core.ranks import Ranks
from curvgan._core.text import Block, Record, Table, TableReport
from curvgan._core.types import Batch
from curvgan._game.game import Game
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.model.setup import Setup, seed_everything
from curvgan._runs.model.standing import Standing, left_as_found
from curvgan._runs.model.stream import BatchStream
from curvgan._runs.model.weights import substituted
from curvgan._runs.results.curvature import drawn, points_at
from curvgan._runs.results.interpolation import walking
from curvgan._runs.scores.features import FeatureChoice
from curvgan._runs.scores.reference import Scores
from curvgan._runs.scores.scorer import USUAL_COUNT, Scorer
from curvgan._runs.settings.calls import as_a_python_call
from curvgan._runs.settings.fields import Settings
from curvgan._runs.sources.objects import holds_its_players
from curvgan._runs.store.folder import RunFolder
from curvgan._runs.store.reading import read_run
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.analysis._reports import Spectrum, SpectrumHistory, spectrum
from curvgan.analysis._survey import survey

if TYPE_CHECKING:
    from curvgan._core.plots import Plot

MAX_SAMPLES = 100_000


class Run(TableReport):
    """A training run at one step, as ``train`` and ``load_run`` return it. A notebook shows its losses and its samples.

    Attributes:
        path: The run's folder.
        settings: The settings that it was trained with.
        step: The step that the weights are from.
        steps: All the steps that can be loaded.
        edited_files: The model's source files that have changed since training.

    Examples:
        >>> run = curvgan.train("mlp", data="ring", steps=20, quiet=True)
        >>> points = run.sample(100)
    """

    def __init__(self, setup: Setup, settings: Settings, stored: Mapping[str, Any], folder: RunFolder) -> None:
        self.path = folder.path
        self.settings = settings
        self.step = int(stored["step"])
        self.steps = sorted({*folder.kept(), self.step})
        self.edited_files: list[str] = []
        self.has_samples = setup.sample is not None
        self._setup = setup
        self._averaged = stored["averaged_players"]
        # If the user also holds the networks, their weights may change later. The run then keeps a copy of its own.
        self._own = Standing.of(setup) if holds_its_players(settings, setup.game) else None

    @classmethod
    def of(cls, trainer: Trainer, folder: RunFolder) -> "Run":
        """Return a trainer's run at its present step."""
        return cls(trainer.setup, trainer.settings, trainer.weights(), folder)

    def __repr__(self) -> str:
        return f"Run(model={self.settings.model!r}, optimizer={self.settings.optimizer!r}, step={self.step})"

    @property
    def game(self) -> Game:
        """The run's game. Its modules are in the mode that they were trained in."""
        return self._present().game

    @property
    def modules(self) -> dict[str, Any]:
        """The players' modules, by name, such as ``modules["G"]``."""
        return dict(self.game.members)

    @property
    def state(self) -> dict[str, Any]:
        """The ``state`` of its ``Setup``, as it was at that step."""
        return self._present().state

    @property
    def metrics(self) -> list[Metrics]:
        """A record for each step up to this one. ``to_csv`` has the same."""
        return RunFolder(self.path).current().read_metrics(self.step)

    def restore(self) -> "Run":
        """Load this run's weights into networks that were built outside the model's function, and may have changed
        since.

        Returns:
            This run.

        Examples:
            >>> generator = run.restore().modules["G"]
        """
        if self._own is not None:
            self._own.put_into(self._setup)
        return self

    def sample(self, count: int, seed: int = 0) -> Tensor:
        """Draw samples from the generator, or from its moving average if the run has one.

        Args:
            count: The number of samples. A larger count starts with the same samples as a smaller one.
            seed: Chooses the noise. The global random state is not used.

        Returns:
            Images in [-1, 1], or points.

        Examples:
            >>> run.sample(5).shape
            torch.Size([5, 2])
        """
        return self._joined(count, seed, lambda draw: draw())

    def sample_batches(self, count: int, seed: int = 0) -> Iterator[Tensor]:
        """Draw the samples of ``sample`` a batch at a time, so that any count fits in memory.

        Args:
            count: The number of samples.
            seed: Chooses the noise.

        Returns:
            An iterator of batches.

        Examples:
            >>> sum(len(batch) for batch in run.sample_batches(5000))
            5000
        """
        return self._batches_of(count, seed, lambda draw: draw())

    def interpolate(self, rows: int, seed: int = 0, *, frames: int = 8) -> Tensor:
        """Draw samples along paths between noise vectors. Each path is an arc of a great circle.

        Args:
            rows: The number of paths.
            seed: Chooses the noise.
            frames: The number of samples on each path.

        Returns:
            ``rows * frames`` samples, path after path.

        Examples:
            >>> len(run.interpolate(3, frames=8))
            24
        """
        if not isinstance(frames, int) or frames < 2:
            raise CurvganError(f"frames must be an integer, 2 or more, not {frames!r}.")
        return self._joined(rows * frames, seed, partial(walking, frames=frames))

    @as_a_python_call()
    def score(
        self,
        features: FeatureChoice = "random",
        count: int = USUAL_COUNT,
        *,
        real_count: int | None = None,
        seed: int = 0,
    ) -> Scores:
        """Score the run's samples against its data, as ``curvgan.score`` does.

        Args:
            features: As for ``curvgan.score``.
            count: The number of samples to draw.
            real_count: The most real samples to use. The default is ``count``.
            seed: Chooses the noise.

        Returns:
            The Fréchet distance, KID, precision and recall.

        Examples:
            >>> kid = run.score(count=200).kid
        """
        with self._at_its_step():
            return Scorer(features, count, seed, real_count=real_count)(self, self._setup)

    def own_score(self) -> float | None:
        """Return the value of the ``score`` function in the model's ``Setup``, or ``None`` if it has none.

        The function sees the same weights that samples are drawn from.

        Examples:
            >>> distance = curvgan.train("gaussian", "gdn", steps=5, quiet=True).own_score()
        """
        if self._setup.score is None:
            return None
        with self._as_sampled(), torch.enable_grad():
            seed_everything(0, -3)
            value = self._setup.score()
            if not isinstance(value, Real) and not (isinstance(value, Tensor) and value.numel() == 1):
                raise CurvganError(f"Setup's score returned a {type(value).__name__}. Return one number.")
            return float(value.detach() if isinstance(value, Tensor) else value)

    def batches(self, seed: int = 0) -> Callable[[], Batch]:
        """Return a function that draws a batch of the run's data, as a tuple of the loss's arguments.

        Args:
            seed: Chooses the batches.

        Examples:
            >>> draw = run.batches()
            >>> with run.game.linearize(*draw()) as point:
            ...     field = point.field()
        """
        device = self._setup.game.members.device()
        stream = BatchStream(self._setup, seed, Ranks(device, enabled=False))

        def draw() -> tuple[object, ...]:
            with Snapshot(device=device):
                return stream()

        return draw

    @as_a_python_call()
    def spectrum(
        self, *, batches: int = 1, seed: int = 0, backend: BackendChoice | None = None, **options: Any
    ) -> Spectrum:
        """Measure the game's curvature at this step, as ``analysis.spectrum`` does.

        Args:
            batches: The number of batches of the run's data to average over.
            seed: Chooses the batches.
            backend: How Hessian-vector products are computed. The default is the game's.
            **options: These are passed to ``analysis.spectrum``.

        Returns:
            The eigenvalues, traces, densities and stability verdicts.

        Examples:
            >>> outermost = run.spectrum(probes=0).jacobian.outermost
        """
        with self._at_its_step(), points_at(self._setup.game, drawn(self.batches(seed), batches), backend, seed) as at:
            return spectrum(at, **options)

    @as_a_python_call()
    def spectrum_history(
        self,
        *,
        batches: int = 1,
        seed: int = 0,
        backend: BackendChoice | None = None,
        on_step: Callable[[int], object] = lambda _: None,
        **options: Any,
    ) -> SpectrumHistory:
        """Measure the game's curvature at every kept step, on the same batches. Stability is not tested.

        Args:
            batches: The number of batches of the run's data to average over.
            seed: Chooses the batches.
            backend: How Hessian-vector products are computed. The default is the game's.
            on_step: Called with each step's number before that step is measured.
            **options: As for ``analysis.spectrum``.

        Returns:
            The measurements by step.

        Examples:
            >>> figure = run.spectrum_history(probes=0).figure()
        """
        if len(self.steps) < 2:
            raise UsageError(f"The run in {self.path} has kept one step only. Train with {flag('snapshot_every')}.")
        arguments = drawn(self.batches(seed), batches)
        surveys = {}
        with left_as_found(self._setup):
            for step in self.steps:
                on_step(step)
                stored = read_run(self.path, step)[0]
                Standing(stored["players"], stored["state"]).put_into(self._setup)
                with points_at(self._setup.game, arguments, backend, seed) as points:
                    surveys[step] = survey(points, **options)
        return SpectrumHistory(surveys)

    def figure(self, kind: Literal["losses", "samples"] = "losses") -> "Plot":
        """Draw the run's loss curves or its samples.

        Args:
            kind: ``"losses"`` or ``"samples"``.

        Returns:
            A Matplotlib figure, whose ``savefig`` also writes PDF and SVG.

        Examples:
            >>> run.figure("samples").savefig("samples.pdf")
        """
        from curvgan._core import plots

        if kind == "losses":
            return plots.loss_curves(plots.thinned(self.metrics))
        if kind == "samples":
            return plots.figure_of(self.sample(2048 if self.sample(1).dim() == 2 else 64))
        raise CurvganError(f"A run has no figure {kind!r}. Choose 'losses' or 'samples'.")

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield f"{self.settings.model} with {self.settings.optimizer} at step {self.step:,}, in {self.path}"
        for last in self.metrics[-1:]:
            norms = last["gradient_norms"]
            rows = [
                [name, f"{loss:.4g}", f"{norms[name]:.3g}"] for name, loss in last["losses"].items() if name in norms
            ]
            yield Table(("player", "last loss", "gradient norm"), rows)

    def _plots(self) -> Iterable["Plot"]:
        from curvgan._core.plots import is_drawable

        yield self.figure("losses")
        if self.has_samples and is_drawable(self.sample(1)):
            yield self.figure("samples")

    def _records(self) -> Iterator[Record]:
        for metrics in self.metrics:
            record: dict[str, object] = {}
            for key, value in metrics.items():
                record |= (
                    {f"{key}/{name}": own for name, own in value.items()} if isinstance(value, dict) else {key: value}
                )
            yield record

    def _present(self) -> Setup:
        if self._own is not None and not self._own.has_the_parameters_of(self._setup):
            raise CurvganError(
                "This run's networks were built outside its model's function, and now hold other weights. Call "
                "run.restore() to put its own into them, or build them inside that function, so each run has its own."
            )
        return self._setup

    @contextmanager
    def _at_its_step(self) -> Iterator[None]:
        if (own := self._own) is None:
            yield
            return
        with left_as_found(self._setup):
            own.put_into(self._setup)
            self._own = None  # The weights are in place now, so nested calls need not swap them again.
            try:
                yield
            finally:
                self._own = own

    @contextmanager
    def _as_sampled(self) -> Iterator[None]:
        with self._at_its_step(), substituted(self._setup.game, self._averaged), self._setup.game.preserved():
            yield

    def _joined(self, count: int, seed: int, take: Callable[[Callable[[], Tensor]], Tensor]) -> Tensor:
        if not isinstance(count, int) or not 1 <= count <= MAX_SAMPLES:
            raise CurvganError(f"The count of samples must be an integer from 1 to {MAX_SAMPLES:,}, not {count!r}.")
        with self._at_its_step():
            return torch.cat(list(self._batches_of(count, seed, take)))

    def _batches_of(self, count: int, seed: int, take: Callable[[Callable[[], Tensor]], Tensor]) -> Iterator[Tensor]:
        if self._setup.sample is None:
            raise CurvganError("This model's Setup has no sample function. Give it one.")
        for number in numbers():
            if count <= 0:
                return
            with self._as_sampled(), torch.no_grad():
                seed_everything(seed, -2, number)
                batch = take(self._setup.sample)
                if not isinstance(batch, Tensor) or not batch.dim() or not len(batch):
                    raise CurvganError("Setup's sample must return a tensor with one row for each sample.")
                batch = batch[:count].clone()  # The batch may be a view of a weight that is about to be restored.
            count -= len(batch)
            yield batch
