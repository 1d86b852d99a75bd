"""Measures what this machine can do, so that findings have something to compare against."""

from functools import partial

import torch
import torch.nn.functional as F

from curvgan._tools.profiler.records import Machine, Peaks
from curvgan._tools.profiler.rounds import Estimate
from curvgan.measure import HOST, interleaved, timed

_CHAIN = 200
# A convolution of this batch, number of channels and side keeps a device busy.
CONVOLUTIONS = {"cuda": (128, 256, 32), "cpu": (8, 128, 16)}


class Yardstick:
    """Times a well-shaped convolution, and an autograd node that does next to nothing, in a profile's rounds."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        batch, channels, side = CONVOLUTIONS.get(device.type, CONVOLUTIONS["cpu"])
        x, weight = (
            torch.ones(size, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
            for size in ((batch, channels, side, side), (channels, channels, 3, 3))
        )
        with torch.inference_mode(False), torch.enable_grad():
            start = torch.ones(2, device=device, dtype=dtype, requires_grad=True)
            end = start
            for _ in range(_CHAIN):
                end = end * 1.0
            end = end.sum()
        self._device = device
        self._flops = 2 * weight.numel() * batch * side**2
        self._convolve = partial(F.conv2d, x, weight, padding=1)
        self._differentiate = partial(torch.autograd.grad, end, start, retain_graph=True)
        self._rates: list[float] = []
        self._launches: list[float] = []

    def take_turn(self) -> None:
        # The first call finds cold caches and sleeping threads, so the better of two counts.
        convolution_ms = min(timed(self._convolve, self._device)[1] for _ in range(2))
        self._rates.append(self._flops / convolution_ms * 1e3)
        self._launches.append(timed(self._differentiate, self._device)[1] / _CHAIN)

    def machine(self) -> Machine:
        """Other work can only slow these down, so the best round tells what the machine can do."""
        return Machine(max(self._rates), min(self._launches), Estimate.of(self._rates).low)


def measure_peaks() -> Peaks:
    """Measure the CPU's peak rates.

    The matrix product is also timed as a convolution, since PyTorch's library for either one may be slow on this
    processor.
    """
    side = 1024
    a, b, result = torch.ones(3, side, side, dtype=torch.float32, device=HOST)
    image = a.view(1, 32, 32, side).permute(0, 3, 1, 2)
    kernel = b.view(side, side, 1, 1)
    with torch.autocast("cpu", enabled=False):
        products = {"matrix": lambda: torch.mm(a, b, out=result), "convolution": lambda: F.conv2d(image, kernel)}
        product_ms = min(interleaved(products, HOST, rounds=5).values())
        sum_ms = interleaved({"sum": lambda: torch.add(a, b, out=result)}, HOST, rounds=20)["sum"]
    return Peaks(2 * side**3 / product_ms * 1e3, 3 * a.nbytes / sum_ms * 1e3)
