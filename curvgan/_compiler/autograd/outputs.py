"""Keeps a graph's contract: makes its writes, and gives each output its memory, its aliases and its history."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from curvgan._compiler.autograd.backward import Backward
from curvgan._compiler.autograd.nodes import Ports, edge_to
from curvgan._compiler.capture.placeholders import become
from curvgan._compiler.ir.graph import Call, Ref
from curvgan._compiler.runtime.execution import Execution
from curvgan._torch.copies import copy_all
from curvgan._torch.private.trees import tree_map_only


def deliver(
    execution: Execution, inputs: Mapping[int, Tensor], blanks: Mapping[int, Tensor], backward: Backward | None
) -> dict[int, Tensor]:
    """Return the outputs by number, and turn each of the ``blanks`` into its own.

    Without ``backward``, none has a history.
    """
    contract = execution.compiled.contract
    outputs = _Outputs(execution, inputs, blanks, backward)
    with torch.set_grad_enabled(True):
        targets = []
        values = []
        for number, is_counted in contract.writes:
            if backward is not None and number in contract.histories:
                outputs.tracked(number)
            else:
                targets.append(inputs[number].detach() if is_counted else inputs[number].data)
                values.append(execution.results[number])
        copy_all(targets, values)
        delivered = {number: outputs.tracked(number) for number in contract.outputs}
    execution.seal(outputs.saved_memory())
    return delivered


class _Outputs:
    """Builds the outputs.

    A view is made again by the user's own call, so it shares memory and history as in a plain run.
    """

    def __init__(
        self,
        execution: Execution,
        inputs: Mapping[int, Tensor],
        blanks: Mapping[int, Tensor],
        backward: Backward | None,
    ) -> None:
        self._execution = execution
        self._inputs = inputs
        self._blanks = blanks
        contract = execution.compiled.contract
        self._contract = contract
        self._histories = {} if backward is None else contract.histories
        self._backward = backward
        self._ports = None if backward is None else Ports(backward, backward.base, contract.groups)
        self._plain: dict[int, Tensor] = {}
        self._tracked: dict[int, Tensor] = {}
        self._views: dict[tuple[Call, bool], dict[int | None, Tensor]] = {}

    def saved_memory(self) -> dict[int, Tensor]:
        """Return the memory of those results that a plain backward pass would read."""
        return {number: tensor.detach() for number, tensor in self._plain.items() if number in self._contract.saved}

    def plain(self, number: int) -> Tensor:
        """Return the value's memory, with no history."""
        contract = self._contract
        if number in contract.inputs:
            return self._inputs[number].detach() if self._inputs[number].requires_grad else self._inputs[number]
        if number not in self._plain:
            if number in contract.views:
                tensor = self._view(number, self.plain, is_tracked=False)
            else:
                tensor = self._execution.output(number)
            is_final = number not in self._histories
            self._plain[number] = self._handed_out(number, tensor) if is_final else tensor
            if number in contract.leaves:
                self._plain[number].requires_grad_()
        return self._plain[number].detach() if number in contract.leaves else self._plain[number]

    def tracked(self, number: int) -> Tensor:
        """Return the value as the user's code is to have it, with its history."""
        if number in self._tracked:
            return self._tracked[number]
        if number not in self._histories:
            if number in self._contract.inputs:
                return self._inputs[number] if self._contract.inputs[number].requires_grad else self.plain(number)
            self.plain(number)
            return self._plain[number]
        assert self._backward is not None
        if number in self._contract.views:
            tensor = self._handed_out(number, self._view(number, self.tracked, is_tracked=True))
        elif number in self._contract.inputs:
            tensor = self._inputs[number].copy_(self._port(number, self._execution.results[number]))
        else:
            tensor = self._handed_out(number, self._port(number, self.plain(number)))
        self._backward.watch(number, tensor)
        self._tracked[number] = tensor
        return tensor

    def _port(self, number: int, memory: Tensor) -> Tensor:
        assert self._backward is not None
        assert self._ports is not None
        history = self._histories[number]
        sources = self._backward.base.sources
        for leaf in history.sources if self._contract.leaves else ():
            if leaf not in sources:
                sources[leaf] = edge_to(self.tracked(leaf), is_named=True)
        return self._ports.port(number, memory, [self.tracked(feeder) for feeder in history.feeders])

    def _view(self, number: int, operand: Callable[[int], Tensor], *, is_tracked: bool) -> Tensor:
        call = self._contract.views[number]
        if (call, is_tracked) not in self._views:
            args, kwargs = tree_map_only(Ref, lambda ref: operand(ref.number), (call.args, call.kwargs))
            found = call.function(*args, **kwargs)
            results = [found] if call.container is None else found
            self._views[call, is_tracked] = dict(zip(call.results, results, strict=True))
        return self._views[call, is_tracked][number]

    def _handed_out(self, number: int, tensor: Tensor) -> Tensor:
        return become(self._blanks[number], tensor) if number in self._blanks else tensor
