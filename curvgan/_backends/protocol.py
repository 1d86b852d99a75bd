"""What a backend offers. It knows losses and parameters by number, and nothing of games."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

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


class Backend(NamedTuple):
    name: str
    rules: Rules
    run: Callable[[Evaluation, Rules], Derivatives]  # runs the evaluation, in whatever way its derivatives need
