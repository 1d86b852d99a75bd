"""CUDA graphs and a GPU's generator on a CPU, in the place of ``torch.cuda``, with the faults that the real ones have.

A capture notes each operator with its very tensors, and a replay runs those and no Python of the caller's. Machine code
goes past that, so it is for plans that are not generated.
"""

import gc
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from unittest import mock

import torch

from curvgan import _copies
from curvgan._compiler import cuda_graphs
from curvgan._compiler.capture import draws
from curvgan._torch_internals.trees import tensors_in
from tests.stand_ins import Hardware

aten = torch.ops.aten
_ALLOCATING = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FREE = {aten._unsafe_view, aten.lift_fresh, aten.set_, aten.is_same_size, aten._local_scalar_dense}


class Philox:
    """A seed and a count. Both lie in the seed of the host's generator, so that saving its state saves them."""

    get_state, set_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)
    manual_seed = staticmethod(torch.default_generator.manual_seed)

    def initial_seed(self):
        return torch.initial_seed() % 2**32

    def get_offset(self):
        return torch.initial_seed() >> 32

    def set_offset(self, offset):
        self.manual_seed(self.initial_seed() + (offset << 32))

    def draw(self, op, args, kwargs):
        seed, offset = self.initial_seed(), self.get_offset()
        self.manual_seed(hash((seed, offset)) % 2**32)
        result = op(*args, **kwargs)
        self.manual_seed(seed)
        self.set_offset(offset + 4 + tensors_in(result)[0].numel() // 16 * 4)
        return result


class Graph:
    """As ``torch.cuda.CUDAGraph``."""

    def __init__(self, gpu):
        self.gpu, self.calls, self.made, self.workspace, self.is_void = gpu, [], [], None, False

    def capture_begin(self, pool, capture_error_mode):
        gpu, self.pool, self.number = self.gpu, pool, len(self.gpu.graphs)
        assert capture_error_mode == "thread_local"
        assert not gc.isenabled()
        assert gpu.capturing is None
        gpu.capturing, gpu.is_generator_capturing = self, True
        gpu.open_pools.add(pool)
        gpu.graphs.append(weakref.ref(self))

    def capture_end(self):
        gpu, self.gpu.capturing = self.gpu, None
        if self.is_void:
            raise RuntimeError("operation failed due to a previous error during capture")
        gpu.is_generator_capturing = False  # pytorch#171263
        gpu.open_pools.remove(self.pool)
        gpu.captures += len(self.made) > 1  # but for the trivial ones
        self.scramble()

    def note(self, op, args, kwargs, result):
        self.calls.append((op, args, kwargs, result))
        if is_new(op):
            self.made += tensors_in(result)
        if op.overloadpacket in (aten.mm, aten.addmm):
            self.workspace = self.gpu.workspace = self.gpu.workspace or {"pool": self.pool}

    def scramble(self):
        with self.gpu.unseen():
            for tensor in self.made:
                tensor.untyped_storage().fill_(0xFF)

    def replay(self):
        self.gpu.launches["replay"] += 1
        assert self.workspace is None or self.workspace["pool"] == self.pool, "a workspace in another graph's pool"
        for other in self.gpu.living()[::-1]:
            if other.pool == self.pool and other.number > self.number:
                other.scramble()
        with self.gpu.unseen(), torch.no_grad():
            for op, args, kwargs, result in self.calls:
                if is_new(op) or op._schema.is_mutable:
                    found = op(*args, **kwargs)
                    for old, new in zip(tensors_in(result), tensors_in(found), strict=True) if is_new(op) else ():
                        old.untyped_storage().copy_(new.untyped_storage())
            self.gpu.after_replay(self)

    def reset(self):
        self.gpu.workspace = None  # pytorch#193402


def is_new(op):
    return not (op.is_view or op._schema.is_mutable or op.overloadpacket in _FREE)


def takes_the_fast_path(targets, sources):
    """Of ``_foreach_copy_``, by the rule in PyTorch's ForeachUtils.h."""
    return len({tensor.dtype for tensor in (*targets, *sources)}) == 1 and all(
        (target.shape, target.stride()) == (source.shape, source.stride())
        and torch._prims_common.is_non_overlapping_and_dense_or_false(target)
        for target, source in zip(targets, sources, strict=True)
    )


class Gpu(Hardware):
    """
    Attributes:
        launches: By name, the kernels and replays that the host has started.
        after_replay: A place to break replays on purpose.
    """

    def __init__(self):
        super().__init__()
        self.launches, self.graphs, self.streams, self.open_pools = Counter(), [], [], set()
        self.captures = self.emptyings = self._unseen = 0
        self.capturing = self.workspace = None
        self.is_generator_capturing, self.generator = False, Philox()
        self.after_replay = lambda graph: None

    def living(self):
        return [graph for ref in self.graphs if (graph := ref()) is not None]

    @contextmanager
    def unseen(self):
        self._unseen += 1
        try:
            yield
        finally:
            self._unseen -= 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, graph = kwargs or {}, None if self._unseen else self.capturing
        if graph is not None and torch.Tag.data_dependent_output in op.tags:
            graph.is_void = True
            raise RuntimeError("operation not permitted when stream is capturing")
        if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
            if self.is_generator_capturing and graph is None:
                raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
            result = self.generator.draw(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        if graph is not None:
            graph.note(op, args, kwargs, result)
        elif (
            not self._unseen
            and op.namespace != "profiler"
            and not (op.is_view or op.overloadpacket in _ALLOCATING | _FREE)
        ):
            is_slow = op.overloadpacket is aten._foreach_copy_ and not takes_the_fast_path(*args[:2])
            self.launches[op.overloadpacket.__name__] += len(args[0]) if is_slow else 1
        return result


@contextmanager
def simulated_gpu():
    gpu, pools = Gpu(), count()

    def empty_cache():
        gpu.emptyings += 1

    stand_ins = {
        "CUDAGraph": lambda: Graph(gpu),
        "Stream": lambda _: gpu.streams.append(None),
        "graph_pool_handle": lambda: (0, next(pools)),
        "is_current_stream_capturing": lambda: gpu.capturing is not None,
        "device": lambda _: nullcontext(),
        "stream": lambda _: nullcontext(),
        "synchronize": lambda: None,
        "empty_cache": empty_cache,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
        stack.enter_context(mock.patch.object(cuda_graphs, "has_graphs", return_value=True))
        stack.enter_context(
            mock.patch.object(cuda_graphs, "stop_allocating_to_pool", lambda _, pool: gpu.open_pools.remove(pool))
        )
        stack.enter_context(mock.patch.object(_copies, "takes_launches", return_value=True))
        stack.enter_context(mock.patch.object(draws, "global_generator", return_value=gpu.generator))
        stack.callback(cuda_graphs._stream_of.cache_clear)
        stack.enter_context(gpu)
        yield gpu
