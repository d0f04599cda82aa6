"""Derives what each position of the stream reads from what each cell of one call reads.

A layer with p positions in each call has positions 0 to p - 1 in this call, -p to -1 in the call before, and so on. A
state's cell reads what was put into it one call earlier. If that leads back to the same cell, it reads all the past.

The choice of which cells become a layer's positions affects only the layer's row in the report. A cell that is left out
passes its dependencies on unchanged.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from typing import Any

import networkx

from rfcli.frontends.pytorch.trace.flow.call_tables import Table
from rfcli.frontends.pytorch.trace.flow.positions import EMPTY, Positions, solid
from rfcli.frontends.pytorch.trace.stateful.one_call import TracedCall
from rfcli.model.stepwise import Chunking
from rfcli.network import INPUT


class Extent(IntEnum):
    """Whether a set of positions is meant as it is, or stands for the whole past up to its last position."""

    WINDOW = 0
    """Just the positions that are listed."""
    PAST = 1
    """Every position up to the one that is listed."""
    LEARNED_PAST = 2


Reads = dict[tuple[int, Extent], Positions]
"""The positions that something reads, by source layer and extent."""
Cell = tuple[int, int]
"""A layer, and one of its cells."""


@dataclass
class StreamLayer:
    """A layer of the stream, described by its positions in one call."""

    rows: list[Reads]
    """What each position of one call reads."""
    newest: list[int]
    """The newest input sample that each position depends on."""
    overhang: int = 0
    """How many steps of the next call this call also computes, since chunks overlap."""
    absorbed: list[int] = field(default_factory=list)
    """The traced layers that got no positions, and whose cost this layer takes over."""

    @property
    def period(self) -> int:
        return len(self.rows)


class Solver:
    """Resolves the tables of one call, through the states, into the layers of the stream."""

    def __init__(self, call: TracedCall, chunking: Chunking) -> None:
        self.layers = {INPUT: StreamLayer([{}] * chunking.hop, list(range(chunking.hop)))}
        """The solved layers, in topological order."""
        self._call, self._made, self._pending = call, call.builder.made, call.builder.pending.layers
        self._chunking, self._states = chunking, set(self._made.states.values())
        self._shifted = {INPUT: 0}
        """The layers in which every cell is a position, each with the index of the cell at position 0."""
        self._cells: dict[Cell, Reads] = {}
        """For each cell of the other layers, the stream positions that it resolves to."""
        self._known: dict[tuple[int, Positions], Reads] = {}
        self._unplaced: list[int] = []

    def solve(self, returned: Iterable[int]) -> None:
        """Solves every layer. `returned` lists the layers that the outputs read."""
        graph, outputs = self._graph(), set(returned)
        for group, is_cycle in _components_in_order(graph):
            layers = sorted(node for node in group if isinstance(node, int))
            if is_cycle:
                self._solve_cycle([cell for node in group for cell in self._cells_of(node)])
            elif not layers:
                self._solve_cell(*group)
            self._known.clear()  # The layers of a cycle have been read cell by cell, and now get positions.
            for layer in layers:
                if is_cycle and layer not in outputs and graph[layer].keys() <= group:
                    self._unplaced.append(layer)
                elif layer != INPUT:
                    self._place(layer, self.rows_of(self._table(layer), self._size(layer)))

    def _graph(self) -> Any:
        """Builds the dependency graph. A state has a node per cell, since one tensor may hold many layers' caches."""
        graph = networkx.DiGraph()
        for layer in range(len(self._pending)):
            if layer in self._states:
                for cell in self._cells_of(layer):
                    graph.add_node(cell)
                    graph.add_edges_from((node, cell) for read in self._read_by(cell) for node in self._nodes(*read))
                continue
            graph.add_node(layer)
            for source, rows in self._table(layer).items():
                read = reduce(Positions.joined, rows) if source in self._states else solid(0, 1)
                graph.add_edges_from((node, layer) for node in self._nodes(source, read))
        return graph

    def _nodes(self, layer: int, cells: Positions) -> Iterable[Hashable]:
        return ((layer, cell) for cell in cells.listed()) if layer in self._states else [layer]

    def _size(self, layer: int) -> int:
        return self._pending[layer].size[0] or 1

    def _cells_of(self, node: int | Cell) -> list[Cell]:
        return [(node, cell) for cell in range(self._size(node))] if isinstance(node, int) else [node]

    def _table(self, layer: int) -> Table:
        """Returns a layer's table. A layer that the tracer made without a table reads all cells of its sources."""
        if layer not in self._made.tables:
            sources = [] if self.unknown_because(layer) else [edge.source for edge in self._pending[layer].edges]
            self._made.tables[layer] = {source: [solid(0, self._size(source))] for source in sources}
        return self._made.tables[layer]

    def unknown_because(self, layer: int) -> str | None:
        return next(filter(None, (edge.steps[0].unknown_because for edge in self._pending[layer].edges)), None)

    def _read_by(self, cell: Cell) -> Iterator[tuple[int, Positions]]:
        return ((source, rows[cell[1]]) for source, rows in self._table(cell[0]).items() if rows[cell[1]].bits)

    def _solve_cell(self, cell: Cell) -> None:
        reads = _joined(self._resolved(*read) for read in self._read_by(cell))
        self._cells[cell] = self._shifted_by_calls(reads, -1) if cell[0] in self._states else reads

    def _solve_cycle(self, cells: list[Cell]) -> None:
        """Solves layers that read each other through states. Cell by cell, they may still form no cycle."""
        graph, layers = networkx.DiGraph(), {layer for layer, _ in cells}
        graph.add_nodes_from(cells)
        for cell in cells:
            inner = ((source, at) for source, read in self._read_by(cell) if source in layers for at in read.listed())
            graph.add_edges_from((source, cell) for source in inner if source in graph)
        for group, is_cycle in _components_in_order(graph):
            if is_cycle:
                self._solve_recurrence(group)
            for cell in sorted(cell for cell in group if cell not in self._cells):
                self._solve_cell(cell)

    def _solve_recurrence(self, cells: set[Cell]) -> None:
        """Lets the states on a cycle read all the past of whatever enters the cycle."""
        layers, entering = {layer for layer, _ in cells}, list[Reads]()
        for source, read in {read for cell in cells for read in self._read_by(cell)}:
            if source in layers:
                entering += (self._cells[source, at] for at in read.listed() if (source, at) not in cells)
            else:
                entering.append(self._resolved(source, read))
        is_learned = any(layer in self._call.growing or self._pending[layer].params for layer in layers) or any(
            operation.learned or operation.weighted for layer in layers if (operation := self._pending[layer].operation)
        )
        extent = Extent.LEARNED_PAST if is_learned else Extent.PAST
        past = _joined({(source, max(old, extent)): read} for (source, old), read in _joined(entering).items())
        self._cells |= dict.fromkeys(
            (cell for cell in cells if cell[0] in self._states), self._shifted_by_calls(_tidied(past), -1)
        )

    def _resolved(self, source: int, cells: Positions) -> Reads:
        """Returns the stream positions that these cells of a layer resolve to."""
        if source in self._shifted:
            return {(source, Extent.WINDOW): cells.shifted(-self._shifted[source])}
        if cells.bits == 1:
            return self._cells[source, cells.first]
        if (source, cells) not in self._known:
            self._known[source, cells] = _joined(self._cells[source, cell] for cell in cells.listed())
        return self._known[source, cells]

    def _shifted_by_calls(self, reads: Reads, calls: int) -> Reads:
        """Shifts the positions forward in time by a number of calls, which may be negative."""
        return {key: read.shifted(calls * self.layers[key[0]].period) for key, read in reads.items()}

    def rows_of(self, table: Table, size: int) -> list[Reads]:
        """Resolves a table into the stream positions that each of its `size` cells reads."""
        each = ([self._resolved(source, row) if row.bits else {} for row in rows] for source, rows in table.items())
        return [_tidied(_joined(parts)) for parts in zip(*each)] or [{}] * size

    def newest(self, reads: Reads) -> int:
        """Returns the newest input sample that these reads depend on; -1 if there are no reads."""
        return max((self.newest_of(source, read.last) for (source, _), read in reads.items()), default=-1)

    def newest_of(self, layer: int, position: int) -> int:
        """Returns the newest input sample that one position of a layer depends on."""
        calls, phase = divmod(position, self.layers[layer].period)
        return self.layers[layer].newest[phase] + calls * self._chunking.hop

    def add(self, layer: int, rows: list[Reads], overhang: int = 0) -> None:
        self.layers[layer] = StreamLayer(rows, list(map(self.newest, rows)), overhang, self._unplaced)
        self._unplaced = []

    def _place(self, layer: int, rows: list[Reads]) -> None:
        """Makes a stream layer from the cells that are consecutive time steps. The others pass their reads on."""
        if layer not in self._made.along_time and all(row == rows[0] for row in rows):
            self.add(layer, rows[:1])
            self._cells |= {cell: {(layer, Extent.WINDOW): solid(0, 1)} for cell in self._cells_of(layer)}
            return
        period = self._period(layer, rows)
        # The cells before the first that reads this chunk are recomputed steps of the previous call.
        start = next((cell for cell, row in enumerate(rows[:-period]) if self.newest(row) >= 0), len(rows) - period)
        placed = rows[start : start + period]
        if not self._follow_in_time(placed):
            self._cells |= dict(zip(self._cells_of(layer), rows))
            self._unplaced.append(layer)
            return
        self.add(layer, placed, len(rows) - start - period if self._chunking.hop < self._chunking.chunk else 0)
        outside = (*range(start), *range(start + period, len(rows)))
        apart = {
            cell
            for cell in outside
            if rows[cell] != self._shifted_by_calls(placed[(cell - start) % period], (cell - start) // period)
        }
        if not apart:
            self._shifted[layer] = start
            return
        for cell, row in enumerate(rows):
            self._cells[layer, cell] = row if cell in apart else {(layer, Extent.WINDOW): solid(cell - start, 1)}

    def _follow_in_time(self, rows: Sequence[Reads]) -> bool:
        """Whether the rows can be the time steps of one call. One query's scores advance too, but over many calls."""
        hop, newest = self._chunking.hop, list(map(self.newest, rows))
        if not all(rows) or (hop % len(rows) and len(rows) % hop) or newest != sorted(newest):
            return False
        ends = {key: [row[key].last for row in rows if key in row] for key in {key for row in rows for key in row}}
        return all(max(lasts) - min(lasts) <= self.layers[source].period for (source, _), lasts in ends.items())

    def _period(self, layer: int, rows: Sequence[Reads]) -> int:
        """Finds how many of a layer's cells are new in each call."""
        sources = [source for source in self._table(layer) if source in self.layers]
        if sources and (step := self._made.transposed.get(layer)):
            return min(len(rows), step.stride * max(self.layers[source].period for source in sources))
        for source in sources:
            if self._size(source) == len(rows) and source in self._made.along_time:
                return self.layers[source].period
        next_call = self._shifted_by_calls(rows[0], 1)
        for period in (cell for cell in range(1, len(rows)) if rows[cell] == next_call):
            if all(later == self._shifted_by_calls(row, 1) for row, later in zip(rows, rows[period:])):
                return period
        return len(rows)


def _components_in_order(graph: Any) -> Iterator[tuple[set[Any], bool]]:
    """Yields the strongly connected components in topological order, each with whether it is a cycle."""
    groups = networkx.condensation(graph)
    members: dict[int, set[Any]] = dict(groups.nodes(data="members"))

    def running_order(group: int) -> int:
        return min((node for node in members[group] if isinstance(node, int)), default=INPUT)

    for group in networkx.lexicographical_topological_sort(groups, running_order):
        first = next(iter(members[group]))
        yield members[group], len(members[group]) > 1 or graph.has_edge(first, first)


def _joined(parts: Iterable[Reads]) -> Reads:
    total: Reads = {}
    for part in parts:
        for key, read in part.items():
            total[key] = total[key].joined(read) if key in total else read
    return total


def _tidied(reads: Reads) -> Reads:
    """Normalises reads in place: a source's past absorbs the window positions that follow it without a gap."""
    for source in {source for source, extent in reads if extent}:
        pasts = {extent: reads.pop((source, extent)) for extent in Extent if extent and (source, extent) in reads}
        newest, window = max(past.last for past in pasts.values()), reads.pop((source, Extent.WINDOW), EMPTY)
        rest = _after(window, newest)
        if rest.bits and rest.first == newest + 1:
            newest += (~rest.bits & (rest.bits + 1)).bit_length() - 1
            rest = _after(rest, newest)
        reads[source, max(pasts)] = solid(newest, 1)
        if rest.bits:
            reads[source, Extent.WINDOW] = rest
    return reads


def _after(positions: Positions, last: int) -> Positions:
    start = last + 1
    return positions.shifted(-start).clipped(max(0, positions.last - last)).shifted(start) if positions.bits else EMPTY
