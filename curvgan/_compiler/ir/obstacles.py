"""Why something ran eagerly, and where in the user's code."""

from pathlib import Path
from typing import NamedTuple

import torch

from curvgan._core.origins import files_up_to_the_users, is_plumbing

_OPTIMIZERS = str(Path(torch.optim.__file__).parent)


class Reason(NamedTuple):
    cause: str
    advice: str

    def about(self, name: str, **others: str) -> "Reason":
        """Return this reason with a function's name filled in."""
        name = name.strip("_") if name.startswith("_") else name
        return self._replace(cause=self.cause.format(name=name, **others))


class Place(NamedTuple):
    file: str
    line: int


class Obstacle(NamedTuple):
    """Something in your code that had to run eagerly, or that divided the compiled code in two.

    Attributes:
        file: The file of your own code that led to it.
        line: The line in that file.
        cause: What happened there.
        advice: What to change.

    Examples:
        >>> logged = curvgan.compile(lambda x: D(x).mean().item(), generate=False)
        >>> value = logged(real)
        >>> curvgan.explain(logged).obstacles[0].advice
        'Return the tensor and read it after the call. For a branch, use torch.where.'
    """

    file: str
    line: int
    cause: str
    advice: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.cause} {self.advice}"


class NotDeferrableError(Exception):
    """A call has to run eagerly."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.cause)
        self.reason = reason


def users_place() -> Place:
    """Return the innermost running line of the user's."""
    place = Place(*files_up_to_the_users()[-1])
    return Place("<unknown>", 0) if is_plumbing(place.file) else place


def is_in_an_optimizer() -> bool:
    """Whether the running line of the user's has called one of PyTorch's optimizers."""
    return any(file.startswith(_OPTIMIZERS) for file, _ in files_up_to_the_users())


