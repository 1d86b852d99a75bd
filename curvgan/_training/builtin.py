"""The catalogue of built-in models, with their data and losses."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan import data, losses, models
from curvgan._errors import CurvganError
from curvgan._game.game import Game
from curvgan._ranks import Ranks
from curvgan._training.optimizers import kind_of, takes_a_base
from curvgan._training.settings import Settings
from curvgan._training.setup import Setup, seed_everything
from curvgan._training.trainer import Trainer
from curvgan.data._sources import open_images
from curvgan.models._dcgan import SIZES

# Each model, with the settings that hvp, profile, check and spectrum give it in place of train's defaults.
MODELS: dict[str, dict[str, Any]] = {
    "dcgan": {"loss": "minimax", "image_size": 64, "channels": 3, "width": 64},
    "dcgan-plain": {"loss": "minimax"},
    "small": {"loss": "minimax"},
    "cyclegan": {"channels": 3},
    "mlp": {"loss": "minimax", "data": "ring"},
}
SNEAKER, ANKLE_BOOT = 7, 9
MIXTURES = ("ring", "grid")
_FIXED: dict[str, tuple[Any, int]] = {"dcgan-plain": (models.dcgan_plain, 64), "small": (models.small, 32)}
_PENALTY_WEIGHT = 10

# Chooses so many out of so many.
Pick = Callable[[int, int], Tensor]
# Draws so many samples, and gives the chosen rows of them.
Source = Callable[[int, slice], Tensor]


def builtin_trainer(settings: Settings) -> Trainer:
    """For one process that keeps no run folder."""
    seed_everything(settings.seed)
    device = torch.device(settings.device)
    return Trainer(builtin_setup(settings, device, Ranks(device)), settings)


def builtin_game(model: str, batch_size: int, device: torch.device, dtype: torch.dtype) -> tuple[Game, Any]:
    """A model with one batch, the first of its data."""
    settings = Settings(model=model, batch_size=batch_size, dtype=str(dtype).removeprefix("torch."), **MODELS[model])  # type: ignore[arg-type]
    setup = builtin_setup(
        settings, device, Ranks(device, enabled=False), lambda have, count: torch.arange(count) % have
    )
    assert callable(setup.batches)
    return setup.game, setup.batches()


def builtin_setup(settings: Settings, device: torch.device, ranks: Ranks, pick: Pick | None = None) -> Setup:
    images = partial(_images, pick or _indices)
    model = settings.model or ("mlp" if settings.data in MIXTURES else "dcgan")
    if (model == "mlp") != (settings.data in MIXTURES):
        raise CurvganError("--data ring and grid go with --model mlp, and images with the others.")
    place = partial(torch.Tensor.to, device=device, dtype=getattr(torch, settings.dtype))
    rows = ranks.share(settings.batch_size)
    if model == "cyclegan":
        return _translation(settings, place, rows, images)
    refuse_unused(settings, model, "data_b")
    G, D, source = _networks(model, settings, images)
    G, D = (network.to(**place.keywords) for network in (G, D))
    name = settings.loss or ("non-saturating" if takes_a_base(kind_of(settings.optimizer)) else "minimax")
    zero_sum = name in ("minimax", "wasserstein", "wgan-gp")
    game = Game({"G": G, "D": D}, partial(_loss, name, settings.r1, G, D), maximize="G" if zero_sum else None)

    def batch() -> tuple[Tensor, Tensor]:
        return place(source(settings.batch_size, rows)), place(torch.randn(settings.batch_size, *G.latent_shape)[rows])

    return Setup(
        game, batch, lambda: G(place(torch.randn(2048 if model == "mlp" else 64, *G.latent_shape))), sharded=True
    )


def refuse_unused(settings: Settings, model: str, *names: str) -> None:
    for name in names:
        if getattr(settings, name) != getattr(Settings, name):
            raise CurvganError(f"--{name.replace('_', '-')} does not apply to --model {model}. Leave it out.")


def _loss(name: str, r1: float, G: nn.Module, D: nn.Module, real: Tensor, noise: Tensor) -> Any:
    fake = G(noise)
    value = getattr(losses, "wasserstein" if name == "wgan-gp" else name.replace("-", "_"))(D(real), D(fake))
    penalties = [r1 * losses.r1_penalty(D, real)] if r1 else []
    penalties += [_PENALTY_WEIGHT * losses.wgan_gp_penalty(D, real, fake)] if name == "wgan-gp" else []
    return value | {"D": sum(penalties, value["D"])} if isinstance(value, dict) else sum(penalties, value)


def _networks(model: str, settings: Settings, images: Callable[..., tuple[Source, int]]) -> tuple[Any, Any, Source]:
    if model == "mlp":
        refuse_unused(settings, model, "image_size", "channels")
        return *models.mlp(width=settings.width or 16), lambda count, rows: data.mixture(settings.data, count)[rows]
    if model in _FIXED:
        refuse_unused(settings, model, "width")
        make, size = _FIXED[model]
        if settings.image_size not in (None, size) or settings.channels == 1:
            raise CurvganError(f"{model} is for colour images of side {size}. Use --model dcgan for others.")
        G, D = make()
        return G, D, images(settings.data, size, 3)[0]
    size = settings.image_size or 32
    if size not in SIZES:  # before the images are read
        raise CurvganError(f"dcgan has no --image-size {size}. Choose one of {SIZES}.")
    source, channels = images(settings.data, size, settings.channels)
    return *models.dcgan(size=size, channels=channels, width=settings.width or 32), source


def _images(pick: Pick, name: str, size: int, channels: int | None, label: int | None = None) -> tuple[Source, int]:
    if name == "sample":
        pictures, labels = data.fashion_mnist(size=size, channels=channels or 1)
        pictures = pictures if label is None else pictures[labels == label]
        return lambda count, rows: pictures[pick(len(pictures), count)[rows]], pictures.shape[1]
    images = open_images(Path(name), size, channels)
    return lambda count, rows: images.take(pick(len(images), count)[rows].tolist()), images.channels


def _indices(available: int, count: int) -> Tensor:
    """Repeats in a batch are avoided where that is cheap and possible."""
    return torch.randperm(available)[:count] if count <= available <= 100_000 else torch.randint(available, (count,))


def translation_losses(G: nn.ModuleDict, D: nn.ModuleDict, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """CycleGAN's least-squares, cycle and identity terms, with the paper's weights."""
    terms = []
    for source, target, there, back in ((a, b, "ab", "ba"), (b, a, "ba", "ab")):
        fake, critic = G[there](source), D[there[1]]
        term = losses.least_squares(critic(target), critic(fake))
        cycle, identity = F.l1_loss(G[back](fake), source), F.l1_loss(G[there](target), target)
        terms.append({"G": 2 * term["G"] + 10 * cycle + 5 * identity, "D": term["D"]})
    return {player: terms[0][player] + terms[1][player] for player in "GD"}


def _translation(
    settings: Settings, place: partial[Tensor], rows: slice, images: Callable[..., tuple[Source, int]]
) -> Setup:
    refuse_unused(settings, "cyclegan", "loss", "r1")
    size, names = settings.image_size or 32, [settings.data, settings.data_b or settings.data]
    if size < 16 or size % 4:
        raise CurvganError(f"cyclegan needs an --image-size from 16 that is a multiple of 4, not {size}.")
    if settings.data_b is None and settings.data != "sample":
        names = [str(Path(settings.data, domain)) for domain in ("trainA", "trainB")]
        if not all(Path(name).is_dir() for name in names):
            raise CurvganError("cyclegan needs two domains. Add --data-b, or give a folder with trainA and trainB.")
    channels = settings.channels or (1 if names == ["sample"] * 2 else 3)
    sources = [images(name, size, channels, label)[0] for name, label in zip(names, (SNEAKER, ANKLE_BOOT), strict=True)]
    G, D = (network.to(**place.keywords) for network in models.cyclegan(channels=channels, width=settings.width or 16))

    def sample() -> Tensor:
        """For each domain a row of images, of their translations, and of the way back."""
        pictures = []
        for source, way in zip(sources, ("ab", "ba"), strict=True):
            pictures += [real := place(source(8, slice(None))), fake := G[way](real), G[way[::-1]](fake)]
        return torch.cat(pictures)

    game = Game({"G": G, "D": D}, partial(translation_losses, G, D))
    return Setup(
        game, lambda: tuple(place(source(settings.batch_size, rows)) for source in sources), sample, sharded=True
    )
