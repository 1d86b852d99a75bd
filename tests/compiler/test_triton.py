"""The code that a GPU would run, against plain PyTorch in float64. ``make test-triton`` runs these."""

import os
import subprocess
import sys

import pytest
import torch

from curvgan._backends.compiled.backend import shared_compiler
from curvgan._compiler.codegen import inductor
from curvgan._tools.doctor.networks import Networks
from curvgan._tools.doctor.tasks import tasks
from curvgan._torch.private.compilers import stop_allocating_to_pool
from tests.helpers import compiling, stand_ins
from tests.helpers.oracles import error

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """Plans are generated as for a GPU. Lists each run of such code."""
    from tests.helpers.triton_on_a_cpu import generating, running

    def compile_graph(module, inputs):
        code = running.runnable(generating.source_of(module, inputs), tmp_path)
        return lambda *given: runs.append(code) or code(*given)

    runs = []
    shared_compiler.cache_clear()
    compiling.as_on_a_gpu(monkeypatch)
    stand_ins.take_the_gpus_branches(monkeypatch)
    monkeypatch.setattr(inductor, "compile_graph", compile_graph)
    yield runs
    shared_compiler.cache_clear()


def assert_built_for_sm_90(folder):
    without_the_interpreter = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.helpers.triton_on_a_cpu.kernels", str(folder)]
    subprocess.run(command, env=without_the_interpreter, check=True)
    kernels = list(folder.glob("kernel_*.py"))
    assert kernels
    assert all(kernel.with_suffix(".cubin").read_bytes().startswith(b"\x7fELF") for kernel in kernels)


@pytest.mark.parametrize(
    "name", ["products, compiled", "step with dropout, compiled", "penalty, compiled", "module, compiled"]
)
def test_it_builds_and_gives_the_plain_results(name, runs, tmp_path):
    task, cpu = tasks()[name], torch.device("cpu")
    own, reference = (Networks(cpu, dtype, drops=task.drops) for dtype in (torch.float32, torch.float64))
    ours, plain = task.ours(own), task.plain(reference)
    for turn in range(4):
        results = []
        runs.clear()
        for networks, call in ((own, ours), (reference, plain)):
            networks.renew(turn)
            networks.real, networks.noise = networks.real[:4], networks.noise[:4]  # the interpreter is slow
            results.append(call())
        assert all(error(found.double(), expected.double()) < 1e-4 for found, expected in zip(*results, strict=True))
    assert len(runs) >= 2
    assert_built_for_sm_90(tmp_path)


def test_the_cuda_wheel_has_the_private_call_that_ends_a_failed_capture():
    with pytest.raises(TypeError, match=r"arg0: .*, arg1: tuple\["):
        stop_allocating_to_pool(torch.device("cuda"), None)
