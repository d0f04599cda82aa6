"""The rules, which turn an analysis into findings, one per cause, and into the gate's verdict.

Takes an `Analysis` and a `Gate`, and returns a `Verdict`. Each rule is one `Rule` record. Start at `verdict.py`.
"""

from rfcli.rules.rule import Finding, Fix, Gate, Rule
from rfcli.rules.verdict import RULES, Verdict, rule_named
