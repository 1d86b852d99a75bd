"""``curvgan.compare``."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curvgan._core.errors import UsageError
from curvgan._runs.comparison.grid import Contestant, as_flags, as_words
from curvgan._runs.comparison.measures import Ranking
from curvgan._runs.entry import Model
from curvgan._runs.options.asked import Asked, as_plain, optimizer_of
from curvgan._runs.scores.features import FeatureChoice, name_of
from curvgan._runs.settings.calls import as_a_python_call, fresh_folder
from curvgan._runs.sources.objects import Given

if TYPE_CHECKING:
    from curvgan._runs.comparison.report import Comparison

MethodChoice = str | Callable[..., Any] | Mapping[str, Any]


def compare(
    model: Model | None = None,
    methods: Sequence[MethodChoice] | Mapping[str, MethodChoice] = ("adam", "acgd"),
    *,
    grid: Mapping[str, Iterable[object]] | None = None,
    rates: Iterable[float] = (),
    seeds: int | Iterable[int] = 3,
    seconds: float | None = None,
    steps: int | None = None,
    jobs: int = 1,
    evaluations: int = 5,
    features: FeatureChoice = "random",
    count: int = 1000,
    rank_by: Ranking = "auto",
    threshold: float | None = None,
    redo: bool = False,
    out: str | Path | None = None,
    quiet: bool = False,
    **settings: object,
) -> "Comparison":
    """Train several methods over a grid of options and seeds, at equal cost, and compare their scores.

    Args:
        model: As in ``train``. A function is called anew for each run. With a ``Setup``, each run starts from its
            present weights, which it has again afterwards.
        methods: A list, or a dict by your own names. Each is an ``optimizer`` of ``train``, or a dict of keywords such
            as ``{"optimizer": "sga", "lam": 0.1}``, which may have a ``"grid"`` of its own.
        grid: Values to try of any options, such as ``{"lr": [1e-3, 3e-3], "gamma": [0.1, 1]}``. A method skips the
            options that it does not have.
        rates: Learning rates to try. This is short for ``grid={"lr": ...}``.
        seeds: How many seeds to run, counting from 0, or the seeds themselves.
        seconds: The training time of each run. It is 60 if neither this nor ``steps`` is given.
        steps: The number of steps of each run, in place of ``seconds``.
        jobs: How many runs train at a time, each in a process of its own.
        evaluations: How often each run is scored, besides once at its start.
        features: The features of each score, as in ``curvgan.score``.
        count: The number of samples in each score.
        rank_by: ``"kid"``, ``"frechet"`` or ``"sliced"``. By default, images are ranked by KID and points by the sliced
            distance. If the ``Setup`` has a ``score`` of its own, that is used instead.
        threshold: The highest score with which a run counts as successful.
        redo: Train those runs in ``out`` again whose code or data has changed.
        out: The comparison's folder. By default it is a new one, such as ``runs/comparison-1``. With the same folder, a
            comparison goes on where it was stopped.
        quiet: Print nothing.
        **settings: Keywords of ``train``, for all methods.

    Returns:
        The table, the figures and the runs.

    Examples:
        >>> result = curvgan.compare("ipd", {"Plain": "simultaneous", "LOLA": "lola"}, steps=2, seeds=1, quiet=True)
        >>> [row["method"] for row in result.table]
        ['Plain', 'LOLA']
    """
    from curvgan._runs.comparison.study import Study  # This is imported here, since it loads Matplotlib.

    with as_a_python_call():
        settings.pop("resume", None)  # A comparison always resumes.
        shared = Asked().having({"model": model, **settings} if model is not None else settings)
        return Study(
            methods=[_method_of(name, choice, shared) for name, choice in _named(methods)],
            grid=grid or {},
            rates=rates,
            seeds=seeds,
            seconds=as_plain(seconds),
            steps=as_plain(steps),
            jobs=as_plain(jobs),
            evaluations=as_plain(evaluations),
            features=Given(features, name_of(features)) if callable(features) else str(features),
            count=as_plain(count),
            rank_by=rank_by,
            threshold=as_plain(threshold),
            redo=redo,
            out=fresh_folder("comparison") if out is None else Path(out),
            quiet=quiet,
        ).run()


def _named(methods: object) -> list[tuple[str | None, MethodChoice]]:
    if isinstance(methods, Mapping):
        return [(str(name), choice) for name, choice in methods.items()]
    is_one = isinstance(methods, str) or not isinstance(methods, Iterable)
    choices: Any = [methods] if is_one else methods
    return [(None, choice) for choice in choices]


def _method_of(name: str | None, choice: MethodChoice, shared: Asked) -> Contestant:
    own: dict[str, Any] = dict(choice) if isinstance(choice, Mapping) else {"optimizer": choice}
    grid = own.pop("grid", {})
    optimizer, bound = optimizer_of(own.pop("optimizer", "adam"))
    label = str(optimizer)
    if " --" in label:
        raise UsageError(f"{label.split()[0]} has flags. Give a dict, as in {{'optimizer': 'sga', 'lam': 0.1}}.")
    asked = shared.having(own := bound | own)
    values = {key: value for key, value in {**asked.settings, **asked.options}.items() if key in own}
    # Two objects may have one name, as classes from one factory do, so the user's name then tells them apart.
    has_objects = isinstance(optimizer, Given) or not asked.objects.keys().isdisjoint(own)
    words = (f"<{name}>" if name and has_objects else label) + as_flags(values)
    shown = ", ".join([label.strip("<>"), *(f"{key} {as_words(value)}" for key, value in values.items())])
    return Contestant(shown if name is None else name, words, optimizer, asked, frozenset(own), grid)
