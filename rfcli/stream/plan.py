"""The plan for streaming a network: each layer's outputs per hop, its delay, and what it caches between hops.

After `t` hops, a layer has produced its outputs below `t · per_hop − delay`, and each layer that reads them has cached
only the last `steps`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from math import lcm
from typing import Literal

import numpy as np

from rfcli.analysis.connections import Flags
from rfcli.analysis.run import Analysis
from rfcli.errors import RfcliError
from rfcli.network import INPUT, Edge, LocalStep, Reach, Role
from rfcli.network.tables import NO_SOURCE, Table, endless_table
from rfcli.stream.schedule import Link, first_clear_of, outputs_at_start, steps_kept

MOST_STEPS_PER_HOP = 1 << 22

Kind = Literal["window", "delay", "state", "growing"]


@dataclass(frozen=True)
class Obstacle:
    """A layer that keeps the network from being streamed, and the reason."""

    layer: int
    reason: str


@dataclass(frozen=True)
class Cache:
    """What a layer keeps of one of its inputs from one hop to the next."""

    layer: int
    source: int
    kind: Kind
    steps: int | None
    """The number of steps that are kept; None for a state, and for a cache of the whole past."""
    numbers: int | None
    """The number of values for one row of the batch; for a growing cache, the number added with each hop."""


@dataclass(frozen=True)
class StreamPlan:
    hop: int
    per_hop: dict[int, int]
    delay: dict[int, int]
    """Each layer's delay, in its own steps. It is negative where left padding is available before the signal."""
    warm_up: dict[int, int]
    """For each layer, the number of outputs at the start that read the caches' initial contents."""
    caches: tuple[Cache, ...]


def least_hop(analysis: Analysis, layers: list[int], axis: int) -> int:
    """Returns the smallest shift of the input that moves each of these layers by whole periods."""
    fields = (analysis.fields[index][axis] for index in layers)
    return lcm(*(cycle.advance for field in fields for cycle in (field.length_fn, *field.components) if cycle))


def plan_of(analysis: Analysis, hop: int | None = None) -> StreamPlan | Obstacle:
    """Plans the stream up to the reported layers. The hop is the least possible, unless one is given."""
    assert analysis.timing is not None
    if obstacle := next(_obstacles(analysis), None):
        return obstacle
    network, fields, order = analysis.network, analysis.timing.fields, analysis.feeding_reported()
    least = least_hop(analysis, order, analysis.timing.axis)
    if hop and hop % least:
        raise RfcliError(f"{network.name}: a chunk of {hop} is no multiple of the hop, which is {least}")
    per_hop = {index: int((hop or least) / (fields[index].jump or 1)) for index in order}
    if max(per_hop.values()) > MOST_STEPS_PER_HOP:
        raise RfcliError(f"{network.name}: one hop has more than the limit of {MOST_STEPS_PER_HOP:,} steps")
    return _Planner(analysis, per_hop).plan()


def _obstacles(analysis: Analysis) -> Iterator[Obstacle]:
    timing, layers = analysis.timing, analysis.network.layers
    assert timing is not None
    for end in (end.layer for end in analysis.reported):
        field = timing.fields[end]
        if field.reach > Reach.PAST:
            why = "cannot be modelled" if field.reach == Reach.UNKNOWN else "reads the whole time axis"
            yield Obstacle(field.reach_from or end, why)
        for leak in (leak for leak in analysis.border_leaks[end] if leak.ahead is None):
            yield Obstacle(leak.layer, "copies the end of the input to its start")
    for index in analysis.feeding_reported():
        steps = (step.local for step in layers[index].along(timing.axis))
        if timing.fields[index].drifts or any(
            not step or not step.repeats or step.rate != Fraction(*step.cycle) for step in steps
        ):
            yield Obstacle(index, "reads by a pattern that changes with the input's length")


