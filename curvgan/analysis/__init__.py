"""Diagnostics of a game's Jacobian."""

from curvgan.analysis._path import PathAngle, path_angle, weights
from curvgan.analysis._spectrum import StepSize, average, eigenvalues, stable_step_size
from curvgan.analysis._verdicts import Verdict, is_local_minimax, is_local_nash

__all__ = [
    "PathAngle",
    "StepSize",
    "Verdict",
    "average",
    "eigenvalues",
    "is_local_minimax",
    "is_local_nash",
    "path_angle",
    "stable_step_size",
    "weights",
]
