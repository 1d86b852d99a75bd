"""What a checkpoint holds, once it has been read and brought into the current format."""

from typing import Any, TypedDict

from torch import Tensor

from curvgan._runs.settings.fields import Settings
from curvgan._runs.store.witness import Witness

# A state_dict for each module, and each bare parameter itself, by its path in the game.
Weights = dict[str, Any]


class Checkpoint(TypedDict):
    """The state of a run at one step. A snapshot lacks the entries from ``position`` on, which only resuming needs.

    Attributes:
        data: A digest of the files that the run trains on.
        code: Digests of the user's code, or ``None`` in a format that did not record them.
        files: A digest of each file or folder that the model's own flags name, by the flag.
        state: The stored form of the ``Setup``'s state.
        position: How many batches had been drawn at the start of the current epoch, and how many in all.
        stream: The rest of that ``Position``. It is empty in the checkpoints of earlier releases.
        average: The moving average of each tensor, by its path.
        witness: A few recent steps of the user's model, against which a resume is tried.
        lessons: The steps at which a compiler met new work, each with the ``step``, ``position`` and ``stream`` before.
    """

    settings: Settings
    step: int
    seconds: float
    data: str | None
    code: dict[str, dict[str, str]] | None
    files: dict[str, str]
    state: dict[str, object]
    players: Weights
    averaged_players: Weights
    position: tuple[int, int]
    stream: tuple[Any, ...]
    optimizer: dict[str, object]
    average: dict[str, Tensor]
    witness: Witness | None
    lessons: list[dict[str, object]]
