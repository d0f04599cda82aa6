"""The rules that turn an operator into nodes. An operator that acts along time needs one; all others are stepwise."""

from rfcli.errors import CannotStream
from rfcli.stream.live.nodes import Node
from rfcli.stream.live.operation import Operation
from rfcli.stream.live.record import instances
from rfcli.stream.live.rules import attention, borders, indexing, overlaps, positions, recurrences, windows
from rfcli.stream.live.rules.stepwise import stepwise
from rfcli.stream.live.rules.table import RULES, TAKE_FAILURES


def node_for(operation: Operation) -> Node:
    """Returns the node for an operator's result, or raises `CannotStream`."""
    failed = instances(operation.args, CannotStream)
    rule = RULES.get(operation.name)
    node = rule(operation) if rule and (not failed or operation.name in TAKE_FAILURES) else None
    if node is None and failed:
        raise failed[0]
    return node or stepwise(operation)
