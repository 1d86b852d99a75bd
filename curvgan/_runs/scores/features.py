"""What scores see of a sample: its pixels, random convolutions, a pretrained network, or the user's function."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from curvgan._core.errors import CurvganError, first_line
from curvgan._core.flags import flag
from curvgan._runs.scores import pretrained
from curvgan._runs.scores.pretrained import Features
from curvgan._torch.intercept import on_each_module
from curvgan._torch.undo.snapshot import Snapshot

BUILT_IN = "random", "pixels"
INCEPTION = "inception"
FeatureChoice = str | Path | Callable[[Tensor], object]


class FeatureNetwork(NamedTuple):
    """A network whose ``extract`` returns a row of features for each sample.

    Attributes:
        has_no_scale: The features' sizes mean nothing, so they are standardised by those of the real data.
        needs_pixels: The network was trained on pictures, so -1 must be black and 1 must be white.
    """

    name: str
    extract: Features
    has_no_scale: bool = False
    needs_pixels: bool = False


def feature_network(choice: FeatureChoice, like: Tensor) -> FeatureNetwork:
    """Return the chosen network, for samples with the shape and the device of ``like``."""
    if callable(choice):
        return FeatureNetwork(name_of(choice), partial(_features_by, choice))
    if not isinstance(choice, str | Path):
        raise CurvganError(
            f"{flag('features')} takes a name, a TorchScript file or a function, not a {type(choice).__name__}."
        )
    name = str(choice)
    if name not in (*BUILT_IN, INCEPTION) and (is_a_file(name) or name.endswith((".pt", ".pth"))):
        return _scripted(name, like.device)
    if name == "pixels" or (name == "random" and like.dim() != 4):
        return FeatureNetwork("pixels", _pixels, has_no_scale=True)
    if name == "random":
        return FeatureNetwork(name, partial(_in_colour, _random_features(like.device)), has_no_scale=True)
    if like.dim() != 4 or (name == INCEPTION and like.shape[1] not in (1, 3)):
        raise CurvganError(
            f"{flag('features')} {name} is for grey or colour images with their channels first, and each sample has "
            f"the shape {tuple(like.shape[1:])}. Use pixels, or a function of your own."
        )
    network = pretrained.inception(like.device) if name == INCEPTION else pretrained.from_the_hub(name, like.device)
    return FeatureNetwork(name, partial(_in_colour, network), needs_pixels=True)


def is_a_file(name: str) -> bool:
    return Path(name).expanduser().is_file()


def name_of(function: object) -> str:
    """Return the function's name in angle brackets, so that it cannot be mistaken for Inception or another built-in
    choice.
    """
    function = function.func if isinstance(function, partial) else function
    return f"<{getattr(function, '__name__', type(function).__name__).strip('<>')}>"


def _pixels(samples: Tensor) -> Tensor:
    return (F.adaptive_avg_pool2d(samples, min(*samples.shape[2:], 32)) if samples.dim() == 4 else samples).flatten(1)


def described(features: str) -> str:
    """Name features in a sentence. The choice "pixels" also serves samples that are no images."""
    return "raw values" if features == "pixels" else f"{features} features"


def _in_colour(features: Features, images: Tensor) -> Tensor:
    """Return the features of images with any number of channels.

    Unless there are three, each is treated as a grey image.
    """
    parts = [images] if images.shape[1] == 3 else images.split(1, 1)
    return torch.cat([features(part.expand(-1, 3, -1, -1)) for part in parts], 1)


def _features_by(function: Callable[[Tensor], object], samples: Tensor) -> Tensor:
    """Call the user's function.

    Modules run in eval mode, since BatchNorm and dropout would make features depend on the batch.
    """
    if isinstance(function, nn.Module):
        samples = samples.to(next(function.parameters(), samples))
    with Snapshot() as modes:

        def evaluate(module: nn.Module, _: object) -> None:
            modes.keep_attribute(module.modules(), "training")
            module.eval()

        with on_each_module(evaluate):
            found = function(samples.clone())
    found = torch.from_numpy(found) if isinstance(found, np.ndarray) else found
    if not isinstance(found, Tensor) or not found.dim() or len(found) != len(samples):
        what = f"the shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise CurvganError(
            f"{flag('features')} returned {what} for {len(samples)} samples. Return a tensor with a row for each."
        )
    return found.reshape(len(samples), -1)


def _scripted(name: str, device: torch.device) -> FeatureNetwork:
    try:
        # TorchScript is deprecated, but the user cannot change the format of a published file.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            network = torch.jit.load(Path(name).expanduser(), map_location=device).eval()
    except (RuntimeError, ValueError) as error:
        raise CurvganError(
            f"Cannot load {flag('features')} {name} ({first_line(error)}). Name a file that torch.jit.save wrote."
        ) from error
    if "return_features" not in network.code.partition("->")[0]:
        return FeatureNetwork(name, partial(_features_by, network))

    def as_stylegan_calls_it(images: Tensor) -> Tensor:
        return network(pretrained.as_bytes(images), return_features=True)

    return FeatureNetwork(name, partial(_in_colour, as_stylegan_calls_it), needs_pixels=True)


def _random_features(device: torch.device) -> Features:
    """Three fixed random convolutions. Each layer's mean over the image's quarters sees texture at its own scale."""
    generator = torch.Generator().manual_seed(0)
    kernels = [
        torch.randn(b, a, 3, 3, generator=generator, device="cpu") / (4.5 * a) ** 0.5
        for a, b in ((3, 32), (32, 64), (64, 128))
    ]

    def features(images: Tensor) -> Tensor:
        x = F.interpolate(images, min(max(images.shape[-1], 16), 64), mode="bilinear", antialias=True)
        found = []
        x = x.contiguous(memory_format=torch.channels_last)  # A CPU pools several times as fast in this memory format.
        for kernel in kernels:
            x = F.conv2d(x, (kernel - kernel.mean((1, 2, 3), True) * 0.9).to(device), padding=1).relu()
            found.append(F.adaptive_avg_pool2d(x, 2).flatten(1))
            x = F.max_pool2d(x, 2)
        return torch.cat(found, 1)

    return features
