"""The catalogue of built-in models, with their losses."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan import losses, models
from curvgan._errors import CurvganError
from curvgan._game.game import Game
from curvgan._ranks import Ranks
from curvgan._training.datasets import Dataset, Pick, at_random, in_order
from curvgan._training.optimizers import kind_of, takes_a_base
from curvgan._training.settings import MIXTURES, MODEL_FLAGS, Settings
from curvgan._training.setup import Setup, seed_everything
from curvgan._training.trainer import Trainer
from curvgan.models._dcgan import SIZES

SNEAKER, ANKLE_BOOT = 7, 9
MAX_WEIGHTS = 500_000_000
MAX_MAP_ENTRIES = 2**31  # the batch size, times an image's pixels, times the width
_PENALTY_WEIGHT = 10


class Model(NamedTuple):
    networks: Callable[[Any], tuple[Any, Any]]  # from the settings
    defaults: dict[str, Any]  # of the flags that apply to it
    studied: dict[str, Any]  # in place of those, for the commands other than train


_IMAGES = {"data": "sample", "image_size": 32, "channels": None, "pixel_range": None}
_LOSS, _MINIMAX = {"loss": None, "r1": 0.0}, {"loss": "minimax"}
MODELS = {
    "dcgan": Model(
        lambda s: models.dcgan(size=s.image_size, channels=s.channels, width=s.width),
        {**_IMAGES, **_LOSS, "width": 32},
        {**_MINIMAX, "image_size": 64, "channels": 3, "width": 64},
    ),
    "dcgan-plain": Model(
        lambda _: models.dcgan_plain(), {**_IMAGES, **_LOSS, "image_size": 64, "channels": 3}, _MINIMAX
    ),
    "small": Model(lambda _: models.small(), {**_IMAGES, **_LOSS, "channels": 3}, _MINIMAX),
    "cyclegan": Model(
        lambda s: models.cyclegan(channels=s.channels, width=s.width),
        {**_IMAGES, "data_b": None, "width": 16},
        {"channels": 3},
    ),
    "mlp": Model(
        lambda s: models.mlp(width=s.width), {"data": "ring", **_LOSS, "width": 16}, {**_MINIMAX, "data": "ring"}
    ),
}


@dataclass
class BuiltinSetup(Setup):
    settings: Settings = field(kw_only=True)  # with the model's defaults filled in
    datasets: list[Dataset] = field(kw_only=True)


def builtin_trainer(settings: Settings) -> Trainer:
    """For one process that keeps no run folder."""
    seed_everything(settings.seed)
    device = torch.device(settings.device)
    setup = builtin_setup(settings, device, Ranks(device))
    return Trainer(setup, setup.settings)


def builtin_game(model: str, batch_size: int, device: torch.device, dtype: torch.dtype) -> tuple[Game, Any]:
    """A model with one batch, the first of its data."""
    flags: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch."), **MODELS[model].studied}
    setup = builtin_setup(
        Settings(model=model, batch_size=batch_size, **flags), device, Ranks(device, enabled=False), in_order
    )
    assert callable(setup.batches)
    return setup.game, setup.batches()


def builtin_setup(settings: Settings, device: torch.device, ranks: Ranks, pick: Pick = at_random) -> BuiltinSetup:
    settings = _with_model_defaults(settings)
    translates, count, rows = settings.model == "cyclegan", settings.batch_size, ranks.share(settings.batch_size)
    datasets = _domains(settings, pick) if translates else [Dataset(str(settings.data), settings, pick)]
    if settings.model != "mlp":
        settings.channels = 1 if datasets[0].channels == 1 else 3
    place = partial(Tensor.to, device=device, dtype=getattr(torch, settings.dtype))
    G, D = (network.to(**place.keywords) for network in MODELS[str(settings.model)].networks(settings))

    def batch() -> tuple[Tensor, ...]:
        real = [place(dataset.draw(count, rows)) for dataset in datasets]
        return tuple(real) if translates else (real[0], place(torch.randn(count, *G.latent_shape)[rows]))

    def sample() -> Tensor:
        if not translates:
            return G(place(torch.randn(2048 if settings.model == "mlp" else 64, *G.latent_shape)))
        pictures = []  # for each domain a row of images, of their translations, and of the way back
        for dataset, way in zip(datasets, ("ab", "ba"), strict=True):
            pictures += [real := place(dataset.draw(8)), fake := G[way](real), G[way[::-1]](fake)]
        return torch.cat(pictures)

    loss = partial(translation_losses, G, D) if translates else partial(_loss, str(settings.loss), settings.r1, G, D)
    game = Game(
        {"G": G, "D": D}, loss, maximize="G" if settings.loss in ("minimax", "wasserstein", "wgan-gp") else None
    )
    return BuiltinSetup(game, batch, sample, sharded=True, settings=settings, datasets=datasets)


def _with_model_defaults(settings: Settings) -> Settings:
    """Every slip is refused here, before any data is read."""
    name = settings.model or ("mlp" if settings.data in MIXTURES else "dcgan")
    model = MODELS[name]
    if (name == "mlp") != (settings.data in MIXTURES):
        raise CurvganError("--data ring and grid go with --model mlp, and images with the others.")
    refuse_unused(settings, name, *(flag for flag in MODEL_FLAGS if flag not in model.defaults))
    settings = replace(
        settings, model=name, **{k: v for k, v in model.defaults.items() if getattr(settings, k) is None}
    )
    if "loss" in model.defaults and settings.loss is None:
        settings.loss = "non-saturating" if takes_a_base(kind_of(settings.optimizer)) else "minimax"
    size, own_size = settings.image_size or 1, model.defaults.get("image_size")
    if "width" not in model.defaults and (size, settings.channels) != (own_size, 3):
        raise CurvganError(f"{name} is for colour images of side {own_size}. Use --model dcgan for others.")
    if name == "dcgan" and size not in SIZES:
        raise CurvganError(f"dcgan has no --image-size {size}. Choose one of {SIZES}.")
    if name == "cyclegan" and (size < 16 or size % 4):
        raise CurvganError(f"cyclegan needs an --image-size from 16 that is a multiple of 4, not {size}.")
    if settings.pixel_range is not None and settings.data == "sample" and settings.data_b is None:
        raise CurvganError("--pixel-range does not apply to the shipped images. Leave it out.")
    with torch.device("meta"):
        weights = sum(
            p.numel() for network in model.networks(replace(settings, channels=3)) for p in network.parameters()
        )
    if weights > MAX_WEIGHTS:
        raise CurvganError(
            f"--width {settings.width} gives {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. Lower it."
        )
    if (entries := settings.batch_size * size**2 * (settings.width or 64)) > MAX_MAP_ENTRIES:
        raise CurvganError(
            f"--batch-size, times the square of --image-size, times --width is {entries:,}, and the limit is "
            f"{MAX_MAP_ENTRIES:,}. Lower one of them."
        )
    return settings


def refuse_unused(settings: Settings, model: str, *names: str) -> None:
    for name in names:
        if getattr(settings, name) != getattr(Settings, name):
            raise CurvganError(f"--{name.replace('_', '-')} does not apply to --model {model}. Leave it out.")


def _domains(settings: Settings, pick: Pick) -> list[Dataset]:
    first = str(settings.data)
    names = [first, settings.data_b or first]
    if settings.data_b is None and first != "sample":
        names = [str(Path(first, domain)) for domain in ("trainA", "trainB")]
        if Path(first).exists() and not all(Path(name).is_dir() for name in names):
            raise CurvganError("cyclegan needs two domains. Add --data-b, or give a folder with trainA and trainB.")
    settings.channels = settings.channels or (1 if names == ["sample"] * 2 else 3)
    return [Dataset(name, settings, pick, label) for name, label in zip(names, (SNEAKER, ANKLE_BOOT), strict=True)]


def _loss(name: str, r1: float, G: nn.Module, D: nn.Module, real: Tensor, noise: Tensor) -> Any:
    fake = G(noise)
    objective = getattr(losses, "wasserstein" if name == "wgan-gp" else name.replace("-", "_"))
    value = objective(D(real).to(real.dtype), D(fake).to(real.dtype))  # under --amp the logits come in bfloat16
    penalties = [r1 * losses.r1_penalty(D, real)] if r1 else []
    penalties += [_PENALTY_WEIGHT * losses.wgan_gp_penalty(D, real, fake)] if name == "wgan-gp" else []
    return value | {"D": sum(penalties, value["D"])} if isinstance(value, dict) else sum(penalties, value)


def translation_losses(G: nn.ModuleDict, D: nn.ModuleDict, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """CycleGAN's least-squares, cycle and identity terms, with the paper's weights."""
    terms = []
    for source, target, there, back in ((a, b, "ab", "ba"), (b, a, "ba", "ab")):
        fake, critic = G[there](source), D[there[1]]
        term = losses.least_squares(critic(target), critic(fake))
        cycle, identity = F.l1_loss(G[back](fake), source), F.l1_loss(G[there](target), target)
        terms.append({"G": 2 * term["G"] + 10 * cycle + 5 * identity, "D": term["D"]})
    return {player: terms[0][player] + terms[1][player] for player in "GD"}
