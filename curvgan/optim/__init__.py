"""Game optimizers. Each is a ``torch.optim.Optimizer`` whose ``step(*batch)`` evaluates the game itself."""

from curvgan.optim._adjusted import LCGD, LOLA, SGA, Consensus
from curvgan.optim._base import StepInfo
from curvgan.optim._baselines import Alternating, Extragradient, Optimistic, Simultaneous
from curvgan.optim._competitive import ACGD, CGD, FollowTheRidge

__all__ = [
    "ACGD",
    "CGD",
    "LCGD",
    "LOLA",
    "SGA",
    "Alternating",
    "Consensus",
    "Extragradient",
    "FollowTheRidge",
    "Optimistic",
    "Simultaneous",
    "StepInfo",
]
