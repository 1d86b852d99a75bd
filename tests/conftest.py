import os

import pytest
import torch

from curvgan._backends.compiled.backend import shared_compiler
from curvgan._torch import cuda_graphs
from tests.helpers import compiling, host_cuda

SLOW = {
    *("benchmarks", "comparison", "compiled", "cuda_graphs", "devices", "distributed", "doctor", "experiments"),
    *("recipes", "reference", "stored_runs"),
}

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr("curvgan._runs.loop.training._Writer.draw", lambda _: None)


@pytest.fixture
def gpu():
    """The device in the host's memory, whose launches a test can count and whose graphs it can break."""
    if not host_cuda.is_installed():
        pytest.skip("looks inside the device of `make test-cuda-on-host`")
    from tests.helpers.host_cuda.graphs import gpu

    shared_compiler.cache_clear()
    cuda_graphs._stream_of.cache_clear()
    gpu.start_afresh()
    yield gpu
    shared_compiler.cache_clear()
    gpu.start_afresh()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also compile every awkward game, which takes an hour")
    parser.addoption("--triton", action="store_true", help="also generate a GPU's code, which needs the CUDA wheel")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in SLOW:
            item.add_marker("slow")
        if "gpu" in item.fixturenames:
            item.add_marker("cuda")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("runs with --full")
    if item.get_closest_marker("triton") and not item.config.getoption("--triton"):
        pytest.skip("runs in `make test-triton`")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `make test-cuda-on-host`")
    if (marker := item.get_closest_marker("real_gpu")) and host_cuda.is_installed():
        pytest.skip(f"needs a real GPU: {marker.kwargs['reason']}")


@pytest.fixture
def fused():
    shared_compiler.cache_clear()


@pytest.fixture
def traced(fused, monkeypatch, request):
    if not request.config.getoption("--full"):
        compiling.without_machine_code(monkeypatch)
