"""Findings from an analysis: one record per rule, and one finding per cause."""

from rfcli.rules.judging import RULES, Findings, findings_of, rule_named
from rfcli.rules.rule import Finding, Gate, Rule, Severity

__all__ = ["RULES", "Finding", "Findings", "Gate", "Rule", "Severity", "findings_of", "rule_named"]
