"""Counts what a graph launches on a GPU as a plan, and what its calls would launch by themselves."""

from collections.abc import Iterable

from curvgan._compiler.ir.graph import Graph, TensorForm
from curvgan._torch.copies import is_dense

# A backward pass copies its vectors in, replays a graph and copies its results out. It may have to make a vector
# contiguous first, and it joins and compares the weights to see that they are unchanged.
_PER_BACKWARD_PASS = 6
_FOR_DRAWS = 5  # Random numbers are made apart and then copied in, which takes at most this many launches.


def launches_saved(graph: Graph) -> int:
    """Estimate how many launches a plan saves. If it loses some in either direction, return that loss."""
    forms = graph.forms
    outputs = [forms[number] for number in graph.outputs]
    written = [forms[number] for number in graph.written]
    has_history = any(form.requires_grad for form in outputs)
    copies = _copies(graph.inputs.values()) + _copies(outputs) + _copies(written)
    drawing = _FOR_DRAWS if any(call.draws for call in graph.calls) else 0
    # One launch replays the graph, and for a backward pass one more joins the weights.
    forward = sum(call.launches.forward for call in graph.calls) - (copies + drawing + 1 + has_history)
    backward = sum(call.launches.backward for call in graph.calls) - _PER_BACKWARD_PASS if has_history else 0
    return forward + backward if min(forward, backward) >= 0 else min(forward, backward)


def _copies(forms: Iterable[TensorForm]) -> int:
    """One launch copies all dense tensors of a dtype, and each other tensor takes one of its own."""
    return len({form.dtype if _joins_a_batch(form) else place for place, form in enumerate(forms)})


def _joins_a_batch(form: TensorForm) -> bool:
    return form.device.type != "cpu" and is_dense(form.shape, form.strides)