class _Planner:
    def __init__(self, analysis: Analysis, per_hop: dict[int, int]) -> None:
        self.layers, self.time, self.per_hop = analysis.network.layers, analysis.network.time_axis or 0, per_hop
        self.ends = {end.layer for end in analysis.reported}
        self.edges = [(index, edge) for index in per_hop for edge in self.layers[index].edges]

    def plan(self) -> StreamPlan:
        links = [Link(index, edge.source, self._local(edge)) for index, edge in self.edges]
        made, warm_up = outputs_at_start(links, self.ends, {INPUT: 0}), dict.fromkeys(self.per_hop, 0)
        for link in links:
            warm_up[link.reader] = max(warm_up[link.reader], first_clear_of(link.pattern, warm_up[link.source]))
        delay = {index: -count for index, count in made.items()}
        return StreamPlan(self.per_hop[INPUT], self.per_hop, delay, warm_up, tuple(self._caches(made))[::-1])

    def _local(self, edge: Edge) -> LocalStep:
        step = edge.steps[self.time].local
        assert step is not None
        return step

    def _caches(self, made: dict[int, int]) -> Iterator[Cache]:
        """Yields the caches from the last to the first. An output that no later layer reads needs none."""
        needed: dict[int, Flags] = {index: np.full(count, index in self.ends) for index, count in self.per_hop.items()}
        kept: dict[tuple[int, int], int] = {}
        for index, edge in reversed(self.edges):
            outputs = np.arange(made[index], made[index] + self.per_hop[index])
            outputs = outputs[needed[index][outputs % self.per_hop[index]]]
            table = endless_table(self._local(edge), outputs)
            read: Table = table[table != NO_SOURCE]
            needed[edge.source][read % self.per_hop[edge.source]] = True
            needed[edge.source] |= edge.steps[self.time].reach == Reach.PAST
            steps = steps_kept(self._local(edge), outputs.tolist(), made[edge.source])
            kept[index, edge.source] = max(steps, kept.get((index, edge.source), 0))
        for index in reversed(self.per_hop):
            scanned = [edge for edge in self.layers[index].edges if edge.steps[self.time].reach == Reach.PAST]
            memory = [self._memory(index, scanned)] if scanned else []
            yield from memory
            in_full = {edge.source for edge in scanned if memory[0].kind == "growing"}
            for source in dict.fromkeys(edge.source for edge in reversed(self.layers[index].edges)):
                if kept[index, source] and source not in in_full:
                    yield self._window(index, source, kept[index, source])

    def _window(self, index: int, source: int, steps: int) -> Cache:
        edges = [edge for edge in self.layers[index].edges if edge.source == source]
        is_delay = (
            len(edges) == 1 and self._local(edges[0]).cycle == (1, 1) and len(self._local(edges[0]).sources(0)) == 1
        )
        size = self._step_size(index, [source], is_operand=not is_delay and self.layers[index].role != Role.RECURRENCE)
        return Cache(index, source, "delay" if is_delay else "window", steps, size and steps * size)

    def _memory(self, index: int, scanned: list[Edge]) -> Cache:
        """Returns the cache of a layer that reads the whole past: a state, or a cache that grows."""
        layer, sources = self.layers[index], list(dict.fromkeys(edge.source for edge in scanned))
        if layer.role in (Role.ATTENTION, Role.PRODUCT, Role.DENSE, Role.CONVOLUTION, Role.SPECTRAL):
            size = self._step_size(index, sources, is_operand=True)
            return Cache(index, sources[0], "growing", None, size and size * self.per_hop[sources[0]])
        if layer.role == Role.RECURRENCE:
            return Cache(index, sources[0], "state", None, layer.held)
        # A loop in Python does not tell which of its tensors it carries along.
        is_running = layer.type.startswith(("cum", "logcum"))
        return Cache(index, sources[0], "state", None, self._step_size(index, [index]) if is_running else None)

    def _step_size(self, index: int, sources: list[int], *, is_operand: bool = False) -> int | None:
        """Counts the values in one step of `sources`; with `is_operand`, only in the part that layer `index` reads."""
        length, layer = self.layers[sources[0]].size[self.time] or 1, self.layers[index]
        if is_operand and layer.held:
            windowed = {edge.source for edge in layer.edges if len(self._local(edge).sources(0)) > 1}
            return layer.held // length // max(1, len(windowed))
        counts = [self.layers[source].elements for source in sources]
        return None if None in counts else sum(count or 0 for count in counts) // length
