"""What a run records of its own past, so that a resume can be tried against it."""

from collections.abc import Callable
from typing import Any, TypedDict

from curvgan._runs.model.stream import Sketch

WITNESSED_STEPS = 4
_SPACING = 1.1  # A new witness is taken when the run has grown by this factor, so a long run seldom copies its state.


class Outcome(TypedDict):
    """What one step saw and computed."""

    batches: list[Sketch]
    losses: list[float]
    gradient_norms: list[float]


class Witness(TypedDict):
    """The state of a run at an earlier step, and the outcomes of the steps that it took from there without a break.

    Attributes:
        conditions: What else decides the random numbers of those steps, such as the kind of device.
    """

    start: Any  # This is a Checkpoint, without the entries that a step does not read.
    outcomes: list[Outcome]
    conditions: str


class Witnesses:
    """Keeps a recent witness of a run."""

    def __init__(self, conditions: str, latest: Witness | None = None) -> None:
        self.conditions = conditions
        self._complete = latest
        self._growing: Witness | None = None

    @property
    def latest(self) -> Witness | None:
        return self._complete or self._growing

    def note(self, step: int, outcome: Outcome, copy_state: Callable[[], object]) -> None:
        if self._growing is not None:
            self._growing["outcomes"].append(outcome)
            if len(self._growing["outcomes"]) == WITNESSED_STEPS:
                self._complete = self._growing
                self._growing = None
        is_due = self._complete is None or step >= _SPACING * self._complete["start"]["step"]
        if self._growing is None and is_due:
            self._growing = Witness(start=copy_state(), outcomes=[], conditions=self.conditions)
