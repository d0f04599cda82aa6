"""The table of rules, by the name of the ATen operator."""

from collections.abc import Callable

from rfcli.stream.live.nodes import Node
from rfcli.stream.live.operation import Operation

Rule = Callable[[Operation], Node | None]
"""Returns None where the operator does not act along time."""
RULES: dict[str, Rule] = {}
TAKE_BORDERS = ("cat", "slice_scatter", "select_scatter")
"""The rules that can take an operand without a node, if it holds copies of the first or the last steps of another."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        assert RULES.keys().isdisjoint(names)
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
