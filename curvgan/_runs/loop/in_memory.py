"""A trainer that its caller steps, with no run folder."""

import torch

from curvgan._core.errors import UsageError
from curvgan._core.ranks import Ranks
from curvgan._runs.loop.trainer import Trainer
from curvgan._runs.model.setup import seed_everything
from curvgan._runs.options.resolving import validate
from curvgan._runs.recipes.building import is_builtin
from curvgan._runs.recipes.builtin import MODELS, builtin_setup
from curvgan._runs.settings.fields import Settings


def builtin_trainer(settings: Settings) -> Trainer:
    """Return a trainer of a built-in GAN, which you step yourself. It runs in one process and writes no files.

    It uses the defaults of ``Settings``, and not the tuned recipes that ``curvgan.train`` has for each method. So
    the default model for images is ``dcgan`` here.

    Args:
        settings: The model, its data and the method.

    Examples:
        >>> from curvgan import studies
        >>> trainer = studies.builtin_trainer(studies.Settings(data="ring", optimizer="consensus"))
        >>> trainer.settings.model
        'mlp'
    """
    if not is_builtin(settings.model):
        raise UsageError(
            f"{settings.model!r} is not a built-in GAN. Choose one of {', '.join(MODELS)}, or use curvgan.train."
        )
    validate(settings, ranks=1, out=None)
    seed_everything(settings.seed)
    device = torch.device(settings.device)
    setup = builtin_setup(settings, device, Ranks(device))
    trainer = Trainer(setup, setup.settings)
    trainer.start_from_stored()
    return trainer
