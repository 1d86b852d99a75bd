"""What scores see of an image: its pixels, random convolutions, or a pretrained network."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._errors import CurvganError, first_line

Features = Callable[[Tensor], Tensor]
BUILT_IN = "random", "pixels"


def feature_network(name: str, device: torch.device) -> Features:
    """One of the built-in kinds, or a vision model on the Hugging Face hub or in a folder."""
    if name == "pixels":
        return lambda x: (F.adaptive_avg_pool2d(x, min(*x.shape[2:], 32)) if x.dim() == 4 else x).flatten(1)
    of_colour = _random_features(device) if name == "random" else _pretrained_features(name, device)

    def features(images: Tensor) -> Tensor:
        """Channels that are no colours are seen one by one, each as a grey image."""
        parts = [images] if images.shape[1] == 3 else images.split(1, 1)
        return torch.cat([of_colour(part.expand(-1, 3, -1, -1)) for part in parts], 1)

    return features


def _pretrained_features(name: str, device: torch.device) -> Features:
    try:
        import transformers  # type: ignore[import-not-found, unused-ignore]

        # Pillow's version needs no torchvision, and gives the same pixels with it or without.
        processor: Any = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        network = transformers.AutoModel.from_pretrained(name).to(device, torch.float32).eval()
    except ImportError as error:
        raise CurvganError(
            f"--features {name} needs a package that is missing ({first_line(error)}). Install curvgan[scores]."
        ) from error
    except (OSError, ValueError) as error:
        raise CurvganError(
            f"Cannot load --features {name} ({first_line(error)}). Use random, pixels, or a vision model with its "
            "image processor, such as facebook/dinov2-small."
        ) from error
    network = getattr(network, "vision_model", network)  # a model such as CLIP has another part for text

    def features(images: Tensor) -> Tensor:
        pixels = ((images.clamp(-1, 1) + 1) * 127.5).round().byte().cpu().numpy()
        inputs = processor(list(pixels), input_data_format="channels_first", return_tensors="pt")
        try:
            hidden = network(pixel_values=inputs["pixel_values"].to(device)).last_hidden_state
        except (TypeError, ValueError, AttributeError) as error:
            raise CurvganError(
                f"--features {name} gives no features of an image alone ({first_line(error)}). Use a vision encoder, "
                "such as facebook/dinov2-small."
            ) from error
        # A transformer's pooling layer is often left untrained, and its first token is not.
        return hidden[:, 0] if hidden.dim() == 3 else hidden.mean((2, 3))

    return features


def _random_features(device: torch.device) -> Features:
    """Three fixed random convolutions. Each layer's mean over the image's quarters sees texture at its own scale."""
    generator = torch.Generator().manual_seed(0)
    kernels = [
        torch.randn(b, a, 3, 3, generator=generator) / (4.5 * a) ** 0.5 for a, b in ((3, 32), (32, 64), (64, 128))
    ]

    def features(images: Tensor) -> Tensor:
        x, found = F.interpolate(images, min(max(images.shape[-1], 16), 64), mode="bilinear", antialias=True), []
        for kernel in kernels:
            x = F.conv2d(x, (kernel - kernel.mean((1, 2, 3), True) * 0.9).to(device), padding=1).relu()
            found.append(F.adaptive_avg_pool2d(x, 2).flatten(1))
            x = F.max_pool2d(x, 2)
        return torch.cat(found, 1)

    return features
