"""What a checkpoint holds, once it has been read and brought into the current format."""

from typing import Any, TypedDict

from torch import Tensor

from curvgan._training.settings import Settings

# A state_dict for each module, and each bare parameter itself, by its path in the game.
Weights = dict[str, Any]


class Checkpoint(TypedDict):
    """The state of a run at one step. A snapshot lacks the last three entries, which only resuming needs.

    Attributes:
        data: A digest of the files that the run trains on.
        code: Digests of the user's code, or ``None`` in a format that did not record them.
        state: The stored form of the ``Setup``'s state.
        position: How many batches had been drawn at the start of the current epoch, and how many in all.
        average: The moving average of each tensor, by its path.
    """

    settings: Settings
    step: int
    seconds: float
    data: str | None
    code: dict[str, dict[str, str]] | None
    state: dict[str, object]
    players: Weights
    averaged_players: Weights
    position: tuple[int, int]
    optimizer: dict[str, object]
    average: dict[str, Tensor]
