"""The mixed product of ``mixed_hvp`` with a graph, so that it can be differentiated a third time."""

from functools import cache, partial

import torch

from curvgan import _rules
from curvgan._backends import REPLAYING, resolve
from curvgan._backends.eager import Eager
from curvgan._backends.protocol import Backend
from curvgan._compiler.calling import Compilation, running_capture
from curvgan._core.errors import CurvganError, UnsupportedError
from curvgan._game import outputs
from curvgan._game.batches import bind
from curvgan._game.game import Game
from curvgan._game.point import Point
from curvgan._torch.layout import Pieces
from curvgan._torch.switches.interrupts import interruptible
from curvgan._torch.undo.snapshot import Snapshot

# Stock BatchNorm has a wrong third derivative, and the rule for ReLUs would cut off parameters that the caller's own
# autograd.grad may ask for. So neither backend can use its usual rules.
_RULES = {"autograd": _rules.CURED, "fast": _rules.ADDED_LINE, "compiled": _rules.ADDED_LINE}


@interruptible
def product_with_graph(game: Game, vector: Pieces | None) -> Pieces:
    """Return ``d²f/dG dD · v`` for a zero-sum game of G and D. Without a ``vector``, ``v`` is ``df/dD``."""
    name = resolve(game.backend).name
    if name in REPLAYING:
        raise UnsupportedError(
            f"backend={name!r} replays a recording, which has no graph to keep. With create_graph=True use 'fast', "
            "'autograd' or 'compiled'."
        )
    if game.members.ranks(game.distributed).size > 1:
        raise CurvganError(
            "An average over ranks has no graph. With create_graph=True pass distributed=False, which gives each rank "
            "the product of its own batch."
        )
    if running_capture() is not None:
        return _as_written(game, vector)
    if name == "compiled":
        game = game.replace(loss=partial(_shared_compilation().run, game.loss, (), {}))
    backend = Backend(name, _RULES[name], partial(Eager.run_with_compiled_parts, way_out="fast"))
    start = Snapshot(game.members.modules)
    with Point(game, bind(game, (), {}), backend, snapshot=start) as point:
        try:
            return point.checked_product_with_graph("G", "D", vector)
        except BaseException:
            start.restore()
            raise


@cache
def _shared_compilation() -> Compilation:
    """All calls share one, since each brings a new function."""
    return Compilation(generate=True, strict=False)


def _as_written(game: Game, vector: Pieces | None) -> Pieces:
    """Take the product in plain calls, which a compiled caller collects with its own."""
    layout = game.members.layout()

    def gradient(heads: list[torch.Tensor], seeds: list[torch.Tensor] | None, player: str) -> Pieces:
        indices = layout.indices([player])
        parameters = [layout.parameters[index] for index in indices]
        found = torch.autograd.grad(heads, parameters, seeds, create_graph=True, allow_unused=True)
        return {index: piece for index, piece in zip(indices, found, strict=True) if piece is not None}

    with torch.enable_grad():
        (loss,), _ = outputs.read(game.loss(), game.players, game.maximize)
        first = gradient([loss], None, "D")
        seeds = first if vector is None else vector
        moving = [index for index in seeds if index in first and first[index].requires_grad]
        return gradient([first[index] for index in moving], [seeds[index] for index in moving], "G") if moving else {}
