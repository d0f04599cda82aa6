"""How far past its due sample each layer reads, far from any border, and which layers cause it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from rfcli.analysis.field import Field
from rfcli.network import SAME, Edge, Network, Scan, Step, local_part
from rfcli.network.cycle import Cycle, braid, value_at

Newest = tuple[Cycle[int], ...]
"""The newest sample that each output reads. Behind a scan it can be newer than the last local tap."""


@dataclass(frozen=True)
class Overrun:
    """The share of the lookahead that one edge of a layer causes and that no crop takes back."""

    layer: int
    edge: Edge
    samples: int


class Lookahead:
    def __init__(self, network: Network, axis: int, fields: Sequence[Field]) -> None:
        self.network, self.axis, self.fields = network, axis, fields
        self.newest: list[Newest] = [(Cycle((0,), 1),)]
        self.lead: list[int | None] = [0]
        """Per layer, the newest sample less the due one. Negative where a crop has left time in hand."""
        self._edge_leads: list[list[int | None]] = [[]]
        for layer, field in zip(network.layers[1:], fields[1:]):
            edges = layer.edges if field.clock else ()
            arrivals = [_through(self.newest[edge.source], edge.steps[axis]) for edge in edges]
            leads = [_lead(newest, field) for newest in arrivals]
            self.newest.append(braid((strand for newest in arrivals for strand in newest), max))
            self.lead.append(max((lead for lead in leads if lead is not None), default=None))
            self._edge_leads.append(leads)

    def newest_sample(self, layer: int, n: int) -> int | None:
        return value_at(self.newest[layer], n, max)

    def overruns(self, reported: int) -> list[Overrun]:
        """Walks back from the reported layer. A crop pays for the nearest padding before it."""
        if (self.lead[reported] or 0) <= 0:
            return []
        credits = {reported: 0}
        found = []
        for index in range(reported, 0, -1):
            if index not in credits:
                continue
            owed = []
            for edge, lead in zip(self.network.layers[index].edges, self._edge_leads[index]):
                if lead is None:
                    continue
                added = lead - (self.lead[edge.source] or 0)
                owed.append(Overrun(index, edge, min(added, lead) - credits[index]))
                left = max(0, credits[index] - added)
                credits[edge.source] = min(left, credits.get(edge.source, left))
            worst = max(owed, key=lambda overrun: overrun.samples, default=None)
            if worst and worst.samples > 0:
                found.append(worst)
        return found[::-1]

    def delay_to_cancel(self, overrun: Overrun, *, of_output: bool) -> int:
        """By how many of its own steps to delay the layer's output, or else its input."""
        jump = self.fields[overrun.layer if of_output else overrun.edge.source].jump
        assert jump is not None
        return ceil(overrun.samples / jump)


def _through(newest: Newest, step: Step) -> Newest:
    local = local_part(step)
    if local is None:
        return ()
    if isinstance(step, Scan):
        newest = tuple(map(_running_maximum, newest))
    return newest if local == SAME else tuple(strand.through(local, max) for strand in newest)


def _running_maximum(strand: Cycle[int]) -> Cycle[int]:
    count = len(strand.phases)
    best: int | None = None
    maxima = []
    for n in range(-count, count):
        value = strand.at(n)
        if value is not None and (best is None or value > best):
            best = value
        maxima.append(best)
    return Cycle(tuple(maxima[count:]), strand.advance)


def _lead(newest: Newest, field: Field) -> int | None:
    assert field.clock is not None
    samples = ((n, value_at(newest, n, max)) for n in field.telling_outputs)
    return max((sample - field.clock.due(n) for n, sample in samples if sample is not None), default=None)
