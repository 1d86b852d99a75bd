"""The random numbers of a pending graph. They are those that a plain run would draw.

A GPU's generator is a seed and a count. So a draw can be booked by raising the count, and made later from the count
that it booked. Draws whose counts follow each other are then replayed as one CUDA graph.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from curvgan._compiler.eager.replay import Drawing
from curvgan._compiler.ir.graph import Call, Draw, TensorForm, overwrite
from curvgan._torch import cuda_graphs
from curvgan._torch.cuda_graphs import Captured
from curvgan._torch.switches.blocks import PlainState

# A replay takes three launches itself: it sets the generator, runs the graph and copies the results.
_FEWEST_REPLAYED = 3

_log = logging.getLogger("curvgan")

# This holds how far each of a call's draws raises the generator's count, as measured when it was first made.
_advances: WeakKeyDictionary[Call, dict[int, int]] = WeakKeyDictionary()
# Only one path leads to a call in the tree, so a series of draws is identified by its last draw and its length. `None`
# marks a series that could not be captured.
_graphs: WeakKeyDictionary[Call, dict[tuple[int, int], Captured | None]] = WeakKeyDictionary()


class _Booking(NamedTuple):
    call: Call
    draw: Draw
    blank: Tensor
    generator: torch.Generator
    seed: int
    start: int
    end: int

    def follows(self, other: "_Booking") -> bool:
        return self.generator is other.generator and (self.seed, self.start) == (other.seed, other.end)

    def rewind(self) -> None:
        self.generator.manual_seed(self.seed)
        self.generator.set_offset(self.start)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        state = self.generator.get_state()
        try:
            self.rewind()
            yield
        finally:
            self.generator.set_state(state)


class Draws:
    def __init__(self) -> None:
        self._series: list[list[_Booking]] = []

    def take(self, call: Call, draw: Draw) -> Tensor:
        """Return the tensor of a draw's random numbers. If the draw is only booked, ``settle`` fills it later."""
        form = call.inputs[draw.number]
        if not _can_be_booked(draw, form):
            return draw.make()
        generator = torch.cuda.default_generators[form.device.index]
        advances = _advances.setdefault(call, {})
        start = generator.get_offset()
        if draw.number not in advances:
            numbers = draw.make()
            advances[draw.number] = generator.get_offset() - start
            return numbers
        generator.set_offset(end := start + advances[draw.number])
        booking = _Booking(call, draw, form.blank(), generator, generator.initial_seed(), start, end)
        if not (self._series and booking.follows(self._series[-1][-1])):
            self._series.append([])
        self._series[-1].append(booking)
        return booking.blank

    def settle(self) -> None:
        """Fill the tensors of all booked draws, and leave each generator's state as it is."""
        while self._series:
            series = self._series[0]
            with series[0].rewound(), PlainState(series[0].blank.device):
                overwrite([booking.blank for booking in series], _numbers_of(series))
            del self._series[0]

    def for_eager_calls(self, calls: Sequence[Call]) -> Drawing | None:
        """Return a way for these calls to draw their booked numbers themselves, which launches no more than plain ones.

        If some numbers have been made already, make the others too and return ``None``.
        """
        bookings = [booking for series in self._series for booking in series]
        if not bookings or len(bookings) < sum(len(call.draws) for call in calls):
            self.settle()
            return None
        firsts = {booking.call: booking for booking in reversed(bookings)}
        return lambda call: firsts[call].rewound()


def _can_be_booked(draw: Draw, form: TensorForm) -> bool:
    return (
        cuda_graphs.can_replay_now(form.device)
        and draw.kwargs.get("generator") is None
        and form.shape.numel() * form.dtype.itemsize <= cuda_graphs.MOST_BYTES
    )


def _numbers_of(series: Sequence[_Booking]) -> Sequence[Tensor]:
    first = series[0]
    last = series[-1]

    def made() -> list[Tensor]:
        return [booking.draw.make() for booking in series]

    graphs = _graphs.setdefault(last.call, {})
    key = (last.draw.number, len(series))
    if (graph := graphs.get(key)) is not None:
        return graph.replay()
    numbers = made()
    if key not in graphs and len(series) >= _FEWEST_REPLAYED:
        graphs[key] = _graph_of(made, first, numbers)
    return numbers


def _graph_of(made: Callable[[], list[Tensor]], first: _Booking, expected: Sequence[Tensor]) -> Captured | None:
    """Capture a series of draws as a CUDA graph. Return ``None`` unless its replay gives the very same numbers."""
    try:
        graph = cuda_graphs.capture(made, first.blank.device, cuda_graphs.GraphPool())
        first.rewind()
        if all(map(torch.equal, graph.replay(), expected)):
            return graph
        _log.info("curvgan: replayed draws gave other numbers, so they are made one by one.")
    except RuntimeError:
        _log.info("curvgan: draws could not be captured, so they are made one by one.", exc_info=True)
    return None
