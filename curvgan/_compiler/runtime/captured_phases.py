"""Replays a phase as one CUDA graph, where that is possible and gives the phase's own results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from curvgan._compiler.ir.graph import all_alike, blanks_like, overwrite
from curvgan._core.agreement import agree
from curvgan._core.errors import CurvganWarning, DisagreementWarning, first_line, warn
from curvgan._torch import cuda_graphs
from curvgan._torch.cuda_graphs import Captured, GraphPool
from curvgan._torch.private.operators import family

_MASKED = "index", "index_put", "masked_select", "masked_scatter"


def obstacle_in(graph: fx.Graph) -> str | None:
    """Say why a capture would fail or go stale, if that can be foreseen."""
    for node in graph.nodes:
        op: object = node.target
        if node.op != "call_function" or not hasattr(op, "tags"):
            continue
        name = family(op)
        operands = (source.meta.get("val") for source in node.all_input_nodes)
        masks = name in _MASKED and any(getattr(value, "dtype", None) == torch.bool for value in operands)
        shaped_by_values = torch.Tag.dynamic_output_shape in op.tags and name not in _MASKED
        checks_errors = "linalg" in name and "norm" not in name
        if masks or shaped_by_values or checks_errors or torch.Tag.data_dependent_output in op.tags:
            return f"{name} waits for the host"
    return None


@dataclass
class Capturable:
    """One phase, and what is known about capturing it. After a failure there is one warning, and no further try.

    Attributes:
        results: How many of the function's outputs are results. The others are handed to later phases.
        obstacle: Why a capture would fail, if that is foreseen.
        failure: Why it runs uncaptured, once a capture has been wanted.
    """

    function: Callable[..., Sequence[Tensor]]
    results: int
    obstacle: str | None
    failure: str | None = None

    def may_be_captured(self) -> bool:
        if self.obstacle is not None and self.failure is None:
            self.give_up(self.obstacle)
        return self.failure is None

    @contextmanager
    def giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.give_up(f"the capture failed with: {first_line(error)}")

    def give_up(self, reason: str, kind: type[CurvganWarning] = CurvganWarning) -> None:
        self.failure = reason
        warn(
            f"This code cannot be replayed as a CUDA graph, since {reason}. It runs uncaptured, with the same results.",
            kind,
        )


class CapturedPhase:
    """A phase's CUDA graph.

    Its inputs are copied in, and it reads the ``handed`` tensors at their captured addresses.
    """

    def __init__(self, captured: Captured, handed: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._captured = captured
        self.inputs = inputs
        self._handed = handed  # These are held so that the memory which the graph reads is not freed.

    def load(self, given: Sequence[Tensor], originals: Sequence[Tensor]) -> list[Tensor]:
        """Copy the inputs in. The same launches make a copy of each of the ``originals``, which is returned."""
        copies = blanks_like(originals)
        overwrite([*self.inputs, *copies], [*given, *originals])
        return copies

    def __call__(self, given: Sequence[Tensor]) -> Sequence[Tensor]:
        """Replay the graph. The next replay of any graph in its pool may overwrite the outputs."""
        if given is not self.inputs:
            overwrite(self.inputs, given)
        return self._captured.replay()


def first_run(
    code: Capturable, handed: Sequence[Tensor], given: Sequence[Tensor], device: torch.device, pool: GraphPool
) -> tuple[Sequence[Tensor], CapturedPhase | None]:
    """Run a phase for the first time. Return its outputs, and its CUDA graph if a capture succeeds."""
    inputs = all_alike(given)

    def rerun() -> Sequence[Tensor]:
        return code.function(*handed, *inputs)[: code.results]

    expected = rerun()
    with code.giving_up_on_failure():
        captured = cuda_graphs.capture(lambda: code.function(*handed, *inputs), device, pool)
        captured.replay()
        if _is_replay_of(captured.outputs[: code.results], expected, rerun):
            return captured.outputs, CapturedPhase(captured, handed, inputs)
        code.give_up("its first replay gave other results than the code itself", DisagreementWarning)
    return code.function(*handed, *given), None


def _is_replay_of(found: Sequence[Tensor], expected: Sequence[Tensor], rerun: Callable[[], Sequence[Tensor]]) -> bool:
    """Whether two runs agree. They need not be equal, since kernels that add atomically round differently each time.

    Some results are nothing but such noise, as is the gradient of a bias in front of a norm. So where the runs are not
    plainly equal, another run without the graph measures the noise.
    """
    reruns = (rerun() for _ in range(1))
    return agree(found, expected, share=1e-2, floor=lambda sizes: 1e-4 * sizes.median(), reruns=reruns, most_noise=1e-2)
