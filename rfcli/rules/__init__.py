"""Findings from an analysis, one per cause, and the gate's verdict. Each rule is one record.

In go an `Analysis` and a `Gate`. Out comes a `Verdict`. Start at `verdict.py`.
"""

from rfcli.rules.rule import Finding, Fix, Gate, Rule
from rfcli.rules.verdict import RULES, Verdict, rule_named
