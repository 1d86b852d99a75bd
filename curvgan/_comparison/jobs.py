"""Runs many jobs, several at a time."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from multiprocessing import active_children, get_context, parent_process
from types import ModuleType
from typing import Any, TypeVar

import torch

from curvgan._errors import CurvganError
from curvgan._training.progress import counting

Job = TypeVar("Job")
Result = TypeVar("Result")


def run_jobs(
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    workers: int,
    *,
    threads: int = 1,
    quiet: bool = False,
    needs_the_script: bool = True,
) -> list[Result]:
    """Return ``work(job)`` for each job, in order.

    With several ``workers``, each is a process with that many ``threads``, and ends when this process does. A worker
    first runs the calling script as a module, unless ``needs_the_script`` is false.
    """
    results: list[Result] = []
    with counting(len(jobs), shown=not quiet) as report:
        if workers == 1:
            for job in jobs:
                results.append(work(job))
                report(len(results), "")
            return results
        others = set(active_children())
        with ProcessPoolExecutor(workers, get_context("spawn"), _start_worker, (threads,)) as pool:
            try:
                with nullcontext() if needs_the_script else _script_hidden():
                    futures = [pool.submit(work, job) for job in jobs]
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


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and then ends the workers.
    threading.Thread(target=_end_with, args=(parent_process(),), daemon=True).start()


def _end_with(parent: Any) -> None:
    parent.join()
    os._exit(1)
