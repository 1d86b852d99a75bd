"""What the code around a compiled call may do: change weights, watch operators, fork, keep results, interrupt."""

import copy
import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import curvgan
from curvgan._compiler.codegen.cpp.program import ProgramCall
from curvgan._kernels import native, races
from curvgan._kernels.toolchain import BuildError
from curvgan._torch.memory import pool
from curvgan._torch.undo.checksum import Checksum


def critic(**options):
    D = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 1, 3))
    return curvgan.compile(D, **({"generate": False} | options))


def r1(D, x):
    score = D(x.requires_grad_())
    return F.softplus(score).mean() + torch.autograd.grad(score.sum(), x, create_graph=True)[0].square().sum()


def fused_step(D):
    for parameter in D.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(D.parameters(), fused=True).step()


UNSEEN = {
    "a fused step": fused_step,
    "clipping": lambda D: D[0].weight.data.clamp_(-0.01, 0.01),
    "a change of sign": lambda D: D[2].weight.data.neg_(),
    "new data": lambda D: setattr(D[2].weight, "data", 2 * D[2].weight.data),
    "NumPy": lambda D: D[2].weight.detach().numpy().fill(1),
}


@pytest.mark.parametrize("calls", [0, 3])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", UNSEEN)
def test_weights_that_change_before_the_backward_pass_are_refused(name, is_frozen, calls):
    D = critic().requires_grad_(not is_frozen)
    for _ in range(calls):
        r1(D, torch.randn(2, 3, 6, 6)).backward()
    loss = r1(D, torch.randn(2, 3, 6, 6))
    UNSEEN[name](D)
    with pytest.raises(curvgan.CurvganError, match="Weights have changed"):
        loss.backward()


@pytest.mark.parametrize("length", [1.0, None])
def test_a_layer_may_normalise_its_own_weight_at_each_call_but_not_keep_changing_it(length):
    class Normalised(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.9 if length is None else length / self.weight.data.norm(dim=1, keepdim=True))
            return super().forward(x)

    plain = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), Normalised(64, 64))
    compiled = curvgan.compile(copy.deepcopy(plain), generate=False, strict=True)
    for real, fake in torch.randn(4, 2, 5, 3):
        expected = torch.autograd.grad((plain(real) * plain(fake)).mean(), plain[0].weight)
        with pytest.raises(curvgan.CurvganError) if length is None else nullcontext():
            found = torch.autograd.grad((compiled(real) * compiled(fake)).mean(), compiled[0].weight)
            torch.testing.assert_close(found, expected)


def test_weights_that_only_another_result_needs_may_change():
    first, second = (nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)) for _ in range(2))
    both = curvgan.compile(lambda x: (first(x).sum(), second(x).sum()), generate=False, strict=True)
    for _ in range(4):
        losses = both(x := torch.randn(4, 3))
        losses[0].backward()
        fused_step(first)
        expected = torch.autograd.grad(second(x).sum(), second[0].weight)
        torch.testing.assert_close(torch.autograd.grad(losses[1], second[0].weight), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("is_long", [False, True])
def test_a_checksum_sees_one_entry_of_any_tensor(is_long, dtype):
    large = torch.randn(1 << 18).to(dtype)
    last = torch.randn(2, 3, 4, 5).to(dtype).contiguous(memory_format=torch.channels_last)
    tensors = [large[1:], large.clone()[::2], last, torch.ones((), dtype=dtype), torch.ones(3), torch.ones(0)]
    tensors[:0] = large.clone().split(1 << 15) * is_long
    for tensor in tensors[:-1]:
        checksum = Checksum(tensors)
        assert checksum.holds()
        tensor[(-1,) * tensor.dim()] *= -1
        assert not checksum.holds()


def test_a_trainable_numpy_buffer_that_is_refilled_inside_a_call_is_refused():
    layer, buffer = nn.Linear(2, 1), np.zeros((4, 2), np.float32)

    def scores(values):
        return [buffer.fill(value) or layer(torch.from_numpy(buffer).requires_grad_()) for value in values]

    with pytest.raises(curvgan.CurvganError, match="NumPy"):
        curvgan.compile(scores, generate=False)([1, 2])


@pytest.mark.parametrize("is_used_first", [False, True])
def test_so_are_swapped_tensors(is_used_first):
    layer, average = nn.Linear(3, 3), nn.Linear(3, 3).weight

    @torch.no_grad()
    def averaged(x):
        x = layer(x) if is_used_first else x
        torch.utils.swap_tensors(layer.weight, average)
        x = layer(x)
        torch.utils.swap_tensors(layer.weight, average)
        return x

    with pytest.raises(curvgan.CurvganError, match="swap_tensors"):
        curvgan.compile(averaged, generate=False)(torch.randn(4, 3))


@pytest.mark.parametrize("watched", ["forward", "backward", "inside"])
def test_a_dispatch_mode_sees_the_products_of_a_plain_run(watched):
    D, counts = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), []
    counter = FlopCounterMode(display=False)

    def function(x, is_watched):
        with counter if is_watched and watched == "inside" else torch.enable_grad():
            return D(x).sum()

    compiled = curvgan.compile(function, generate=False)
    for _ in range(3):
        compiled(torch.randn(4, 3), False).backward()
    for version in (function, compiled):
        with counter if watched == "forward" else torch.enable_grad():
            loss = version(torch.randn(4, 3), True)
        with counter if watched == "backward" else torch.enable_grad():
            loss.backward()
        counts.append(counter.get_total_flops())
    assert counts[1] == counts[0] > 0


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "block", [torch.enable_grad, torch.autograd.detect_anomaly, lambda: FlopCounterMode(display=False)]
)
def test_the_cures_hold_at_every_call_also_where_nothing_is_compiled(block):
    weight = torch.ones(3, requires_grad=True)
    length = curvgan.compile(lambda x, is_rooted: (weight * x).square().sum() ** (0.5 if is_rooted else 1))
    for _ in range(20):
        length(torch.randn(3), False).backward()
    with block():
        assert torch.autograd.grad(length(torch.zeros(3), True), weight)[0].equal(torch.zeros(3))  # PyTorch's is NaN


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_module_that_was_compiled_for_two_threads_runs_in_a_forked_worker():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        D, x = critic(generate=True, strict=True).requires_grad_(False), torch.randn(16, 3, 48, 48)
        expected = [D(x) for _ in range(3)][-1]
        (found,) = DataLoader(x, 16, collate_fn=lambda rows: D(torch.stack(rows)), num_workers=1, timeout=100)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found, expected)


