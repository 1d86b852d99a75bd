"""The registry of rules. A rule replaces one PyTorch function while curvgan runs the user's code.

A *speed rule* makes a derivative cheaper. A *cure* supplies a derivative that PyTorch lacks or gets wrong. *Stock*
means PyTorch's own behaviour, without any rule.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F

from curvgan._core.errors import warn
from curvgan._core.types import Args, Kwargs, TorchFunction
from curvgan._rules.cures import composed, criteria, indexing, matrices, roots, sampling, saturation, unfused
from curvgan._rules.functions.applying import WatchingFunctions
from curvgan._rules.penalties import NO_GRAPH, Penalties
from curvgan._rules.routing import Direct, Routing, Rule, Rules
from curvgan._rules.speed import convolution, gates, normalization, resampling, weight_norm
from curvgan._torch.intercept import Handler, Welcoming
from curvgan._torch.patches import Uncompiled
from curvgan._torch.private.hooks import saved_tensor_hooks


def _joined(*tables: Rules) -> Rules:
    return {function: rule for table in tables for function, rule in table.items()}


# These rules are plain tensor code. Only they apply under torch.func and dual numbers, whatever the backend.
UNDER_TRANSFORMS = _joined(
    composed.RULES,
    indexing.SCATTERS,
    matrices.FORWARD_RULES,
    normalization.FORWARD_RULES,
    normalization.RULES,
    roots.RULES,
    sampling.RULES,
    unfused.RULES,
)
CURES = _joined(
    composed.RULES, criteria.RULES, indexing.RULES, roots.RULES, sampling.RULES, saturation.RULES, unfused.RULES
)
SPEED = _joined(convolution.RULES, normalization.RULES)

STOCK = _joined(CURES, normalization.STOCK_RULES)
ADDED_LINE = _joined(CURES, SPEED, convolution.MEASURED_RULES, resampling.RULES, weight_norm.RULES)
# These rules use PyTorch's kernels, so that a run repeats bit for bit whichever kernels were timed as fastest.
FAST = _joined(CURES, SPEED, gates.EAGER_RULES, resampling.RULES)
REPLAYED = _joined(CURES, normalization.RULES, indexing.DENSE_RULES)
# This table cures nothing. It only keeps the convention that an embedding's padding row is a constant.
UNCURED = {F.embedding: indexing.DENSE_RULES[F.embedding]}
# The compiler's eager runs leave out the ReLU rule, so that a gradient is None exactly where a plain call gives None.
REHEARSED = _joined(CURES, SPEED)
TRACED = _joined(CURES, SPEED, gates.RULES, normalization.TRACED_RULES, resampling.TRACED_RULES)
ALWAYS_TRACED: Mapping[Any, Rule | Direct] = {**normalization.ALWAYS_TRACED, **unfused.ALWAYS_TRACED}
CURED = _joined(CURES, normalization.RULES)
# These are the functions whose derivatives may differ from stock.
CORRECTED = frozenset(CURED).difference(saturation.FOLLOWING)


def cures_alone() -> Handler:
    """The handler that costs least, and keeps every derivative right."""
    routing = Routing(CURED, UNDER_TRANSFORMS, keep=None)

    def handler(func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        is_routed = func in CURED or saved_tensor_hooks() is not None
        return routing(func, args, kwargs) if is_routed else func(*args, **kwargs)

    return handler


def added_line() -> Penalties:
    """The handler that applies the rules to code which differentiates by itself."""
    return Penalties(Routing(ADDED_LINE, UNDER_TRANSFORMS, keep=None), ahead=True)


@contextmanager
def fast_double_backward() -> Iterator[None]:
    """Make everything whose forward pass runs in this block cheap to differentiate twice.

    Differentiate with plain ``torch.autograd.grad`` or ``.backward()``, inside the block or after it. The block also
    corrects the second derivatives that PyTorch gets wrong. It applies only to the thread that enters it.

    Returns:
        A context manager, which also works as a decorator.

    Examples:
        >>> real = real.requires_grad_()
        >>> with curvgan.fast_double_backward():
        ...     scores = D(real)
        >>> (gradient,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        >>> penalty = gradient.square().sum()
        >>> (penalty + scores.mean()).backward()
    """
    penalties = added_line()
    with Uncompiled(), WatchingFunctions(), Welcoming(penalties):
        yield
    if penalties.adds_a_constant:
        warn(NO_GRAPH)
