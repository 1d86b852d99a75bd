"""What the passes take and give."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from curvgan._compiler.eager.contract import Contract
from curvgan._compiler.ir.graph import Graph, Request
from curvgan._compiler.ir.phases import Phase


class Example(NamedTuple):
    """A request with vectors for it, and what the user's own calls give for those."""

    request: Request
    vectors: Sequence[Tensor]
    answer: Sequence[object]


class Job(NamedTuple):
    """Everything that is to be compiled together.

    Attributes:
        is_cautious: Whether the cures take their slower branches, which are right for all values.
        product_dtype: The dtype of the convolutions and matrix products that depend on a vector, if not their own.
    """

    graph: Graph
    contract: Contract
    inputs: Mapping[int, Tensor]
    examples: Sequence[Example]
    is_cautious: bool
    product_dtype: torch.dtype | None


class Answer(NamedTuple):
    """Where a request's results are found.

    Attributes:
        vectors: How many vectors it takes. With none, it is part of the first phase.
        part: Its slice of its phase's results.
        form: All that it returns, with an ellipsis in the place of each tensor.
        after: The phases of the requests that it builds on.
    """

    phase: int
    vectors: int
    part: slice
    form: Sequence[object]
    after: frozenset[int] = frozenset()


class Signature(NamedTuple):
    """A trace takes the graph's inputs, and then each request's vectors.

    It returns the contract's results, whether its assumptions hold if it makes any, and each request's tensors.
    """

    inputs: int
    results: int
    assumes: bool
    answers: Mapping[Hashable, Answer]


class TracedGraph(NamedTuple):
    """The ATen operators of a graph's forward pass and of all its requests.

    Attributes:
        examples: A tensor for each of its inputs.
        strides: The strides that each of its results must have, or ``None`` if any will do.
        device: The device on which it runs.
        on_host: For each of its results, whether the user's own calls leave it on the host while that is a GPU.
        phases: Empty until the last pass.
    """

    module: fx.GraphModule
    examples: Sequence[Tensor]
    signature: Signature
    strides: Sequence[tuple[int, ...] | None]
    product_dtype: torch.dtype | None
    device: torch.device
    on_host: Sequence[bool]
    phases: Sequence[Phase] = ()

    def __str__(self) -> str:
        if not self.phases:
            return self.module.code.strip()
        return "\n".join(f"phase {n}: {list(p.inputs)} -> {list(p.results)}" for n, p in enumerate(self.phases))
