"""What can be said of a PyTorch function from its name alone. The rest is learned by watching it."""

from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan._compiler.ir import obstacles
from curvgan._compiler.ir.custom_functions import CustomFunction
from curvgan._compiler.ir.graph import Function, name_of
from curvgan._compiler.ir.obstacles import Reason
from curvgan._core.types import Args, Kwargs
from curvgan._torch.private.modes import SET_GRAD_MODE
from curvgan._torch.private.operators import AtenOperator, family
from curvgan._torch.private.tensors import REQUIRES_GRAD
from curvgan._torch.private.trees import tensors_in
from curvgan._torch.undo.writes import Writes, writes_of

_FORM_PROPERTIES = """
    shape ndim dtype device layout requires_grad itemsize nbytes is_cpu is_cuda is_mps is_xpu is_xla is_meta is_nested
    is_sparse is_sparse_csr is_quantized is_mkldnn
"""
_FORM_METHODS = """
    size dim ndimension numel nelement stride element_size get_device is_contiguous is_floating_point is_complex
    is_signed is_same_size is_inference result_type __len__
"""
# A placeholder can answer these questions without values, exactly as its tensor will.
FACTS = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _FORM_PROPERTIES.split()),
        *(getattr(owner, name) for name in _FORM_METHODS.split() for owner in (Tensor, torch) if hasattr(owner, name)),
        SET_GRAD_MODE,
    ]
)
SWITCHES = Tensor.requires_grad_, REQUIRES_GRAD.__set__

_VIEW_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_EXPOSING = {
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr", "storage", "untyped_storage"),
    *("share_memory_", "__reduce_ex__"),
}
_READING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"),
    *("__repr__", "__format__", "__deepcopy__"),
}
_OF_AUTOGRAD = {"register_hook", "register_post_accumulate_grad_hook", "retain_grad", "detach_"}
# These functions reach beyond the memory that their operand covers, or change which memory it covers.
_RAW = {"as_strided", "as_strided_", "set_", "resize_", "resize_as_", "record_stream", "storage_offset", "pin_memory"}
_BARRIERS = {
    **dict.fromkeys(_READING, obstacles.READS_VALUES),
    **dict.fromkeys(_OF_AUTOGRAD, obstacles.NEEDS_AUTOGRAD),
    **dict.fromkeys(_RAW, obstacles.UNSUPPORTED_CALL),
    "backward": obstacles.BACKWARD,
    "_is_all_true": obstacles.VALIDATES,
}
_HEAVY = {"linear", "bilinear", "matmul", "mm", "bmm", "addmm", "einsum"}
_OWN_KINDS = BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType


class Traits(NamedTuple):
    """What the capture needs to know of a PyTorch function.

    Attributes:
        barrier: The reason why the function is never deferred, or ``None`` if it may be.
        writes: Which of its arguments it may change.
        is_heavy: Whether it is worth compiling even on tensors that nothing trains.
        exposes: Whether it hands memory to code that PyTorch does not see.
    """

    barrier: Reason | None
    writes: Writes = Writes.NOTHING
    is_heavy: bool = False
    exposes: bool = False

    @property
    def is_norm(self) -> bool:
        return self.writes is Writes.STATISTICS


_FOREIGN = Traits(obstacles.FOREIGN_FUNCTION, Writes.ANY)
# A custom Function counts as heavy so that it never runs ahead of the graph, since only a rehearsal shows what it
# writes.
_CUSTOM = Traits(None, is_heavy=True)
_known: dict[Function, Traits] = {}


def traits_of(function: Function) -> Traits:
    if (traits := _known.get(function)) is None:
        if type(function) is CustomFunction:
            return _CUSTOM
        if not _is_pytorchs(function):
            return _FOREIGN  # Such a function is not remembered, since it may hold a whole model.
        _known[function] = _traits_by_name(function)
        traits = _known[function]
    return traits


def _is_pytorchs(function: Function) -> bool:
    home = getattr(function, "__module__", None) or ""
    if isinstance(function, FunctionType):
        is_own = home.partition(".")[0] == "torch" or home.startswith("curvgan._compiler.")
        return is_own and not home.startswith("torch.distributed")
    return isinstance(function, _OWN_KINDS) or home.endswith("ops.aten")


def _traits_by_name(function: Function) -> Traits:
    name = name_of(function)
    access = function.__name__
    if function in SWITCHES:
        return Traits(None)
    if name in _EXPOSING:
        return Traits(obstacles.READS_VALUES, exposes=True)
    if access == "__set__":
        return Traits(obstacles.NEEDS_AUTOGRAD, writes_of(function))
    if access == "__get__":
        return Traits(None if name in _VIEW_PROPERTIES else obstacles.NEEDS_AUTOGRAD)
    return Traits(_BARRIERS.get(name), writes_of(function), is_heavy=name in _HEAVY or name.startswith("conv"))


def is_shaped_by_values(operator: AtenOperator, args: Args, kwargs: Kwargs) -> bool:
    if family(operator) == "_pack_padded_sequence":  # This operator lacks the tag for dynamic shapes.
        return True
    # Its gradient picks the masked entries out, so that gradient's shape depends on the mask.
    if family(operator) == "index_put":
        return args[2].requires_grad and _has_a_mask(args[1])
    if torch.Tag.dynamic_output_shape not in operator.tags or kwargs.get("output_size") is not None:
        return False
    return family(operator) != "index" or _has_a_mask(args[1])


def _has_a_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(indices))
