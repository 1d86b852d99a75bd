"""What ran compiled, and what stood in the way."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from curvgan._compiler.ir.obstacles import RARE_SHAPES, Obstacle, Place, Reason
from curvgan._compiler.runtime.cures import Cure
from curvgan._compiler.runtime.rationing import Rations
from curvgan._core.errors import CurvganError
from curvgan._core.text import Block, Report

_MOST_OBSTACLES = 256

_log = logging.getLogger("curvgan")


class StrictError(CurvganError):
    """Something would run eagerly under ``strict=True``."""


class Explanation(Report):
    """The result of ``curvgan.explain``.

    Attributes:
        calls: The number of calls so far. For an optimizer, it is the number of steps.
        compiled_calls: How many of those ran compiled code. The first call with any new shapes does not.
        obstacles: Everything that has run eagerly or divided the compiled code, in the order in which it was met.
        cures: The functions whose corrected derivatives made the compiled code differ from plain PyTorch, on the inputs
            with which it was compiled.

    Examples:
        >>> report = curvgan.explain(curvgan.compile(loss))
        >>> report.calls, report.obstacles
        (0, [])
    """

    def __init__(self, calls: int, compiled_calls: int, obstacles: Sequence[Obstacle], cures: Sequence[Cure]) -> None:
        self.calls = calls
        self.compiled_calls = compiled_calls
        self.obstacles = list(obstacles)
        self.cures = list(cures)

    def to_dict(self) -> dict[str, Any]:
        """Return the same as plain data.

        Returns:
            A dict that can be written as JSON. It has the key ``"cures"`` only if there are any.

        Examples:
            >>> curvgan.explain(curvgan.compile(loss)).to_dict()
            {'calls': 0, 'compiled_calls': 0, 'obstacles': []}
        """
        obstacles = [obstacle._asdict() for obstacle in self.obstacles]
        cures = {"cures": [cure._asdict() for cure in self.cures]} if self.cures else {}
        return {"calls": self.calls, "compiled_calls": self.compiled_calls, "obstacles": obstacles, **cures}

    def _blocks(self, full: bool) -> Iterator[Block]:
        count = len(self.obstacles)
        found = "No obstacles." if not count else "1 obstacle:" if count == 1 else f"{count} obstacles:"
        yield f"{self.compiled_calls} of {self.calls} calls ran compiled code. {found}"
        for obstacle in self.obstacles:
            yield f"{obstacle.file}:{obstacle.line}\n{obstacle.cause}\n{obstacle.advice}"
        if self.cures:
            yield "This run differs from one in plain PyTorch:"
        for cure in self.cures:
            yield f"{cure.file}:{cure.line}\n{cure}"


class Ledger:
    """The running record of one compiled function or optimizer."""

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self.rations = Rations()
        self.calls = 0
        self._compiled_calls = 0
        self._last_compiled_call = -1
        self._obstacles: dict[Obstacle, None] = {}
        self._cures: dict[str, Cure] = {}

    def count_call(self) -> None:
        self.calls += 1

    def count_compiled_call(self) -> None:
        self._compiled_calls += self._last_compiled_call != self.calls
        self._last_compiled_call = self.calls

    def note(self, reason: Reason, place: Place, *, is_eager: bool = True) -> None:
        obstacle = Obstacle(*place, *reason)
        # Rare shapes depend on the data. Refusing them would end a run at a moment that nobody can foresee.
        is_refused = self._strict and is_eager and reason != RARE_SHAPES
        if obstacle not in self._obstacles and len(self._obstacles) < _MOST_OBSTACLES:
            self._obstacles[obstacle] = None
            if not is_refused:
                _log.warning("curvgan: %s", obstacle)
        if is_refused:
            raise StrictError(f"{obstacle} Or leave out strict=True, and that part runs eagerly.")

    def note_cures(self, cures: Iterable[Cure]) -> None:
        for cure in cures:
            self._cures.setdefault(cure.function, cure)

    def explanation(self) -> Explanation:
        return Explanation(self.calls, self._compiled_calls, list(self._obstacles), list(self._cures.values()))
