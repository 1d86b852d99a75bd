"""The registry of rules. A speed rule makes a derivative cheaper, and a cure supplies one that PyTorch gets wrong."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.nn.functional as F

from curvgan._errors import warn
from curvgan._intercept import OnEachCall, on_each_module
from curvgan._rules.cures import composed, criteria, indexing, matrices, roots, sampling, saturation, unfused
from curvgan._rules.penalties import NO_GRAPH, Penalties
from curvgan._rules.routing import Replicas, Routing, Rules, uncompiled
from curvgan._rules.speed import convolution, gates, normalization, resampling


def _joined(*tables: Rules) -> Rules:
    return {function: rule for table in tables for function, rule in table.items()}


# Those that are plain tensor code. They alone apply under torch.func and dual numbers, whatever the backend.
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
ADDED_LINE = _joined(CURES, SPEED, convolution.MEASURED_RULES, resampling.RULES)
# On PyTorch's kernels, so that a run repeats bit for bit whatever was measured.
FAST = _joined(CURES, SPEED, gates.EAGER_RULES, resampling.RULES)
REPLAYED = _joined(CURES, normalization.RULES, indexing.DENSE_RULES)
# No cure, but only the convention that an embedding's padding row is a constant.
UNCURED = {F.embedding: indexing.DENSE_RULES[F.embedding]}
# For the compiler's eager runs. Without the gates' rule, a gradient is None exactly where a plain call's is.
REHEARSED = _joined(CURES, SPEED)
TRACED = _joined(CURES, SPEED, gates.RULES)


def added_line() -> Penalties:
    """The handler that applies the rules to code which differentiates by itself."""
    return Penalties(Routing(ADDED_LINE, UNDER_TRANSFORMS, keep=None), ahead=True)


@contextmanager
def fast_double_backward() -> Iterator[None]:
    """Make whatever runs its forward pass in this block cheap to differentiate twice.

    Differentiate with plain ``torch.autograd.grad`` or ``.backward()``, inside the block or after it::

        with curvgan.fast_double_backward():
            scores = D(images)
        (slope,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
        slope.square().sum().backward()

    The block holds for the thread that enters it. It also works as a decorator.
    """
    penalties = added_line()
    with uncompiled(), Replicas() as replicas, on_each_module(replicas.notice), OnEachCall(penalties):
        yield
    if penalties.adds_a_constant:
        warn(NO_GRAPH)
