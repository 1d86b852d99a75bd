"""Chooses the stored values that a later phase computes again, so that they need no memory meanwhile.

After a normalisation and an activation, a backward pass reads the tensors on both sides of them. The second follows
from the first by a few operations on each entry.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from curvgan._compiler.codegen.cpp.values import Buffer, Formula, Value, View, restrided, terms_of, views_in

_LEAST_BYTES = 1 << 18
_MOST_OPERATIONS = 12
# An operand of up to this fraction of a value's size costs little to keep, such as one number for each channel.
_NEGLIGIBLE = 1 / 16


class Recipe(NamedTuple):
    stored: View
    formula: Value

    def seen_as(self, view: View) -> Value | None:
        """Return the formula for another view of the stored memory.

        That view may only reorder the axes, or add or drop axes of size 1.
        """
        axes = {own: axis for axis, own in enumerate(zip(self.stored.shape, self.stored.strides, strict=True))}
        wanted = list(zip(view.shape, view.strides, strict=True))
        if view.offset or view.dtype != self.stored.dtype or any(own not in axes for own in wanted if own[0] > 1):
            return None

        def moved(term: View) -> View:
            strides = tuple(term.strides[axes[own]] if own[0] > 1 else 0 for own in wanted)
            return term._replace(shape=view.shape, strides=strides)

        return restrided(self.formula, view.shape, moved) if view.footprint == self.stored.footprint else None


def worth_recomputing(formulas: Mapping[View, Formula], needed_later: Iterable[Value]) -> dict[Buffer, Recipe]:
    """Choose, in order, the stored ``formulas`` whose only large operand is a tensor that is kept anyway."""
    kept: set[Buffer] = {view.buffer for value in needed_later for view in views_in(value)}
    chosen: dict[Buffer, Recipe] = {}
    for stored, own in formulas.items():
        is_result = stored.buffer.form is not None
        if is_result or stored.buffer not in kept or stored.buffer.size < _LEAST_BYTES:
            continue
        formula = with_formulas(own, chosen)
        large = [view.buffer for view in views_in(formula) if view.footprint > _NEGLIGIBLE * stored.footprint]
        operations = {term for term in terms_of(formula) if isinstance(term, Formula) and term.operands}
        if len(large) == 1 and large[0] in kept and len(operations) <= _MOST_OPERATIONS:
            chosen[stored.buffer] = Recipe(stored, formula)
            kept.remove(stored.buffer)
    return chosen


def with_formulas(value: Value, recipes: Mapping[Buffer, Recipe]) -> Value:
    if isinstance(value, View):
        return (value.buffer in recipes and recipes[value.buffer].seen_as(value)) or value
    return value._replace(operands=tuple(with_formulas(operand, recipes) for operand in value.operands))
