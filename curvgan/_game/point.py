"""The kind of linearization that curvgan's own optimizers and tools use."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from curvgan._backends.eager import Eager
from curvgan._backends.protocol import Derivatives, Fusing
from curvgan._core.ranks import Ranks
from curvgan._game.connections import Connections
from curvgan._game.finite import all_finite
from curvgan._game.flat import Flat, Names, Pattern, Task
from curvgan._game.linearization import Linearization
from curvgan._rules.marks import Mark
from curvgan._torch.layout import Layout, Pieces
from curvgan.linalg._solvers import length


class Point(Linearization):
    """A linearization that does not check its results, and that shows its inner state.

    Each check waits for the device. An optimizer owns its point and checks the whole step once, so it can skip them.
    """

    _checking = False

    @property
    def ranks(self) -> Ranks:
        return self._mean_loss.ranks

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def connections(self) -> Connections:
        return self._mean_loss.connections

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes of the parameters, and of the results that are differentiated."""
        return self._mean_loss.dtypes

    @property
    def derivatives(self) -> Derivatives:
        derivatives = self._mean_loss.open_derivatives()
        assert not isinstance(derivatives, Fusing)
        return derivatives

    @property
    def marks(self) -> list[Mark]:
        return self._mean_loss.marks

    def require_finite_losses(self) -> None:
        self._mean_loss.require_finite_losses()

    def checked_mixed_product(self, row: str, column: str, vector: Tensor | None) -> Tensor:
        """Return a block times the vector, which by default is minus the column's gradient.

        This raises what a linearization that checks would have raised, but waits for the device only once.
        """
        try:
            block = self.block(row, column)
            factor = self.grad(column).neg_() if vector is None else vector
            product = block @ factor
        except Exception:
            self.require_finite_losses()
            raise
        if all_finite([*self.losses.values(), factor, product]):
            return product
        self.require_finite_losses()
        raise self._not_finite("gradient" if vector is None and not all_finite([factor]) else "product", vector)

    def checked_product_with_graph(self, row: str, column: str, vector: Pieces | None) -> Pieces:
        """Do the same for an eager evaluation of one scalar, and keep the graph of the product and of the vector."""
        self.require_finite_losses()
        self.connections.vet_blocks({row: (column,)})
        derivatives = self.derivatives
        assert isinstance(derivatives, Eager)
        rows, columns = (self._layout.indices([player]) for player in (row, column))
        product = derivatives.differentiable_product(0, vector, columns, rows)
        if not product and (vector is None or len(vector) == len(columns)):
            self.connections.note_empty(rows, columns)
        with torch.no_grad():
            if not all_finite(self._layout.complete(product, [row])):
                raise self._not_finite("product", None if vector is None else self._layout.join(vector, [column]))
        return product

    def cause(self) -> str | None:
        """Explain a derivative that is not finite, if the cause is known."""
        return self._mean_loss.why_not_finite()

    def gradients(self, players: Sequence[str]) -> Tensor:
        return self._mean_loss.gradient(tuple(players))

    def whole_gradient(self, player: str) -> Tensor:
        """Return the gradient of one player's loss in all players' parameters."""
        return self._mean_loss.mean(Flat.cross_gradient, (player, self.players))

    def unrolled_gradient(self, leader: str, follower: str, steps: int, rate: float) -> Tensor | None:
        """Return the leader's total derivative after the follower's gradient steps, from one piece of compiled code.

        That code repeats only the work that depends on the follower. Return ``None`` if there is no such code.
        """
        mean_loss = self._mean_loss
        if not (self._fuses and rate) or torch.float16 in self.dtypes:
            return None
        # The code is verified with a random factor near 1, so the rate's magnitude has to be built into it.
        scale = 2.0 ** round(math.log2(rate))
        factor = torch.full((), rate / scale, dtype=self._layout.dtype, device=self._layout.device)
        task = Task(Flat.unrolled_gradient, (leader, follower, steps, scale), self._layout, mean_loss.maximize, False)
        assert isinstance(mean_loss.derivatives, Fusing)
        found = mean_loss.derivatives.run_moving(task, [factor], self._layout.indices([follower]))
        if found is None or not found[1]:
            return None
        mean_loss.products += steps
        return found[0]

    def rewound(self) -> AbstractContextManager[None]:
        return self._mean_loss.rewound()

    def gradient_lengths(self, players: Names) -> Sequence[Tensor]:
        """Return the norm of each player's gradient. The next request for that gradient gets it without a copy."""
        if self._fuses:
            gradient, *lengths = self._mean_loss.run(_measured_gradient, (players,))
        else:
            gradient = self._mean_loss.gradient(players)
            lengths = [*map(length, self._layout.parts(gradient, players).values())]
        self._mean_loss.hand_on(players, gradient)
        return lengths

    def fused(
        self, formula: Callable[..., Sequence[Tensor]], settings: tuple[object, ...], *tensors: Tensor
    ) -> Sequence[Tensor]:
        return self._mean_loss.run(formula, settings, *tensors) if self._fuses else formula(self, *settings, *tensors)

    @property
    def _fuses(self) -> bool:
        """Whether a formula can be compiled whole. It cannot if its products must be averaged along the way."""
        mean_loss = self._mean_loss
        return isinstance(mean_loss.derivatives, Fusing) and mean_loss.is_one_batch and mean_loss.ranks.size == 1

    def expect_one_pass(self) -> None:
        """Let the next product free the graph as it goes, which saves memory.

        A microbatch keeps its graph, since the loss may store a part of it for the next microbatch.
        """
        derivatives = self._mean_loss.derivatives
        if isinstance(derivatives, Eager) and self._mean_loss.is_one_batch:
            derivatives.is_last_pass = True

    def prepare(self, pattern: Pattern) -> None:
        """Do now the work that the first product with these blocks would do for all later ones."""
        mean_loss = self._mean_loss
        if mean_loss.is_one_batch and not isinstance(mean_loss.derivatives, Fusing):
            Flat(self.derivatives, self._layout, mean_loss.maximize, is_half=False).prepare(pattern)

    def _checked(self, what: str, compute: Callable[[], Tensor], vector: Tensor | None = None) -> Tensor:
        return compute()


def fused(
    point: Linearization, formula: Callable[..., Sequence[Tensor]], settings: tuple[object, ...], *tensors: Tensor
) -> Sequence[Tensor]:
    """Return ``formula(point, *settings, *tensors)``. In a compiled step, the whole formula is one piece of code.

    The formula must read nothing but its arguments, and write nothing. When it is compiled it gets a ``Flat`` in the
    point's place, so it may use only what both offer: ``split``, and ``block``, whose result it must call.
    """
    if isinstance(point, Point):
        return point.fused(formula, settings, *tensors)
    return formula(point, *settings, *tensors)


def _measured_gradient(flat: Flat, players: Names) -> list[Tensor]:
    gradient = flat.gradient(players)
    return [gradient, *map(length, flat.split(gradient, players).values())]
