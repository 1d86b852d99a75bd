"""Matrix-free linear algebra on flat vectors."""

from curvgan.linalg._lanczos import Ritz, lanczos
from curvgan.linalg._operator import Operator, diagonal, identity
from curvgan.linalg._solvers import Solution, cg, gmres, minres

__all__ = ["Operator", "Ritz", "Solution", "cg", "diagonal", "gmres", "identity", "lanczos", "minres"]
