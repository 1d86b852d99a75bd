"""Runs many jobs, several at a time."""

import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import active_children, get_context, parent_process
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from curvgan._errors import CurvganError

Job = TypeVar("Job")
Result = TypeVar("Result")


def run_jobs(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int, *, threads: int = 1) -> list[Result]:
    """In order. Several workers are processes with so many threads each, which end with this one."""
    bar: Any = {"total": len(jobs), "description": "running", "console": Console(stderr=True), "refresh_per_second": 1}
    if workers == 1:
        return list(track(map(work, jobs), **bar))
    others = set(active_children())
    with ProcessPoolExecutor(workers, get_context("spawn"), _start_worker, (threads,)) as pool:
        try:
            futures = [pool.submit(work, job) for job in jobs]
            for future in track(as_completed(futures), **bar):
                future.result()
        except BrokenProcessPool as error:
            raise CurvganError("A worker was killed, as when the memory runs out. Run fewer jobs at a time.") from error
        except BaseException:
            for worker in set(active_children()) - others:
                worker.kill()
            raise
    return [future.result() for future in futures]


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too
    threading.Thread(target=_end_with, args=(parent_process(),), daemon=True).start()


def _end_with(parent: Any) -> None:
    parent.join()
    os._exit(1)
