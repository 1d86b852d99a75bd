"""The catalogue of built-in networks, each with its data."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from curvgan import models
from curvgan._core.errors import CurvganError
from curvgan._core.flags import flag
from curvgan._core.precision import dtype_on
from curvgan._core.ranks import Ranks
from curvgan._core.types import Batch
from curvgan._game.game import Game
from curvgan._runs.model.setup import Setup
from curvgan._runs.recipes.datasets import Dataset, Pick, at_random, in_order
from curvgan._runs.recipes.objectives import adversarial_game, translation_game
from curvgan._runs.recipes.optimizers import kind_of, takes_a_base
from curvgan._runs.settings.fields import MIXTURES, MODEL_FLAGS, Channels, Settings
from curvgan.data._listing import digest
from curvgan.models._networks import SIZES

SNEAKER = 7
ANKLE_BOOT = 9
MAX_WEIGHTS = 500_000_000
MAX_MAP_ENTRIES = 2**31  # This limits the batch size times an image's pixels times the width.
_ROWS_OF_CLASSES = 16


class Model(NamedTuple):
    networks: Callable[[Any], tuple[Any, Any]]  # Builds the generator and the discriminator from the settings.
    defaults: dict[str, Any]  # The flags that apply to this model, with their defaults.
    studied: dict[str, Any]  # The defaults that differ for commands other than train.


_IMAGES = {"data": "sample", "image_size": 32, "channels": None, "pixel_range": None, "alpha_channel": False}
_LOSS = {"loss": None, "r1": 0.0, "r2": 0.0, "penalty_every": 1}
_MINIMAX = {"loss": "minimax"}
_SCALABLE = {**_IMAGES, **_LOSS, "labels": False, "labels_from": None, "width": 32}


def _scalable(
    build: Callable[..., tuple[nn.Module, nn.Module]], width: int = 64, size: int = 32, **options: object
) -> Model:
    return Model(
        lambda s: build(size=s.image_size, channels=s.channels, width=s.width, classes=s.classes, **options),
        _SCALABLE,
        {**_MINIMAX, "image_size": size, "channels": 3, "width": width},
    )


MODELS = {
    "dcgan": _scalable(models.dcgan, size=64),
    "dcgan-lean": _scalable(models.dcgan, size=64, critic_norm=False),
    "resnet": _scalable(models.resnet, width=32),
    "r3gan": _scalable(models.r3gan, width=32),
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
    settings: Settings = field(kw_only=True)  # These have the model's defaults filled in.
    datasets: list[Dataset] = field(kw_only=True)

    def with_what_was_read(self) -> Settings:
        """The settings that a run stores. This reads the data."""
        dataset = self.datasets[0]
        found: dict[str, Any] = {}
        if len(self.datasets) == 1 and dataset.is_own:
            found["pixel_range"] = dataset.images.range or self.settings.pixel_range
        if self.settings.labels:
            found |= {"class_names": dataset.class_names, "class_counts": dataset.class_counts}
        return replace(self.settings, **found)

    def digest_of_data(self) -> str:
        files = digest([path for dataset in self.datasets for path in dataset.files()])
        labels = f"-{zlib.crc32(self.datasets[0].labels.numpy().tobytes()):08x}" if self.settings.labels else ""
        return files + labels + "".join(dataset.images.reading for dataset in self.datasets if dataset.is_own)

    def keywords_at(self, step: int) -> dict[str, object]:
        every = self.settings.penalty_every
        return {} if every == 1 else {"penalty": 0.0 if step % every else float(every)}


def builtin_game(model: str, batch_size: int, device: torch.device, dtype: torch.dtype) -> tuple[Game, Batch]:
    """A model with one batch, the first of its data."""
    flags: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch."), **MODELS[model].studied}
    setup = builtin_setup(
        Settings(model=model, batch_size=batch_size, **flags), device, Ranks(device, enabled=False), in_order
    )
    assert callable(setup.batches)
    return setup.game, setup.batches()


def builtin_setup(settings: Settings, device: torch.device, ranks: Ranks, pick: Pick = at_random) -> BuiltinSetup:
    settings = _with_model_defaults(settings)
    translates = settings.model == "cyclegan"
    count = settings.batch_size
    rows = ranks.share(settings.batch_size)
    datasets = _domains(settings, pick) if translates else [Dataset(str(settings.data), settings, pick)]
    if settings.model != "mlp":
        settings.channels = cast(Channels, datasets[0].channels)
    if settings.labels:
        settings.classes = settings.classes or len(datasets[0].class_names)
    place = partial(Tensor.to, device=device, dtype=dtype_on(device, settings.dtype))
    G, D = (network.to(**place.keywords) for network in MODELS[str(settings.model)].networks(settings))

    def batch() -> tuple[Tensor, ...]:
        if translates:
            return tuple(place(dataset.draw(count, rows)) for dataset in datasets)
        real, *labels = datasets[0].labelled(count, rows) if settings.labels else [datasets[0].draw(count, rows)]
        return place(real), place(torch.randn(count, *G.latent_shape)[rows]), *(own.to(device) for own in labels)

    def sample() -> Tensor:
        if settings.labels:  # The picture has a row for each class, or for some of them if there are many.
            classes = torch.randperm(settings.classes or 0)[:_ROWS_OF_CLASSES].sort().values
            labels = classes.repeat_interleave(8 * max(8 // len(classes), 1)).to(device)
            return G(place(torch.randn(len(labels), *G.latent_shape)), labels)
        if not translates:
            return G(place(torch.randn(2048 if settings.model == "mlp" else 64, *G.latent_shape)))
        pictures = []  # Each domain gets a row of images, a row of their translations, and a row translated back.
        for dataset, way in zip(datasets, ("ab", "ba"), strict=True):
            pictures += [real := place(dataset.draw(8)), fake := G[way](real), G[way[::-1]](fake)]
        return torch.cat(pictures)

    game = translation_game(G, D) if translates else adversarial_game(G, D, settings)
    return BuiltinSetup(game, batch, sample, sharded=True, settings=settings, datasets=datasets)


def _with_model_defaults(settings: Settings) -> Settings:
    """Fill in the model's defaults, and refuse settings that do not fit it, before any data is read."""
    name = settings.model or ("mlp" if settings.data in MIXTURES else "dcgan")
    model = MODELS[name]
    if (name == "mlp") != (settings.data in MIXTURES):
        raise CurvganError(f"{flag('data')} ring and grid go with {flag('model')} mlp, and images with the others.")
    refuse_unused(settings, name, *(key for key in MODEL_FLAGS if key not in model.defaults))
    settings = replace(
        settings, model=name, **{k: v for k, v in model.defaults.items() if getattr(settings, k) is None}
    )
    settings.labels = settings.labels or settings.labels_from is not None
    if "loss" in model.defaults and settings.loss is None:
        settings.loss = "non-saturating" if takes_a_base(kind_of(settings)) else "minimax"
    size = settings.image_size or 1
    own_size = model.defaults.get("image_size")
    if "width" not in model.defaults and (size, settings.channels) != (own_size, 3):
        raise CurvganError(f"{name} is for colour images of side {own_size}. Use {flag('model')} dcgan for others.")
    if settings.penalty_every > 1 and not (settings.r1 or settings.r2):
        raise CurvganError(
            f"{flag('penalty_every')} spaces out the R1 and R2 penalties. Add {flag('r1')} or {flag('r2')}, or leave "
            "it out."
        )
    if model.defaults is _SCALABLE and size not in SIZES:
        raise CurvganError(f"{name} has no {flag('image_size')} {size}. Choose one of {SIZES}.")
    if name == "cyclegan" and (size < 16 or size % 4):
        raise CurvganError(f"cyclegan needs an {flag('image_size')} from 16 that is a multiple of 4, not {size}.")
    for key in ("pixel_range", "alpha_channel", "labels_from"):
        if getattr(settings, key) and settings.data == "sample" and settings.data_b is None:
            raise CurvganError(f"{flag(key)} does not apply to the shipped images. Leave it out.")
    with torch.device("meta"):
        weights = sum(
            p.numel() for network in model.networks(replace(settings, channels=3)) for p in network.parameters()
        )
    if weights > MAX_WEIGHTS:
        raise CurvganError(
            f"{flag('width')} {settings.width} gives {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. Lower it."
        )
    if (entries := settings.batch_size * size**2 * (settings.width or 64)) > MAX_MAP_ENTRIES:
        raise CurvganError(
            f"{flag('batch_size')}, times the square of {flag('image_size')}, times {flag('width')} is {entries:,}, "
            f"and the limit is {MAX_MAP_ENTRIES:,}. Lower one of them."
        )
    return settings


def refuse_unused(settings: Settings, model: str, *names: str) -> None:
    for name in names:
        if getattr(settings, name) != getattr(Settings, name):
            raise CurvganError(f"{flag(name)} does not apply to {flag('model')} {model}. Leave it out.")


def _domains(settings: Settings, pick: Pick) -> list[Dataset]:
    first = str(settings.data)
    names = [first, settings.data_b or first]
    if settings.data_b is None and first != "sample":
        names = [str(Path(first, domain)) for domain in ("trainA", "trainB")]
        if Path(first).exists() and not all(Path(name).is_dir() for name in names):
            raise CurvganError(
                f"cyclegan needs two domains. Add {flag('data_b')}, or give a folder with trainA and trainB."
            )
    settings.channels = settings.channels or (1 if names == ["sample"] * 2 else 3)
    return [Dataset(name, settings, pick, label) for name, label in zip(names, (SNEAKER, ANKLE_BOOT), strict=True)]
