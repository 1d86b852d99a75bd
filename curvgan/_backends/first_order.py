"""Gradients alone, with no graph kept, for the first-order baselines."""

from collections.abc import Sequence

import torch

from curvgan._backends.autograd import AutogradDerivatives
from curvgan._layout import Pieces


class FirstOrder(AutogradDerivatives):
    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        reached = sorted(self._evaluation.reach[loss].intersection(wrt))
        if not reached:
            return {}
        output, several = self._evaluation.losses[loss], len(self._evaluation.losses) > 1
        # With one loss there is one pass, which may free the graph as it goes.
        return self._backward([output], [torch.ones_like(output)], reached, create_graph=False, retain_graph=several)
