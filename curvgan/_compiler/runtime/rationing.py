"""Decides how often a graph must recur to be compiled, so that a stream of rare shapes spends little time on that."""

from collections.abc import Hashable
from typing import NamedTuple

from curvgan._compiler.ir.notes import Notes

_FREE_COMPILATIONS = 8
_FIRST_PRICE = 8
# A price is the number of visits that a graph needs. It doubles with each further compilation, up to this.
_HIGHEST_PRICE = 64


class _Spent(NamedTuple):
    calls: int  # This counts the calls of the user's function in which new graphs were compiled.
    last_call: int


class Rations:
    """Counts compilations, separately for each ``account``. All the graphs that one call compiles count as one."""

    def __init__(self) -> None:
        self._spent = Notes[_Spent]()

    def visits_to_compile(self, account: Hashable, call: int) -> int:
        spent = self._spent.get(account, _Spent(0, -1))
        beyond = spent.calls - (spent.last_call == call) - _FREE_COMPILATIONS
        return 0 if beyond < 0 else min(_FIRST_PRICE << beyond, _HIGHEST_PRICE)

    def spend(self, account: Hashable, call: int) -> None:
        spent = self._spent.get(account, _Spent(0, -1))
        self._spent.note(account, _Spent(spent.calls + (spent.last_call != call), call))
