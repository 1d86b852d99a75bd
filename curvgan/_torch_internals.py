"""Every use of PyTorch's private API. ``tests/test_torch_internals.py`` pins the behaviour relied on.

Each name is looked up when it is used, so a release that drops one breaks only the feature that needs it.
"""

import importlib
import inspect
import os
import sys
import tempfile
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
Entry = tuple[Any, str]  # a function's owner and its name there

fused_weight_norm: Any = getattr(torch, "_weight_norm", None)
# On lists of tensors, in one call and on a GPU in a few kernels.
copy_each: Any = torch._foreach_copy_
add_to_each: Any = torch._foreach_add_
# Descriptors, whose __get__ and __set__ are the functions that a mode sees.
DATA: Any = Tensor.data
REQUIRES_GRAD: Any = Tensor.requires_grad
GRAD_FN: Any = Tensor.grad_fn
# What a function mode sees when a block such as ``no_grad`` begins or ends.
SET_GRAD_MODE: Any = torch._C._set_grad_enabled
# And when autograd moves the hooks of a tensor that a custom Function has changed in place.
SET_HOOKS: Any = Tensor._backward_hooks.__set__  # type: ignore[union-attr]
# What a native ``apply`` reads from its Function's class, in this order, before it reads ``forward``.
ASKED_BEFORE_THE_ARGUMENTS, ASKED_FOR_THE_NODE = "setup_context", "_backward_cls"

_SPECTRA = {
    "LinalgSvdBackward0": "_saved_S",
    "LinalgEighBackward0": "_saved_eigenvalues",
    "LinalgEigBackward0": "_saved_eigenvalues",
}
_MODULE_PLUMBING = frozenset([*(name for name in vars(torch.nn.Module()) if name.startswith("_")), "_call_impl"])
_jvp_lock = threading.Lock()
_jvp_turn = 0  # odd while one runs


def native_norms() -> list[Any]:
    names = "native_batch_norm", "native_layer_norm", "_native_batch_norm_legit", "_batch_norm_with_update"
    return [getattr(owner, name) for owner in (torch, torch.ops.aten) for name in names if hasattr(owner, name)]


def batch_norm_with_statistics(*args: Any, momentum: float, eps: float) -> tuple[Tensor, ...]:
    """By the kernel that ``F.batch_norm`` would choose, such as cuDNN's: the result, mean and ``1 / deviation``."""
    kernel: Any = torch._batch_norm_impl_index
    return kernel(*args, True, momentum, eps, torch.backends.cudnn.enabled)[:3]


