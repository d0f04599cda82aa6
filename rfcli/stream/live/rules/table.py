"""The table of rules, by the name of the ATen operator."""

from collections.abc import Callable

from rfcli.stream.live.nodes import Node
from rfcli.stream.live.operation import Operation

Rule = Callable[[Operation], Node | None]
"""Returns None where the operator does not act along time."""
RULES: dict[str, Rule] = {}
TAKE_FAILURES = ("cat", "slice_scatter", "select_scatter", "index", "index_select", "gather")
"""The rules that can do without the node of an operand, if its recorded values show what it holds."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        assert RULES.keys().isdisjoint(names)
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
