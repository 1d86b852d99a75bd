"""Pins the private behaviour that the package relies on, so that a new PyTorch fails here first."""

import ast
import copy
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.utils.flop_counter
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.flop_counter import FlopCounterMode

from curvgan._torch import private as internals
from curvgan._torch.patches import EachBackward

SOURCES = {
    module.name: inspect.getsource(pkgutil.resolve_name(f"{internals.__name__}.{module.name}"))
    for module in pkgutil.iter_modules(internals.__path__)
}


def test_the_engine_tells_which_gradients_it_needs():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            seen.append((internals.custom_functions.in_custom_forward(), internals.engine.in_backward()))
            return a + b

        @staticmethod
        def backward(ctx, grad):
            seen.append(
                (
                    [
                        internals.engine.engine_need_of(node) is not internals.engine.Need.NONE
                        for node, _ in ctx.next_functions
                    ],
                    internals.engine.in_backward(),
                )
            )
            return grad, grad

    a, b = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    y = Probe.apply(a * 1, b * 1)
    torch.autograd.grad(y, b)
    assert internals.custom_functions.function_of(y.grad_fn) is Probe
    assert seen == [(True, False), ([False, True], True)]
    with torch.no_grad():
        assert not internals.custom_functions.in_custom_forward()


def test_dispatch_modes_are_listed_and_can_be_left():
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        assert len(internals.modes.dispatch_modes()) == 1
        with internals.modes.without_dispatch_modes():
            torch.ones(2, 2) @ torch.ones(2, 2)
    assert (counter.get_total_flops(), internals.modes.dispatch_modes()) == (0, [])


