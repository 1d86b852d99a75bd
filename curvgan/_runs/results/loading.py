"""``curvgan.load_run``."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from curvgan._core.errors import CurvganError, warn
from curvgan._core.flags import flag
from curvgan._core.ranks import Ranks
from curvgan._runs.loop.average import with_fitting_vectors
from curvgan._runs.model.setup import Setup
from curvgan._runs.model.standing import Standing, left_as_found
from curvgan._runs.model.weights import load_weights
from curvgan._runs.options.asked import Asked
from curvgan._runs.recipes.building import device_named, setup_for
from curvgan._runs.results.run import Run
from curvgan._runs.settings.fields import Settings, names_an_object
from curvgan._runs.sources.fingerprints import edits_since
from curvgan._runs.sources.objects import Given, holds_its_players, name_or_object
from curvgan._runs.store.reading import folder_of, read_run
from curvgan._torch.undo.snapshot import Snapshot

# The objects that this process has trained as models, by the runs' folders, for as long as the user keeps them.
_models: WeakValueDictionary[tuple[Path, str], object] = WeakValueDictionary()


def remember_model(folder: Path, settings: Settings) -> None:
    if isinstance(model := name_or_object(settings, "model"), Given) and not isinstance(model.target, tuple):
        _models[folder.resolve(), model.name] = model.target


def load_run(
    path: str | Path,
    step: int | None = None,
    *,
    average: bool | None = None,
    device: str | torch.device = "cpu",
    model: str | Setup | Callable[..., object] | None = None,
) -> Run:
    """Open a stored run. If the model is your own, this runs its file or its function.

    Args:
        path: The run's folder, its ``checkpoint.pt``, or one of its snapshots.
        step: A step that ``snapshot_every`` kept. The default is the last step.
        average: ``True`` loads the moving average into the generator, and ``False`` ignores it. By default the modules
            have the raw weights, and samples come from the average if the run has one.
        device: The device to build the model on.
        model: The run's model, if it was passed to ``train`` as an object in another process. Networks that were built
            outside the model's function are given the run's weights.

    Returns:
        The run at that step.

    Examples:
        >>> generator = curvgan.load_run(run.path).modules["G"]
    """
    run = open_run(Path(path), step, average, device=str(device), model=model)
    return run if model is None else run.restore()


def open_run(path: Path, step: int | None, average: bool | None, **changes: Any) -> Run:
    """Open a run, with those ``changes`` to its settings that are not ``None``."""
    state, steps = read_run(path, step)
    if average and not state["averaged_players"]:
        raise CurvganError(
            f"The run in {path} keeps no moving average. Train one with {flag('ema')}, or use the raw weights."
        )
    settings = state["settings"]
    folder = folder_of(path.expanduser())
    model = changes.pop("model", None) or _models.get((folder.path.resolve(), settings.model or ""))
    if model is not None and not isinstance(model, str):
        settings = Asked().having({"model": model}).over(settings)
    elif model and names_an_object(settings.model or ""):
        settings = dataclasses.replace(settings, model=model)
    else:
        changes["model"] = model
    changes = {key: value for key, value in changes.items() if value is not None}
    built = dataclasses.replace(settings, **changes)
    place = device_named(built.device)
    with Snapshot(device=place):
        setup = setup_for(built, Ranks(place, enabled=False))
    is_shared = holds_its_players(settings, setup.game)
    with left_as_found(setup) if is_shared else nullcontext():
        Standing(state["players"], state["state"]).put_into(setup)
        averaged = {} if average is False else with_fitting_vectors(setup.game, state["averaged_players"])
        if average:
            load_weights(setup.game, averaged, whole=False)
        run = Run(setup, settings, state | {"averaged_players": {} if average else averaged}, folder)
    run.steps = steps
    run.edited_files = edits_since(state["code"], built, ["model"])
    if settings.given_objects and run.edited_files and not is_shared:
        warn(f"{', '.join(run.edited_files)} changed since this run trained, and its model is built as they are now.")
    return run
