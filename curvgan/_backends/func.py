"""Forward over reverse: ``torch.func.jvp`` of the gradient.

The transform runs over a recording of the gradient and never over the user's modules, so running statistics,
random draws and writes to ``.data`` need no special care.
"""

from functools import partial

import torch

from curvgan._backends.forward_mode import execute_with_tangents
from curvgan._backends.replay import ReplayedDerivatives
from curvgan._errors import UnsupportedError
from curvgan._evaluation import guards
from curvgan._evaluation.program import Program
from curvgan._layout import Pieces


class FuncDerivatives(ReplayedDerivatives):
    create_graph = True

    def _derivative(self, gradient: Program, direction: Pieces) -> Pieces:
        if refusal := guards.refusal_of_third_derivative(self._nodes):
            raise UnsupportedError(refusal)
        origin = {index: torch.zeros_like(piece) for index, piece in direction.items()}
        replay = partial(gradient.run, executor=execute_with_tangents)
        return torch.func.jvp(replay, (origin,), (direction,))[1]