def test_transforms_are_detected():
    seen = [internals.transforms.in_transform()]
    torch.func.vmap(lambda x: seen.append(internals.transforms.in_transform()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(internals.transforms.in_transform())
    assert seen == [False, True, True]


def test_batched_gradients_are_detected():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: seen.append(internals.transforms.is_batched(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]


def test_a_dropped_private_name_breaks_only_its_feature():
    code = """
import torch, torch.utils._python_dispatch as dispatch
del torch._weight_norm, torch._C._will_engine_execute_node, torch._C.DisableTorchFunction, dispatch.TorchDispatchMode
import curvgan
print(curvgan.linalg.cg(2 * torch.eye(2), torch.ones(2)).converged)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"


def test_a_trace_is_detected():
    seen = [internals.modes.in_trace()]
    make_fx(lambda x: seen.append(internals.modes.in_trace()) or x + 1)(torch.ones(1))
    assert seen == [False, True]


def test_nodes_are_numbered_and_changes_counted():
    number = internals.engine.next_node_number()
    y = torch.ones(2, requires_grad=True) * 2
    assert internals.engine.node_number(y.grad_fn) == number
    assert [internals.tensors.version(y), internals.tensors.version(y.add_(1))] == [0, 1]


def test_a_convolution_node_shows_its_weight():
    x, weight = torch.ones(1, 1, 3, requires_grad=True), torch.ones(2, 1, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(torch.conv1d(x, weight).sum(), x, create_graph=True)
    assert slope.grad_fn.name() == "ConvolutionBackwardBackward0"
    assert internals.engine.saved_weight(slope.grad_fn).shape == weight.shape


def test_saved_tensor_hooks_can_be_swapped():
    first, second = (lambda t: t, lambda t: t), (lambda t: t, lambda t: t)
    with saved_tensors_hooks(*first):
        assert internals.hooks.saved_tensor_hooks() == first
        internals.hooks.replace_saved_tensor_hooks(second)
        assert internals.hooks.saved_tensor_hooks() == second
    assert internals.hooks.saved_tensor_hooks() is None


def test_schemas_tell_what_is_written():
    a, b = torch.ones(1), torch.ones(1)
    assert [t is a for t in internals.operators.written_tensors(torch.ops.aten.add_.Tensor, (a, b), {})] == [True]


def test_backward_passes_and_their_nodes_can_be_watched():
    x, seen = torch.ones(1, requires_grad=True), []
    y = x.sin()
    y.grad_fn.register_prehook(lambda _: seen.append(internals.engine.running_autograd_node()))
    with EachBackward(lambda run, outputs, _, creates: seen.append((outputs[0], creates)) or run()):
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        slope.backward()
    x.sum().backward()
    assert seen == [(y, True), y.grad_fn, (slope, False)]
    assert internals.engine.running_autograd_node() is None


def test_tensors_without_memory_have_the_forms_of_their_results():
    real = torch.ones(2, 1)
    with internals.compilers.without_memory([real.expand(2, 2**40)]) as (twin,):
        result = (twin + 1).T[1:]
        with pytest.raises(AssertionError, match="FakeTensor"):
            twin + real
    assert (result.shape, result.storage_offset(), result.device.type) == ((2**40 - 1, 2), 1, "cpu")


def test_a_lazy_graph_module_runs():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(torch.add, (graph.placeholder("x"), graph.get_attr("shift"))))
    assert internals.compilers.graph_module({"shift": torch.tensor(2)}, graph)(torch.tensor(3)) == 5


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_a_script_is_read_into_records():
    def function(x: torch.Tensor, sizes: list[int], gain: float = 2.0):
        return x.view(sizes).add(x, alpha=gain)

    script, x = torch.jit.script(function), torch.ones(1)
    view, add = (own.operator for own in internals.scripts.body_of(script).statements)
    assert (view, add) == (torch.ops.aten.view.default, torch.ops.aten.add.Tensor)
    assert internals.scripts.keywords_of(add) == ["alpha"]
    assert [internals.scripts.takes_tensors(own) for own in (add, torch.ops.aten.add.int)] == [True, False]
    assert internals.scripts.script_arguments(script, (x,), {"sizes": (1,)}) == [x, [1], 2.0]
    for args, kwargs in ((x,), {}), ((x, [1.5]), {}), ((x, [1]), {"x": x}), ((x, [1]), {"other": 1}):
        assert internals.scripts.script_arguments(script, args, kwargs) is None


def test_the_profiler_gives_raw_events_in_silence(capfd):
    with internals.profiler.profiler_events(profile_memory=True) as events:
        torch.ones(1000)
    assert 4000 in [event.nbytes() for event in events if event.name() == "[memory]"]
    assert capfd.readouterr().err == ""


def test_a_module_shows_its_own_tables():
    module = torch.nn.Sequential(torch.nn.Linear(1, 1))
    children, parameters = internals.modules.families_of([module])
    module.append(torch.nn.ReLU()).register_parameter("gain", torch.nn.Parameter(torch.ones(1)))
    assert (list(children), list(parameters)) == (["0", "1"], ["gain"])
    assert internals.modules.registries([module], "parameters")[0] is parameters


def test_tensors_are_flattened_by_rows():
    assert internals.tensors.flattened([torch.arange(4).view(2, 2).T, torch.tensor(9)]).tolist() == [0, 2, 1, 3, 9]


def test_watchers_of_operators_are_detected():
    with FlopCounterMode(display=False):
        assert internals.modes.has_operator_modes()
    assert not internals.modes.has_operator_modes()


def test_hooks_on_a_step_are_detected_and_a_scheduler_is_none():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    seen = [internals.hooks.has_step_hooks(optimizer)]  # the scheduler warns unless it sees the first step
    optimizer.step()
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
    ):
        with register(print):
            seen.append(internals.hooks.has_step_hooks(optimizer))
    assert [*seen, internals.hooks.has_step_hooks(optimizer)] == [True, True, True, True, False]


def test_an_operators_arguments_come_in_order_with_their_defaults():
    assert internals.operators.arguments_of(torch.ops.aten.add.Scalar, ("x",), {"other": 2}) == ["x", 2, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_inductors_code_survives_as_bytes():
    x = torch.arange(3.0)
    code = internals.compilers.compile_graph(make_fx(lambda x: [x * 2 + 1])(x), [x])
    assert internals.compilers.code_from_bytes(internals.compilers.code_as_bytes(code))(x)[0].tolist() == [1, 3, 5]


def test_lists_of_tensors_are_written_in_one_call():
    targets = [torch.zeros(2, 2).T, torch.zeros(())]
    internals.tensors.copy_each(targets, internals.tensors.unflattened(torch.arange(5.0), targets))
    internals.tensors.add_to_each(targets, 1)
    assert [target.tolist() for target in targets] == [[[1, 2], [3, 4]], 5]
    assert [own.tolist() for own in internals.tensors.scale_each(targets, [1, -1])] == [[[1, 2], [3, 4]], -5]


def test_a_tensor_without_memory_can_become_another():
    class Blank(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    blank = internals.tensors.blank_subclass(Blank, (2, 3), (1, 2), torch.float32, torch.device("cpu"), True)
    with pytest.raises(RuntimeError, match="data pointer"):
        blank.data_ptr()
    x = torch.ones(2, requires_grad=True)
    internals.tensors.exchange(blank, y := x.exp())
    assert (type(blank), type(y), y.stride()) == (torch.Tensor, Blank, (1, 2))
    assert torch.equal(torch.autograd.grad(blank.sum(), x)[0], blank)


def test_custom_functions_and_transforms_pass_the_unannounced_entries(monkeypatch):
    class Same(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x.clone())

    apply, seen, x = Same.apply, set(), torch.ones(2, requires_grad=True)
    (owner, name), others = internals.custom_functions.custom_function_entry(), internals.modes.transform_entries()
    announced = classmethod(lambda *args: seen.add(name) or internals.custom_functions.apply_custom_function(*args))
    monkeypatch.setattr(owner, name, announced, raising=False)
    for module, entry in others:
        plain = getattr(module, entry)
        monkeypatch.setattr(module, entry, lambda *args, entry=entry, plain=plain: seen.add(entry) or plain(*args))
    assert (Same.apply if internals.custom_functions.is_apply_native() else apply)(x).grad_fn.name() == "SameBackward"
    torch.vmap(torch.func.grad(torch.sin))(x), torch.func.jvp(torch.sin, (x,), (x,)), torch.func.functionalize(abs)(x)
    assert len(seen) == 1 + len(others)


def test_a_native_apply_asks_its_class_before_it_reads_its_arguments():
    class Asking(type(torch.autograd.Function)):
        def __getattribute__(cls, name):
            asked.append(name)
            if name == internals.custom_functions.ASKED_BEFORE_THE_ARGUMENTS:
                x.requires_grad_()
            return super().__getattribute__(name)

    asked, x = [], torch.ones(1)
    Same = Asking("Same", (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: x.clone())})
    apply = Same.apply
    asked.clear()
    assert apply(x).requires_grad
    if internals.custom_functions.is_apply_native():
        wanted = [
            internals.custom_functions.ASKED_BEFORE_THE_ARGUMENTS,
            internals.custom_functions.ASKED_FOR_THE_NODE,
            "forward",
        ]
        assert [name for name in asked if name in wanted] == wanted


def test_a_nodes_hooks_are_found_with_their_module():
    layer, x = torch.nn.Tanh(), torch.ones(2, requires_grad=True)
    layer.register_full_backward_pre_hook(lambda *_: None)
    before, after = internals.hooks.hooks_on((y := layer(x)).grad_fn)
    assert (before, [internals.hooks.module_of_hook(hook) for hook in after.values()]) == ({}, [layer])
    assert internals.tensors.base_of(x[:1]) is x
    assert not any(internals.hooks.hooks_on(layer(y).grad_fn)[:1])  # a node that may be gone
    assert [internals.modules.is_module_plumbing(name) for name in ("_buffers", "training", "_mine")] == [
        True,
        False,
        False,
    ]


def test_a_backward_pass_tells_its_kind_and_its_end():
    x, seen = torch.ones((), requires_grad=True), []

    def hook(_):
        seen.append((internals.engine.backward_pass_number(), internals.engine.reaches_every_leaf()))
        internals.engine.after_backward_pass(lambda: seen.append("end"))

    (y := x * 2).register_hook(hook)
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [(seen[0][0], False), "end", (seen[0][0] + 1, True), "end"]


def test_the_threads_state_and_a_tensors_keys_tell_every_setting_apart():
    blocks = torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: saved_tensors_hooks(abs, abs)
    casts = lambda: torch.autocast("cpu"), lambda: torch.autocast("cpu", torch.float16)
    states = set()
    for block in (*blocks, *casts, torch.autograd.forward_ad.dual_level):
        with block():
            states.add(internals.threads.thread_state())
    assert len(states) == 7
    z = torch.ones(2, dtype=torch.complex64)
    tensors = z, z.conj(), z.conj().imag, torch.inference_mode()(torch.ones)(2)
    assert len(set(map(internals.tensors.dispatch_keys, tensors))) == 4


def test_the_engine_follows_a_nodes_new_number():
    x, order = torch.ones((), requires_grad=True), []
    early, late = x * 2, x * 3
    early.register_hook(lambda _: order.append("early"))
    late.register_hook(lambda _: order.append("late"))
    internals.engine.set_node_number(early.grad_fn, internals.engine.node_number(late.grad_fn) + 1)
    (early + late).backward()
    assert order == ["early", "late"]


def test_a_node_shows_the_forms_of_its_outputs():
    parts = torch.ones(5, dtype=torch.float64, requires_grad=True).split(3)
    forms = internals.engine.node_output_forms(parts[0].grad_fn)
    assert [(list(form.shape), form.dtype) for form in forms] == [([3], torch.float64), ([2], torch.float64)]


def test_later_hooks_go_into_the_dict_that_was_made_for_them():
    x = torch.ones((), requires_grad=True)
    hooks = internals.hooks.future_hooks_of(y := x * 2)
    assert not hooks
    y.register_hook(lambda gradient: 5 * gradient)
    y.backward()
    assert (len(hooks), x.grad) == (1, 10)


def test_a_modules_call_can_be_replaced_and_still_finds_its_module():
    def call(x):
        return 3 * internals.modules.plain_module_call(internals.modules.calling_module(call))(x)

    module = torch.nn.Identity()
    module.register_forward_hook(lambda module, args, result: result + 1)
    module.compile(backend="eager")
    internals.modules.replace_module_call(module, call)
    assert (module(1), internals.modules.module_call_of(module)) == (6, call)


def test_the_innermost_mode_can_step_aside():
    with torch.overrides.BaseTorchFunctionMode() as outer, torch.overrides.BaseTorchFunctionMode() as inner:
        with internals.modes.without_innermost_mode():
            assert list(internals.modes.function_modes()) == [outer]
        assert list(internals.modes.function_modes()) == [outer, inner]


def test_the_entries_of_distributed_data_parallel_surround_its_module():
    source = inspect.getsource(torch.nn.parallel.DistributedDataParallel.forward)
    assert [f"self.{name}(" in source for _, name in internals.modes.DISTRIBUTED_ENTRIES] == [True, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_a_backend_can_leave_a_frame_to_python():
    seen = []
    note = internals.compilers.hidden_from_dynamo(lambda: seen.append(torch.compiler.is_compiling()))

    def backend(graph, _):
        seen.append(internals.compilers.holds_subgraphs(graph.graph))
        internals.compilers.leave_frame_to_python("as a test")

    @torch.compile(backend=backend)
    def function(x):
        y = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)
        note()
        return y

    assert function(torch.zeros(1, requires_grad=True)) == 0
    assert seen == [True, False]


def test_the_kernels_of_weight_norm_agree_with_its_formula():
    v, g = (torch.randn(3, size, dtype=torch.float64, requires_grad=True) for size in (4, 1))
    expected, seed = g * v / v.norm(dim=1, keepdim=True), torch.randn_like(v)
    weight, norms = internals.operators.weight_norm_with_norms(v, g)
    found = internals.operators.weight_norm_gradients(seed, v, g, norms)
    torch.testing.assert_close((weight, found), (expected, torch.autograd.grad(expected, (v, g), seed)))


def private_names():
    """Each dotted name in the module that starts at PyTorch and has a private part."""
    roots = {"torch": "torch", "C": "torch._C", "Tensor": "torch.Tensor", "_inductor": "torch._inductor"}
    roots |= {"frames": "torch._dynamo.eval_frame", "shared": "torch.optim.optimizer"}
    for node in ast.walk(ast.parse("\n".join(SOURCES.values()))):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", name := ast.unparse(node)):
            root, _, rest = name.partition(".")
            if root in roots and "._" in (whole := f"{roots[root]}.{rest}"):
                yield whole


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_every_private_name_exists():
    names, missing = set(private_names()), set()
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            missing.add(name)
    assert len(names) > 60
    assert missing <= (set() if torch.backends.cuda.is_built() else {"torch._C._cuda_endAllocateToPool"})


def test_no_other_module_imports_a_private_name_of_pytorch():
    """Ruff's SLF001 finds private attributes, but it does not look at imports."""
    package = Path(internals.__file__).parents[2]
    imported = {
        f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".")
        for path in package.rglob("*.py")
        if path.parent.name != "private"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    assert "torch.Tensor" in imported
    assert {name for name in imported if name.startswith("torch.") and "._" in name} == set()


RUN_AND_LIST_CALLS = """
import json, sys, threading, pytest
called = set()
def note(frame, event, _):
    if event == "call" and "private" in frame.f_code.co_filename:
        called.add(frame.f_code)
sys.setprofile(note), threading.setprofile(note)
assert pytest.main([sys.argv[1], "-k", "not every_function_of_the_package", "-p", "no:cacheprovider"]) == 0
print(json.dumps([[code.co_filename, code.co_name] for code in called]))
"""


@pytest.mark.slow
def test_every_function_of_the_package_is_run_here():
    """A name that is reached through an object, such as a tensor's, is found missing only by running its function."""
    run = subprocess.run(
        [sys.executable, "-c", RUN_AND_LIST_CALLS, __file__], capture_output=True, text=True, check=True
    )
    called = {f"{Path(file).stem}.{name}" for file, name in json.loads(run.stdout.splitlines()[-1])}
    functions = {
        f"{module}.{node.name}"
        for module, source in SOURCES.items()
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    }
    needs_a_gpu = {"compilers.stop_allocating_to_pool", "compilers.allow_uncaptured_steps"}
    assert functions - called <= needs_a_gpu


def test_an_operator_has_a_family_and_may_be_an_alias():
    aten = torch.ops.aten
    assert [internals.operators.family(own) for own in (aten.add_.Tensor, aten.add.Scalar)] == ["add", "add"]
    x = torch.ones(4)
    for operator in (aten.view.default, aten._unsafe_view.default, aten.view_copy.default):
        assert internals.operators.is_alias(operator) == (operator(x, [2, 2]).data_ptr() == x.data_ptr())


def test_batch_norms_kernels_give_its_statistics():
    x = torch.randn(6, 3)
    _, mean, scale = internals.operators.batch_norm_with_statistics(x, None, None, None, None, momentum=0.1, eps=1e-12)
    torch.testing.assert_close((mean, scale), (x.mean(0), 1 / x.std(0, correction=0)))
    assert {torch.native_batch_norm, torch.ops.aten._native_batch_norm_legit} <= set(internals.operators.native_norms())


def test_batch_norms_counter_is_known_unless_it_is_read():
    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.extend([internals.modules.is_batch_norms_counter(args[0])] if func is torch.Tensor.add_ else [])
            return func(*args, **(kwargs or {}))

    seen, layers = [], [torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2, momentum=None)]
    with Noting():
        torch.nn.Sequential(*layers)(torch.randn(3, 2))
        layers[0].num_batches_tracked.add_(1)
    assert seen == [True, False, False]


def test_operators_are_known_by_what_they_do():
    class Noting(internals.modes.dispatch_mode()):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen, x = [], torch.ones(1, 1)
    with Noting():
        x.item(), x.double(), x.view(1), x @ x
    kinds = (
        internals.operators.reads_a_number,
        internals.operators.is_a_cast,
        internals.operators.is_view_operator,
        internals.operators.flop_formula,
    )
    assert [[bool(kind(op)) for op in seen] for kind in kinds] == torch.eye(4).bool().tolist()
    assert internals.operators.schema_names(seen[-1]) == ["self", "mat2"]


def test_function_modes_can_be_switched_and_replaced():
    with torch.device("cpu"):
        modes = internals.modes.function_modes()
        assert list(map(internals.modes.is_device_context, modes)) == [True]
        internals.modes.replace_function_modes([])
        assert not internals.modes.function_modes()
        internals.modes.replace_function_modes(modes)
    with internals.modes.without_function_modes():
        assert internals.modes.are_function_modes_off()
        with internals.modes.with_function_modes():
            assert not internals.modes.are_function_modes_off()


def test_a_subclass_overrides_until_it_is_told_not_to():
    own = torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {}))
    assert internals.modes.overriding_subclass(own)
    assert [internals.modes.spreads_to_results(kind) for kind in (type(own), torch.nn.Parameter)] == [True, False]
    assert [type(alias) for alias in internals.tensors.bare([own])] == [torch.Tensor]
    with internals.modes.without_subclass_overrides():
        assert not internals.modes.overriding_subclass(own)


