"""Double backward through our own derivative rules."""

from curvgan._backends.autograd import AutogradDerivatives
from curvgan._rules import gates
from curvgan._rules.scope import FAST, Rules


class FastDerivatives(AutogradDerivatives):
    rules: Rules = {**FAST, **gates.RULES}
    way_out = "If the loss has a gradient in plain PyTorch, use backend='finite-difference'."
