"""One phase as a function: by ``torch.compile``'s code generator, or else as the trace's own operators."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from curvgan._compiler.codegen.splitting import part
from curvgan._compiler.ir.graph import alike
from curvgan._kernels.cache_folder import inductor_in_a_safe_folder
from curvgan._torch.private.compilers import code_as_bytes, code_from_bytes, compile_graph
from curvgan._torch.private.operators import is_alias


class PhaseFunction:
    """One phase, compiled for the strides of the given inputs.

    Attributes:
        passed_through: The positions of the inputs that are returned as they are.
    """

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Tensor], *, generate: bool) -> None:
        arguments = module.graph.find_nodes(op="placeholder")
        returned = module.graph.output_node()
        computed = [node for node in returned.all_input_nodes if node.op != "placeholder"]
        places = {node: place for place, node in enumerate([*arguments, *computed])}
        self._order = [places[node] for node in returned.args[0]]  # type: ignore[union-attr]
        self.passed_through = {place for place in self._order if place < len(arguments)}
        self._used = [place for place, node in enumerate(arguments) if any(user is not returned for user in node.users)]
        own = part(module, [arguments[place] for place in self._used], computed)
        self._is_generated = generate and any(_does_work(node) for node in own.graph.nodes)
        self._function: Callable[..., Sequence[Tensor]]
        if self._is_generated:
            with inductor_in_a_safe_folder():
                self._function = compile_graph(own, _for_kernels([inputs[place].detach() for place in self._used]))
        else:
            self._function = _interpreted(own)

    def __getstate__(self) -> dict[str, object]:
        try:
            return vars(self) | {"_function": code_as_bytes(self._function)}
        except Exception as error:  # The function is interpreted and has no code to store, or PyTorch's caches are off.
            raise pickle.PicklingError from error

    def __setstate__(self, state: dict[str, Any]) -> None:
        with inductor_in_a_safe_folder():
            vars(self).update(state, _function=code_from_bytes(state["_function"]))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = [*inputs, *self._function(*_for_kernels([inputs[place] for place in self._used]))]
        return [values[place] for place in self._order]


def _does_work(node: fx.Node) -> bool:
    return node.op == "call_function" and not (hasattr(node.target, "tags") and is_alias(node.target))


def _interpreted(module: fx.GraphModule) -> Callable[..., Sequence[Tensor]]:
    """Return the trace as Python. Views become reshapes, since eager kernels may not give the traced strides."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
        node.target = torch.ops.aten.reshape.default
    module.recompile()
    return module.forward


def _for_kernels(tensors: list[Tensor]) -> list[Tensor]:
    """Prepare the inputs of generated code.

    It reads raw memory, which lacks the sign of a view like ``z.conj().imag``.
    """
    return [alike(tensor) if tensor.is_neg() or tensor.is_conj() else tensor for tensor in tensors]