def test_trees_are_walked():
    x = torch.ones(1)
    assert internals.trees.tree_leaves({"a": [1, (x,)]}) == [1, x]
    assert internals.trees.tensors_in({"a": [1, (x,)]}) == [x]
    assert internals.trees.tree_map_only(int, str, {"a": [1, 2.0]}) == {"a": ["1", 2.0]}


def test_hooks_are_found():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    assert not internals.hooks.has_any_hook(first)
    first.register_hook(abs), second.register_post_accumulate_grad_hook(abs)
    assert (list(internals.hooks.hooks_of(first).values()), internals.hooks.has_any_hook(second)) == ([abs], True)
    (optimizer := torch.optim.SGD([first])).register_state_dict_pre_hook(abs)
    assert internals.hooks.optimizer_hooks(optimizer, "state_dict_pre") == [abs]


def test_a_decomposition_holds_its_spectrum():
    x = torch.diag(torch.tensor([2.0, 2])).requires_grad_()
    for values in (torch.linalg.svd(x).S, torch.linalg.eigh(x).eigenvalues, torch.linalg.eig(x).eigenvalues):
        assert internals.engine.saved_spectrum(values.grad_fn).tolist() == [2, 2]


def test_a_backward_pass_tells_whether_it_keeps_its_graph():
    seen, y = [], torch.ones((), requires_grad=True) * 2
    y.register_hook(lambda _: seen.append(internals.engine.keeps_graph()))
    y.backward(retain_graph=True), y.backward()
    assert seen == [True, False]


