"""Shares a network's lookahead out among the layers that cause it."""

from dataclasses import dataclass
from fractions import Fraction
from math import ceil

from rfcli.analysis.lookahead import Lookahead
from rfcli.network import Edge

_NONE = Fraction(0)


@dataclass(frozen=True)
class Overrun:
    """The share of the lookahead that one edge of a layer causes and that no crop takes back."""

    layer: int
    edge: Edge
    samples: Fraction

    def upsamples(self, timing: Lookahead) -> bool:
        step = self.edge.steps[timing.axis].local
        return bool(step and step.upsamples)

    def delay_to_cancel(self, timing: Lookahead, *, of_output: bool) -> int:
        """Counts by how many of its own steps to delay the layer's output, or else its input."""
        jump = timing.fields[self.layer if of_output else self.edge.source].jump
        assert jump is not None
        return ceil(self.samples / jump)


@dataclass(frozen=True)
class _Ledger:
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
    ledgers = {reported: _Ledger()}
    found = []
    for index in range(reported, 0, -1):
        shares = []
        for edge, lead in zip(timing.network.layers[index].edges, timing.edge_leads[index]):
            if index in ledgers and lead is not None:
                samples, ledger = _settle(timing, index, edge, lead, ledgers[index])
                shares.append(Overrun(index, edge, samples))
                ledgers[edge.source] = max(ledger, ledgers.get(edge.source, ledger), key=lambda one: one.owed)
        worst = max(shares, key=lambda overrun: overrun.samples, default=None)
        if worst and worst.samples > 0:
            found.append(worst)
    return found[::-1]


def _settle(timing: Lookahead, index: int, edge: Edge, lead: int, later: _Ledger) -> tuple[Fraction, _Ledger]:
    """Splits the lookahead on an edge into the edge's own share, and the ledger that it hands to its source."""
    step, jump = edge.steps[timing.axis].local, timing.fields[edge.source].jump
    assert step is not None and jump is not None
    lead_before = timing.lead[edge.source] or 0
    debt = later.phase_debt + lead - lead_before
    if step.cycle[0] > 1 or step.cycle[1] * step.rate != 1 or timing.network.layers[index].measured_clocks:
        own, debt = debt, _NONE
    else:
        own = (max(step.sources(0)) + 1 - step.needs(1)) * jump
        debt -= own
    credit = later.credit
    if len(timing.network.layers[index].edges) > 1 and debt < later.phase_debt:
        # A merge waits for its slowest branch, which buys the others time as a crop does.
        credit, debt = credit + later.phase_debt - debt, later.phase_debt
    in_hand = max(0, -lead_before)
    return own - in_hand - credit, _Ledger(max(_NONE, credit - own), debt)
