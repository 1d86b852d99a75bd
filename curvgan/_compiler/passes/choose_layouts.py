"""Puts our own convolutions in, with images in channels-last, and products perhaps in reduced precision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from curvgan._compiler.ir.aliasing import owner_of
from curvgan._compiler.ir.graph import in_order_of
from curvgan._compiler.ir.sources import KeepingSources
from curvgan._compiler.passes import volumes
from curvgan._compiler.passes.convolutions import convolution, weight_gradient
from curvgan._compiler.passes.recording import retraced
from curvgan._compiler.passes.trace import TracedGraph
from curvgan._core.types import Args, Kwargs
from curvgan._kernels.choice import LARGE_PRODUCT, LAST
from curvgan._kernels.problem import as_image, in_the_plane, result_shape
from curvgan._torch.private.operators import family, is_view_operator

aten = torch.ops.aten
_WEIGHT_ALONE = [False, True, False]
_RESAMPLING = tuple(f"{name}_backward" for name in ("avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"))
# Each backward operator has its forward operator and its number of axes.
_AVERAGING = {
    aten.avg_pool2d_backward.default: (aten.avg_pool2d, 2),
    aten.avg_pool3d_backward.default: (aten.avg_pool3d, 3),
}
_ANY_LAYOUT = (
    *("_prelu_kernel", "_prelu_kernel_backward", "_adaptive_avg_pool2d_backward", "_safe_softmax", "_softmax"),
    *("reflection_pad2d_backward", "max_pool2d_with_indices_backward", "slice_backward", "select_backward"),
    *(f"{name}_backward" for name in ("gelu", "silu", "mish", "elu", "hardtanh", "hardswish", "glu")),
    *("convolution_backward", "leaky_relu_backward", "softplus_backward", "threshold_backward", *_RESAMPLING),
    *("_to_copy", "_unsafe_view", "_adaptive_avg_pool2d", "_unsafe_index"),
)


def choose_layouts(trace: TracedGraph) -> TracedGraph:
    """Rewrite a trace's convolutions and layouts. Each derivative keeps the strides that the eager one has."""
    rewriter = _Rewriter(trace)

    def rewritten(*tensors: Tensor) -> list[Tensor]:
        results = rewriter.run(*tensors)
        return [
            t if strides is None else in_order_of(t, strides) for t, strides in zip(results, trace.strides, strict=True)
        ]

    return trace._replace(module=retraced(rewritten, trace.examples, rewriter.mark))


def _assumes_layout(op: Any, args: Args) -> bool:
    """Whether an operator needs the traced strides.

    PyTorch's public operators take any strides, but its inner ones may count on those that their usual caller makes.
    """
    if not hasattr(op, "tags") or torch.Tag.pointwise in op.tags:
        return False
    if family(op) == "native_batch_norm_backward":
        return len(args[0]) == 1
    name = family(op)
    is_inner = "backward" in name or "as_strided" in name or name.startswith(("native_", "_"))
    return is_inner and name not in _ANY_LAYOUT


def _laid_out_as(argument: Any, traced: object) -> Any:
    return in_order_of(argument, traced.stride()) if isinstance(traced, Tensor) and all(traced.stride()) else argument


