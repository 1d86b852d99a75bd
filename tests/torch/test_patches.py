"""A patch acts only in the threads that hold it, and is gone when the last of them has left."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import curvgan
from curvgan._torch.patches import EachBackward
from curvgan._torch.switches import holds
from curvgan._torch.switches.interrupts import interruptible

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning")


def in_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@pytest.fixture
def runs_compiled():
    """A function that tells whether ``torch.compile`` is at work in the calling thread."""
    ran = []
    compiled = torch.compile(
        lambda x: x.sin(), backend=lambda graph, _: lambda x: ran.append(1) or graph(x), fullgraph=True
    )

    def call():
        ran.clear()
        compiled(torch.ones(2))
        return bool(ran)

    assert call()
    return call


def test_torch_compile_is_off_only_in_the_thread_of_the_block(runs_compiled):
    with curvgan.fast_double_backward():
        with curvgan.fast_double_backward():
            assert (runs_compiled(), in_another_thread(runs_compiled)) == (False, True)
        assert (runs_compiled(), in_another_thread(runs_compiled)) == (False, True)
    assert runs_compiled()


def test_a_thread_that_has_left_compiles_while_another_is_still_inside(runs_compiled):
    def visit():
        with curvgan.fast_double_backward():
            inside = runs_compiled()
        return inside, runs_compiled()

    with curvgan.fast_double_backward():
        assert in_another_thread(visit) == (False, True)
        assert not runs_compiled()


def test_other_threads_keep_the_users_own_stance(runs_compiled):
    with torch.compiler.set_stance("force_eager"), curvgan.fast_double_backward():
        assert not in_another_thread(runs_compiled)


def test_watches_of_backward_passes_may_end_in_any_order():
    original, seen = torch.autograd._engine_run_backward, []
    entered, released = threading.Event(), threading.Event()

    def watched(name, meanwhile):
        with EachBackward(lambda run, *_: seen.append(name) or run()):
            meanwhile()
            torch.ones(1, requires_grad=True).sum().backward()

    second = threading.Thread(target=watched, args=("second", lambda: (entered.set(), released.wait())))
    watched("first", lambda: (second.start(), entered.wait()))
    released.set()
    second.join()
    assert seen == ["first", "second"]
    assert torch.autograd._engine_run_backward is original


def test_ctrl_c_leaves_the_lock_of_the_switches_free():
    @interruptible
    def cut_short():
        holds._lock.acquire()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cut_short()
    assert in_another_thread(lambda: holds._lock.acquire(timeout=1) and not holds._lock.release())
