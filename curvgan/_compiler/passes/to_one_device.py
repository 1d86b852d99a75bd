"""Moves what a GPU's trace keeps on the host to the GPU: constants, scalars and indices.

A CUDA graph can hold no copy from the host, and generated code for the host would need a C++ compiler. So the trace
takes and returns only tensors on the GPU, and the runtime moves those that the user has on the host.
"""

from curvgan._compiler.passes.trace import TracedGraph
from curvgan._torch import cuda_graphs


def to_one_device(trace: TracedGraph) -> TracedGraph:
    device = trace.device
    if not cuda_graphs.has_graphs(device):
        return trace
    module = trace.module
    for node in module.graph.nodes:
        if node.op == "get_attr":
            setattr(module, node.target, getattr(module, node.target).to(device))
        elif "device" in node.kwargs:
            node.update_kwarg("device", device)
            if node.kwargs.get("pin_memory"):
                node.update_kwarg("pin_memory", False)
    return trace._replace(examples=[example.to(device) for example in trace.examples])
