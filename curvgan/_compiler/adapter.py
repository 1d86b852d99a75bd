"""``torch.compile(module, backend="curvgan")``, which PyTorch finds through this package's entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from curvgan._compiler.entry import CompiledFunction
from curvgan._core.errors import CurvganError
from curvgan._torch.private.compilers import holds_subgraphs, leave_frame_to_python


def backend(module: fx.GraphModule, _examples: Sequence[Tensor], **settings: Any) -> Callable[..., Any]:
    """Each of Dynamo's graphs becomes a compiled function. ``options`` may hold ``generate`` and ``strict``."""
    options = {"generate": True, "strict": False} | settings.pop("options", {})
    if settings or len(options) > 2:
        raise CurvganError('The curvgan backend takes no mode, and only the options "generate" and "strict".')
    if holds_subgraphs(module.graph):
        # Dynamo's copy of a custom Function silently gives wrong second derivatives.
        leave_frame_to_python("curvgan does not take Dynamo's copies of custom Functions and checkpoints")
    return CompiledFunction(module.forward, options["generate"], options["strict"])