def test_a_write_into_a_view_can_be_followed_by_its_operators():
    with internals.tensors.views_by_their_operators():
        base = torch.ones(2, requires_grad=True) * 2
        view = base[:1]
        base.mul_(2)
        assert view.grad_fn.name() == "SliceBackward0"
    assert (internals.tensors.is_autograd_view(view), internals.tensors.is_autograd_view(base)) == (True, False)


def test_a_threads_settings_are_read_and_put_back():
    restore = internals.threads.thread_settings()
    for block in (torch.no_grad(), torch.autocast("cpu"), saved_tensors_hooks(abs, abs)):
        block.__enter__()
    assert internals.threads.current_casts() == (("cpu", torch.bfloat16),)
    resume = internals.hooks.suspend_saved_tensor_hooks()
    assert internals.hooks.saved_tensor_hooks() is None
    resume()
    assert internals.hooks.saved_tensor_hooks() == (abs, abs)
    restore()
    assert (torch.is_grad_enabled(), internals.threads.current_casts(), internals.hooks.saved_tensor_hooks()) == (
        True,
        (),
        None,
    )
    with torch.autograd.forward_ad.dual_level():
        assert internals.transforms.in_forward_mode()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")
def test_the_compilers_stance_is_read_and_set():
    with torch.compiler.set_stance("force_eager"):
        eager = internals.compilers.compiler_stance()
    with torch.compiler.set_stance("default"):
        internals.compilers.set_compiler_stance(internals.compilers.stance_named("force_eager"))
        assert eager.stance == internals.compilers.compiler_stance().stance == "force_eager"
    assert internals.compilers.compiler_stance().stance == "default"


