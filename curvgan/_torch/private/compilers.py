"""PyTorch's own compiler stack: Dynamo, fake tensors, Inductor and CUDA graphs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import starmap
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

_PRECISION_FLAGS = ("cuda", "conv"), ("cuda", "rnn"), ("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv")


def hidden_from_dynamo(function: Callable[..., object]) -> Callable[..., object]:
    """Do what ``torch.compiler.disable`` does, without loading Dynamo at import."""
    return torch._disable_dynamo(function)


def holds_subgraphs(graph: torch.fx.Graph) -> bool:
    """Whether Dynamo has put some of the user's code into graphs of its own, under a higher-order operator."""
    return any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in graph.nodes)


def leave_frame_to_python(reason: str) -> NoReturn:
    """From a backend of ``torch.compile``, leave the current frame uncompiled.

    Dynamo then tries the functions that it calls.
    """
    raise torch._dynamo.exc.SkipFrame(reason)


def compiler_stance() -> object:
    return torch._dynamo.eval_frame._stance


def set_compiler_stance(stance: Any) -> None:
    torch._dynamo.eval_frame._set_stance(stance)


@cache
def stance_named(name: str) -> object:
    return torch._dynamo.eval_frame.DynamoStance(name)


def kernel_choices() -> tuple[bool | str, ...]:
    """The switches that compiled code and captured graphs take as constant.

    Reading them through ``torch.backends`` would take as long as a small network's forward pass does.
    """
    C: Any = torch._C
    return (
        *starmap(C._get_fp32_precision_getter, _PRECISION_FLAGS),
        C._get_deterministic_algorithms(),
        C._get_cudnn_deterministic(),
        C._get_cudnn_benchmark(),
        C._get_cudnn_enabled(),
    )


@contextmanager
def without_memory(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield a twin of each tensor that has no memory. In the block, operators only work out their results' forms.

    They refuse any other tensor but a literal one. So a value that a trace has lost sight of cannot become a constant.
    """
    with torch._subclasses.FakeTensorMode(allow_fallback_kernels=False):
        yield [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors]


def graph_module(constants: dict[str, Tensor], graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Return a module that writes its Python only when that is needed. Most traces are never called."""
    return torch.fx._lazy_graph_module._LazyGraphModule(constants, graph)


def compile_graph(module: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    """``torch.compile``'s code generator, without the tracing of Python and the guards in front of it."""
    from torch import _inductor

    # This reordering would delay every weight gradient to the end, and keep all their operands alive until then.
    options = {"reorder_for_locality": False}
    return _inductor.standalone_compile(
        module, list(inputs), dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Do what the end of a CUDA graph capture does, for a capture that raised first. Only GPU builds have this."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def allow_uncaptured_steps(optimizer: torch.optim.Optimizer) -> None:
    """Keep the copy of a ``capturable`` optimizer from warning when it steps outside a CUDA graph capture."""
    vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True


def code_as_bytes(code: Any) -> bytes:
    """Serialise a result of ``compile_graph``."""
    with tempfile.TemporaryDirectory() as folder:
        code.save(path=str(path := Path(folder, "code")))
        return path.read_bytes()


def code_from_bytes(content: bytes) -> object:
    from torch import _inductor

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "code")).write_bytes(content)
        return _inductor.CompiledArtifact.load(path=str(path))
