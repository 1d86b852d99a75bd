"""Routes batch, instance and layer normalisation to the BatchNorm rule, and in a trace to ``sample_norms.py``.

PyTorch's own second derivatives of these layers treat the saved statistics as constants, so a third derivative,
which any gradient penalty needs, comes out wrong.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import NotImplementedType

import torch
import torch.nn.functional as F
from torch import Tensor

from curvgan._core.errors import UnsupportedError
from curvgan._core.types import RuleResult
from curvgan._rules.cures.grafting import cure, grafted, plain_value
from curvgan._rules.routing import Direct, Rule, Rules
from curvgan._rules.speculation import is_speculating
from curvgan._rules.speed.batch_norm import batch_norm
from curvgan._rules.speed.sample_norms import Extent, standardised, standardised_channels
from curvgan._torch.private.operators import native_norms
from curvgan._torch.private.transforms import in_forward_mode


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> RuleResult:
    if input.dim() < 2 or not _per_channel(input, running_mean, running_var, weight, bias):
        return NotImplemented
    if training and input.numel() > input.shape[1] and eps > 0:
        return batch_norm(input, weight, bias, running_mean, running_var, momentum, eps)
    if not training and running_mean is not None and running_var is not None:
        stock = plain_value(F.batch_norm, (input, running_mean, running_var, weight, bias, False, momentum, eps), {})
        return grafted(stock, _affine(input, running_mean, running_var, weight, bias, eps), is_restated=True)
    return NotImplemented


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> RuleResult:
    if not use_input_stats:
        return _batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    if math.prod(input.shape[2:]) < 2 or not _per_channel(input, running_mean, running_var, weight, bias):
        return NotImplemented
    if is_speculating() and running_mean is None and running_var is None:
        return standardised_channels(input, 1, weight, bias, eps)
    batch = len(input)
    weights, biases, means, variances = (
        None if t is None else t.repeat(batch) for t in (weight, bias, running_mean, running_var)
    )
    y = batch_norm(input.contiguous().view(1, -1, *input.shape[2:]), weights, biases, means, variances, momentum, eps)
    for running, per_sample in ((running_mean, means), (running_var, variances)):
        if running is not None and per_sample is not None:
            (running if is_speculating() else running.data).copy_(per_sample.view(batch, -1).mean(0))
    return y.view(input.shape)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> RuleResult:
    shape = tuple(normalized_shape)
    shapes = [input.shape[-len(shape) :], *(t.shape for t in (weight, bias) if t is not None)]
    if input.numel() == 0 or any(other != shape for other in shapes):
        return NotImplemented
    if is_speculating():
        return standardised(input, Extent(len(shape)), weight, bias, eps)
    rows = input.contiguous().view(1, -1, math.prod(shape)).to(torch.promote_types(input.dtype, torch.float32))
    y = batch_norm(rows, None, None, None, None, 0.0, eps).view(input.shape)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> RuleResult:
    if input.dim() < 3 or not _per_channel(input, weight, bias):
        return NotImplemented
    return standardised_channels(input, input.shape[1] // num_groups, weight, bias, eps)


def _per_channel(x: Tensor, *vectors: Tensor | None) -> bool:
    """Whether each vector has an entry for each channel.

    The native kernel checks no sizes, so other calls go to PyTorch for its error.
    """
    return x.numel() > 0 and x.is_floating_point() and all(v is None or v.shape == x.shape[1:2] for v in vectors)


def _affine(x: Tensor, mean: Tensor, var: Tensor, gamma: Tensor | None, beta: Tensor | None, eps: float) -> Tensor:
    channel = (-1,) + (1,) * (x.dim() - 2)
    scale = (var + eps).rsqrt() if gamma is None else gamma * (var + eps).rsqrt()
    y = (x - mean.view(channel)) * scale.view(channel)
    return y if beta is None else y + beta.view(channel)


def _stock(function: Callable[..., Tensor], input: Tensor, *statistics: Tensor | None, **options: object) -> RuleResult:
    """PyTorch's own layer, kept clear of two faults in its gradient."""
    # In eval mode PyTorch saves the statistics by reference, and a later training call would change them.
    if options.get("training") is False:
        statistics = tuple(None if tensor is None else tensor.clone() for tensor in statistics)
    if input.dim() < 4 or len(input) > 1:
        return function(input, *statistics, **options)
    # For a batch of one, PyTorch misreads a channels-last gradient. Flattening and viewing back makes that gradient
    # row-major.
    twin = function(input.contiguous(), *statistics, **options).flatten().view(input.shape)
    if input.is_contiguous() or function is F.instance_norm:
        return twin
    advanced = (None, None) if options["training"] else statistics
    return grafted(plain_value(function, (input, *advanced), options), twin)


def _in_aten_order(rule: Rule) -> Rule:
    """Adapt a rule to ``torch.batch_norm`` and ``torch.instance_norm``, which order their arguments otherwise."""

    def adapted(*args: object, **kwargs: object) -> object:
        if kwargs or len(args) != 9:
            return NotImplemented
        x, weight, bias, running_mean, running_var, on_batch, momentum, eps, _ = args
        return rule(x, running_mean, running_var, weight, bias, on_batch, momentum, eps)

    return adapted


def _refuse_tangents(*_: object, **__: object) -> NotImplementedType:
    if in_forward_mode():
        raise UnsupportedError(
            "The gradient of a jvp through torch.native_*_norm is wrong in PyTorch. Call F.batch_norm or F.layer_norm."
        )
    return NotImplemented


FORWARD_RULES: Rules = dict.fromkeys(native_norms(), _refuse_tangents)
STOCK_RULES: Rules = {function: partial(_stock, function) for function in (F.batch_norm, F.instance_norm)}

# The rules of the layers that keep running statistics.
_STATISTICS_RULES: dict[object, Rule] = {
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    torch.batch_norm: _in_aten_order(_batch_norm),
    torch.instance_norm: _in_aten_order(_instance_norm),
}
RULES: dict[object, Rule | Direct] = {
    **_STATISTICS_RULES,
    **dict.fromkeys([F.layer_norm, torch.layer_norm], cure(_layer_norm, is_restated=True)),
}
TRACED_RULES: dict[object, Rule | Direct] = dict.fromkeys(
    [F.group_norm, torch.group_norm], cure(_group_norm, is_restated=True)
)
# A trace applies these also where nothing is differentiated. PyTorch's kernels advance running statistics without
# declaring it, and the other norms would need a layout and a pass over memory of their own.
ALWAYS_TRACED = RULES | TRACED_RULES
