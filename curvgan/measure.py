"""Measures time, memory and error, and describes the machine."""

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

from curvgan._core.types import Result
from curvgan._torch.memory import pool, replayed_pools
from curvgan._torch.private.profiler import profiler_events

__all__ = ["environment", "interleaved", "peak_bytes", "relative_error", "timed"]

Key = TypeVar("Key")
HOST = torch.device("cpu")


def timed(work: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """Time one call, waiting for the device before and after it.

    Args:
        work: A function without arguments.
        device: The device that it runs on.

    Returns:
        The function's result, and its wall time in milliseconds.

    Examples:
        >>> fake, ms = curvgan.measure.timed(lambda: G(z), z.device)
    """
    synchronize: Callable[[torch.device], None] = (
        torch.cpu.synchronize if device.type == "cpu" else torch.accelerator.synchronize
    )
    synchronize(device)
    start = time.perf_counter()
    result = work()
    synchronize(device)
    return result, (time.perf_counter() - start) * 1e3


class Clock:
    """Times many short intervals without waiting for the device.

    On a GPU a stamp is an event in the stream, so an interval covers the kernels launched within it.
    """

    def __init__(self, device: torch.device = HOST) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._origin = self.stamp()

    def stamp(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def ms(self, stamp: Any) -> float:
        """Milliseconds from the clock's start. Read stamps only after the work."""
        if self._stream is None:
            return (stamp - self._origin) * 1e3
        stamp.synchronize()
        return self._origin.elapsed_time(stamp)

    def elapsed_ms(self) -> float:
        return self.ms(self.stamp())


def interleaved(
    contestants: Mapping[Key, Callable[[], object]],
    device: torch.device,
    *,
    rounds: int,
    warmup: int = 1,
    tick: Callable[[], None] = lambda: None,
) -> dict[Key, float]:
    """Time several functions in turns, so that a drift in the machine's speed affects all of them alike.

    Args:
        contestants: Functions without arguments, by name.
        device: The device that they run on.
        rounds: The number of timed calls of each.
        warmup: The number of untimed calls of each before those.
        tick: Called after every call, as for a progress bar.

    Returns:
        The median milliseconds of each function.

    Examples:
        >>> ms = curvgan.measure.interleaved({"G": lambda: G(z), "D": lambda: D(real)}, z.device, rounds=5)
    """
    times: dict[Key, list[float]] = {key: [] for key in contestants}
    for _ in range(warmup + rounds):
        for key, work in contestants.items():
            times[key].append(timed(work, device)[1])
            tick()
    return {key: statistics.median(values[warmup:]) for key, values in times.items()}


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Measure the peak memory of one call.

    The block that compiled code keeps between steps is freed first, so that it is counted. The memory of the CUDA
    graphs that the call replays is counted too.

    Args:
        work: A function without arguments.
        device: The device that it runs on.

    Returns:
        The most bytes that PyTorch's allocator holds during the call, above what it held before.

    Examples:
        >>> peak = curvgan.measure.peak_bytes(lambda: loss(real, z).backward(), z.device)
    """
    gc.collect()
    pool().clear()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        segments = torch.cuda.memory_snapshot()
        replayed_pools.clear()
        work()
        of_graphs = sum(own["total_size"] for own in segments if tuple(own["segment_pool_id"]) in replayed_pools)
        return torch.cuda.max_memory_allocated(device) - before + of_graphs
    with profiler_events(profile_memory=True) as events:
        work()
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def environment(device: torch.device) -> dict[str, Any]:
    """Describe the machine, for storing beside a measurement.

    Args:
        device: The device that was measured.

    Returns:
        The hardware, the numbers of cores and threads, and the versions of PyTorch and Python.

    Examples:
        >>> curvgan.measure.environment(torch.device("cpu"))["device"]
        'cpu'
    """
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
    """Compare a tensor with a reference, in float64.

    Args:
        value: The tensor to check.
        reference: The right values.

    Returns:
        ``|value - reference| / |reference|``, or ``|value|`` if the reference is zero.

    Examples:
        >>> curvgan.measure.relative_error(torch.tensor([3.0]), torch.tensor([2.0]))
        0.5
    """
    value, reference = (tensor.detach().cpu().double() for tensor in (value, reference))
    distance, size = (float(tensor.norm()) for tensor in (value - reference, reference))
    return distance / size if size else distance
