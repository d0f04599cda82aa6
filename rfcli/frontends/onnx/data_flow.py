"""Follows values through a graph, to tell whether an output is the next value of a state input."""

from collections import deque
from collections.abc import Iterator
from functools import cache

from rfcli.frontends.onnx.file import READ_ONLY_A_SHAPE
from rfcli.frontends.onnx.lowered_model import Graph, Node

_DATA_MOVEMENT = {
    *("Concat", "Slice", "Split", "Gather", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Transpose"),
    *("Identity", "Cast", "Pad", "Expand"),
}
_STATES_OF_A_RECURRENCE = {"LSTM": ((5, 1), (6, 2)), "GRU": ((5, 1),), "RNN": ((5, 1),)}
"""For each state of a recurrent operator, its position among the inputs and among the outputs."""


class DataFlow:
    """Answers questions about the paths between a graph's values. `given` names an input, and `returned` an output."""

    def __init__(self, graph: Graph) -> None:
        self._makers = {name: node for node in graph.each_node() for name in node.outputs if name}
        self._readers: dict[str, list[Node]] = {}
        for node in graph.each_node():
            for name in node.reads if node.operator not in READ_ONLY_A_SHAPE else ():
                self._readers.setdefault(name, []).append(node)
        self.copied_from = cache(self._copied_from)
        self.distances = cache(self._distances)

    def _copied_from(self, name: str) -> frozenset[str]:
        """Returns the values whose elements reach this value through data movement alone, itself included."""
        sources, pending = {name}, [name]
        while pending:
            if (node := self._makers.get(pending.pop())) and node.operator in _DATA_MOVEMENT:
                data = range(len(node.inputs) if node.operator == "Concat" else 1)
                new = {node.inputs[position] for position in data if node.constant(position) is None} - sources
                sources |= new
                pending += new
        return frozenset(sources)

    def _distances(self, name: str) -> dict[str, int]:
        """Returns each value that depends on this one, with the fewest nodes in between, not counting data movement."""
        distances, pending = {name: 0}, deque([name])
        while pending:
            source = pending.popleft()
            for node in self._readers.get(source, ()):
                distance = distances[source] + (node.operator not in _DATA_MOVEMENT)
                nearer = [
                    result for result in node.outputs if result and distances.get(result, distance + 1) > distance
                ]
                distances |= dict.fromkeys(nearer, distance)
                pending += nearer
        return distances

    def _uses(self, name: str) -> Iterator[tuple[Node, str]]:
        """Yields each node that reads this value or a copy of it, with that copy's name. It stops at a Concat."""
        pending = [name]
        while pending:
            copy = pending.pop()
            for node in self._readers.get(copy, ()):
                yield node, copy
                if node.operator in _DATA_MOVEMENT - {"Concat"} and node.inputs[0] == copy:
                    pending += node.outputs

    def is_cache(self, given: str, returned: str) -> bool:
        """Whether the input is concatenated with new steps, and the output keeps part of those or of the result."""
        return any(
            self._keeps_a_part(node, given, returned) for node, _ in self._uses(given) if node.operator == "Concat"
        )

    def _keeps_a_part(self, node: Node, given: str, returned: str) -> bool:
        """Whether the node combines the input with a new value, and the output copies from that value or the result."""
        operands = (name for position, name in enumerate(node.inputs) if node.constant(position) is None)
        new = [sources for sources in map(self.copied_from, operands) if given not in sources]
        kept = self.copied_from(returned)
        return bool(new) and (node.outputs[0] in kept or any(sources & kept for sources in new))

    def is_overlap(self, given: str, returned: str) -> bool:
        """Whether the pair is an overlap-add: the input is added to one part of a value, and the output is another."""
        sums = (node for node, _ in self._uses(given) if node.operator == "Add")
        is_cut = (node := self._makers.get(returned)) is not None and node.operator in ("Slice", "Split")
        return is_cut and any(self._keeps_a_part(node, given, returned) for node in sums)

    def is_recurrent_state(self, given: str, returned: str) -> bool:
        """Whether an RNN starts from the input, and the output is its last state."""
        return any(
            node.inputs[first : first + 1] == [copy] and self.copied_from(returned) & set(node.outputs[last : last + 1])
            for node, copy in self._uses(given)
            for first, last in _STATES_OF_A_RECURRENCE.get(node.kind, ())
        )

    def feeds(self, returned: str, other: str) -> bool:
        """Whether the output `other` is computed from the same values that `returned` holds."""
        return any(other in self.distances(name) for name in self.copied_from(returned) if name in self._makers)

    def joined_along(self, given: str) -> int | None:
        """Returns the axis of a Concat that reads the input directly; None if there is none."""
        joins = (node for node in self._readers.get(given, ()) if node.operator == "Concat")
        return next((int(node.attributes["axis"]) for node in joins if "axis" in node.attributes), None)
