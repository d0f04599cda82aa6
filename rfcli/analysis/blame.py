"""Shares a network's lookahead out among the layers that cause it."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil

from rfcli.analysis.lookahead import Lookahead
from rfcli.network import Edge, LocalStep

_NONE = Fraction(0)


@dataclass(frozen=True)
class Overrun:
    """The share of the lookahead that one edge of a layer causes and that no crop takes back."""

    layer: int
    edge: Edge
    samples: Fraction

    def upsamples(self, timing: Lookahead) -> bool:
        step = self.edge.steps[timing.axis].local
        return bool(step and step.upsamples and (step.rate != 1 or step.kernel_size == 1))

    def delay_to_cancel(self, timing: Lookahead, *, of_output: bool) -> int:
        """Counts by how many of its own steps to delay the layer's output, or else its input."""
        jump = timing.fields[self.layer if of_output else self.edge.source].jump
        assert jump is not None
        return ceil(self.samples / jump)


@dataclass(frozen=True)
class _Balance:
    """What the layers between here and the reported one leave for earlier layers to settle."""

    credit: Fraction = _NONE
    """Samples cropped on the right that no padding has used up."""
    phase_debt: Fraction = _NONE
    """Lookahead that came and went with no padding to explain it. It is the doing of upsampling further up."""

    @property
    def owed(self) -> Fraction:
        return self.phase_debt - self.credit


def overruns(timing: Lookahead, reported: int) -> list[Overrun]:
    """Walks back from the reported layer. A crop pays for the nearest padding before it."""
    if (timing.lead[reported] or 0) <= 0:
        return []
    balances = {reported: _Balance()}
    found = []
    for index in range(reported, 0, -1):
        shares = []
        for edge, lead in zip(timing.network.layers[index].edges, timing.edge_leads[index]):
            if index in balances and lead is not None:
                samples, balance = _settle(timing, index, edge, lead, balances[index])
                shares.append(Overrun(index, edge, samples))
                balances[edge.source] = max(balance, balances.get(edge.source, balance), key=lambda one: one.owed)
        worst = max(shares, key=lambda overrun: overrun.samples, default=None)
        if worst and worst.samples > 0:
            found.append(worst)
    return _at_the_crops(timing, found[::-1], reported)


def _at_the_crops(timing: Lookahead, found: list[Overrun], reported: int) -> list[Overrun]:
    """Moves the blame from a window with a surplus at its end to the crop that takes that off the start instead."""
    layers, readers = timing.network.layers, dict[int, list[tuple[int, Edge]]]()
    for index in timing.network.feeding([reported]):
        for edge in layers[index].edges:
            readers.setdefault(edge.source, []).append((index, edge))

    def crops_after(overrun: Overrun) -> list[Overrun]:
        """Gives the crops of the start that every way on meets, while the padding on the left pays for each window."""
        crops, pending, seen = [], [(overrun.layer, overrun.edge, 0)], set()
        while pending:
            index, edge, shift = pending.pop()
            step = edge.steps[timing.axis].local
            is_first = index == overrun.layer
            if step and not is_first and step.kernel_size == step.rate == 1 and step.crops[0]:
                crops.append(Overrun(index, edge, step.crops[0] * (timing.fields[edge.source].jump or 1)))
                continue
            if not step or not (is_first or _only_uses_padding(step)):
                return []
            shift += max(step.sources(0), default=0)
            if shift > 0 or index not in readers:
                return []
            if (index, shift) not in seen:
                seen.add((index, shift))
                pending += [(reader, read_edge, shift) for reader, read_edge in readers[index]]
        return crops

    by_layer: dict[int, Overrun] = {}
    for overrun in found:
        crops = crops_after(overrun)
        moved = min([overrun.samples, *(crop.samples for crop in crops)]) if crops else _NONE
        for share in (
            *(replace(crop, samples=moved) for crop in crops),
            replace(overrun, samples=overrun.samples - moved),
        ):
            if share.samples:
                by_layer[share.layer] = max(share, by_layer.get(share.layer, share), key=lambda one: one.samples)
    return [by_layer[index] for index in sorted(by_layer)]


def _only_uses_padding(step: LocalStep) -> bool:
    """Whether it keeps the rate, and neither pads nor crops."""
    starts_at_once = step.rate == 1 and min(step.sources(0), default=1) == 0
    return starts_at_once and step.sets_length and max(step.sources(0)) + 1 == step.needs(1)


def _settle(timing: Lookahead, index: int, edge: Edge, lead: int, later: _Balance) -> tuple[Fraction, _Balance]:
    """Splits the lookahead on an edge into the edge's own share, and the balance that it hands to its source."""
    step, jump = edge.steps[timing.axis].local, timing.fields[edge.source].jump
    assert step is not None and jump is not None
    lead_before = timing.lead[edge.source] or 0
    debt = later.phase_debt + lead - lead_before
    is_plain = step.cycle[0] == 1 and step.cycle[1] * step.rate == 1 and step.sets_length
    if not is_plain or timing.network.layers[index].measured_length_fns:
        share, debt = debt, _NONE
    else:
        share = (max(step.sources(0)) + 1 - step.needs(1)) * jump
        debt -= share
    credit = later.credit
    if len(timing.network.layers[index].edges) > 1 and debt < later.phase_debt:
        # A merge waits for its slowest branch, which buys the others time as a crop does.
        credit, debt = credit + later.phase_debt - debt, later.phase_debt
    in_hand = max(0, -lead_before)
    return share - in_hand - credit, _Balance(max(_NONE, credit - share), debt)
