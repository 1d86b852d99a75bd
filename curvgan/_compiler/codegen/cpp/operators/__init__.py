"""The operators that run from C++. A rule gets the result's form and the schema's arguments, and may decline."""

from collections.abc import Mapping

from curvgan._compiler.codegen.cpp.operators import (
    elementwise,
    indexing,
    norms,
    patches,
    products,
    reductions,
    resampling,
    windows,
)
from curvgan._compiler.codegen.cpp.operators.formulas import Rule


def _by_name(*tables: Mapping[str, Rule]) -> dict[str, Rule]:
    """Merge tables of rules. A table's key may list several operators, separated by spaces."""
    found = {name: rule for table in tables for names, rule in table.items() for name in names.split()}
    return {name if "::" in name else f"aten::{name}": rule for name, rule in found.items()}


# These rules accept formulas as operands, so their work fuses with what comes before.
FUSING = _by_name(
    elementwise.RULES,
    indexing.FUSING,
    norms.RULES,
    patches.RULES,
    products.FUSING,
    reductions.RULES,
    resampling.RULES,
    windows.RULES,
)
RULES = FUSING | _by_name(indexing.RULES, products.RULES)
