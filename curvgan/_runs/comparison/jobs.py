"""Runs many jobs, several at a time."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from multiprocessing import active_children, get_context, parent_process
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle
import torch

from curvgan._core.errors import CurvganError
from curvgan._core.progress import counting
from curvgan._core.types import Result

Job = TypeVar("Job")
_received: list[Any] = []  # In a worker, these are the function and all jobs.


def run_jobs(
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    workers: int,
    *,
    threads: int = 1,
    quiet: bool = False,
    needs_the_script: bool = True,
) -> list[Result]:
    """Call a function on each of several jobs, in parallel processes.

    Args:
        work: A function of one job. With several workers, it must be defined at the top level of a module.
        jobs: The arguments to call it with.
        workers: The number of processes, which end when this process does. With 1, the jobs run in this process.
        threads: The number of PyTorch threads in each process.
        quiet: Show no progress.
        needs_the_script: Whether a worker first imports the calling script, as it must if ``work`` is defined there.

    Returns:
        The results, in the order of the jobs.

    Examples:
        >>> from curvgan import studies
        >>> studies.run_jobs(abs, [-1, -2], workers=1, quiet=True)
        [1, 2]
    """
    results: list[Result] = []
    with counting(len(jobs), shown=not quiet) as report:
        if workers == 1:
            for job in jobs:
                results.append(work(job))
                report(len(results), "")
            return results
        others = set(active_children())
        # Each worker gets all jobs at once, so that what they share is sent only once. Without the script, a notebook's
        # or a script's code has to travel by value.
        pickled = (pickle if needs_the_script else cloudpickle).dumps((work, jobs))
        with ProcessPoolExecutor(workers, get_context("spawn"), _start_worker, (threads, pickled)) as pool:
            try:
                with nullcontext() if needs_the_script else _script_hidden():
                    futures = [pool.submit(_run_job, number) for number in range(len(jobs))]
                for done, future in enumerate(as_completed(futures), 1):
                    future.result()
                    report(done, "")
            except BrokenProcessPool as error:
                raise CurvganError(
                    "A worker was killed, as when the memory runs out. Run fewer jobs at a time."
                ) from error
            except BaseException:
                for worker in set(active_children()) - others:
                    worker.kill()
                raise
    return [future.result() for future in futures]


@contextmanager
def _script_hidden() -> Iterator[None]:
    """Keep new workers from importing the script.

    One without a ``__main__`` guard would start its whole comparison again in every worker.
    """
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _run_job(number: int) -> Any:
    work, jobs = _received
    return work(jobs[number])


def _start_worker(threads: int, pickled: bytes) -> None:
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and then ends the workers.
    threading.Thread(target=_end_with, args=(parent_process(),), daemon=True).start()
    _received[:] = pickle.loads(pickled)  # This comes last, since it may take long.


def _end_with(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)