PASSES = {
    "inputs": lambda loss, D, source: loss.backward(inputs=list(D.parameters())),
    "grad": lambda loss, D, source: torch.autograd.grad(loss, list(D.parameters())),
    "the generator's alone": lambda loss, D, source: torch.autograd.grad(loss, source),
}


@pytest.mark.parametrize("name", PASSES)
def test_a_kept_loss_holds_no_batch(name):
    D, source, losses = critic(strict=True), torch.ones((), requires_grad=True), []
    for _ in range(4):
        x = torch.randn(2, 3, 6, 6) + source
        batch = weakref.ref(x.untyped_storage())
        losses.append(D(x).mean())
        del x
        PASSES[name](losses[-1], D, source)
        gc.collect()
        assert batch() is None


@pytest.mark.parametrize("phase", range(3))
def test_an_interrupt_in_any_phase_gives_the_memory_back(phase, monkeypatch):
    D, run = critic(generate=True, strict=True), ProgramCall.__call__

    def interrupted(call, number, inputs):
        results = run(call, number, inputs)
        if number == phase:
            raise KeyboardInterrupt
        return results

    for _ in range(3):
        r1(D, torch.randn(2, 3, 6, 6)).backward()
    gc.collect()
    held = len(pool()._leases)
    monkeypatch.setattr(ProgramCall, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        r1(D, torch.randn(2, 3, 6, 6)).backward()
    gc.collect()
    assert (len(pool()._leases), torch.is_grad_enabled()) == (held, True)


def test_a_choice_among_fewer_kernels_is_not_handed_on(monkeypatch, tmp_path):
    def fail(_):
        raise BuildError("The disk is full.")

    def winner(*names):
        return races.winner("key", lambda: races.Times({own: 1 / n for n, own in enumerate(names, 1)}, True), 1.0)

    monkeypatch.setattr("curvgan._kernels.disk_cache.cache_folder", lambda: tmp_path)
    native.shortcomings()
    with monkeypatch.context() as broken:
        broken.setattr(native, "_unbuilt", set())
        broken.setattr(native, "load_cpp", fail)
        with pytest.warns(curvgan.CurvganWarning, match="disk is full"):
            assert native.library_of.__wrapped__("winograd", torch.float32) is None
        assert winner("direct") == winner("direct", "another") == "direct"
    assert winner("direct", "winograd") == "winograd"


def test_a_small_network_stays_compiled_and_repeats_bit_for_bit():
    plain = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        D = curvgan.compile(copy.deepcopy(plain))
        runs.append([torch.autograd.grad(r1(D, torch.randn(4, 2)), D[0].weight) for _ in range(30)])
        assert curvgan.explain(D).compiled_calls == 29
    torch.testing.assert_close(*runs, rtol=0, atol=0)
