"""The fast backend's passes, traced once for each signature and then replayed as compiled code.

The loss itself runs eagerly at every point. So randomness, buffers and Python's control flow are the user's own,
and a change in any of them shows in the signature or in the saved tensors.
"""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from curvgan._backends.compiled import numbers, recording, tracing
from curvgan._backends.compiled.cuda_graph import Replayed
from curvgan._backends.compiled.plans import COMPILER
from curvgan._backends.compiled.stages import Fused, on_one_device, rewritten
from curvgan._backends.eager import Eager
from curvgan._errors import CurvganError, UnsupportedError, warn
from curvgan._evaluation.closure import Evaluation
from curvgan._kernels.native import workspace
from curvgan._layout import Pieces
from curvgan._rules.routing import Rules
from curvgan._settings import kernel_choices

MAX_STRUCTURES = 32
MAX_NUMBER_VARIANTS = 4
MAX_SHAPE_VARIANTS = 16

_log = logging.getLogger("curvgan")
# By structure, least recently used first; then by numbers; then by request.
_code: OrderedDict[tuple[Hashable, Hashable], dict[Hashable, dict[Hashable, Any]]] = OrderedDict()


class _GradientCode(NamedTuple):
    reads: list[int]
    indices: list[int]
    run: Fused  # gives the gradient's pieces, and then what its graph would have saved


class _ProductCode(NamedTuple):
    reads: list[int]
    indices: list[int]
    once: Fused
    each: Fused


class _Gradient(NamedTuple):
    covered: tuple[int, ...]
    pieces: Pieces
    saved: list[Tensor]


