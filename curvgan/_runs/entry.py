"""``curvgan.train``."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from curvgan._core.errors import UsageError
from curvgan._core.flags import flag
from curvgan._runs.model.setup import Setup
from curvgan._runs.options.asked import Asked
from curvgan._runs.results.loading import remember_model
from curvgan._runs.results.run import Run
from curvgan._runs.settings.calls import as_a_python_call, fresh_folder

Model = str | Setup | Callable[..., Any]


def train(
    model: Model | None = None,
    optimizer: str | Callable[..., object] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    new_data: bool = False,
    new_code: bool = False,
    quiet: bool = False,
    **settings: object,
) -> Run:
    """Train a game, and keep its metrics, samples and checkpoint in a folder.

    Args:
        model: A function that returns a ``Setup``, or the name of a built-in model. A ``Setup`` itself is also
            accepted, and is trained in place.
        optimizer: A method's name, or a subclass of ``DirectionOptimizer``, which may be wrapped in
            ``functools.partial``.
        out: The run's folder. The default is a new one, such as ``runs/run-1``.
        resume: Continue the run in ``out``. A model or a method that was passed as an object must be passed again.
        overwrite: Replace the run in ``out``.
        new_data: Resume even though the data has changed.
        new_code: Resume even though the code of the model or the method has changed.
        quiet: Print nothing.
        **settings: Any flag of ``curvgan train``, such as ``steps``, ``lr`` or ``compile``, and any parameter of the
            model's function or of the method.

    Returns:
        The finished run.

    Examples:
        >>> run = curvgan.train("mlp", "consensus", data="ring", gamma=0.1, steps=20, quiet=True)
        >>> run.step
        20
    """
    from curvgan._runs.launch import Launch, has_several_ranks  # This is imported here because it loads Matplotlib.

    parts = {name: own for name, own in (("model", model), ("optimizer", optimizer)) if own is not None}
    with as_a_python_call():
        if out is None and (resume or has_several_ranks()):
            raise UsageError(f"To resume, and under torchrun, the run's folder must be named. Give {flag('out')}.")
        run = Launch(
            asked=Asked().having(parts | settings),
            out=fresh_folder("run") if out is None else Path(out),
            resume=resume,
            overwrite=overwrite,
            new_data=new_data,
            new_code=new_code,
            quiet=quiet,
        ).run()
    remember_model(run.path, run.settings)
    # The interrupted run is saved, but the code after this call must not take it for a finished one.
    if run.step < run.settings.steps:
        raise KeyboardInterrupt
    return run
