"""A timeline in the Trace Event format, which Perfetto opens."""

from collections.abc import Mapping, Sequence

from curvgan._tools.profiler.attribution import Span
from curvgan._tools.profiler.kernels import TimedOperator


class Timeline:
    """One process for each backend, with a track of passes and layers and a track of single kernels."""

    def __init__(self) -> None:
        self.events: list[dict[str, object]] = []
        self._process = 0

    def add(self, backend: str, passes: Mapping[str, Sequence[Span]], kernels: Sequence[TimedOperator]) -> None:
        self._process += 1
        self._label("process_name", 1, backend)
        self._label("thread_name", 1, "layers")
        self._label("thread_name", 2, "kernels of one more call")
        for name, spans in passes.items():
            self._slice(1, name, spans[0].start_ms, spans[-1].start_ms + spans[-1].ms)
            for span in spans:
                details: dict[str, object] = {
                    "type": span.layer.type,
                    "pass": span.stage.name.lower().replace("_", " "),
                }
                self._slice(1, span.layer.name, span.start_ms, span.start_ms + span.ms, **details)
        for k in kernels:
            details = {"flops": k.flops, "wasted": k.wasted_ms > 0}
            self._slice(2, f"{k.layer.name}: {k.name}", k.start_ms, k.start_ms + k.ms, **details)

    def _label(self, what: str, track: int, name: str) -> None:
        self.events.append({"ph": "M", "name": what, "pid": self._process, "tid": track, "args": {"name": name}})

    def _slice(self, track: int, name: str, start_ms: float, end_ms: float, **details: object) -> None:
        # Whole microseconds, since a viewer drops slices that overlap by a rounding error.
        start = round(start_ms * 1e3)
        end = round(end_ms * 1e3)
        place = {"pid": self._process, "tid": track, "ts": start, "dur": end - start}
        self.events.append({"ph": "X", "name": name, **place, "args": details})
