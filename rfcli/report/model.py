"""Everything that one run found out about one target."""

from dataclasses import dataclass

from rfcli.analysis import Analysis, Reach
from rfcli.analysis.coverage import Verdict, coverage
from rfcli.network import Network
from rfcli.network.counts import total
from rfcli.rules import Finding, Gate


@dataclass(frozen=True)
class View:
    """Which rows a table has. By default, the layers that shape the field."""

    every_layer: bool = False
    depth: int | None = None


@dataclass(frozen=True)
class Report:
    analysis: Analysis
    gate: Gate
    findings: tuple[Finding, ...]
    object_size: int | None = None

    @property
    def network(self) -> Network:
        return self.analysis.network

    @property
    def passed(self) -> bool:
        if any(finding.severity == "error" for finding in self.findings):
            return False
        # Passing takes proof of causality, not just the lack of a finding.
        asked = self.gate.enforced and self.gate.causal
        return not asked or all(self.analysis.is_causal(end.layer) for end in self.analysis.reported)

    @property
    def macs(self) -> int | None:
        return total(*(layer.macs for layer in self.network.layers))

    def narrowest(self, layer: int) -> int | None:
        """The smallest window among the axes that a target applies to."""
        widths = [self.analysis.fields[layer][axis].rf for axis in self.analysis.judged_axes]
        return None if None in widths else min(filter(None, widths))

    def object_verdict(self, layer: int) -> Verdict | None:
        """None where the local window is unknown, or says too little because attention sees past it."""
        rf = self.narrowest(layer)
        if rf is None or self.object_size is None:
            return None
        verdict = coverage(self.object_size, rf)
        fields = [self.analysis.fields[layer][axis] for axis in self.analysis.judged_axes]
        sees_further = all(field.unbounded and field.reach != Reach.LOCAL for field in fields)
        return None if sees_further and verdict != "fully seen" else verdict