def test_our_own_forward_mode_does_not_count_as_the_users():
    seen, x = [], torch.ones(())
    assert internals.transforms.jvp(
        lambda x: seen.append(internals.transforms.in_forward_mode()) or 3 * x, (x,), (x,)
    ) == (3, 3)
    assert seen == [False]


def test_a_checkpoint_applies_no_custom_function_but_the_one_that_saves_its_inputs(monkeypatch):
    seen = []
    announced = classmethod(
        lambda *args: seen.append(args[0]) or internals.custom_functions.apply_custom_function(*args)
    )
    monkeypatch.setattr(*internals.custom_functions.custom_function_entry(), announced, raising=False)
    torch.utils.checkpoint.checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)
    assert all(map(internals.custom_functions.only_saves_checkpoint_inputs, seen))
    assert not internals.custom_functions.only_saves_checkpoint_inputs(torch.utils.checkpoint.CheckpointFunction)


def test_a_form_check_sees_all_but_the_values():
    first, second = torch.randn(2, 3), torch.nn.Parameter(torch.randn(3))
    check = internals.tensors.form_check([first, second])
    assert check(torch.zeros(2, 3), torch.nn.Parameter(torch.zeros(3)))
    with torch.inference_mode():
        inferred = torch.randn(2, 3)
    negated = torch.randn(2, 3)._neg_view()
    others = torch.randn(3, 3), torch.randn(3, 2).T, first.double(), first.clone().requires_grad_(), first.to("meta")
    assert not any(check(other, second) for other in (*others, first.to_sparse(), inferred, negated, 1.0, None))
    assert not check(first, torch.randn(3, requires_grad=True))
    assert not internals.tensors.form_check([first, first.clone()])(first, first)


