"""The Hessian of one loss in one network's parameters."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from curvgan._backends import BackendChoice
from curvgan._errors import CurvganError
from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan._game.outputs import scalar_of
from curvgan._game.players import Player
from curvgan.linalg._operator import Operator


class _Alone(Game):
    """With one player, the Jacobian is the Hessian, and every check and backend of a game serves it."""

    _least_players = 1


class Hessian(Operator):
    """What ``curvgan.hessian`` returns. It keeps the loss's graph until it is dropped or closed.

    Attributes:
        loss: Its value, detached.
        aux: What the function returned beside the loss, detached, or ``None``.
    """

    def __init__(self, point: Linearization) -> None:
        (name,) = point.players
        block = point.block(name, name)
        shapes = {path.removeprefix(f"{name}."): shape for path, shape in (block.parameters or {}).items()}
        super().__init__(
            block,
            block,
            shape=block.shape,
            dtype=block.dtype,
            device=block.device,
            is_symmetric=True,
            parameters=shapes,
        )
        self._point = point
        self.loss = point.losses[name]
        self.aux = point.aux

    def gradient(self) -> Tensor:
        """The loss's gradient, flat and detached."""
        return self._point.field()

    def close(self) -> None:
        """Free the graph. Leaving a ``with`` block does this."""
        self._point.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def hessian(
    loss_fn: Callable[..., Any],
    module: Player,
    *batch: Any,
    backend: BackendChoice = "auto",
    distributed: bool = True,
) -> Hessian:
    """The Hessian of ``loss_fn(*batch)`` in the module's trainable parameters, as an operator on flat vectors.

    The module stays in its mode, and its ``.grad`` is left alone. Buffers advance as in one plain call of the loss.

    Args:
        loss_fn: Returns a scalar, or the pair ``(scalar, aux)``.
        module: A module, a parameter, or a list or dict of them.
        batch: The loss's arguments, or one ``Microbatches``, for the Hessian of the mean loss over a data set.
        backend: As for ``Game``. ``"compiled"`` is the fastest, once it has compiled.
        distributed: As for ``Game``.

    Example:
        ``curvgan.analysis.trace(curvgan.hessian(lambda: F.cross_entropy(net(x), y), net))``
    """
    if not callable(loss_fn) or (callable(module) and not isinstance(module, nn.Module)):
        raise CurvganError("hessian takes a function first, and then the module: hessian(lambda: loss(net(x)), net).")
    name = type(module).__name__ if isinstance(module, nn.Module) else "parameters"

    def loss(*arguments: Any) -> tuple[dict[str, Tensor], Any]:
        result = loss_fn(*arguments)
        value, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        return {name: scalar_of(value, "The loss")}, aux

    game = _Alone({name: module}, loss, backend=backend, distributed=distributed)
    return Hessian(game.linearize(*batch))
