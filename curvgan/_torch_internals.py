"""Every use of PyTorch's private API. ``tests/test_torch_internals.py`` pins the behaviour relied on.

Each name is looked up when it is used, so a release that drops one breaks only the feature that needs it.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

fused_weight_norm: Any = getattr(torch, "_weight_norm", None)


def dispatch_mode() -> Any:
    return torch.utils._python_dispatch.TorchDispatchMode


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def tree_leaves(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)


def tree_map_only(kinds: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(kinds, function, tree)


def reads_a_number(op: Any) -> bool:
    """Whether this is the ATen operator behind ``.item()``."""
    return op is torch.ops.aten._local_scalar_dense.default


def is_view_operator(op: Any) -> bool:
    return op in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def flop_formula(op: Any) -> Any:
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(op.overloadpacket)


def engine_needs(node: Node) -> bool:
    """Whether the running backward pass will use a gradient sent to this non-leaf node."""
    return torch._C._will_engine_execute_node(node)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_trace() -> bool:
    """Whether ``make_fx`` is recording."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def in_custom_forward() -> bool:
    """Whether a custom Function's ``forward`` is running: unlike ``no_grad``, it turns forward mode off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Whether a torch.func transform or a forward-mode level is active."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_batched(*tensors: Tensor | None) -> bool:
    """Whether a backward pass runs under either ``vmap``. Custom Functions lose their graph there."""
    legacy = torch._C._functorch.is_legacy_batchedtensor
    return torch._C._are_functorch_transforms_active() or any(t is not None and legacy(t) for t in tensors)


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def function_of(node: Any) -> type[torch.autograd.Function]:
    """The custom Function that made this node."""
    return node._forward_cls


def saved_weight(node: Any) -> Tensor:
    """The weight that a stock convolution's node holds."""
    return node._saved_weight


def registries(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dicts in which a module holds its own parameters and its buffers."""
    return module._parameters, module._buffers


def version(tensor: Tensor) -> int:
    """The count of in-place changes that autograd has seen."""
    return tensor._version


def saved_tensor_hooks() -> Hooks | None:
    """The innermost active pair of ``saved_tensors_hooks``."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def replace_saved_tensor_hooks(hooks: Hooks) -> None:
    """Swap the innermost pair. Whoever installed the old pair removes the new one in its place."""
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    """The arguments that an ATen operator's schema declares as changed in place."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tensors_in(args[position] if position < len(args) else kwargs.get(argument.name))


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def make_fx(function: Callable[..., Any], **options: Any) -> Callable[..., torch.fx.GraphModule]:
    from torch.fx.experimental import proxy_tensor  # this and the compiler take seconds to import

    return proxy_tensor.make_fx(function, **options)


def compile_graph(module: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    """``torch.compile``'s code generator, without the tracing of Python and the guards in front of it."""
    from torch import _inductor

    # That reordering puts every weight gradient off to the end, and keeps all their operands alive until then.
    return _inductor.compile(module, list(inputs), options={"reorder_for_locality": False})


def load_cpp(source: str) -> Any:
    """A shared library, built with the compiler, the flags and the cache of ``torch.compile``."""
    from torch._inductor.codecache import CppCodeCache

    return CppCodeCache.load(source)


@contextmanager
def profiler_events(**options: Any) -> Iterator[list[Any]]:
    """Profile the block, then fill the list with the raw events. The public summary is far slower to build."""
    events: list[Any] = []
    profiler = torch.autograd.profiler.profile(**options)
    with _muted_stderr():
        profiler.__enter__()
    try:
        yield events
    finally:
        with _muted_stderr():
            profiler.__exit__(None, None, None)
    assert profiler.kineto_results is not None
    events += sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())


@contextmanager
def _muted_stderr() -> Iterator[None]:
    """The profiler logs each start and stop from C++, and reads its log level only while torch is imported."""
    with ExitStack() as stack:
        saved = os.dup(2)
        stack.callback(os.close, saved)
        stack.callback(os.dup2, saved, 2)
        os.dup2(stack.enter_context(open(os.devnull, "w")).fileno(), 2)
        yield
