"""Importing this gives PyTorch the device. It also serves as a plugin, for ``pytest -p``."""

from tests.helpers.host_cuda.native import library  # isort: skip

import ctypes
import sys
from types import SimpleNamespace

import torch
from torch._subclasses import fake_tensor
from torch.nn.parallel import comm

from curvgan._compiler.codegen import inductor
from curvgan._compiler.runtime import compiled_graph, plan
from curvgan._tools.profiler import machine
from tests.helpers.host_cuda import graphs

DEVICES = 2
_PROPERTIES = SimpleNamespace(name="host memory", major=9, minor=0, total_memory=1 << 34, multi_processor_count=1)


def _exchanger():
    """Dynamo hashes the functions of ``torch.cuda``, so each must be a Python function of its own."""
    return lambda index: library.exchange_device(index)


def _patch_torch_cuda():
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICES))
    for generator in generators:
        library.make_default(ctypes.c_void_p(generator._cdata))
    vars(torch.cuda).update(
        default_generators=generators,
        is_available=lambda: True,
        device_count=lambda: DEVICES,
        current_device=lambda: library.exchange_device(-1),
        _exchange_device=_exchanger(),
        _maybe_exchange_device=_exchanger(),
        get_device_properties=lambda device=None: _PROPERTIES,
        is_bf16_supported=lambda including_emulation=True: True,
        CUDAGraph=graphs.Graph,
        Event=graphs.Event,
        Stream=graphs.Stream,
        stream=graphs.stream,
        current_stream=graphs.current_stream,
        synchronize=graphs.synchronize,
        empty_cache=graphs.empty_cache,
        graph_pool_handle=graphs.graph_pool_handle,
        is_current_stream_capturing=graphs.is_capturing,
        # There is no caching allocator that would keep statistics.
        reset_peak_memory_stats=lambda device=None: None,
        memory_allocated=lambda device=None: 0,
        max_memory_allocated=lambda device=None: 0,
        memory_snapshot=list,
    )
    vars(torch.cuda.random).update(device_count=torch.cuda.device_count, current_device=torch.cuda.current_device)
    torch._C._cuda_setDevice = _exchanger()
    torch._C._cuda_endAllocateToPool = graphs.stop_recording
    torch.accelerator.synchronize = lambda device=None: graphs.synchronize()  # Dynamo needs two functions.
    # Python asks this only to join a recurrent layer's weights, which the kernel here does not need.
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    fake_tensor.init_gpu_context = lambda device: None


def _patch_data_parallel():
    """Its transfers are C++ functions of the CUDA build."""

    def broadcast(tensors, devices, buffer_size=None):
        return [[tensor.to(index) for tensor in tensors] for index in devices]

    def reduce_add(gradients, destination, buffer_size=None):
        return tuple(sum(gradient.to(destination) for gradient in own) for own in zip(*gradients, strict=True))

    def scatter(tensor, devices, sizes=None, dim=0, streams=None):
        parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
        return tuple(part.to(index, copy=True) for part, index in zip(parts, devices, strict=False))

    def gather(tensors, dim=0, destination=0):
        return torch.cat([tensor.to("cpu" if destination == -1 else destination) for tensor in tensors], dim)

    vars(comm).update(broadcast_coalesced=broadcast, reduce_add_coalesced=reduce_add, scatter=scatter, gather=gather)
    sys.modules["torch.nn.parallel.data_parallel"]._check_balance = lambda devices: None


def _clone_storage(storage, plain=torch.UntypedStorage.clone):
    """A CPU build refuses to make a storage for CUDA by itself."""
    if storage.device.type != "cuda":
        return plain(storage)
    with torch._C.DisableTorchFunction():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _without_triton(module, inputs, compile_graph=inductor.compile_graph):
    if not any(tensor.is_cuda for tensor in inputs):
        return compile_graph(module, inputs)
    # Inductor would write C++ for such a value, which needs a compiler and cannot be captured.
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    assert not any(isinstance(value, torch.Tensor) and value.is_cpu for value in values), module.code
    return inductor._interpreted(module)


library.install()
torch.cuda._initialized = True
_patch_torch_cuda()
_patch_data_parallel()
torch.UntypedStorage.clone = _clone_storage
import tests.helpers.host_cuda.libraries  # noqa: E402, F401

inductor.compile_graph = _without_triton
compiled_graph.plan_for = plan.build_plan  # An interpreted plan cannot be stored.
machine.CONVOLUTIONS["cuda"] = machine.CONVOLUTIONS["cpu"]  # A GPU's would take half a minute here.