def test_the_engine_tells_which_leaves_it_needs():
    first, second = (torch.ones(2, requires_grad=True) for _ in range(2))
    product, seen = first * second, []
    nodes = [node for node, _ in product.grad_fn.next_functions]
    product.register_hook(lambda _: seen.append([internals.engine.engine_need_of(node).name for node in nodes]))
    torch.autograd.grad(product.sum(), first, retain_graph=True)
    product.sum().backward(inputs=[second], retain_graph=True)
    product.sum().backward()
    assert seen == [["NAMED_LEAF", "NONE"], ["NONE", "GRADIENT"], ["GRADIENT", "GRADIENT"]]


def test_the_engine_gives_gradients_as_autograd_grad_does():
    x, unused = torch.tensor(2.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    options = {"retain_graph": True, "create_graph": True}
    slope, nothing = internals.engine.gradients([x**3], [x, unused], [torch.tensor(0.5)], **options)
    assert (slope.item(), nothing, x.grad, torch.autograd.grad(slope, x)[0].item()) == (6, None, None, 6)


def test_a_decomposition_is_known_by_its_nodes_name():
    matrix = torch.randn(2, 2, requires_grad=True)
    nodes = torch.linalg.svd(matrix).S.grad_fn, matrix.exp().grad_fn
    assert [internals.engine.holds_a_spectrum(node.name()) for node in nodes] == [True, False]


def test_the_kernel_choices_are_those_of_the_public_flags():
    backends = torch.backends
    flags = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    assert internals.compilers.kernel_choices()[:5] == tuple(flag.fp32_precision for flag in flags)
    before = internals.compilers.kernel_choices()
    for owner, name in ((backends.cudnn, "deterministic"), (backends.cudnn, "benchmark"), (backends.cudnn, "enabled")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, not getattr(owner, name))
            assert internals.compilers.kernel_choices() != before


def test_leaving_inference_mode_puts_the_switches_back():
    with torch.inference_mode():
        with internals.threads.outside_inference_mode():
            assert (torch.is_inference_mode_enabled(), torch.is_grad_enabled()) == (False, True)
        assert (torch.is_inference_mode_enabled(), torch.is_grad_enabled()) == (True, False)
    with internals.threads.outside_inference_mode():
        internals.threads.set_multithreading(False)
    assert torch.autograd.is_multithreading_enabled()


def test_the_running_modules_are_read_off_the_stack():
    class Looking(torch.nn.Module):
        def forward(self, _):
            since = call.__code__
            return internals.modules.innermost_module(since, 0), internals.modules.running_modules(since)

    def call():
        return outer(None)

    class Enclosing(torch.nn.Module):
        def forward(self):
            return call()

    outer = torch.nn.Sequential(Looking())
    assert Enclosing()() == (outer[0], [outer, outer[0]])


def test_a_step_is_observed_by_hooks_and_by_the_profiler():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    assert not internals.hooks.is_step_observed(optimizer)
    with torch.autograd.profiler.profile():
        assert internals.hooks.is_step_observed(optimizer)
    with optimizer.register_step_post_hook(print):
        assert internals.hooks.is_step_observed(optimizer)


@pytest.mark.parametrize("is_wanted", [False, True])
def test_a_python_function_reaches_its_mode_straight(is_wanted, monkeypatch):
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func, kwargs, internals.modes.function_modes()))
            return func(*args, **kwargs)

    def entry(*args, **kwargs):
        seen.append("the long way")
        return torch.overrides.handle_torch_function(*args, **kwargs)

    monkeypatch.setattr(
        *internals.modes.FUNCTIONAL_ENTRY, internals.modes.straight_to(Mode if is_wanted else int, entry)
    )
    x = torch.tensor(-1.0)
    with Mode() as mode:
        result, modes = torch.nn.functional.relu(x), internals.modes.function_modes()
    assert (result, modes) == (0, [mode])
    assert seen == ["the long way"] * (not is_wanted) + [(torch.nn.functional.relu, {"inplace": False}, [])]


@pytest.mark.cuda
def test_the_copy_of_a_capturable_optimizer_can_be_kept_from_warning():
    def step(prepare):
        (weight := torch.ones(1, device="cuda", requires_grad=True)).sum().backward()
        prepare(optimizer := copy.copy(torch.optim.Adam([weight], capturable=True)))
        optimizer.step()

    with pytest.warns(UserWarning, match="capturable=True"):
        step(id)
    step(internals.compilers.allow_uncaptured_steps)
