"""Pretrained networks that give features of colour images in [-1, 1]."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from curvgan._core.errors import CurvganError, first_line, warn
from curvgan._core.flags import flag

Features = Callable[[Tensor], Tensor]


def as_bytes(images: Tensor) -> Tensor:
    """Round images to 8 bits, as saving them would. Published scores are computed on such pixels."""
    return ((images.clamp(-1, 1) + 1) * 127.5).round().byte()


def inception(device: torch.device) -> Features:
    """The 2,048 pooled features of TensorFlow's Inception of 2015, with that library's own resizing."""
    try:
        import torch_fidelity.feature_extractor_inceptionv3 as library  # type: ignore[import-untyped]
    except ImportError as error:
        raise CurvganError(
            f"{flag('features')} inception needs a package that is missing ({first_line(error)}). Install curvgan[fid]."
        ) from error
    address = library.URL_INCEPTION_V3
    file = Path(torch.hub.get_dir(), "checkpoints", address.rpartition("/")[2])
    try:
        # The library would unpickle anything. After this call it finds a file that holds tensors alone.
        torch.hub.load_state_dict_from_url(address, weights_only=True, check_hash=True)
        network = library.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"]).to(device)
    except Exception as error:  # A failed download or a damaged file can raise any kind of error.
        raise CurvganError(
            f"Cannot load Inception's weights ({first_line(error)}). Download {address} and save it as {file}."
        ) from error
    if not hashlib.sha256(file.read_bytes()).hexdigest().startswith(file.stem.rpartition("-")[2]):
        warn(f"{file} does not hold the published weights, so this FID is not that of papers. Delete that file.")
    return lambda images: network(as_bytes(images))[0]


def from_the_hub(name: str, device: torch.device) -> Features:
    """A vision model on the Hugging Face hub or in a folder."""
    try:
        import transformers  # type: ignore[import-not-found, unused-ignore]

        # Pillow's version needs no torchvision, and gives the same pixels with it or without.
        processor: Any = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        network = transformers.AutoModel.from_pretrained(name).to(device, torch.float32).eval()
    except ImportError as error:
        raise CurvganError(
            f"{flag('features')} {name} needs a package that is missing ({first_line(error)}). Install curvgan[scores]."
        ) from error
    except (OSError, ValueError) as error:
        raise CurvganError(
            f"Cannot load {flag('features')} {name} ({first_line(error)}). Use random, pixels, inception, or a vision "
            "model with its image processor, such as facebook/dinov2-small."
        ) from error
    network = getattr(network, "vision_model", network)  # A model such as CLIP has a second part for text.
    has_class_token = any(own.endswith(("cls_token", "class_embedding")) for own, _ in network.named_parameters())

    def features(images: Tensor) -> Tensor:
        pixels = as_bytes(images).cpu().numpy()
        inputs = processor(list(pixels), input_data_format="channels_first", return_tensors="pt")
        try:
            output = network(pixel_values=inputs["pixel_values"].to(device))
            hidden = output.last_hidden_state
        except (TypeError, ValueError, AttributeError) as error:
            raise CurvganError(
                f"{flag('features')} {name} gives no features of an image alone ({first_line(error)}). Use a vision "
                "encoder, such as facebook/dinov2-small."
            ) from error
        if hidden.dim() == 4:
            return hidden.mean((2, 3))
        if has_class_token:  # The pooling layer on top of such a token is often left untrained.
            return hidden[:, 0]
        pooled = getattr(output, "pooler_output", None)
        return hidden.mean(1) if pooled is None else pooled

    return features
