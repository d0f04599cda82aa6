"""Condenses findings for display, to one for each cause."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from rfcli.errors import listing
from rfcli.rules import Finding
from rfcli.units import counted

MOST_FINDINGS = 8
_FEWEST_ALIKE = 3
_MOST_NAMED = 8
_SEVERITIES = ("error", "warning", "note")


def by_cause(findings: Sequence[Finding]) -> list[Finding]:
    """Merges the findings of one rule at one source line, as a loop or a repeated block produces, into the first."""
    return list(map(_merged, _causes(findings)))


def _causes(findings: Sequence[Finding]) -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        has_line = finding.layer and finding.place and finding.place.line
        key = (finding.rule, finding.severity, finding.place) if has_line else id(finding)
        groups.setdefault(key, []).append(finding)
    return list(groups.values())


def _merged(cause: Sequence[Finding]) -> Finding:
    first, *others = cause
    more = others and f". This line has {counted(len(others), 'more such finding')}, up to {others[-1].layer}"
    return replace(first, message=first.message + more) if more else first


def _by_remedy(causes: Sequence[Sequence[Finding]]) -> list[Finding]:
    """Merges the causes that break one rule in one file and have the same help into the first, which names the rest."""

    def remedy(cause: Sequence[Finding]) -> object:
        first = cause[0]
        return (first.rule, first.severity, first.help, first.place and first.place.file) if first.layer else id(first)

    groups: dict[object, list[Sequence[Finding]]] = {}
    for cause in causes:
        groups.setdefault(remedy(cause), []).append(cause)
    merged = []
    for cause in causes:
        alike = groups[remedy(cause)]
        if len(alike) < _FEWEST_ALIKE:
            merged.append(_merged(cause))
        elif cause is alike[0]:
            first, *others = chain.from_iterable(alike)
            merged.append(replace(first, message=f"{first.message}. The same rule flags {_named(others)}"))
    return merged


def _named(findings: Sequence[Finding]) -> str:
    names = [str(finding.layer) for finding in findings]
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more that --all lists"]
    lines = sorted({finding.place.line for finding in findings if finding.place and finding.place.line})
    where = f"{lines[0]} to {lines[-1]}" if lines[2:] else " and ".join(map(str, lines))
    return listing(names) + (f", on lines {where}" if lines[1:] else "")


def digest(findings: Sequence[Finding]) -> tuple[list[Finding], str]:
    """Returns the findings to print, and a sentence about the rest.

    The first finding of each rule and severity has priority, and then the more severe ones.
    """
    causes = _by_remedy(_causes(findings))
    firsts = {(cause.rule, cause.severity): cause for cause in reversed(causes)}.values()
    ranked = sorted(
        causes, key=lambda cause: (all(cause is not first for first in firsts), _SEVERITIES.index(cause.severity))
    )
    left_out = ranked[MOST_FINDINGS:]
    shown = [cause for cause in causes if any(cause is kept for kept in ranked[:MOST_FINDINGS])]
    rules = listing(dict.fromkeys(finding.rule for finding in left_out)) if left_out else ""
    return shown, rules and f"{counted(len(left_out), 'more cause')}, of {rules}; --all lists every finding."
