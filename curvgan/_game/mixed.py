"""A mixed product, or a point, in one call and without a ``Game``."""

from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from curvgan._backends import BackendChoice, with_timed_kernels
from curvgan._core.errors import CurvganError
from curvgan._game.batches import bind
from curvgan._game.differentiable import product_with_graph
from curvgan._game.game import Game
from curvgan._game.linearization import Linearization
from curvgan._game.players import Player
from curvgan._game.point import Point
from curvgan._torch.layout import Layout, Pieces
from curvgan._torch.switches.interrupts import interruptible
from curvgan._torch.undo.snapshot import Snapshot
from curvgan.linalg._operator import require_like


def mixed_hvp(
    loss_fn: Callable[[], Tensor],
    G: Player,
    D: Player,
    vector: Tensor | Iterable[Tensor | None] | None = None,
    *,
    create_graph: bool = False,
    backend: BackendChoice = "auto",
    distributed: bool = True,
) -> tuple[Tensor, ...]:
    """Compute the mixed Hessian-vector product ``d²f/dG dD · v``, with no sign flipped.

    For several products at the same weights, ``Game.linearize`` is faster, since it keeps the graph.

    Args:
        loss_fn: Takes no argument and returns the scalar ``f``. It is called once.
        G: The player whose parameters index the result. Swap ``G`` and ``D`` for the other direction.
        D: The player whose parameters index the vector.
        vector: A flat vector, or one tensor for each parameter of ``D``, where ``None`` is zero. The default is the
            gradient ``df/dD``.
        create_graph: Give the result a graph, so that a loss may use it. The default vector then keeps its graph too.
            This needs the backend ``fast``, ``autograd`` or ``compiled``.
        backend: As for ``Game``.
        distributed: While ``torch.distributed`` is initialised, every rank must make this call, and gets the average.
            Pass ``False`` for a call on one rank alone.

    Returns:
        One tensor for each trainable parameter of ``G``, as from ``torch.autograd.grad``.

    Examples:
        >>> x, y = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0, requires_grad=True)
        >>> curvgan.mixed_hvp(lambda: x**2 * y, x, y, [torch.tensor(1.0)])
        (tensor(4.),)
    """

    def scalar() -> Tensor:
        value = loss_fn()
        if isinstance(value, Mapping):
            raise CurvganError("loss_fn returned a dict, not a scalar. Use curvgan.Game for a loss per player.")
        return value

    # With D as the maximiser, the row player's loss is f itself.
    game = Game(
        {"G": G, "D": D},
        scalar if callable(loss_fn) else loss_fn,
        maximize="D",
        backend=backend,
        distributed=distributed,
    )
    layout = game.members.layout()
    pieces = None if vector is None else _pieces_of(vector, layout, list(game.members.owned("D")))
    if create_graph:
        return tuple(layout.complete(product_with_graph(game, pieces), ["G"]))
    flat = None
    if pieces is not None:
        flat = (vector if isinstance(vector, Tensor) else layout.join(pieces, ["D"])).detach()
    return tuple(layout.split(_product(game, flat), ["G"]).values())


@interruptible
def _product(game: Game, vector: Tensor | None) -> Tensor:
    start = Snapshot(game.members.modules)
    with Point(game, bind(game, (), {}), with_timed_kernels(game.backend), snapshot=start) as point:
        try:
            return point.checked_mixed_product("G", "D", vector)
        except BaseException:
            start.restore()
            raise


def _pieces_of(vector: Tensor | Iterable[Tensor | None], layout: Layout, owned: list[Tensor]) -> Pieces:
    indices = layout.indices(["D"])
    size = layout.size(["D"])
    if isinstance(vector, Tensor) or not isinstance(vector, Iterable) or hasattr(vector, "__array__"):
        require_like(vector, "The vector", layout.dtype, layout.device)
        assert isinstance(vector, Tensor)
        if vector.shape != (size,):
            raise CurvganError(
                f"The vector has shape {tuple(vector.shape)}, but a flat one needs size {size}, the number of "
                "trainable elements of the second player. Pass that, or a list with one tensor per parameter."
            )
        return layout.split(vector.contiguous(), ["D"])
    parts = list(vector)
    if len(parts) == len(owned):
        parts = [part for part, parameter in zip(parts, owned, strict=True) if parameter.requires_grad]
    if len(parts) != len(indices):
        raise CurvganError(
            f"The vector has {len(parts)} tensors, but the second player has {len(indices)} trainable parameters. "
            "Pass one tensor for each, in the order of parameters()."
        )
    pieces = {index: part for index, part in zip(indices, parts, strict=True) if part is not None}
    for index, part in pieces.items():
        what = f"Tensor {index - indices[0]} of the vector"
        shape = layout.parameters[index].shape
        require_like(part, what, layout.dtype, layout.device)
        if part.shape != shape:
            raise CurvganError(
                f"{what} has shape {tuple(part.shape)}, but its parameter has {tuple(shape)}. "
                "Follow the order of the second player's parameters()."
            )
    return pieces


def linearize(
    loss: Tensor | Mapping[str, Tensor],
    players: Mapping[str, Player],
    *,
    maximize: str | None = None,
    distributed: bool = True,
) -> Linearization:
    """Return the derivatives of a loss that has already been computed.

    Its graph is used as it is. Compute it inside ``fast_double_backward()`` to get the faster derivative rules, and the
    corrections of PyTorch's wrong derivatives.

    Args:
        loss: A scalar, or a dict with a scalar for each player.
        players: As for ``Game``.
        maximize: For a scalar loss, the player who maximises it.
        distributed: As for ``Game``.

    Returns:
        A point, as from ``Game.linearize``.

    Examples:
        >>> with curvgan.fast_double_backward():
        ...     value = loss(real, z)
        >>> with curvgan.linearize(value, {"G": G, "D": D}, maximize="G") as point:
        ...     mixed_product = point.block("G", "D") @ point.grad("D")
    """
    if callable(loss):
        raise CurvganError("linearize takes a loss that is already computed. Call it first, or use Game.linearize.")
    return Game(players, lambda: loss, maximize=maximize, backend="autograd", distributed=distributed).linearize()
