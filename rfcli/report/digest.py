"""Condenses findings for display, to one for each cause."""

from collections.abc import Sequence
from dataclasses import replace

from rfcli.errors import listing
from rfcli.rules import Finding
from rfcli.units import counted

MOST_FINDINGS = 8
_SEVERITIES = ("error", "warning", "note")


def by_cause(findings: Sequence[Finding]) -> list[Finding]:
    """Merges the findings of one rule at one source line, as a loop or a repeated block produces, into the first."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        has_line = finding.layer and finding.place and finding.place.line
        groups.setdefault((finding.rule, finding.severity, finding.place) if has_line else id(finding), []).append(
            finding
        )
    causes = []
    for first, *others in groups.values():
        more = others and f". This line has {counted(len(others), 'more such finding')}, up to {others[-1].layer}"
        causes.append(replace(first, message=first.message + more) if more else first)
    return causes


def digest(findings: Sequence[Finding]) -> tuple[list[Finding], str]:
    """Returns the findings to print, and a sentence about the rest.

    The first finding of each rule and severity has priority, and then the more severe ones.
    """
    causes = by_cause(findings)
    firsts = {(cause.rule, cause.severity): cause for cause in reversed(causes)}.values()
    ranked = sorted(
        causes, key=lambda cause: (all(cause is not first for first in firsts), _SEVERITIES.index(cause.severity))
    )
    left_out = ranked[MOST_FINDINGS:]
    shown = [cause for cause in causes if any(cause is kept for kept in ranked[:MOST_FINDINGS])]
    rules = listing(dict.fromkeys(finding.rule for finding in left_out)) if left_out else ""
    return shown, rules and f"{counted(len(left_out), 'more cause')}, of {rules}; --all lists every finding."