class CompiledDerivatives:
    def __init__(self, evaluation: Evaluation, rules: Rules, dtype: torch.dtype | None) -> None:
        self._evaluation, self._dtype, self._saved, log = evaluation, dtype, recording.Saved(), list[Any]()
        evaluation.keep = self._saved.hooks
        eager = self._eager = Eager(evaluation, {**rules, **numbers.RULES}, recording.recording(self._saved, log))
        self._workspace = workspace()
        self._gradients: dict[int, _Gradient] = {}
        self._prepared: dict[Hashable, Replayed] = {}
        ours = [node for node in set(eager.nodes).difference(eager.custom) if isinstance(node, BackwardCFunction)]
        self._attached = recording.attached_tensors(eager.custom)
        with evaluation.differentiating():
            self._saved.make_channels_last(ours, evaluation.parameters)
            signature = recording.signature(
                log, evaluation.losses, eager.nodes, evaluation.parameters, self._from_forward()
            )
        self._code = _code_for(signature)

    def gradient(self, loss: int, wrt: Sequence[int]) -> Pieces:
        if self._code is None:
            return self._eager.gradient(loss, wrt)
        pieces = self._gradient(loss, wrt).pieces
        return {index: pieces[index] for index in wrt if index in pieces}

    def prepare(self, loss: int, rows: Sequence[int], columns: Sequence[int]) -> None:
        self.gradient(loss, columns)

    def hessian_product(self, vectors: Mapping[int, Pieces], wrt: Sequence[int]) -> Pieces:
        if self._code is None:
            return self._eager.hessian_product(vectors, wrt)
        gradients = {loss: self._gradient(loss, vector) for loss, vector in vectors.items()}
        self._evaluation.require_twice_differentiable(by_formulas=True)
        pieces = [piece for vector in vectors.values() for piece in vector.values()]
        key = (
            kernel_choices(),
            self._dtype,
            tuple(wrt),
            *((loss, gradients[loss].covered, *vectors[loss]) for loss in vectors),
        )
        with self._evaluation.differentiating(), torch.no_grad():
            known = [*self._from_forward(), *(tensor for gradient in gradients.values() for tensor in gradient.saved)]
            if key not in self._code:
                with self._compiling("a product"):
                    self._code[key] = self._compile_product(vectors, wrt, known, pieces)
            code: _ProductCode = self._code[key]
            if key not in self._prepared:
                fixed = on_one_device(code.once(*(known[position] for position in code.reads)))
                self._prepared[key] = Replayed(code.each, fixed, code.each.capturing)
            return dict(zip(code.indices, self._prepared[key](*pieces), strict=True))

    def _from_forward(self) -> list[Tensor]:
        return [*self._saved.tensors(), *self._attached]

    def _gradient(self, loss: int, wrt: Iterable[int]) -> _Gradient:
        assert self._code is not None
        kept = self._gradients.get(loss, _Gradient((), {}, []))
        covered = tuple(sorted(self._evaluation.reach[loss].intersection(wrt).union(kept.covered)))
        if covered != kept.covered:
            self._prepared.clear()
            with self._evaluation.differentiating(), torch.no_grad():
                known = self._from_forward()
                if (key := (kernel_choices(), loss, covered)) not in self._code:
                    with self._compiling("a gradient"):
                        self._code[key] = self._compile_gradient(loss, covered, known)
                code: _GradientCode = self._code[key]
                results = code.run(*(known[position] for position in code.reads))
            count = len(code.indices)
            kept = _Gradient(covered, dict(zip(code.indices, results[:count], strict=True)), results[count:])
            self._gradients[loss] = kept
        return kept

    def _trace_gradient(self, loss: int, covered: Sequence[int]) -> tuple[torch.fx.GraphModule, list[Tensor]]:
        """Leaves the eager gradient's graph in place, and returns the tensors that this graph saved."""
        saved, forward = recording.Saved(), set(map(recording.window, self._from_forward()))
        fresh: list[Tensor] = []

        def work() -> list[Tensor]:
            self._eager.kept.pop(loss, None)
            with saved.recording():
                gradient = self._eager.kept_gradient(loss, covered)
            distinct = {recording.window(tensor): tensor for tensor in saved.tensors()}
            fresh.extend(tensor for window, tensor in distinct.items() if window not in forward)
            return [*gradient.values(), *fresh]

        return tracing.trace(work, ()), fresh

    def _compile_gradient(self, loss: int, covered: Sequence[int], known: list[Tensor]) -> _GradientCode:
        traced = self._trace_gradient(loss, covered)[0]
        indices = list(self._eager.kept.pop(loss)[1])
        function, reads = tracing.as_function(traced, known, (), allow_constants=not self._eager.custom)
        inputs = [known[position] for position in reads]
        return _GradientCode(reads, indices, Fused(rewritten(function, inputs, None, len(indices)), inputs))

    def _compile_product(
        self, vectors: Mapping[int, Pieces], wrt: Sequence[int], known: list[Tensor], pieces: list[Tensor]
    ) -> _ProductCode:
        eager, indices = self._from_forward(), list[int]()
        for loss in vectors:
            eager += self._trace_gradient(loss, self._gradients[loss].covered)[1] if loss in self._gradients else []

        def work(*given: Tensor) -> list[Tensor]:
            remaining = iter(given)
            traced_vectors = {loss: {index: next(remaining) for index in vector} for loss, vector in vectors.items()}
            product = self._eager.hessian_product(traced_vectors, wrt)
            indices.extend(product)
            return list(product.values())

        function, reads = tracing.as_function(
            tracing.trace(work, pieces), eager, pieces, allow_constants=not self._eager.custom
        )
        self._eager.kept.clear()
        eager.clear()
        fixed = [known[position] for position in reads]
        first, second = tracing.split(rewritten(function, [*fixed, *pieces], self._dtype, len(indices)), len(fixed))
        once = Fused(first, fixed)
        prepared = once(*fixed)
        return _ProductCode(reads, indices, once, Fused(second, [*prepared, *pieces]))

    @contextmanager
    def _compiling(self, what: str) -> Iterator[None]:
        _log.warning("curvgan: compiling %s for this loss and these shapes; later steps reuse it.", what)
        try:
            with COMPILER:
                yield
        except (CurvganError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UnsupportedError(
                f"Compiling {what} failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}\n"
                "The compiled backend needs derivative formulas whose branches do not depend on values. Use "
                "backend='fast'."
            ) from error
        finally:
            self._eager.kept.clear()


def _code_for(signature: recording.Signature) -> dict[Hashable, Any] | None:
    kin = sum(structure[0] == signature.structure[0] for structure in list(_code))
    if signature.structure not in _code and kin >= MAX_SHAPE_VARIANTS:
        warn(
            "The shapes in the loss keep changing, and each would be compiled anew. These points run at the speed of "
            "backend='fast'. Pad to a few fixed shapes."
        )
        return None
    variants = _code[signature.structure] = _code.pop(signature.structure, {})
    if len(_code) > MAX_STRUCTURES:
        _code.popitem(last=False)
    if signature.numbers not in variants and len(variants) == MAX_NUMBER_VARIANTS:
        warn(
            "A Python number in the loss, such as an exponent, a limit or a shift, keeps changing, and each value "
            "would be compiled anew. These points run at the speed of backend='fast'. Pass it as a tensor."
        )
        return None
    return variants.setdefault(signature.numbers, {})
