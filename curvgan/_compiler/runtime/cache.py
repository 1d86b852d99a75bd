"""Keeps generated plans for later processes, which then neither trace nor compile them. They still verify them."""

import io
import math
import pickle
import time
from contextlib import suppress
from typing import Any

import torch

from curvgan._compiler.passes.trace import Job
from curvgan._compiler.runtime.plan import COMPILING, Plan, Target, build_plan, shows_stages
from curvgan._core.types import TorchFunction
from curvgan._kernels import disk_cache
from curvgan._kernels.native import shortcomings
from curvgan._kernels.races import noting_expiries
from curvgan._torch.private.compilers import kernel_choices
from curvgan._torch.private.operators import AtenOperator


def plan_for(job: Job, target: Target) -> Plan:
    if not target.generate or shows_stages():
        return build_plan(job, target)
    if stored := disk_cache.read("plan", _key(job, target)):
        # Unpickling is safe, since only this user can write to the cache. It fails if PyTorch has dropped a part from
        # its own cache, and the plan is then built again.
        with COMPILING, suppress(Exception):
            expires, plan = pickle.loads(stored)
            if time.time() < expires:
                return plan
    # A plan has its choices of kernel built in, so it expires when the first of them does.
    with noting_expiries() as expiries:
        plan = build_plan(job, target)
    with COMPILING, suppress(pickle.PicklingError):
        _Pickler(file := io.BytesIO()).dump((min(expiries, default=math.inf), plan))
        disk_cache.write("plan", _key(job, target), file.getvalue())
    return plan


def _key(job: Job, target: Target) -> object:
    """Return everything that a plan depends on.

    A graph holds only PyTorch's functions, so their names identify them.
    """
    graph = job.graph
    device = job.graph.device
    return (
        [(getattr(call.function, "__module__", ""), _full_name(call.function), call.modes) for call in graph.calls],
        (str(graph), graph.forms),
        [(own.request.key, own.request.after, [(v.shape, v.dtype) for v in own.vectors]) for own in job.examples],
        (job.is_cautious, job.product_dtype, target, kernel_choices()),
        (torch.get_default_dtype(), torch.get_num_threads()),
        torch.cuda.get_device_name(device) if device.type == "cuda" else shortcomings(),
    )


def _full_name(function: TorchFunction) -> tuple[str, ...]:
    """An operator's overload is in its ``__name__``, and a custom Function's digest in its ``__qualname__``."""
    return tuple(getattr(function, name, "") for name in ("__qualname__", "__name__"))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        is_operator = hasattr(value, "overloadpacket") and not isinstance(value, type)
        return (_operator, tuple(str(value).split("."))) if is_operator else NotImplemented


def _operator(space: str, name: str, overload: str) -> AtenOperator:
    return getattr(getattr(getattr(torch.ops, space), name), overload)
