"""The source that Inductor writes for an H100."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, graph, scheduler  # noqa: F401
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _triton

from curvgan._torch.private.compilers import compile_graph

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=1 << 16,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)
# Each of these would run something on the device, or keep code that no real GPU has checked.
_SETTINGS = {"joint_graph_constant_folding": False, "force_disable_caches": True, "compile_threads": 1}
_ANSWERS = [
    (torch.cuda, "get_device_properties", H100),
    (torch.cuda, "get_device_capability", (9, 0)),
    (torch.cuda, "get_device_name", H100.name),
    (torch.cuda, "current_device", 0),
    (CudaInterface, "get_device_properties", H100),
    (CudaInterface.Worker, "get_device_properties", H100),
    (CudaInterface, "get_compute_capability", 90),
    (CudaInterface, "raise_if_triton_unavailable", None),
    (scheduler, "has_triton", True),
    (_triton, "triton_hash_with_backend", "none"),
]


class _Generated(BaseException):
    """Carries the source out past Inductor's handlers, before it would be loaded onto the device."""


def _stop_with_the_source(lowering):
    with config.patch({"triton.autotune_at_compile_time": False}):
        wrapper, _ = lowering.codegen()
    raise _Generated(wrapper.value)


def source_of(module, inputs):
    """By the very call that the package makes on a GPU."""
    module = copy.deepcopy(module)
    for node in module.graph.nodes:
        node.meta.clear()
        if "device" in node.kwargs:
            node.update_kwarg("device", GPU)
    module.recompile()
    with ExitStack() as stack:
        for owner, name, answer in _ANSWERS:
            stack.enter_context(mock.patch.object(owner, name, return_value=answer, create=True))
        stack.enter_context(mock.patch.object(graph.GraphLowering, "compile_to_module", _stop_with_the_source))
        stack.enter_context(config.patch(_SETTINGS))
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=GPU) for t in inputs]
        try:
            compile_graph(module, fakes)
        except _Generated as generated:
            return generated.args[0]
    raise AssertionError("Inductor generated no code.")
