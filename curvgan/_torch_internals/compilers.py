"""PyTorch's own compiler stack: Dynamo, ``make_fx``, Inductor and CUDA graphs."""

import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As ``torch.compiler.disable``, which would load Dynamo at import."""
    return torch._disable_dynamo(function)


def in_torch_compile() -> bool:
    """Whether this was called from inside a function that ``torch.compile`` has wrapped."""
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(sys._getframe()))


def holds_subgraphs(graph: torch.fx.Graph) -> bool:
    """Whether Dynamo has put some of the user's code into graphs of its own, under a higher-order operator."""
    return any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in graph.nodes)


def leave_frame_to_python(reason: str) -> NoReturn:
    """For a backend of ``torch.compile``. Dynamo then tries the functions that this one calls."""
    raise torch._dynamo.exc.SkipFrame(reason)


def compiler_stance() -> Any:
    return torch._dynamo.eval_frame._stance


def set_compiler_stance(stance: Any) -> None:
    frames = torch._dynamo.eval_frame
    frames._set_stance(frames.DynamoStance(stance) if isinstance(stance, str) else stance)


def make_fx(function: Callable[..., Any], **options: Any) -> Callable[..., torch.fx.GraphModule]:
    from torch.fx.experimental import proxy_tensor  # this and the compiler take seconds to import

    return proxy_tensor.make_fx(function, **options)


@contextmanager
def on_each_traced_node(note: Callable[[torch.fx.Node], None]) -> Iterator[None]:
    """For a block inside a function that ``make_fx`` is recording."""
    from torch.fx.experimental import proxy_tensor

    mode: Any = proxy_tensor.get_proxy_mode()
    create = mode.tracer.create_node

    def noted(*args: Any, **kwargs: Any) -> torch.fx.Node:
        note(node := create(*args, **kwargs))
        return node

    mode.tracer.create_node = noted
    try:
        yield
    finally:
        del mode.tracer.create_node


def compile_graph(module: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    """``torch.compile``'s code generator, without the tracing of Python and the guards in front of it."""
    from torch import _inductor

    # That reordering puts every weight gradient off to the end, and keeps all their operands alive until then.
    options = {"reorder_for_locality": False}
    return _inductor.standalone_compile(
        module, list(inputs), dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """What a capture's end does, unless it raises first. Only builds for a GPU have this."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def code_as_bytes(code: Any) -> bytes:
    """Of a result of ``compile_graph``."""
    with tempfile.TemporaryDirectory() as folder:
        code.save(path=str(path := Path(folder, "code")))
        return path.read_bytes()


def code_from_bytes(content: bytes) -> Any:
    from torch import _inductor

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "code")).write_bytes(content)
        return _inductor.CompiledArtifact.load(path=str(path))
