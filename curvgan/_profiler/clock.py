"""Time stamps that do not stall the device."""

import time
from typing import Any

import torch


class Clock:
    """On a GPU a stamp is an event in the stream, so an interval covers the kernels launched within it."""

    def __init__(self, device: torch.device) -> None:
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
