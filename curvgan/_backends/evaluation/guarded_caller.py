"""What an evaluation needs of the compiled code that its closure runs."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from curvgan._compiler.ir.caller import Caller, Vettable
from curvgan._torch.memory import address_of
from curvgan._torch.undo.snapshot import Snapshot


class GuardedCaller(Caller):
    """Keeps for a rollback what compiled code changes, and admits no graph before it has run under the guards.

    The graphs that have not yet done so are added to ``unvetted``.
    """

    reads_autograd = True
    keeps_saved_tensors = True

    def __init__(
        self,
        purpose: Hashable,
        snapshot: Snapshot,
        unvetted: list[Vettable],
        on_obstacle: Callable[[], None] | None = None,
    ) -> None:
        self.purpose = purpose
        self._snapshot = snapshot
        self._unvetted = unvetted
        self._on_obstacle = on_obstacle
        self._made: set[int] = set()  # These are the addresses of the storages that the closure itself has made.

    def admits(self, graph: Vettable) -> bool:
        if not graph.is_vetted:
            self._unvetted.append(graph)
        return graph.is_vetted

    def on_obstacle(self) -> None:
        if self._on_obstacle is not None:
            self._on_obstacle()

    def before_write(self, tensors: Sequence[Tensor], copies: Iterable[Tensor | None] = ()) -> None:
        known = {id(tensor): copy for tensor, copy in zip(tensors, copies, strict=False) if copy is not None}
        self._snapshot.keep([tensor for tensor in tensors if address_of(tensor) not in self._made], known)

    def before_draw(self, generator: torch.Generator) -> None:
        self._snapshot.keep_generator(generator)

    def after_making(self, result: Tensor, operands: Sequence[Tensor]) -> None:
        if (address := address_of(result)) not in map(address_of, operands):
            self._made.add(address)
