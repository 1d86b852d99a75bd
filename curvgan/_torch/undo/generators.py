"""The states of random generators."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

# The random generators other than PyTorch's.
OtherGenerator = np.random.Generator | np.random.RandomState | random.Random


def generator_state(generator: OtherGenerator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_generator_state(generator: OtherGenerator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def rewinder_of(source: torch.Generator | torch.device | OtherGenerator) -> Callable[[], object]:
    """A function that returns this generator, or this device's global one, to its present state."""
    if isinstance(source, torch.Generator):
        return partial(source.set_state, source.get_state())
    if not isinstance(source, torch.device):
        return partial(set_generator_state, source, generator_state(source))
    if source.type == "cpu":
        return partial(torch.set_rng_state, torch.get_rng_state())
    library = torch.get_device_module(source)
    return partial(library.set_rng_state, library.get_rng_state(source), source)
