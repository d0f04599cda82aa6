"""Findings as a SARIF 2.1.0 log, for code scanning."""

import json
from collections.abc import Sequence
from urllib.parse import quote

from rfcli import __version__
from rfcli.errors import Place, RfcliError
from rfcli.report.json_form import Json
from rfcli.report.paths import in_repository
from rfcli.rules import RULES, Finding, Rule, Verdict


def to_sarif(verdicts: Sequence[tuple[Verdict, Place]], errors: Sequence[tuple[RfcliError, Place]]) -> str:
    """Writes verdicts and errors as SARIF. Each comes with a place, since a result without one fails an upload."""
    driver = {"name": "rfcli", "version": __version__, "rules": list(map(_rule, RULES))}
    notifications = [
        {"level": "error", "message": _text(error.message), "locations": [_location(error.place, fallback)]}
        for error, fallback in errors
    ]
    run = {
        "tool": {"driver": driver},
        "invocations": [{"executionSuccessful": not errors, "toolExecutionNotifications": notifications}],
        "results": [_result(verdict, one, fallback) for verdict, fallback in verdicts for one in verdict.findings],
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2)


def _rule(rule: Rule) -> Json:
    return {
        "id": rule.name,
        "shortDescription": {"text": rule.what},
        "fullDescription": {"text": f"{rule.what} {rule.why}"},
        "help": {"text": f"{rule.why} `rfcli explain {rule.name}` shows an example."},
        "defaultConfiguration": {"level": rule.severity},
    }


def _result(verdict: Verdict, finding: Finding, fallback: Place) -> Json:
    layer = {"logicalLocations": [{"name": finding.layer}]} if finding.layer else {}
    return {
        "ruleId": finding.rule,
        "ruleIndex": [rule.name for rule in RULES].index(finding.rule),
        "level": finding.severity,
        "message": _text(f"{verdict.network.name}: {finding.message}. Help: {finding.help}."),
        "locations": [_location(finding.place, fallback) | layer],
    }


def _text(message: str) -> Json:
    """Escapes a SARIF message, in which `[words](target)` is a link and `{0}` a placeholder."""
    return {"text": message.replace("](", "] (").replace("{", "{{").replace("}", "}}")}


def _location(given: Place | None, fallback: Place) -> Json:
    if (place := in_repository(given, fallback)) is None:
        return {}
    uri = quote(place.file, errors="surrogateescape")
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": place.line or 1}}}
