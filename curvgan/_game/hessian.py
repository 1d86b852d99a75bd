"""The Hessian of one loss in one network's parameters."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn

from curvgan._backends import BackendChoice
from curvgan._core.errors import CurvganError
from curvgan._game.flat import GAUSS_NEWTON
from curvgan._game.game import Game
from curvgan._game.linearization import Kind, Linearization
from curvgan._game.outputs import scalar_of
from curvgan._game.players import Player
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.linalg._operator import Operator


class _Alone(Game):
    """A game of one player. Its Jacobian is the Hessian, so every check and backend of a game serves a Hessian too."""

    _least_players = 1


class Hessian(Operator):
    """The operator that ``curvgan.hessian`` returns. It keeps the loss's graph until it is dropped or closed.

    Attributes:
        loss: The value of the loss, detached.
        aux: What the function returned beside the loss, detached, or ``None``.

    Examples:
        >>> with curvgan.hessian(loss, D, real, z) as H:
        ...     curvature_along_gradient = H.gradient() @ (H @ H.gradient())
    """

    def __init__(self, point: Linearization, kind: Kind = "hessian") -> None:
        (name,) = point.players
        block = point.block(name, name, kind=kind)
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
        """Return the gradient of the loss.

        Returns:
            A flat, detached vector.

        Examples:
            >>> norm = curvgan.hessian(loss, D, real, z).gradient().norm()
        """
        return self._point.field()

    def close(self) -> None:
        """Free the graph. Leaving a ``with`` block does the same.

        Examples:
            >>> curvgan.hessian(loss, D, real, z).close()
        """
        self._point.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def hessian(
    loss_fn: Callable[..., object],
    module: Player,
    *batch: object,
    kind: Kind = "hessian",
    backend: BackendChoice = "auto",
    distributed: bool = True,
) -> Hessian:
    """Return the Hessian of one loss in one network's trainable parameters, without forming the matrix.

    The module stays in its mode, and its ``.grad`` is left alone. Buffers advance as in one plain call of the loss.

    Args:
        loss_fn: A function of the batch that returns a scalar, or the pair ``(scalar, aux)``.
        module: A module, a parameter, or a list or dict of them.
        *batch: The loss's arguments, or one ``Microbatches`` for the Hessian of the mean loss over a data set.
        kind: ``"gauss-newton"`` gives ``J^T H J`` instead. ``J`` is the Jacobian of all that the module's calls return,
            and ``H`` is the loss's Hessian in those results. For a logistic or softmax loss on logits, that is the
            Fisher matrix. A loss that reaches the weights in another way, as a penalty does, is refused.
        backend: As for ``Game``. ``"compiled"`` is the fastest, once it has compiled.
        distributed: As for ``Game``.

    Returns:
        A symmetric operator on flat vectors.

    Examples:
        >>> H = curvgan.hessian(lambda: D(real).square().mean(), D)
        >>> estimate = curvgan.analysis.trace(H, probes=8)
        >>> fisher = curvgan.hessian(lambda: torch.nn.functional.softplus(-D(real)).mean(), D, kind="gauss-newton")
    """
    if not callable(loss_fn) or (callable(module) and not isinstance(module, nn.Module)):
        raise CurvganError("hessian takes a function first, and then the module: hessian(lambda: loss(net(x)), net).")
    name = type(module).__name__ if isinstance(module, nn.Module) else "parameters"

    def loss(*arguments: object) -> tuple[dict[str, Tensor], object]:
        result = loss_fn(*arguments)
        value, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        return {name: scalar_of(value, "The loss")}, aux

    game = _Alone({name: module}, loss, backend=backend, distributed=distributed)
    game.members.hold_results = kind == GAUSS_NEWTON
    start = Snapshot(game.members.modules, game.members.device())
    try:
        return Hessian(game.linearize(*batch), kind)
    except BaseException:
        start.restore()
        raise
