"""The curvature of one network or of a game: eigenvalues, traces, densities, coupling and stability."""

from curvgan.analysis._coupling import Coupling, coupling
from curvgan.analysis._density import Density, GameDensity, density, game_density
from curvgan.analysis._diagonal import Diagonal, diagonal
from curvgan.analysis._path import PathAngle, path_angle, weights
from curvgan.analysis._reports import Spectrum, SpectrumHistory, spectrum
from curvgan.analysis._spectrum import Eigenpairs, StepSize, average, eigenvalues, stable_step_size
from curvgan.analysis._trace import Trace, trace
from curvgan.analysis._verdicts import Verdict, is_local_minimax, is_local_nash

__all__ = [
    "Coupling",
    "Density",
    "Diagonal",
    "Eigenpairs",
    "GameDensity",
    "PathAngle",
    "Spectrum",
    "SpectrumHistory",
    "StepSize",
    "Trace",
    "Verdict",
    "average",
    "coupling",
    "density",
    "diagonal",
    "eigenvalues",
    "game_density",
    "is_local_minimax",
    "is_local_nash",
    "path_angle",
    "spectrum",
    "stable_step_size",
    "trace",
    "weights",
]
