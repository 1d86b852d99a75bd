"""The record of one training step."""

from typing import NotRequired, TypedDict


class Metrics(TypedDict):
    """One line of ``metrics.jsonl``. ``time`` is the seconds that all steps so far have taken."""

    step: int
    losses: dict[str, float]
    gradient_norms: dict[str, float]
    products: int
    iterations: int
    residual: float
    converged: bool
    skipped_batches: int
    time: float
    aux: NotRequired[dict[str, float | None]]
