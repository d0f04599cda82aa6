"""What each PyTorch operator does to the positions that a tensor depends on. One file per family.

In goes one `OperatorCall`. Out comes the dependency map of each result, or `Unmodelled`.
"""

from importlib import import_module

import torch

from rfcli.frontends.pytorch.trace.ops import elementwise
from rfcli.frontends.pytorch.trace.ops.call import OPERATOR_RULES, OperatorCall, OperatorRule, Unmodelled
from rfcli.model.operators import Invocation

for family in (
    "grids",
    "indices",
    "linear_algebra",
    "movement",
    "products",
    "reductions",
    "interpolation",
    "sequences",
    "triangular_systems",
    "windows",
):
    import_module(f"{__name__}.{family}")  # Each registers its rules.
_POINTWISE = OperatorRule(elementwise.pointwise)


def rule_of(invoked: Invocation) -> OperatorRule | None:
    if invoked.func.namespace != "aten":
        return OPERATOR_RULES.get(f"{invoked.func.namespace}::{invoked.name}")
    found = OPERATOR_RULES.get(invoked.overload) or OPERATOR_RULES.get(invoked.name)
    return found or (_POINTWISE if "pointwise" in invoked.tags else None)
