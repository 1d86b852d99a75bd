"""What a backend offers. It knows losses and parameters by number, and nothing of games."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from curvgan._evaluation.closure import Evaluation
from curvgan._layout import Pieces
from curvgan._rules.routing import Rules


class Derivatives(Protocol):
    """The derivatives of one evaluation. Results are detached, and may alias what the backend keeps."""

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        """The gradient of one loss in the parameters ``wrt``."""

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        """Do now the work that the first product with this part of a Hessian would do for all later ones."""

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        """The rows ``wrt`` of ``sum(Hessian(loss) @ vector for loss, vector in vectors.items())``."""


class Work(Protocol):
    """A pure function of derivatives and tensors. Results that are no tensors are the same at every call."""

    @property
    def key(self) -> str:
        """Equal for the same function, in any process."""

    def portable(self) -> "Work":
        """The same function, holding no tensor, to be kept with compiled code."""

    def __call__(self, derivatives: Derivatives, tensors: Sequence[Tensor]) -> list[Any]: ...


class Fusing(ABC):
    """Derivatives that are reached only through work, which is compiled together with them."""

    @abstractmethod
    def run(self, work: Work, tensors: Sequence[Tensor]) -> Sequence[Any]:
        """The results of work that takes no tensors may be those of its last call."""


class Backend(NamedTuple):
    name: str
    rules: Rules
    run: Callable[[Evaluation, Rules], Derivatives | Fusing]  # runs the evaluation as its derivatives need
