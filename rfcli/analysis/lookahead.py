"""How far past its due sample each layer reads, far from any border."""

from collections.abc import Sequence
from math import gcd

from rfcli.analysis.field import Field
from rfcli.network import SAME, Network, Reach, Step
from rfcli.network.cycle import Cycle, value_at

Newest = tuple[Cycle[int], ...]
"""The newest input sample that each output reads. After a scan it can be newer than the last local tap."""


class Lookahead:
    """For each layer, the newest sample that its outputs read on the time axis, and its lead over the due sample."""

    def __init__(self, network: Network, axis: int, fields: Sequence[Field]) -> None:
        self.network, self.axis, self.fields = network, axis, fields
        self.newest: list[Newest] = [(Cycle((0,), 1),)]
        self.lead: list[int | None] = [0]
        """For each layer, the largest newest sample minus due sample. Negative where a crop has left slack."""
        self.edge_leads: list[list[int | None]] = [[]]
        for layer, field in zip(network.layers[1:], fields[1:]):
            edges = layer.edges if field.length_fn and not field.lost_window else ()
            arrivals = [_through(self.newest[edge.source], fields[edge.source], edge.steps[axis]) for edge in edges]
            leads = [_lead(newest, field) for newest in arrivals]
            merged = field.in_step([component for newest in arrivals for component in newest], max)
            self.newest.append(_within_the_input(merged, field) if field.at_one_size else merged)
            self.lead.append(max((lead for lead in leads if lead is not None), default=None))
            self.edge_leads.append(leads)

    def lead_in_chunks(self, layer: int, chunk: int) -> int | None:
        """Returns the lead when each output is due only at the end of the chunk that holds its due sample."""
        field = self.fields[layer]
        if chunk == 1 or field.length_fn is None:
            return self.lead[layer]
        # Over many periods, a phase falls on every chunk offset that the gcd of period and chunk allows.
        period = chunk if field.drifts else int(len(field.outputs_of_every_phase) * field.length_fn.jump)
        return _lead(self.newest[layer], field, gcd(period, chunk))

    def newest_sample(self, layer: int, n: int) -> int | None:
        return value_at(self.newest[layer], n, max)


def _within_the_input(newest: Newest, field: Field) -> Newest:
    """Clips the samples to the input's end. The period is the whole axis, so right padding would wrap to the start."""
    if not (field.size and field.input_size):
        return newest
    last = field.input_size - 1
    return tuple(
        Cycle(tuple(phase and min(phase, last) for phase in component.phases), component.advance)
        for component in newest
    )


def _through(newest: Newest, source: Field, step: Step) -> Newest:
    local = step.local
    if local is None:
        return ()
    if step.reach == Reach.PAST:
        newest = tuple(map(_running_maximum, newest))
    return newest if local == SAME else source.cycles_through(newest, local, max)


def _running_maximum(component: Cycle[int]) -> Cycle[int]:
    count = len(component.phases)
    best: int | None = None
    maxima = []
    for n in range(-count, count):
        value = component.at(n)
        if value is not None and (best is None or value > best):
            best = value
        maxima.append(best)
    return Cycle(tuple(maxima[count:]), component.advance)


def _lead(newest: Newest, field: Field, chunk: int = 1) -> int | None:
    assert field.length_fn is not None
    samples = ((n, value_at(newest, n, max)) for n in field.outputs_of_every_phase)
    return max((sample - field.length_fn.due(n, chunk) for n, sample in samples if sample is not None), default=None)
