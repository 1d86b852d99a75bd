"""Tries a plan against the user's own calls, run eagerly on the same inputs and on random vectors.

The noise of rounding is measured by eager runs on inputs that differ in their last digits.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curvgan import _rules
from curvgan._compiler.eager.contract import Contract
from curvgan._compiler.eager.rehearsal import Rehearsal
from curvgan._compiler.ir.graph import Graph, Request, TensorForm
from curvgan._compiler.passes.trace import Example
from curvgan._compiler.runtime.plan import PlanCall
from curvgan._core.agreement import agree, relative_distance
from curvgan._rules.routing import Rules
from curvgan._torch.private.compilers import kernel_choices
from curvgan._torch.private.trees import tensors_in

_TF32_EPS = 2.0**-10
# Inputs are moved by this many units of rounding. In float32 that is about the error of Winograd's kernel.
_NUDGE = 256
_LEAST_DIFFERENCE = 1e-6


class VectorKind(NamedTuple):
    """Enough of a request's vector to make up another. The sign is kept, since its work may take a square root."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    is_signed: bool

    @classmethod
    def of(cls, vector: Tensor) -> "VectorKind":
        return cls(vector.shape, vector.dtype, vector.device, vector.is_complex() or bool((vector < 0).any()))

    def random(self, generator: torch.Generator) -> Tensor:
        dtype = torch.promote_types(self.dtype, torch.float32)
        if self.is_signed:
            return torch.randn(self.shape, generator=generator, dtype=dtype, device="cpu").to(self.device, self.dtype)
        return (
            torch.rand(self.shape, generator=generator, dtype=dtype, device="cpu").add(0.5).to(self.device, self.dtype)
        )


class NotedRequest(NamedTuple):
    request: Request
    vectors: Sequence[VectorKind]


class EagerReference:
    """Eager reference results for a graph, against which plans are verified.

    Attributes:
        examples: Each request with its random vectors and the eager answer.
        is_telling: False where the forward pass gives NaN, with which any plan would agree.
    """

    def __init__(
        self, graph: Graph, contract: Contract, inputs: Mapping[int, Tensor], requests: Sequence[NotedRequest]
    ) -> None:
        self._graph = graph
        self._contract = contract
        self._inputs = inputs
        self._generator = torch.Generator().manual_seed(0)
        self.examples = [
            Example(request, [kind.random(self._generator) for kind in kinds], ()) for request, kinds in requests
        ]
        self._results, answers = self._eager_run(inputs)
        self.examples = [own._replace(answer=answer) for own, answer in zip(self.examples, answers, strict=True)]
        self.is_telling = not any(result.isnan().any() for result in self._results)

    def agrees_with(self, call: PlanCall, product_dtype: torch.dtype | None) -> bool | None:
        """Return ``None`` if an answer rests on a condition that does not hold here, so that nothing can be said."""
        answers = {example.request.key: example for example in self.examples}
        keys = list(call.plan.signature.answers)  # These are in the order of the phases.
        given = {key: call.answer(key, answers[key].vectors) for key in keys}
        if not all(tensors_in(given[key])[-1] for key in keys if answers[key].request.reruns):
            return None
        found = tensors_in([call.results, list(given.values())])
        expected = tensors_in([self._results, [answers[key].answer for key in keys]])
        if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
            return False
        eps = self._eps(product_dtype)
        reruns = self._nudged_runs(eps, keys)
        return agree(found, expected, share=eps**0.6, floor=lambda sizes: 10 * eps * sizes.max(), reruns=reruns)

    def _nudged_runs(self, eps: float, keys: Sequence[Hashable]) -> Iterator[list[Tensor]]:
        for nudged in self._nudged_inputs(eps):
            try:
                results, answers = self._eager_run(nudged)
            except (RuntimeError, ValueError):  # The nudge may have moved an input out of a function's domain.
                continue
            by_key = {example.request.key: answer for example, answer in zip(self.examples, answers, strict=True)}
            yield tensors_in([results, [by_key[key] for key in keys]])

    def difference_under(self, rules: Rules) -> float | None:
        """Return the largest relative change in an answer under other rules, or zero if rounding explains it.

        Return ``None`` if those rules give NaN or an error.
        """
        try:
            results, answers = self._eager_run(self._inputs, rules)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None
        expected = [self._results, *(example.answer for example in self.examples)]
        largest = max(map(relative_distance, [results, *answers], expected))
        if largest == math.inf:
            return None
        return largest if largest > max(self._eps(None) ** 0.5, _LEAST_DIFFERENCE) else 0.0

    def _eager_run(
        self, inputs: Mapping[int, Tensor], rules: Rules = _rules.REHEARSED
    ) -> tuple[list[Tensor], list[Sequence[object]]]:
        rehearsal = Rehearsal.of(self._graph, inputs, [example.request for example in self.examples], rules)
        results = [rehearsal.values[number].detach() for number in self._contract.results]
        return results, [example.request.work(rehearsal, example.vectors) for example in self.examples]

    def _eps(self, product_dtype: torch.dtype | None) -> float:
        """Return the machine epsilon of the coarsest arithmetic that either side may use."""
        dtypes = {
            form.dtype for form in self._graph.forms.values() if form.dtype.is_floating_point or form.dtype.is_complex
        }
        if product_dtype is not None:
            dtypes.add(product_dtype)
        if torch.float32 in dtypes and "bf16" in kernel_choices():
            dtypes.add(torch.bfloat16)
        eps = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
        uses_tf32 = torch.float32 in dtypes and self._graph.device.type == "cuda" and "tf32" in kernel_choices()
        return max(eps, _TF32_EPS) if uses_tf32 else eps

    def _nudged_inputs(self, eps: float) -> list[dict[int, Tensor]]:
        """Nudge the inputs in opposite directions, so that a ReLU within rounding of its kink flips in one of them."""
        size = eps * (_NUDGE if eps < _TF32_EPS else 2)
        sides: list[dict[int, Tensor]] = [dict(self._inputs), dict(self._inputs)]
        for number, tensor in self._inputs.items():
            if tensor.is_floating_point() and tensor.numel():
                tensor = tensor.detach()
                signs = torch.randint(2, tensor.shape, generator=self._generator, device="cpu").to(tensor) * 2 - 1
                move = size * signs * tensor.abs().nan_to_num(posinf=0.0).mean()
                for side, moved in zip(sides, (tensor + move, tensor - move), strict=True):
                    # Each tensor stays within its own range, so that a probability or a variance stays valid.
                    inside = moved.clamp(tensor.min(), tensor.max()) if tensor.numel() > 1 else moved
                    side[number] = TensorForm.of(tensor).filled(inside)
        return sides
