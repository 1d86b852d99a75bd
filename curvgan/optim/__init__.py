"""Game optimizers. Each is a ``torch.optim.Optimizer`` whose ``step(*batch)`` evaluates the game itself.

The formulas use these symbols. ``xi`` is the field, which is every player's gradient of its own loss, joined into one
vector. ``J`` is the field's Jacobian, and ``J_o`` is ``J`` without its diagonal blocks. ``E`` is the diagonal matrix of
learning rates, and ``dz`` is the change of all weights in one step.
"""

from typing import NamedTuple

from curvgan.optim._alternating import Alternating
from curvgan.optim._anticipating import LCGD, LOLA, SOS
from curvgan.optim._base import DirectionOptimizer, StepOptimizer
from curvgan.optim._competitive import ACGD, CGD
from curvgan.optim._consensus import Consensus
from curvgan.optim._first_order import Extragradient, Optimistic, Simultaneous
from curvgan.optim._lead import LEAD
from curvgan.optim._lookahead import Lookahead
from curvgan.optim._newton import GDN, CompleteNewton
from curvgan.optim._ode import ODEGAN
from curvgan.optim._sga import SGA
from curvgan.optim._stackelberg import FollowTheRidge, Stackelberg
from curvgan.optim._step import StepInfo
from curvgan.optim._unrolled import Unrolled


class Method(NamedTuple):
    kind: type[DirectionOptimizer]
    source: str
    rule: str
    # The cost of a step with two players and k iterations. Where it differs, the zero-sum cost comes first.
    products: str
    use: str
    base: str = "adam"  # The base optimizer that `curvgan train` uses.


# The methods by their names on the command line. The exports, `curvgan train`, the contract test and the manual's table
# are all made from this.
METHODS = {
    "simultaneous": Method(Simultaneous, "", "`xi`", "0", "It is the baseline. It spirals outwards when the field rotates."),
    "alternating": Method(Alternating, "", "`xi`, one player after the other", "0", "It is the usual GAN loop. On a bilinear game it circles and does not converge."),
    "extragradient": Method(Extragradient, "Korpelevich 1976", "`xi` at a look-ahead point", "0, and two gradients", "It damps rotation if the steps are small."),
    "optimistic": Method(Optimistic, "Daskalakis et al. 2018", "`2 xi_t - xi_(t-1)`", "0", "It does the same with only one gradient, but suffers more from noisy batches."),
    "lookahead": Method(Lookahead, "Chavdarova et al. 2021", "every `k` steps, `z = z_0 + alpha (z_k - z_0)`", "those of its base", "It damps the rotation of any other method."),
    "ode-gan": Method(ODEGAN, "Qin et al. 2020", "Heun or RK4 on `-xi`; D also descends `lam ‖g_G‖²`", "1, with 2 gradients for Heun or 4 for RK4", "It follows the continuous dynamics closely, and is meant for plain SGD.", "sgd"),
    "consensus": Method(Consensus, "Mescheder et al. 2017", "`xi + gamma Jᵀ xi`", "1", "It counters rotation and mode collapse, but is also drawn to unstable points. A large `gamma` needs a small step.", "rmsprop"),
    "sga": Method(SGA, "Balduzzi et al. 2018", "`xi + lam Aᵀ xi`, `A = (J - Jᵀ)/2`", "2 or 3. Without alignment, 2 or 4", "It counters rotation without being drawn to unstable points. Strongly coupled players need a small `lam`.", "rmsprop"),
    "lcgd": Method(LCGD, "Schäfer and Anandkumar 2019", "`xi - eta J_o xi`", "2", "It approximates CGD without a solve, if the steps are small."),
    "lola": Method(LOLA, "Foerster et al. 2018", "LCGD `- eta chi`", "2 or 4", "It suits general-sum games in which influencing the opponent pays. It can change the fixed points."),
    "sos": Method(SOS, "Letcher et al. 2019", "LCGD `- p eta chi`, `p` in [0, 1]", "2 or 4", "It influences the opponent as LOLA does, but keeps the fixed points."),
    "stackelberg": Method(Stackelberg, "Fiez et al. 2020", "leader `g_x - Cᵀ (Q + damping)⁻¹ grad_y f_x`", "k + 2", "The leader anticipates the follower's response. With a network as the follower, it needs damping."),
    "unrolled": Method(Unrolled, "Metz et al. 2017", "leader `d/dx f_x(x, y_n)`, after `n` gradient steps of `y`", "`steps`, and as many more gradients", "The leader sees how the follower will answer, which counters mode collapse. It needs no solve."),
    "lead": Method(LEAD, "Hemmat et al. 2020", "`dz = momentum dz' - E xi - alpha J_o dz'`", "2", "It damps rotation without a solve."),
    "cgd": Method(CGD, "Schäfer and Anandkumar 2019", "`(I + E J_o) dz = -E xi`", "2k + 1, or 2k", "It is stable however strongly the players are coupled, but does not suit badly scaled networks."),
    "acgd": Method(ACGD, "Schäfer et al. 2020", "CGD with RMSProp's `E`", "2k + 1, or 2k", "It is CGD for networks. A higher learning rate needs more iterations."),
    "follow-the-ridge": Method(FollowTheRidge, "Wang et al. 2020", "`dx = -E g_x`, `dy = -E g_y - (Q + damping)⁻¹ C dx`", "k + 1, or k + 2", "It finds minimax and Stackelberg points that are not Nash equilibria. With a network as the follower, it needs damping."),
    "gdn": Method(GDN, "Zhang et al. 2020", "`dx = -E g_x`, then `dy = -Q⁻¹ g_y` at the new `x`", "k + 1", "It helps near a solution, if the follower's Hessian is ill-conditioned."),
    "complete-newton": Method(CompleteNewton, "Zhang et al. 2020", "GDN with `dx = -E (P - B Q⁻¹ C)⁻¹ g_x`", "k + 2", "It solves a quadratic zero-sum game in two steps."),
}  # fmt: skip

__all__ = ["DirectionOptimizer", "StepInfo", "StepOptimizer"]
__all__ += [method.kind.__name__ for method in METHODS.values()]
