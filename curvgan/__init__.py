"""Fast, exact mixed Hessian-vector products for GANs and other games."""

from curvgan import analysis, compat, data, linalg, losses, measure, models, optim
from curvgan._backends import BACKENDS
from curvgan._backends.compiled.backend import Compiled
from curvgan._backends.replayed.finite_difference import FiniteDifference
from curvgan._compiler.entry import compile, explain
from curvgan._core.errors import CurvganError, CurvganWarning
from curvgan._game.batches import Microbatches
from curvgan._game.game import Game
from curvgan._game.hessian import hessian
from curvgan._game.linearization import Linearization
from curvgan._game.mixed import linearize, mixed_hvp
from curvgan._kernels.cache_folder import replace_an_impossible_folder as _replace_an_impossible_folder
from curvgan._rules import fast_double_backward
from curvgan._runs.comparison.entry import compare
from curvgan._runs.entry import train
from curvgan._runs.model.setup import Setup
from curvgan._runs.results.loading import load_run
from curvgan._runs.scores.entry import score
from curvgan._tools.check.entry import check
from curvgan._tools.doctor.entry import doctor
from curvgan._tools.profiler.compiled import profile_compiled
from curvgan._tools.profiler.entry import profile
from curvgan.linalg._operator import Operator

__version__ = "0.3.0"

_replace_an_impossible_folder()

__all__ = [
    "BACKENDS",
    "Compiled",
    "CurvganError",
    "CurvganWarning",
    "FiniteDifference",
    "Game",
    "Linearization",
    "Microbatches",
    "Operator",
    "Setup",
    "analysis",
    "check",
    "compare",
    "compat",
    "compile",
    "data",
    "doctor",
    "explain",
    "fast_double_backward",
    "hessian",
    "linalg",
    "linearize",
    "load_run",
    "losses",
    "measure",
    "mixed_hvp",
    "models",
    "optim",
    "profile",
    "profile_compiled",
    "score",
    "train",
]
