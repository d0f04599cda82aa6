"""What each PyTorch operator does to the positions that a tensor depends on. One file per family."""

from typing import Any

import torch

from rfcli.trace.aten import plain_name
from rfcli.trace.ops import elementwise, indexing, movement, products, reductions, sequences, windows
from rfcli.trace.ops.call import RULES, Call, Rule, Unmodelled

_POINTWISE = Rule(elementwise.pointwise)


def rule_of(func: Any) -> Rule | None:
    if func.namespace != "aten":
        return None
    name = plain_name(func)
    found = RULES.get(f"{name}.{func._overloadname}") or RULES.get(name)
    return found or (_POINTWISE if torch.Tag.pointwise in func.tags else None)


__all__ = [
    "Call",
    "Rule",
    "Unmodelled",
    "elementwise",
    "indexing",
    "movement",
    "products",
    "reductions",
    "rule_of",
    "sequences",
    "windows",
]
