"""The autograd engine: the backward pass that is running, and the nodes of its graph."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

_SPECTRA = {
    "LinalgSvdBackward0": "_saved_S",
    "LinalgEighBackward0": "_saved_eigenvalues",
    "LinalgEigBackward0": "_saved_eigenvalues",
}
# This gives the number that this thread's next autograd node will get.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")


class Need(Enum):
    NONE = auto()
    GRADIENT = auto()
    NAMED_LEAF = auto()  # The gradient is needed, and goes to a leaf that `autograd.grad` names.


def engine_need_of(node: Node | None) -> Need:
    """Tell if the running pass will use a gradient sent to this node. A named leaf takes a hundred times as long."""
    try:
        return Need.GRADIENT if node is not None and torch._C._will_engine_execute_node(node) else Need.NONE
    except RuntimeError as error:
        if "leaf node" not in str(error):
            raise
        return Need.NAMED_LEAF


def gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], seeds: Sequence[Tensor], *, retain_graph: bool, create_graph: bool
) -> tuple[Tensor | None, ...]:
    """Do what ``autograd.grad`` does with ``allow_unused``, for seeds that are known to fit their outputs.

    Its own check of each seed, in Python, takes a tenth of a small network's second backward pass.
    """
    if torch.overrides.has_torch_function((*outputs, *inputs)) or not isinstance(outputs[0], Tensor):
        return torch.autograd.grad(outputs, inputs, seeds, retain_graph, create_graph, allow_unused=True)
    run: Any = torch.autograd._engine_run_backward
    return run(tuple(outputs), tuple(seeds), retain_graph, create_graph, tuple(inputs), True, accumulate_grad=False)


def in_backward() -> bool:
    return backward_pass_number() != -1


def holds_a_spectrum(node_name: str) -> bool:
    return node_name in _SPECTRA


def saved_spectrum(node: Node) -> Tensor | None:
    """The singular values or eigenvalues that a decomposition's node holds."""
    name = _SPECTRA.get(node.name())
    return None if name is None else getattr(node, name).detach()


def keeps_graph() -> bool:
    """Whether the running backward pass has ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_pass_number() -> int:
    """Return a number that identifies the running backward pass."""
    return torch._C._current_graph_task_id()


def reaches_every_leaf() -> bool:
    """Whether the running backward pass is a plain ``backward()``, which names no inputs."""
    return torch.autograd._is_checkpoint_valid()


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def node_output_forms(node: Node) -> Sequence[Any]:
    """The ``shape``, ``dtype`` and ``device`` of each gradient that this node takes."""
    return node._input_metadata


def running_autograd_node() -> Node | None:
    return torch._C._current_autograd_node()


def set_node_number(node: Any, number: int) -> None:
    """Renumber a node. Of the nodes that are ready, the engine runs the one with the highest number first."""
    node._set_sequence_nr(number)


def saved_weight(node: Any) -> Tensor:
    """The weight that a stock convolution's node holds."""
    return node._saved_weight
