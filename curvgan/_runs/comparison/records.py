"""The contents of ``compare.json``. They are plain dicts, so that JSON can hold them."""

from typing import NotRequired, TypedDict


class CurvePoint(TypedDict):
    """One evaluation of a run. If samples were scored, it also has their other scores."""

    step: int
    seconds: float
    measure: str
    score: float
    kid_error: NotRequired[float]
    modes: NotRequired[int]  # This is the number of a built-in mixture's Gaussians that the samples hold.


class Setting(TypedDict):
    """A method with one choice of the grid's values. ``options`` has those values, except the learning rate."""

    method: str
    options: dict[str, object]
    lr: float
    model: str | None
    loss: str | None


class RunRecord(Setting):
    """One seed of a setting. Its ``score`` is the last one, or ``None`` if the run failed."""

    seed: int
    folder: str
    steps: int
    seconds: float
    score: float | None
    status: str
    error: str | None
    warnings: list[str]
    curve: list[CurvePoint]
    survived: bool


class Cell(Setting):
    """One row of the table, which summarises the seeds of a setting. ``best`` marks each method's best row."""

    median: float | None
    least: float | None
    most: float | None
    modes: float | None
    steps: float
    runs: int
    survived: int
    failures: dict[str, int]
    best: bool


class Summary(TypedDict):
    """A whole comparison: its budget and scoring, the table, and the runs."""

    seconds: float | None
    steps: int | None
    evaluations: int
    features: str
    samples: int
    rank_by: str
    measure: str
    threshold: float | None
    table: list[Cell]
    runs: list[RunRecord]
    # The study adds these before it writes the file.
    format_version: NotRequired[int]
    environment: NotRequired[dict[str, object]]
    same_start: NotRequired[bool]