def weight_norm_with_norms(v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """By the fused kernel, for filters along the first axis."""
    return torch._weight_norm_interface(v, g, 0)


def weight_norm_gradients(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    """Of that kernel. They have no right derivative themselves."""
    return torch.ops.aten._weight_norm_interface_backward(gradient.contiguous(), v, g, norms, 0)


def dispatch_mode() -> Any:
    return torch.utils._python_dispatch.TorchDispatchMode


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


def are_function_modes_off() -> bool:
    return torch._C._is_torch_function_all_disabled()


def with_function_modes() -> Any:
    """Undoes ``without_function_modes`` for a block."""
    return torch._C._EnableTorchFunction()


def tree_leaves(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)


def tree_map_only(kinds: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(kinds, function, tree)


def reads_a_number(op: Any) -> bool:
    """Whether this is the ATen operator behind ``.item()``."""
    return op is torch.ops.aten._local_scalar_dense.default


def is_a_cast(op: Any) -> bool:
    """Whether this is the ATen operator behind ``.to()`` and ``.float()``."""
    return op is torch.ops.aten._to_copy.default


def is_view_operator(op: Any) -> bool:
    return op in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def flop_formula(op: Any) -> Any:
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(op.overloadpacket)


def engine_needs(node: Node) -> bool:
    """Whether the running backward pass will use a gradient sent to this non-leaf node."""
    return torch._C._will_engine_execute_node(node)


def in_backward() -> bool:
    return backward_pass_number() != -1


def in_trace() -> bool:
    """Whether ``make_fx`` is recording."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def has_operator_modes() -> bool:
    """Whether something watches each ATen operator, as a counter of operations does."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_custom_forward() -> bool:
    """Whether a custom Function's ``forward`` is running: unlike ``no_grad``, it turns forward mode off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Whether a torch.func transform or a forward-mode level is active."""
    return torch._C._are_functorch_transforms_active() or in_forward_mode()


def in_forward_mode() -> bool:
    """PyTorch keeps one level for the whole process, so one that ``jvp`` opened in any thread does not count."""
    turn = _jvp_turn
    return torch.autograd.forward_ad._current_level >= 0 and turn % 2 == 0 and turn == _jvp_turn


def jvp(*args: Any, **kwargs: Any) -> Any:
    """``torch.func.jvp``, which two threads must not run at once."""
    global _jvp_turn
    with _jvp_lock:
        try:
            _jvp_turn |= 1
            return torch.func.jvp(*args, **kwargs)
        finally:
            _jvp_turn += _jvp_turn % 2


def overriding_subclass(tensor: Tensor) -> bool:
    """Whether this tensor's own ``__torch_function__`` has yet to see the running call."""
    overridden = type(tensor).__torch_function__ is not torch._C._disabled_torch_function_impl
    return overridden and torch._C._is_torch_function_enabled()


def hooks_of(tensor: Tensor) -> Any:
    """The very dict that holds its gradient hooks, or ``None``."""
    return tensor._backward_hooks


def hooks_on(node: Node) -> tuple[Any, Any]:
    """The very dicts that hold the hooks which run before this node, and after it."""
    try:
        handles = node.register_prehook(print), node.register_hook(print)
    except RuntimeError:  # in torch 2.11, from a custom Function's node whose results are all gone
        return None, None
    before, after = (handle.hooks_dict_ref() for handle in handles)
    for handle in handles:
        handle.remove()
    return before, after


def module_of_hook(hook: Callable[..., Any]) -> torch.nn.Module | None:
    """The module whose backward hooks this hook of a node runs, if it does."""
    if isinstance(hook, torch.nn.modules.module._WrappedHook):
        return hook.module() if hook.with_module else None
    if getattr(hook, "__module__", None) == "torch.utils.hooks":
        return inspect.getclosurevars(hook).nonlocals["self"].module
    return None


def future_hooks_of(tensor: Tensor) -> Mapping[int, object]:
    """The dict that its gradient hooks will go into, which is made now if need be. The tensor must have a history."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
        tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    return tensor._backward_hooks


def has_any_hook(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def saved_spectrum(node: Any) -> Tensor | None:
    """The singular values or eigenvalues that a decomposition's node holds."""
    name = _SPECTRA.get(node.name())
    return None if name is None else getattr(node, name).detach()


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """Those that ``register_<kind>_hook`` added."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Or a ``step`` of its own, other than a scheduler's wrapper once that has seen a call."""
    shared, own = sys.modules["torch.optim.optimizer"], vars(optimizer)
    is_wrapped = "step" in own and not (hasattr(own["step"], "_wrapped_by_lr_sched") and own.get("_opt_called"))
    hooks = shared._global_optimizer_pre_hooks, shared._global_optimizer_post_hooks
    return is_wrapped or any((*hooks, optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks))


def keeps_graph() -> bool:
    """Whether the running backward pass has ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_pass_number() -> int:
    """Tells the running backward pass from every other."""
    return torch._C._current_graph_task_id()


def reaches_every_leaf() -> bool:
    """Whether the running backward pass is a plain ``backward()``, which names no inputs."""
    return torch.autograd._is_checkpoint_valid()


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def function_modes() -> list[Any]:
    """This thread's, from the outermost. A mode is not among them while it handles a call."""
    return [torch._C._get_function_stack_at(depth) for depth in range(torch._C._len_torch_function_stack())]


def is_device_context(mode: object) -> bool:
    """Whether this is the function mode behind ``with torch.device(...)`` and ``torch.set_default_device``."""
    return type(mode).__module__ == "torch.utils._device"


def replace_function_modes(modes: Sequence[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def blank_subclass(
    kind: type[Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> Any:
    """A tensor of this class that has no memory. Operators on it go to the class's ``__torch_dispatch__``."""
    blank = Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device, requires_grad=requires_grad)
    torch._C._set_throw_on_mutable_data_ptr(blank)
    return blank


def exchange(first: Tensor, second: Tensor) -> None:
    """Each Python object takes the other's class, memory and history. Their Python attributes stay where they are."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


def without_subclass_overrides() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def without_innermost_mode() -> Any:
    """As while that function mode handles a call."""
    return torch.overrides._pop_mode_temporarily()


class ThreadState(NamedTuple):
    grad: bool
    casts: object
    default_dtype: torch.dtype
    inference: bool
    transformed: bool
    saving: str | None  # the home of the saved-tensor hooks


def thread_state() -> ThreadState:
    """Equal whenever this thread's grad mode, autocast, inference mode, transforms and saved-tensor hooks are."""
    C = torch._C
    hooks = C._autograd._top_saved_tensors_default_hooks(False)
    return ThreadState(
        C.is_grad_enabled(),
        C._is_any_autocast_enabled() and current_casts(),
        C.get_default_dtype(),
        C.is_inference_mode_enabled(),
        C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0,
        hooks and str(getattr(hooks[1], "__module__", None)),
    )


def current_casts() -> tuple[tuple[str, torch.dtype], ...]:
    """Each kind of device on which autocast is on, with its dtype."""
    kinds = ("cpu", "cuda", "mps", "xpu") if torch._C._is_any_autocast_enabled() else ()
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def dispatch_keys(tensor: Tensor) -> int:
    """Differs between tensors that differ in layout, in a noted sign or conjugate, or in being made for inference."""
    return torch._C._dispatch_keys(tensor).raw_repr()


def views_by_their_operators() -> Any:
    """In this block autograd follows a write into a view through the operators that made it, and not its strides."""
    return torch.autograd.grad_mode._force_original_view_tracking(True)


def is_autograd_view(tensor: Tensor) -> bool:
    """Whether a change in place to this tensor enters the history of the one whose memory it shares."""
    return tensor._is_view()


def base_of(view: Any) -> Tensor:
    """The tensor whose memory an autograd view shares."""
    return view._base


def unannounced_entries() -> tuple[list[Entry], list[Entry]]:
    """The functions through which a tensor gets into C++ without a function mode's notice.

    They are those before a ``torch.func`` transform wraps its inputs, and those that ``DistributedDataParallel`` runs
    around its module.
    """
    transforms, vmap = (importlib.import_module(f"torch._functorch.{name}") for name in ("eager_transforms", "vmap"))
    nestings = [(transforms, f"{name}_increment_nesting") for name in ("grad", "jvp", "_func")]
    return (
        [*nestings, (vmap, "vmap_increment_nesting")],
        [(torch.nn.parallel.DistributedDataParallel, name) for name in ("_pre_forward", "_post_forward")],
    )


def custom_function_entry() -> Entry:
    """The function through which every custom Function is applied. A function mode does not notice it either."""
    return torch.autograd.Function if is_apply_native() else torch.autograd.function._SingleLevelFunction, "apply"


@cache
def is_apply_native() -> bool:
    """Whether ``Function.apply`` is itself written in C++, as it is from torch 2.14 on."""
    return not isinstance(vars(torch.autograd.Function)["apply"], classmethod)


def only_saves_checkpoint_inputs(function: type) -> bool:
    """Whether torch 2.11 applies this custom Function at the start of a checkpoint. Its result is never used."""
    return function is getattr(sys.modules.get("torch.utils.checkpoint"), "_NoopSaveInputs", None)


def apply_custom_function(function: type, *args: Any, **kwargs: Any) -> Any:
    """What the ``custom_function_entry`` does."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)(*args, **kwargs)


def node_output_forms(node: Any) -> Sequence[Any]:
    """The ``shape``, ``dtype`` and ``device`` of each gradient that this node takes."""
    return node._input_metadata


def replace_module_call(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """Calling the module then calls this, with the same arguments. Copies and pickles of the module keep it."""
    vars(module).pop("_compiled_call_impl", None)  # which Module.compile sets
    vars(module)["_call_impl"] = call


def module_call_of(module: torch.nn.Module) -> Any:
    """What ``replace_module_call`` has put there, or ``None``."""
    return vars(module).get("_call_impl")


def calling_module(call: object) -> torch.nn.Module:
    """The innermost running module that was given this ``call``. PyTorch passes only the arguments on."""
    frame = sys._getframe(1)
    while True:
        if isinstance(module := frame.f_locals.get("self"), torch.nn.Module) and module_call_of(module) is call:
            return module
        frame = frame.f_back  # type: ignore[assignment]


def is_batch_norms_counter(tensor: Tensor) -> bool:
    """Whether the innermost running module counts its batches in this tensor, and does not read the count."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "forward":
            module = frame.f_locals.get("self")
            is_norm = isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.momentum is not None
            return is_norm and module.num_batches_tracked is tensor  # type: ignore[union-attr]
    return False


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As ``torch.compiler.disable``, which would load Dynamo at import."""
    return torch._disable_dynamo(function)


def plain_module_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its ``forward`` with all hooks."""
    return type(module)._call_impl.__get__(module)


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


def thread_settings() -> Callable[[], None]:
    """A function that returns this thread's modes, hooks and autograd switches to what they are now."""
    C, hooks = torch._C, torch.nn.modules.module
    grad, saving, optimizing = torch.is_grad_enabled(), saved_tensor_hooks(), C._get_graph_executor_optimize()
    functions, operators = function_modes(), C._len_torch_dispatch_stack()
    threads = torch.autograd.is_multithreading_enabled()
    casts = {device: torch.is_autocast_enabled(device) for device in ("cpu", "cuda")}
    torch.autocast_increment_nesting()
    nesting = torch.autocast_decrement_nesting()
    tables = hooks._global_forward_pre_hooks, hooks._global_forward_hooks
    known = {key for table in tables for key in list(table)}

    def restore() -> None:
        replace_function_modes(functions)
        while C._len_torch_dispatch_stack() > operators:
            C._pop_torch_dispatch_stack(None)
        while saved_tensor_hooks() not in (None, saving):
            C._autograd._pop_saved_tensors_default_hooks()
        for device, enabled in casts.items():
            torch.set_autocast_enabled(device, enabled)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > nesting:
            pass
        for table in tables:
            for key, hook in list(table.items()):
                if key not in known and getattr(hook, "thread", None) == threading.get_ident():
                    del table[key]
        C._set_graph_executor_optimize(optimizing)
        torch.autograd.set_multithreading_enabled(threads)
        torch.set_grad_enabled(grad)

    return restore


def is_batched(*tensors: Tensor | None) -> bool:
    """Whether a backward pass runs under either ``vmap``. Custom Functions lose their graph there."""
    legacy = torch._C._functorch.is_legacy_batchedtensor
    return torch._C._are_functorch_transforms_active() or any(t is not None and legacy(t) for t in tensors)


def running_autograd_node() -> Node | None:
    return torch._C._current_autograd_node()


@contextmanager
def around_each_backward(handler: Callable[[Callable[[], Any], Any, Any, bool], Any]) -> Iterator[None]:
    """For this thread's ``backward`` and ``grad``, with no function mode, under which nothing would be compiled.

    The handler gets a function that runs the pass, its outputs, their seeds, and whether it creates a graph.
    """
    owner: Any = torch.autograd
    run, thread = owner._engine_run_backward, threading.get_ident()

    def handled(outputs: Any, seeds: Any, retain_graph: bool, create_graph: bool, *args: Any, **kwargs: Any) -> Any:
        work = partial(run, outputs, seeds, retain_graph, create_graph, *args, **kwargs)
        return handler(work, outputs, seeds, create_graph) if threading.get_ident() == thread else work()

    owner._engine_run_backward = handled
    try:
        yield
    finally:
        owner._engine_run_backward = run


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def set_node_number(node: Any, number: int) -> None:
    """Of the nodes that are ready, the engine runs the one with the highest number first."""
    node._set_sequence_nr(number)


def function_of(node: Any) -> type[torch.autograd.Function]:
    """The custom Function that made this node."""
    return node._forward_cls


def saved_weight(node: Any) -> Tensor:
    """The weight that a stock convolution's node holds."""
    return node._saved_weight


def families_of(modules: Iterable[torch.nn.Module]) -> Iterator[dict[Any, Any]]:
    """The very dicts in which modules hold their children and their parameters."""
    return chain.from_iterable(map(attrgetter("_modules", "_parameters"), modules))


def registries(modules: Iterable[torch.nn.Module], kind: str) -> list[dict[Any, Any]]:
    """The very dicts in which modules hold their own "parameters", "buffers", "modules" or a kind of hooks."""
    return list(map(attrgetter(f"_{kind}"), modules))


def is_module_plumbing(name: object) -> bool:
    """Whether every module has this private attribute, or a compiled one has it."""
    return name in _MODULE_PLUMBING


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


def suspend_saved_tensor_hooks() -> Callable[[], None]:
    """Takes every pair off this thread's stack, and lifts a transform's ban on new ones. Returns the way back."""
    pairs, ban = [], torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    if ban is not None:
        torch._C._autograd._saved_tensors_hooks_enable()
    while (pair := saved_tensor_hooks()) is not None:
        pairs.append(pair)
        torch._C._autograd._pop_saved_tensors_default_hooks()

    def resume() -> None:
        for pair in reversed(pairs):
            torch._C._autograd._push_saved_tensors_default_hooks(*pair)
        if ban is not None:
            torch._C._autograd._saved_tensors_hooks_disable(ban)

    return resume


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    """The arguments that an ATen operator's schema declares as changed in place."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tensors_in(args[position] if position < len(args) else kwargs.get(argument.name))


def arguments_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All of an ATen operator's, in its schema's order and with the defaults."""
    return [*args, *(kwargs.get(own.name, own.default_value) for own in op._schema.arguments[len(args) :])]


def schema_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """Dense tensors, joined in one call. A single one gives a view."""
    return torch._utils._flatten_dense_tensors(tensors)


def unflattened(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views in the shapes of these tensors, made in one call."""
    return torch._utils._unflatten_dense_tensors(flat, like)


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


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
