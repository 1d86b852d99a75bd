"""What a backend offers. It knows losses and parameters by number, and nothing of games."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from curvgan._backends.evaluation.closure import Evaluation
from curvgan._backends.gauss_newton import Flaw
from curvgan._rules.routing import Rules
from curvgan._torch.layout import Pieces


class GaussNewton(Protocol):
    def flaw(self) -> Flaw | None:
        """Say why the loss has no such matrix, if it has none. Products are right only otherwise."""

    def product(self, vector: Pieces, wrt: Sequence[int]) -> Pieces:
        """Return the rows ``wrt`` of the matrix times a vector."""


class Derivatives(Protocol):
    """The derivatives of one evaluation. Results are detached, and may alias what the backend keeps."""

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        """Return the gradient of one loss in the parameters ``wrt``."""

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        """Do now the work that the first product with this part of a Hessian would do for all later ones."""

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        """Return the rows ``wrt`` of ``sum(Hessian(loss) @ vector for loss, vector in vectors.items())``."""


class Splittable(Derivatives, Protocol):
    """Derivatives that also offer Gauss-Newton products, as those of all the backends do."""

    def split(self, loss: int, network: int, weights: Sequence[int]) -> GaussNewton:
        """Return a loss as split at the evaluation's results of one network, which has these parameters."""


class Movable(Derivatives, Protocol):
    """Derivatives that can also evaluate the losses at other parameters. Only those of compiled code can."""

    def descended(
        self, outer: int, wrt: Sequence[int], inner: int, moving: Sequence[int], rate: Tensor, steps: int
    ) -> tuple[Pieces, Tensor]:
        """Return the total derivative of the loss ``outer``, after some parameters have descended the loss ``inner``.

        The second result tells whether the first is valid.
        """


class Work(Protocol):
    """A pure function of derivatives and tensors. Results that are no tensors are the same at every call."""

    @property
    def key(self) -> str:
        """A text that is the same for the same function, in any process."""

    def portable(self) -> "Work":
        """Return a copy that holds no tensor, so that it can be kept with compiled code."""

    def __call__(self, derivatives: Derivatives, tensors: Sequence[Tensor]) -> list[object]: ...


class Fusing(ABC):
    """Derivatives that cannot be asked for one by one.

    The caller passes a ``Work``, which is compiled together with the derivatives that it takes.
    """

    @abstractmethod
    def run(self, work: Work, tensors: Sequence[Tensor]) -> Sequence[Any]:
        """Return the work's results. If it takes no tensors, they may be the very tensors that its last call gave."""

    @abstractmethod
    def run_moving(self, work: Work, tensors: Sequence[Tensor], moving: Sequence[int]) -> Sequence[Any] | None:
        """Do the same for work that needs ``Movable`` derivatives, or return ``None`` if that is not possible now."""


class Backend(NamedTuple):
    name: str
    rules: Rules
    # This runs the evaluation in the way that the backend's derivatives need.
    run: Callable[[Evaluation, Rules], Derivatives | Fusing]
