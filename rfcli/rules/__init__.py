"""Findings from an analysis: one record per rule, and one finding per cause."""

from dataclasses import replace

from rfcli.analysis import Analysis
from rfcli.rules import causality, field
from rfcli.rules.rule import Finding, Gate, Rule, Severity

RULES: tuple[Rule, ...] = (
    causality.FUTURE_PADDING,
    causality.UPSAMPLE_LOOKAHEAD,
    causality.GLOBAL_MIXING,
    causality.EDGE_LEAK,
    field.UNKNOWN_OP,
    field.SHORT_FIELD,
    field.HOLES,
)


def findings_of(analysis: Analysis, gate: Gate) -> list[Finding]:
    """In the order of the layers."""
    found: dict[tuple[int, str], Finding] = {}
    for rule in RULES:
        severity = rule.severity(gate)
        for fault in rule.find(analysis, gate) if severity else ():
            assert severity is not None
            layer = analysis.network.layers[fault.layer]
            finding = Finding(rule.name, severity, layer.name, fault.message, fault.help, layer.place)
            found.setdefault((fault.layer, rule.name), finding)
    findings = [found[key] for key in sorted(found, key=lambda key: key[0])]
    if gate.enforced:
        return findings
    return [replace(one, severity="warning") if one.severity == "error" else one for one in findings]


__all__ = ["RULES", "Finding", "Gate", "Rule", "Severity", "findings_of"]
