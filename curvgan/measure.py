"""Stopwatch, memory gauge and a record of the machine."""

import gc
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from curvgan._memory import pool
from curvgan._torch_internals.profiler import profiler_events

__all__ = ["environment", "interleaved", "peak_bytes", "relative_error", "timed"]

Key = TypeVar("Key")
Result = TypeVar("Result")


def timed(work: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """The result of ``work`` and its wall time in milliseconds, with the device idle at both ends."""
    synchronize: Any = torch.cpu.synchronize if device.type == "cpu" else torch.accelerator.synchronize
    synchronize(device)
    start = time.perf_counter()
    result = work()
    synchronize(device)
    return result, (time.perf_counter() - start) * 1e3


def interleaved(
    contestants: Mapping[Key, Callable[[], object]],
    device: torch.device,
    *,
    rounds: int,
    warmup: int = 1,
    tick: Callable[[], None] = lambda: None,
) -> dict[Key, float]:
    """Median milliseconds. Contestants take turns, so that a drift in the machine's speed hits all alike."""
    times: dict[Key, list[float]] = {key: [] for key in contestants}
    for _ in range(warmup + rounds):
        for key, work in contestants.items():
            times[key].append(timed(work, device)[1])
            tick()
    return {key: statistics.median(values[warmup:]) for key, values in times.items()}


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most memory that PyTorch's allocator holds during ``work``, above what it held before.

    The block that compiled code keeps between steps is freed first, so that it counts.
    """
    gc.collect()
    pool().clear()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profiler_events(profile_memory=True) as events:
        work()
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "device": str(device),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def relative_error(value: Tensor, reference: Tensor) -> float:
    """The distance over the reference's norm, or the plain distance from a reference of zero."""
    value, reference = (tensor.detach().cpu().double() for tensor in (value, reference))
    distance, size = (float(tensor.norm()) for tensor in (value - reference, reference))
    return distance / size if size else distance
