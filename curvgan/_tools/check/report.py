"""What ``curvgan.check`` found."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from curvgan._core.text import Block, Report, Table, number


@dataclass
class BackendCheck:
    """How one backend did on one block of the Jacobian."""

    backend: str
    status: str  # This is "ok", "wrong", "not finite" or "refused".
    error: float | None = None
    transpose_error: float | None = None
    tolerance: float | None = None
    refusal: str | None = None
    loss_error: float | None = None  # This error and the next are those of the row player.
    gradient_error: float | None = None


@dataclass
class BlockCheck:
    row: str
    column: str
    connected: bool
    finite: bool = True
    reproducible: bool = True
    backends: list[BackendCheck] = field(default_factory=list)


@dataclass(repr=False)
class CheckReport(Report):
    """The result of ``curvgan.check``. Print it for a table of each backend's errors.

    Attributes:
        problems: A sentence for each reason why the game fails.
        notes: Remarks that do not make it fail, such as a backend's refusal.
        blocks: The errors of each backend on each block of the Jacobian.
        oracle: The kind of reference that the backends were compared with.

    Examples:
        >>> curvgan.check(game, real, z, backends=["fast"]).problems
        []
    """

    oracle: str | None = None
    blocks: list[BlockCheck] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the game has passed, which means that there are no ``problems``."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, which JSON can hold.

        Examples:
            >>> curvgan.check(game, real, z, backends=["fast"]).to_dict()["ok"]
            True
        """
        return {"format_version": 1, "ok": self.ok, **asdict(self)}

    def _blocks(self, full: bool) -> Iterator[Block]:
        if self.blocks:
            names = [f"({block.row}, {block.column})" for block in self.blocks]
            facts = (["yes" if fact else "no" for fact in (b.connected, b.finite, b.reproducible)] for b in self.blocks)
            rows = [[name, *cells] for name, cells in zip(names, facts, strict=True)]
            yield Table(("block", "connected", "finite", "reproducible"), rows)
            yield f"Relative errors against a plain call, and against {self.oracle}"
            rows = [
                [name, t.backend, *(number(e, ".0e") for e in _figures(t)), t.status]
                for name, block in zip(names, self.blocks, strict=True)
                for t in block.backends
            ]
            yield Table(("block", "backend", "loss", "grad", "product", "transp.", "allowed", "result"), rows, labels=2)
        yield from (f"Note: {note}" for note in self.notes)
        yield from (f"Problem: {problem}" for problem in self.problems)
        yield "The game passes." if self.ok else "The game fails."


def _figures(trial: BackendCheck) -> tuple[float | None, ...]:
    return trial.loss_error, trial.gradient_error, trial.error, trial.transpose_error, trial.tolerance