_ELSEWHERE = "Move it before or after the compiled function if you can."
READS_VALUES = Reason(
    "Python needs a tensor's values here ({name}), which ends a graph.",
    "Return the tensor and read it after the call. For a branch, use torch.where.",
)
VALIDATES = Reason(
    "A distribution checks the values of its arguments here, which ends a graph.",
    "Pass validate_args=False to it.",
)
CHANGED_UNSEEN = Reason(
    "{name} uses a tensor that is changed through .data. A plain backward pass reads its new value, and compiled "
    "code would read the old one.",
    "Update the tensor under torch.no_grad(), and use a clone() of it, as PyTorch's own spectral_norm does.",
)
SHAPED_BY_VALUES = Reason(
    "The shape of the result of {name} depends on a tensor's values.",
    "Keep the shape fixed: multiply by a mask, use torch.where, or pass the size.",
)
CHECKS_VALUES = Reason(
    "{name} looks at its result, to raise an error or to refuse a derivative, so it runs eagerly.",
    "For torch.linalg's inv, solve, cholesky and lu_factor, use the variant whose name ends in _ex. " + _ELSEWHERE,
)
BOUND_APPLY = Reason(
    "{name} is called through an `apply` that was bound earlier, which this release of PyTorch hides from curvgan.",
    "Write the class's name and .apply(...) where it is called.",
)
DRAWS_BY_VALUES = Reason(
    "{name} draws random numbers that depend on a tensor's values.",
    "Draw with torch.rand_like or torch.randn_like, and then compare or scale.",
)
NEEDS_AUTOGRAD = Reason("{name} needs autograd's own graph of the tensor, which ends a compiled graph.", _ELSEWHERE)
BACKWARD = Reason("A backward pass ends a graph.", "")
STATEFUL_FUNCTION = Reason(
    "{name} is a custom autograd Function that uses {state}, so its Python has to run.",
    "Pass what it needs as arguments of apply, and keep logging and counters outside it. If it calls an extension, use "
    "its version in plain PyTorch operations, which compiles.",
)
OPAQUE_FUNCTION = Reason(
    "{name} is a custom autograd Function that reads values, draws random numbers or leaves PyTorch.",
    "Write its forward and its backward in differentiable PyTorch operations.",
)
STALE_FUNCTION = Reason(
    "{name} is a custom autograd Function whose backward has a wrong derivative, so it serves first order only.",
    "Keep only inputs and outputs, with ctx.save_for_backward, and compute the rest again in the backward.",
)
REBOUND = Reason(
    "A name that a custom autograd Function uses has changed between its forward and its backward pass.",
    "Pass the value as an argument of apply.",
)
FOREIGN_FUNCTION = Reason(
    "{name} is not one of PyTorch's own operators, so it runs eagerly.", "Write it in plain PyTorch operations."
)
UNSUPPORTED_CALL = Reason("The compiler does not follow this use of {name}.", _ELSEWHERE)
UNUSUAL_TENSOR = Reason(
    "{name} meets a sparse tensor, a sparse gradient, a mix of tensor classes or an argument such as a NumPy array.",
    "Convert it to an ordinary dense tensor first.",
)
FOREIGN_CLASS = Reason(
    "{tensor} is a {name}, a subclass of Tensor with {override} of its own. All work on that class runs eagerly.",
    "If its class makes no difference here, convert it first with .as_subclass(torch.Tensor).",
)
WRITES_A_PARAMETER = Reason("{name} writes into a trainable tensor.", _ELSEWHERE)
OPTIMIZER_STEP = Reason(
    "optimizer.step() changes the weights, so it runs eagerly and ends a graph.",
    "Call it after the compiled function has returned. Work that must follow it can be a second compiled function.",
)
SHARED_MEMORY = Reason(
    "{name} uses memory that the graph also writes or reads through another tensor or a NumPy array.",
    "Take the view from the written tensor inside the function, or clone() it.",
)
FREEZES = Reason("A tensor that is in use stops requiring a gradient here, which ends a graph.", _ELSEWHERE)
CHANGING_NUMBER = Reason(
    "A Python number that {name} takes keeps changing, and cannot become an input.",
    "Apply it to the data before the first layer, or express it with a tensor.",
)
RARE_SHAPES = Reason(
    "These shapes or branches are rare among many others, so they run eagerly.",
    "Pad or crop to a few fixed shapes. Those that keep coming back are compiled.",
)
SAVED_TENSOR_HOOKS = Reason(
    "{name} runs under hooks on saved tensors, or in a checkpoint that changes a tensor such as running statistics.",
    "Leave the hooks out if the memory allows, or take layers with such state out of the checkpoint.",
)
TRANSFORM = Reason(
    "A torch.func transform or forward-mode differentiation runs eagerly.",
    "Take the gradient with torch.autograd.grad(..., create_graph=True).",
)
INFERENCE_MODE = Reason("{name} runs in inference mode, or on a tensor that was made there.", "Use torch.no_grad().")
WATCHED = Reason(
    "A tracer, a dispatch mode, anomaly detection or a backend needs to see every call, so the calls run eagerly.",
    "Call the compiled function outside that block. For a Game, use the default backend or optimizer.compile().",
)
OPAQUE_SCRIPT = Reason(
    "This TorchScript code runs eagerly, because it uses {name}.",
    "Use the plain function or module. The environment variable PYTORCH_JIT=0 does that for all of them.",
)
LEAVES_PYTHON = Reason(
    "A tensor is handed to an extension, another thread or a constructor such as Variable.",
    "Call an extension inside a torch.autograd.Function. Use detach() or requires_grad_() in place of a constructor.",
)
NOT_TRACEABLE = Reason(
    "The graph that ends here, or a derivative of it, could not be traced.",
    "Look for a shape or a branch that depends on values. The curvgan logger has the details at the level INFO.",
)
DISAGREED = Reason(
    "The compiled code of the graph that ends here gave other results than your own calls, and was dropped.",
    "The results are right. Please report this as a bug in curvgan.",
)
SINGULAR_POINT = Reason(
    "In the graph that ends here, a sigmoid has saturated under a logarithm. Only eager code can correct that.",
    "Compute the loss from logits, with binary_cross_entropy_with_logits or logsigmoid.",
)
MANY_DERIVATIVES = Reason(
    "Too many different derivatives are asked of the graph that ends here.",
    "Ask for the same gradients at every call.",
)
CHANGES_DEVICE = Reason(
    "{name} moves a tensor off its GPU, which ends a graph.",
    "Return the tensor and move it after the call.",
)
OTHER_DEVICE = Reason(
    "{name} works on another device than the calls before it, which ends a graph.",
    "Keep the whole network on one device.",
)
UNCAPTURED = Reason(
    "The graph that ends here is compiled, but its kernels are launched one by one, since {why}.",
    "Where the host has to wait, moving that step before or after the compiled function lets a CUDA graph do the rest.",
)
FEW_LAUNCHES = Reason(
    "The graph that ends here has so few kernels that compiled code would launch more, so it runs eagerly.",
    "Compile a larger part, such as the whole loss.",
)
