"""The gate's pass or fail."""

from dataclasses import dataclass, replace
from typing import Self

from rfcli.analysis import Analysis
from rfcli.network import Network
from rfcli.rules.judging import Findings, findings_of
from rfcli.rules.rule import Finding, Gate


@dataclass(frozen=True, repr=False)
class Verdict:
    """An analysis, what was asked of it, and what the rules have found."""

    analysis: Analysis
    gate: Gate
    judged: Findings

    @classmethod
    def on(cls, analysis: Analysis, gate: Gate) -> Self:
        latency, lookahead = analysis.worst_latency if gate.max_latency else None, None
        if latency and not gate.has_lookahead_budget and latency.samples <= (gate.max_latency or 0):
            lookahead = analysis.lookahead_in_eval  # It only follows from a budget that is kept.
        gate = replace(gate, max_lookahead=max(gate.max_lookahead, lookahead or 0))
        return cls(analysis, gate, findings_of(analysis, gate))

    @property
    def network(self) -> Network:
        return self.analysis.network

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.judged.kept

    @property
    def passed(self) -> bool:
        if any(finding.severity == "error" for finding in self.findings):
            return False
        # Passing takes proof of causality, or findings that account for the lack of it.
        return self.judged.excuse_a_leak or not (self.gate.enforced and self.gate.causal) or bool(self.within_budget)

    @property
    def within_budget(self) -> bool | None:
        return self._all_causal(self.gate.max_lookahead)

    @property
    def is_fast_enough(self) -> bool:
        """Whether a latency budget is set, and kept."""
        budget = self.gate.max_latency
        return bool(budget and (latency := self.analysis.worst_latency) and latency.samples <= budget)

    @property
    def causal(self) -> bool | None:
        """Whether all the reported layers are causal. None without a time axis, and where it is unknown."""
        return self._all_causal(0)

    def _all_causal(self, budget: int) -> bool | None:
        each = [self.analysis.is_causal(end.layer, budget) for end in self.analysis.reported]
        return False if False in each else None if None in each else True
