"""``curvgan.train``."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from curvgan._errors import UsageError
from curvgan._training.asked import Asked
from curvgan._training.calls import as_a_python_call, fresh_folder
from curvgan._training.loading import remember_model
from curvgan._training.run import Run
from curvgan._training.setup import Setup

Model = str | Setup | Callable[..., Any]


def train(
    model: Model | None = None,
    optimizer: str | Callable[..., Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    new_data: bool = False,
    new_code: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train a game, keep a folder of its metrics, samples and checkpoint, and return the run.

    Args:
        model: A function that returns a ``Setup``, a ``Setup`` itself, which is trained in place, or a built-in name.
        optimizer: A method's name, or a subclass of ``DirectionOptimizer``, which may be in a ``functools.partial``.
        out: The run's folder. By default a new one, such as ``runs/run-1``.
        resume: Continue the run in ``out``. A model or a method that was an object must be given again.
        overwrite: Replace the run in ``out``.
        new_data: Resume although the data has changed. ``new_code`` is the same for the model and the method.
        quiet: Print nothing.
        settings: Any flag of ``curvgan train``, such as ``steps``, ``lr`` or ``compile``, and any parameter of the
            model's function or of the method.

    Example:
        ``run = curvgan.train(build, "consensus", gamma=0.1, steps=2000)``
    """
    from curvgan._training.launch import Launch, has_several_ranks  # here, since it loads Matplotlib

    parts = {name: own for name, own in (("model", model), ("optimizer", optimizer)) if own is not None}
    with as_a_python_call():
        if out is None and (resume or has_several_ranks()):
            raise UsageError("To resume, and under torchrun, the run's folder must be named. Give --out.")
        run = Launch(
            asked=Asked().having(parts | settings),
            out=fresh_folder("run") if out is None else Path(out),
            resume=resume,
            overwrite=overwrite,
            new_data=new_data,
            new_code=new_code,
            quiet=quiet,
        ).run()
    remember_model(run.path, run.settings.model)
    if run.step < run.settings.steps:  # it is saved, and whatever follows the call must not take it for finished
        raise KeyboardInterrupt
    return run
