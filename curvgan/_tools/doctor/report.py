"""What the doctor has found."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from curvgan._core.text import Block, Report, Table, milliseconds, number


@dataclass
class Checkup:
    name: str
    status: Literal["ok", "wrong", "failed", "unavailable"] = "ok"
    error: float | None = None
    allowed: float | None = None
    ms: float | None = None
    speedup: float | None = None  # This is the gain over plain PyTorch on the same device.
    first_call_s: float | None = None
    replays: int | None = None  # This counts the replays of CUDA graphs in the last call that was compared.
    messages: list[str] = field(default_factory=list)


@dataclass(repr=False)
class Diagnosis(Report):
    """The result of ``curvgan.doctor``. Print it for a table.

    Attributes:
        environment: The hardware, and the versions of PyTorch, Python and the C++ compiler.
        findings: A record for each trial, with its ``name``, ``status``, ``error`` and ``messages``.

    Examples:
        >>> wrong = [finding.name for finding in diagnosis.findings if finding.status == "wrong"]
    """

    environment: dict[str, Any]
    findings: list[Checkup]

    @property
    def ok(self) -> bool:
        """Whether no trial was wrong or failed.

        A part that is unavailable, as without a C++ compiler, does not count.
        """
        return all(finding.status in ("ok", "unavailable") for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Return the results as plain data, as in ``doctor.json``.

        Examples:
            >>> passed = diagnosis.to_dict()["ok"]
        """
        return {"format_version": 1, "ok": self.ok, **asdict(self)}

    def _blocks(self, full: bool) -> Iterator[Block]:
        yield "{hardware} ({device}), torch {torch}, Python {python}, {system}".format(**self.environment)
        if self.environment.get("compiler"):
            yield f"C++: {self.environment['compiler']}"
        rows = [
            [
                finding.name,
                finding.status,
                number(finding.error, ".0e"),
                number(finding.allowed, ".0e"),
                milliseconds(finding.ms),
                number(finding.speedup, ".2f", "x"),
            ]
            for finding in self.findings
        ]
        yield Table(("", "result", "error", "allowed", "ms", "on plain"), rows, labels=2)
        names: dict[str, list[str]] = {}
        for finding in self.findings:
            for message in finding.messages:
                names.setdefault(message, []).append(finding.name)
        yield from (f"{'; '.join(own)}: {message}" for message, own in names.items())
        yield "No result is wrong." if self.ok else "Something is wrong. Please report it, with the file from --json."
