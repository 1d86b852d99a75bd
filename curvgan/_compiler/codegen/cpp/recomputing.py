"""Chooses the stored values that a later phase computes again, so that they need no memory meanwhile.

After a normalisation and an activation, a backward pass reads the tensors on both sides of them. The second follows
from the first by a few operations on each entry.
"""

from collections.abc import Iterable, Mapping

from curvgan._compiler.codegen.cpp.values import Buffer, Formula, Value, View, terms_of, views_in

_LEAST_BYTES = 1 << 18
_MOST_TERMS = 16
_NEGLIGIBLE = 1 / 16  # of a value's size, such as one number for each channel


def worth_recomputing(formulas: Mapping[View, Formula], needed_later: Iterable[Value]) -> dict[View, Formula]:
    """Those of the stored ``formulas``, in their order, that read nothing large but what is kept anyway."""
    kept: set[Buffer] = {view.buffer for value in needed_later for view in views_in(value)}
    chosen: dict[View, Formula] = {}
    for stored, formula in formulas.items():
        is_result = stored.buffer.form is not None
        if is_result or stored.buffer not in kept or stored.buffer.size < _LEAST_BYTES:
            continue
        large = [view.buffer for view in views_in(formula) if view.footprint > _NEGLIGIBLE * stored.footprint]
        if len(large) == 1 and large[0] in kept and len(set(terms_of(formula))) <= _MOST_TERMS:
            chosen[stored] = formula
            kept.remove(stored.buffer)
    return chosen


def with_formulas(value: Value, formulas: Mapping[View, Formula]) -> Value:
    if isinstance(value, View):
        return formulas.get(value, value)
    return value._replace(operands=tuple(with_formulas(operand, formulas) for operand in value.operands))