def _is_large_product(a: Tensor, b: Tensor) -> bool:
    return a.is_cpu and a.dtype in (torch.float32, torch.bfloat16) and a.numel() * b.shape[1] >= LARGE_PRODUCT


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Compute a matrix product as a 1x1 convolution, so that its kernel is chosen by timing too.

    PyTorch's MKL is slow on processors other than Intel's.
    """
    rows, _ = a.shape
    columns = b.shape[1]
    plain = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    if a.T.is_contiguous() and not a.is_contiguous():
        return weight_gradient(b[..., None, None], [rows, columns, 1, 1], a.T[..., None, None], *plain).flatten(1)
    return convolution(a[..., None, None], [rows, columns, 1, 1], b.T[..., None, None], *plain).flatten(1)


def _any_product(a: Tensor, b: Tensor) -> Tensor:
    return _product(a, b) if _is_large_product(a, b) else a @ b


def _is_a_product(x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> bool:
    """Whether a convolution is a plain matrix product, because its kernel is as large as its image.

    That is so at either end of a DCGAN.
    """
    _, padding, dilation, is_transposed, output_padding, groups = geometry
    covers = set(x.shape[2:]) == {1} if is_transposed else x.shape[2:] == weight.shape[2:]
    return x.is_cpu and covers and groups == 1 and set(dilation) == {1} and not any((*padding, *output_padding))


def _ragged_average_backward(backward: Any, grad: Tensor, x: Tensor, kernel: Any, *geometry: object) -> Tensor:
    """Compute average pooling's gradient under ``ceil_mode``.

    Inductor's own formula divides by a whole window where only a part of one is left.
    """
    forward, axes = _AVERAGING[backward]
    ones = x.new_ones(1, *x.shape[-axes:])
    mean, total = (forward(ones, kernel, *geometry[:-1], divisor) for divisor in (None, 1))
    return backward(grad * (mean / total), x, kernel, *geometry[:-1], 1)


class _Rewriter(KeepingSources):
    def __init__(self, trace: TracedGraph) -> None:
        super().__init__(trace.module, garbage_collect_values=False)  # A view may need its owner much later.
        self._product_dtype = trace.product_dtype
        self._dtype: torch.dtype | None = None
        self._after_vectors = set(trace.module.graph.find_nodes(op="placeholder")[trace.signature.inputs :])
        # Each entry holds its key's tensor, so that no other tensor can take over that id.
        self._operands: dict[tuple[int, torch.dtype | None, torch.memory_format | None], tuple[Tensor, Tensor]] = {}
        self._gated: dict[int, tuple[Tensor, Tensor]] = {}

    def run_node(self, n: fx.Node) -> object:
        """Run one node. Only work that depends on a vector is reduced in precision, so the loss and its gradient keep
        theirs.
        """
        if not self._after_vectors.isdisjoint(n.all_input_nodes):
            self._after_vectors.add(n)
        self._dtype = self._product_dtype if n in self._after_vectors else None
        return super().run_node(n)

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> tuple[Any, Any]:
        """Restore the traced strides for an operator that needs them.

        A ``contiguous()`` that did nothing leaves no node in the trace, though the kernel after it may rely on it.
        """
        if n.target is aten.as_strided.default:
            # Its strides refer to the whole memory behind its operand.
            owner = owner_of(n)
            whole = self.env[owner] if owner.op == "placeholder" else _laid_out_as(self.env[owner], owner.meta["val"])
            view = n.meta["val"]
            if view.dtype == owner.meta["val"].dtype:
                return (whole, view.shape, view.stride(), whole.storage_offset() + view.storage_offset()), {}
        args, kwargs = super().fetch_args_kwargs_from_env(n)
        if n.op == "call_function" and _assumes_layout(n.target, args):
            traced = (given.meta.get("val") if isinstance(given, fx.Node) else None for given in n.args)
            args = tuple(map(_laid_out_as, args, traced))
        return args, kwargs

    def call_function(self, target: Any, args: Args, kwargs: Kwargs) -> object:
        if target in (aten.detach.default, aten.alias.default):
            return args[0]
        # This is rewritten in operators that any code generator knows.
        if target is aten.new_empty_strided.default and all(args[2]):
            return in_order_of(args[0].new_zeros(args[1], **kwargs), args[2])
        if is_view_operator(target):  # The traced strides no longer hold, so a view may have to copy.
            return args[0].reshape(args[1])
        if target is aten.convolution.default and (y := self._convolution(args[0], args[1], args[3:])) is not None:
            return y if args[2] is None else y + args[2].view(-1, *[1] * (y.dim() - 2))
        is_for_weight = target is aten.convolution_backward.default and list(args[-1]) == _WEIGHT_ALONE
        if is_for_weight and (result := self._weight_gradient(args[0], args[1], args[2], args[4:-1])) is not None:
            return None, result, None
        # A leaky ReLU's result has its argument's signs and is kept anyway, so the backward can read it instead.
        if target is aten.leaky_relu.default and min(args[1:], default=0) >= 0:
            self._gated[id(args[0])] = args[0], (result := target(*args))
            return result
        if target is aten.leaky_relu_backward.default and id(args[1]) in self._gated:
            return target(args[0], self._gated[id(args[1])][1], *args[2:])
        if target in _AVERAGING and args[5] and args[6] and args[7] is None:
            return _ragged_average_backward(target, *args)
        # These take only a shape and their result's layout from the input, and Inductor would be free to change that
        # layout.
        if target in (aten.avg_pool2d_backward.default, aten.replication_pad2d_backward.default) and args[1].dim() == 4:
            layout = LAST if target is aten.avg_pool2d_backward.default else torch.contiguous_format
            shaped = torch.empty(args[1].shape, dtype=args[1].dtype, device=args[1].device, memory_format=layout)
            return target(args[0], shaped, *args[2:], **kwargs)
        if target in (aten.upsample_nearest2d_backward.default, aten.upsample_bilinear2d_backward.default):
            return target(*args, **kwargs).contiguous(memory_format=LAST)
        if target in (aten.mm.default, aten.bmm.default) and self._dtype is not None:
            return target(*map(self._operand, args)).to(args[0].dtype)
        if target in (aten.mm.default, aten.addmm.default) and not kwargs and _is_large_product(*args[-2:]):
            return _product(*args) if len(args) == 2 else args[0] + _product(*args[1:])
        return target(*args, **kwargs)

    def _convolution(self, x: Tensor, weight: Tensor, geometry: Sequence[object]) -> Tensor | None:
        """Return the convolution by our own operator, or ``None`` to leave it to PyTorch."""
        if not x.is_floating_point():
            return None
        is_transposed = geometry[3]
        if self._dtype is None and _is_a_product(x, weight, geometry):
            y = _any_product(x.flatten(1), weight.flatten(1) if is_transposed else weight.flatten(1).T)
            return y.reshape(len(x), -1, *(weight.shape[2:] if is_transposed else [1] * (x.dim() - 2)))
        if x.dim() == 5:
            return volumes.convolution(x, weight, geometry) if volumes.fits(x, geometry) else None
        image = as_image(x)
        filters = as_image(weight)
        plane = in_the_plane(geometry)
        shape = result_shape(image.shape, filters.shape, plane)
        layout = None if weight.is_cpu else LAST
        y = convolution(self._operand(image), shape, self._operand(filters, layout), *plane).to(x.dtype)
        return y.squeeze(2) if x.dim() == 3 else y

    def _weight_gradient(self, grad: Tensor, x: Tensor, weight: Tensor, geometry: Sequence[object]) -> Tensor | None:
        if self._dtype is None and _is_a_product(x, weight, geometry):
            small, large = (x, grad) if geometry[3] else (grad, x)
            return _any_product(small.flatten(1).T, large.flatten(1)).reshape(weight.shape)
        if x.dim() == 5:
            return volumes.weight_gradient(x, grad, weight.shape, geometry) if volumes.fits(x, geometry) else None
        operands = self._operand(as_image(x)), as_image(weight).shape, self._operand(as_image(grad))
        result = weight_gradient(*operands, *in_the_plane(geometry)).to(x.dtype)
        return result.squeeze(2) if x.dim() == 3 else result

    def _operand(self, tensor: Tensor, layout: torch.memory_format | None = LAST) -> Tensor:
        """Convert an operand to the product's dtype and layout, only once however many products use it."""
        if (key := (id(tensor), self._dtype, layout)) not in self._operands:
            converted = tensor.to(self._dtype) if self._dtype and tensor.dtype == torch.float32 else tensor
            self._operands[key] = (
                tensor,
                converted.contiguous(memory_format=layout) if layout and tensor.dim() == 4 else converted,
            )
        return self._operands[key][1]
