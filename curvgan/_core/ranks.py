"""Averages over the ranks of ``torch.distributed``, such that a failure on one rank is raised on all."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from curvgan._core.errors import CurvganError, NotFiniteError

Item = TypeVar("Item")
_CAN_DISTRIBUTE = dist.is_available()


def has_process_group() -> bool:
    return _CAN_DISTRIBUTE and dist.is_initialized()


class Ranks:
    """The default process group, or this process alone. Every rank must make the same calls in the same order."""

    def __init__(self, device: torch.device, *, enabled: bool = True) -> None:
        joined = enabled and has_process_group()
        self.size, self.rank = (dist.get_world_size(), dist.get_rank()) if joined else (1, 0)
        self._device = device
        self._weight = 1.0  # This is relative to the mean weight of a rank.

    def together(self) -> AbstractContextManager[None]:
        """A block without collectives. If it raises on any rank, it raises on every rank."""
        return nullcontext() if self.size == 1 else self._sharing_failures()

    @contextmanager
    def _sharing_failures(self) -> Iterator[None]:
        failures = torch.zeros(2, self.size, device=self._device)
        try:
            yield
        except Exception as error:
            failures[int(isinstance(error, NotFiniteError)), self.rank] = 1
            dist.all_reduce(failures)
            # Otherwise this rank alone would skip the step and carry on.
            if failures[0].any() and isinstance(error, NotFiniteError):
                raise _failed(failures[0]) from error
            raise
        dist.all_reduce(failures)
        if failures[0].any():
            raise _failed(failures[0])
        if failures[1].any():
            raise NotFiniteError(f"A value is not finite on rank {int(failures[1].argmax())}. Look at its batch.")

    def weigh(self, own: Item, weights_of: Callable[[Sequence[Item]], Sequence[float]]) -> None:
        """Weigh the ranks in later averages by ``weights_of`` what they pass here. Usually all pass the same."""
        if not self.agree(torch.tensor([zlib.crc32(repr(own).encode())], device=self._device)):
            gathered = [own] * self.size
            dist.all_gather_object(gathered, own)
            weights = weights_of(gathered)
            self._weight = weights[self.rank] * self.size / sum(weights)

    def average(self, compute: Callable[[], Tensor]) -> Tensor:
        """The weighted mean of a new tensor that each rank computes."""
        if self.size == 1:
            return compute()
        with self.together():
            result = compute()
        dist.all_reduce(result if self._weight == 1 else result.mul_(self._weight))
        return result.div_(self.size)

    def share(self, count: int) -> slice:
        """This rank's rows of a batch. Shares are equal, so that their mean is the batch's; a remainder is dropped."""
        return slice(self.rank * (count // self.size), (self.rank + 1) * (count // self.size))

    def any(self, flag: bool) -> bool:
        return bool(self.average(lambda: torch.tensor(float(flag), device=self._device))) if self.size > 1 else flag

    def agree(self, values: Tensor) -> bool:
        """Whether every rank holds these same integers."""
        if self.size == 1:
            return True
        bounds = torch.stack([values, ~values]).long()
        dist.all_reduce(bounds, dist.ReduceOp.MAX)
        return torch.equal(bounds[0], ~bounds[1])

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the first rank's values."""
        for tensor in tensors if self.size > 1 else ():
            values = tensor.detach().contiguous()
            dist.broadcast(values, 0)
            tensor.detach().copy_(values)


def _failed(flags: Tensor) -> CurvganError:
    return CurvganError(f"Rank {int(flags.argmax())} failed, so this rank stops too. Its own message has the cause.")
