"""Attributes a network's lookahead to the layers that cause it."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil

from rfcli.analysis.lookahead import Lookahead
from rfcli.network import Edge, LocalStep, Role

_ZERO = Fraction(0)


@dataclass(frozen=True)
class Overrun:
    """The share of the lookahead that one edge of a layer causes and that no crop cancels."""

    layer: int
    edge: Edge
    samples: Fraction

    def upsamples(self, timing: Lookahead) -> bool:
        step = self.edge.steps[timing.axis].local
        return bool(step and step.upsamples and (step.rate != 1 or step.kernel_size == 1))

    def delay_to_cancel(self, timing: Lookahead, *, of_output: bool) -> int:
        """Returns the delay that cancels this share, in steps of the layer's output or else of its input."""
        jump = timing.fields[self.layer if of_output else self.edge.source].jump
        assert jump is not None
        return ceil(self.samples / jump)


@dataclass(frozen=True)
class _Balance:
    """The totals that the walk back from the reported layer passes on to earlier layers."""

    credit: Fraction = _ZERO
    """The samples cropped on the right that have not yet been offset against padding."""
    phase_debt: Fraction = _ZERO
    """The change in lookahead that no padding explains, which is attributed to upsampling in an earlier layer."""

    @property
    def owed(self) -> Fraction:
        return self.phase_debt - self.credit


def overruns(timing: Lookahead, reported: int) -> list[Overrun]:
    """Returns each layer's share of the reported layer's lookahead. A crop cancels the nearest padding before it."""
    if (timing.lead[reported] or 0) <= 0:
        return []
    balances = {reported: _Balance()}
    worst_per_layer = []
    for index in range(reported, 0, -1):
        shares = []
        for edge, lead in zip(timing.network.layers[index].edges, timing.edge_leads[index]):
            if index in balances and lead is not None:
                samples, balance = _split_lookahead(timing, index, edge, lead, balances[index])
                shares.append(Overrun(index, edge, samples))
                balances[edge.source] = max(
                    balance, balances.get(edge.source, balance), key=lambda candidate: candidate.owed
                )
        worst = max(shares, key=lambda overrun: overrun.samples, default=None)
        if worst and worst.samples > 0:
            worst_per_layer.append(worst)
    return _moved_to_start_crops(timing, worst_per_layer[::-1], reported)


def _moved_to_start_crops(timing: Lookahead, found: list[Overrun], reported: int) -> list[Overrun]:
    """Moves the blame from a window with surplus outputs to a later crop that trims the start instead of the end."""
    layers, readers = timing.network.layers, dict[int, list[tuple[int, Edge]]]()
    for index in timing.network.feeding([reported]):
        for edge in layers[index].edges:
            readers.setdefault(edge.source, []).append((index, edge))

    def crops_after(overrun: Overrun) -> list[Overrun]:
        """Returns the start crops on the paths from the overrun; empty unless every path reaches one.

        The left padding must also cover each window before the crop.
        """
        crops, pending, seen = [], [(overrun.layer, overrun.edge, 0)], set()
        while pending:
            index, edge, shift = pending.pop()
            step = edge.steps[timing.axis].local
            is_first = index == overrun.layer
            if layers[index].role == Role.ALIGNMENT:  # Its crop only undoes a delay, and has a share of its own.
                return []
            if step and not is_first and step.kernel_size == step.rate == 1 and step.crops[0]:
                crops.append(Overrun(index, edge, step.crops[0] * (timing.fields[edge.source].jump or 1)))
                continue
            if not step or not (is_first or _is_unpadded_unit_stride(step)):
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
        moved = min([overrun.samples, *(crop.samples for crop in crops)]) if crops else _ZERO
        for share in (
            *(replace(crop, samples=moved) for crop in crops),
            replace(overrun, samples=overrun.samples - moved),
        ):
            if share.samples:
                by_layer[share.layer] = max(
                    share, by_layer.get(share.layer, share), key=lambda candidate: candidate.samples
                )
    return [by_layer[index] for index in sorted(by_layer)]


def _is_unpadded_unit_stride(step: LocalStep) -> bool:
    """Whether the step keeps the rate, and neither pads nor crops."""
    starts_at_once = step.rate == 1 and min(step.sources(0), default=1) == 0
    return starts_at_once and step.sets_length and max(step.sources(0)) + 1 == step.needs(1)


def _split_lookahead(
    timing: Lookahead, index: int, edge: Edge, lead: int, later: _Balance
) -> tuple[Fraction, _Balance]:
    """Splits the lookahead on an edge into the edge's own share and the balance that it passes to its source."""
    step, jump = edge.steps[timing.axis].local, timing.fields[edge.source].jump
    assert step is not None and jump is not None
    lead_before = timing.lead[edge.source] or 0
    debt = later.phase_debt + lead - lead_before
    is_plain = step.cycle[0] == 1 and step.cycle[1] * step.rate == 1 and step.sets_length
    if not is_plain or timing.network.layers[index].measured_length_fns:
        share, debt = debt, _ZERO
    else:
        share = (max(step.sources(0)) + 1 - step.needs(1)) * jump
        debt -= share
    credit = later.credit
    if len(timing.network.layers[index].edges) > 1 and debt < later.phase_debt:
        # A merge waits for its slowest branch, which gives the other branches slack, as a crop does.
        credit, debt = credit + later.phase_debt - debt, later.phase_debt
    slack = max(0, -lead_before)
    return share - slack - credit, _Balance(max(_ZERO, credit - share), debt)
