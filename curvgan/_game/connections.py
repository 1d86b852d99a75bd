"""Warns, once for each point, where the players are not connected."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product

from curvgan._core.errors import warn
from curvgan._game.players import Players
from curvgan._torch.layout import Layout

RECONNECT = (
    "If the loss calls fake.detach() or makes fakes under no_grad, remove that: curvgan separates the players itself."
)
_BILEVEL = " If this is a bilevel game, use a method that follows the other's response, such as Stackelberg."


class Connections:
    """Knows which players interact. ``reach`` holds, for each player, the parameters that its loss depends on."""

    def __init__(self, layout: Layout, reach: Mapping[str, set[int]], *, is_zero_sum: bool) -> None:
        self._layout = layout
        self._reach = reach
        self._is_zero_sum = is_zero_sum
        self._warned = False
        self.leaders: set[str] = set()  # Somebody has asked how these players' losses depend on others.
        self.used = set[int]().union(*reach.values())
        # Usually every loss depends on every parameter, and then there is nothing to look for.
        self._is_complete = min(map(len, reach.values())) == len(layout.parameters)
        self.empty_blocks: set[tuple[str, str]] = set()

    def vet_calls(self, players: Players, called: set[int], wanted: Collection[str]) -> None:
        if len(self.used) == len(self._layout.parameters):
            return
        used = {self._layout.parameters[index] for index in self.used}
        for player, path, module in players.named_members():
            trainable = {parameter for parameter in module.parameters() if parameter.requires_grad}
            if (
                player in wanted
                and trainable
                and used.isdisjoint(trainable)
                and called.isdisjoint(map(id, module.modules()))
            ):
                self._warned = True
                warn(
                    f"The loss never calls {path} ({type(module).__name__}), so it is disconnected and its derivatives "
                    f"are zero. Call this very module inside the loss, not a copy, or leave it out of {player!r}."
                )

    def leads(self, player: str) -> bool:
        """Whether a player acts on its own loss through another's response, as the outer one of a bilevel game does.

        Its own gradient and its mixed blocks may then rightly be zero.
        """
        others = [other for other in self._layout.players if other != player and not self._is_zero_sum]
        return any(self._depends(player, [other]) and self._depends(other, [player]) for other in others)

    def vet_blocks(self, pattern: Mapping[str, Sequence[str]]) -> None:
        if self._is_complete:
            return
        for row, present in pattern.items():
            others = [column for column in present if column != row]
            if others and not self.leads(row):
                self._vet_loss(row, [row])
                self._vet_loss(row, others)

    def vet_movers(self, players: Sequence[str]) -> None:
        """Warn of a player whose step has followed a gradient that is zero throughout."""
        if self._is_complete:
            return
        for player in players:
            if not (player in self.leaders and self.leads(player)):
                self._vet_loss(player, [player])

    def _depends(self, player: str, on: Sequence[str]) -> bool:
        return not self._reach[player].isdisjoint(self._layout.indices(on))

    def _vet_loss(self, player: str, needed: Sequence[str]) -> None:
        if not self._depends(player, needed):
            advice = _BILEVEL if self.leads(player) else ""
            self._warn(f"The loss of {player!r} does not depend on {' or '.join(map(repr, needed))}", advice)

    def note_empty(self, rows: Collection[int], columns: Collection[int]) -> None:
        """Note that a product between these parameters has no term at all."""
        row_players = self._layout.owners(rows)
        column_players = self._layout.owners(columns)
        self.empty_blocks.update(product(row_players, column_players))
        is_mixed = row_players.isdisjoint(column_players) and len(self._layout.players) == 2
        if is_mixed and not any(map(self.leads, row_players)):
            self._warn("No term of the loss joins {!r} with {!r}".format(*self._layout.players))

    def _warn(self, cause: str, advice: str = "") -> None:
        if not self._warned:
            self._warned = True
            warn(f"{cause}, so the mixed block is disconnected and zero. {RECONNECT}{advice}")
