"""Gives each node of a graph its delay and the length of its cache."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from rfcli.network import ceil_div
from rfcli.stream.live.nodes import Attention, Copies, FirstSteps, Graph, Node, Pad, Recurrence
from rfcli.stream.live.spans import Blocks
from rfcli.stream.schedule import Link, first_clear_of, outputs_at_start, steps_kept


@dataclass(frozen=True)
class Timing:
    """After `n` periods of input, a node has made `made[node] + n * rate` steps, and holds the last `kept[node]`."""

    graph: Graph
    made: dict[Node, int]
    kept: dict[Node, int]
    """For a node that is not stored, how many of the steps before its new ones are read."""

    @classmethod
    def for_pushes(cls, graph: Graph) -> "Timing":
        """Returns the least delays, with caches that also hold what the padding at the end copies."""
        made = _made(graph, {})
        copied = {pad: fill for pad in _pads(graph) if isinstance(fill := pad.fills[1], Copies)}
        return cls(graph, made, _kept(graph, made, copied))

    @classmethod
    def for_steps(cls, graph: Graph) -> "Timing":
        """Returns the least delays with which the steps come to equal the offline result.

        A step cannot wait for a reflection as a push does, and pads with zeros in its place. A recurrence would never
        forget that, so ahead of one the readers of the padding are delayed until it is known.
        """
        limits: dict[Node, int] = {}
        timing, remembered = cls(graph, _made(graph, limits), {}), _remembered(graph)
        for start in (start for start in timing._starts if start in remembered):
            if not timing.is_exact(start):
                limits |= {reader: min(latest, limits.get(reader, 0)) for reader, latest in timing._limits(start)}
                timing = cls(graph, _made(graph, limits), {})
        return cls(graph, timing.made, _kept(graph, timing.made, {}))

    def made_after(self, node: Node, periods: int) -> int:
        return self.made[node] + periods * node.type.time.rate

    @cached_property
    def copying(self) -> list[Pad]:
        """The nodes that pad their start with copies of their source."""
        return [pad for pad in _pads(self.graph) if pad.left > 0 and isinstance(pad.fills[0], Copies)]

    @cached_property
    def _starts(self) -> list[Pad | FirstSteps]:
        """The nodes that need the first steps of their source."""
        kinds = (node for node in self.graph.nodes if isinstance(node, Pad | FirstSteps))
        return [node for node in kinds if isinstance(node, FirstSteps) or node in self.copying]

    def known_after(self, start: Pad | FirstSteps) -> int:
        """Returns the number of periods after which the source has made all the first steps that are needed."""
        return _known_after(start, self.made)

    def _limits(self, start: Pad | FirstSteps) -> Iterator[tuple[Node, int]]:
        """Yields each stored reader, with the most that it may have made if it is to begin only after that."""
        pending: list[Node] = [start]
        seen = set(pending)
        while pending:
            for reader in (reader for reader in self._readers[pending.pop()] if reader not in seen):
                seen.add(reader)
                if reader.is_stored:
                    yield reader, (1 - self.known_after(start)) * reader.type.time.rate
                else:
                    pending.append(reader)

    def is_exact(self, start: Pad | FirstSteps) -> bool:
        """Whether the first steps are known by the time that they are read."""
        return all(self.made[reader] <= latest for reader, latest in self._limits(start))

    @cached_property
    def _readers(self) -> dict[Node, list[Node]]:
        readers = defaultdict(list)
        for reader in self.graph.nodes:
            for read in reader.reads:
                readers[read.source].append(reader)
        return readers

    @cached_property
    def lead(self) -> int:
        """The number of periods that must be there before anything can be computed."""
        return max([1, *map(self.known_after, self._starts)])

    @cached_property
    def settled(self) -> int:
        """The number of periods after which no padding is read that a step would replace with zeros."""
        inexact = (pad for pad in self.copying if not self.is_exact(pad))
        oldest = {pad: self.made[pad] - self.kept[pad] for pad in inexact}
        return max([self.lead, *(ceil_div(pad.left - first, pad.type.time.rate) for pad, first in oldest.items())])

    @cached_property
    def warm_up(self) -> dict[Node, int]:
        """For each node that such zeros reach, the number of its first steps that they do."""
        counts: dict[Node, int] = {pad: pad.left for pad in self.copying if not self.is_exact(pad)}
        for reader, source, blocks in _links(self.graph):
            if source in counts:
                counts[reader] = max(counts.get(reader, 0), first_clear_of(blocks, counts[source]))
        return counts

    @cached_property
    def growing(self) -> list[Node]:
        """The stored nodes that keep all their steps."""
        keys = {key for node in self.graph.stored if _reads_all_past(node) for key in _keys(node)}
        return [node for node in self.graph.stored if node in keys]

    @cached_property
    def zeroed(self) -> set[Node]:
        """The stored nodes whose steps before the start must be zeros, since padding or a caller reads them."""
        padded = (zero_padded(pad) for pad in _pads(self.graph) if pad.left > 0)
        keys = (key for node in self.graph.stored for key in _keys(node))
        return {node for node in (*padded, *keys, *self.graph.outputs.values()) if node and self.made[node] < 0}


def zero_padded(pad: Pad) -> Node | None:
    """Returns the stored node whose steps before the start serve as the padding, if there is one."""
    source = pad.source
    while isinstance(source, Pad) and source.left == 0:
        source = source.source
    is_zeros = isinstance(pad.fills[0], Copies) or pad.fills[0] == 0
    return source if source.is_stored and is_zeros else None


def _known_after(start: Pad | FirstSteps, made: dict[Node, int]) -> int:
    if isinstance(start, FirstSteps):
        needed = start.span.stop
    else:
        assert isinstance(start.fills[0], Copies)
        needed = max(start.fills[0].positions) + 1
    return max(1, ceil_div(needed - made[start.source], start.source.type.time.rate))


def _pads(graph: Graph) -> list[Pad]:
    return [node for node in graph.nodes if isinstance(node, Pad)]


def _keys(node: Node) -> list[Node]:
    return [key for key in node.sources[1] if key.is_stored] if isinstance(node, Attention) else []


def _reads_all_past(node: Node) -> bool:
    return isinstance(node, Attention) and node.reads_all_past


def _links(graph: Graph) -> Iterator[tuple[Node, Node, Blocks]]:
    readers = (node for node in graph.nodes if len(node.type.times) == 1)
    return ((reader, source, blocks) for reader in readers for source, blocks in reader.links())


def _made(graph: Graph, limits: dict[Node, int]) -> dict[Node, int]:
    """No node gets ahead of its offline length. That is all that a crop at the end does."""
    numbers = {node: number for number, node in enumerate(graph.nodes) if len(node.type.times) == 1}
    most = {numbers[node]: node.type.time.offset for node in numbers}
    most |= {numbers[node]: min(limit, most[numbers[node]]) for node, limit in limits.items()}
    most |= {numbers[node]: 0 for node in graph.inputs if node in numbers}
    links = [Link(numbers[reader], numbers[source], blocks) for reader, source, blocks in _links(graph)]
    made = outputs_at_start(links, [numbers[node] for node in graph.outputs.values()], most)
    return {node: made[number] for node, number in numbers.items()}


def _kept(graph: Graph, made: dict[Node, int], copied: dict[Pad, Copies]) -> dict[Node, int]:
    kept = dict.fromkeys(made, 0)
    for held in (node for node in graph.nodes if isinstance(node, FirstSteps)):
        before = made[held.source] + (_known_after(held, made) - 1) * held.source.type.time.rate
        kept[held.source] = max(0, before - held.span.start)
    for reader, source, blocks in reversed(list(_links(graph))):
        first = made[reader] - (0 if reader.is_stored else kept[reader])
        steps = steps_kept(blocks, [first], made[source])
        if _reads_all_past(reader) and source in _keys(reader):
            assert isinstance(reader, Attention)
            steps = made[source] - first_key(reader, first)
        if isinstance(reader, Pad) and reader in copied:
            steps = max(steps, made[source] - source.type.time.offset - min(copied[reader].positions))
        kept[source] = max(kept[source], steps)
    return kept


def first_key(attention: Attention, first_query: int) -> int:
    """Returns where the keys of attention to all the past start. Each step needs one, also before the stream does."""
    return min(0, attention.band.sources(first_query).stop - 1)


def _remembered(graph: Graph) -> set[Node]:
    """Returns the nodes that reach a recurrence, steps that are held, or attention to all the past."""
    remembered = {node for node in graph.nodes if isinstance(node, Recurrence | FirstSteps) or _reads_all_past(node)}
    for node in reversed(graph.nodes):
        if node in remembered:
            remembered.update(read.source for read in node.reads)
    return remembered
