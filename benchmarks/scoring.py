"""Time and peak memory of curvgan.score as the count of samples grows, with the real side new and cached."""

import os
import resource
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context

import torch
from torch import Tensor, nn

import curvgan
from benchmarks.harness import Record, parser, publish
from curvgan.measure import timed

# This has as many features as Inception but costs almost nothing, so it shows the scores' own cost.
WIDE = "2048 linear"
_BYTES_IN_RUSAGE = 1 if sys.platform == "darwin" else 1024


@dataclass
class NoisyImages:
    """The shipped images under fresh noise, so that all are distinct. They are made as they are read."""

    count: int
    noise: float
    device: torch.device

    def __iter__(self) -> Iterator[Tensor]:
        images = curvgan.data.fashion_mnist(size=32, channels=3)[0]
        generator = torch.Generator().manual_seed(0)
        for _ in range(self.count // 100):
            chosen = images[torch.randint(len(images), (100,), generator=generator)]
            yield (chosen + self.noise * torch.randn(chosen.shape, generator=generator)).clamp(-1, 1).to(self.device)


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_IN_RUSAGE / 2**20


def measured(name: str, count: int, device: torch.device) -> Record:
    """It runs in a process of its own, since a process knows only the peak of its whole life."""
    torch.manual_seed(0)
    features = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2048)).to(device) if name == WIDE else name
    samples = NoisyImages(count, 0.2, device)
    real = NoisyImages(count, 0.1, device)
    before = peak_mib()
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        (scores, first_ms), (_, cached_ms) = (
            timed(lambda: curvgan.score(samples, real, features=features), device) for _ in range(2)
        )
    return {
        "features": name,
        "count": count,
        "seconds": first_ms / 1e3,
        "cached, seconds": cached_ms / 1e3,
        "peak MiB": peak_mib() - before,
        "Fréchet distance": scores.frechet_distance,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser(__doc__, cpu_batch=None, gpu_batch=None)
    flags.add_argument("--counts", type=int, nargs="+", default=[5000, 50_000, 100_000], help="on each side")
    flags.add_argument("--features", nargs="+", default=["random", WIDE], help="as in curvgan score")
    settings = flags.parse_args(arguments)
    del settings.rounds
    # A spawned process would start with this one's peak.
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
        rows = [
            pool.submit(measured, name, count, settings.device).result()
            for name in settings.features
            for count in settings.counts
        ]
    publish(settings, {"Scoring": rows})


if __name__ == "__main__":
    main()
