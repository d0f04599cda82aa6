"""Findings for GitHub, as workflow commands and as a SARIF 2.1.0 log. Paths are relative to the repository."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from rfcli import __version__
from rfcli.errors import Place, RfcliError
from rfcli.report import prose
from rfcli.report.digest import by_cause
from rfcli.report.json_form import Json
from rfcli.report.screen import printable
from rfcli.rules import RULES, Finding, Rule, Verdict

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def in_repository(*places: Place | None) -> Place | None:
    """Returns the first of these places that is in the repository, or else the workflow file or pyproject.toml."""
    here = Path.cwd().resolve()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), None)
    root = root or Path(os.environ.get("GITHUB_WORKSPACE") or here).resolve()
    # Such as owner/name/.github/workflows/check.yml@refs/heads/main.
    workflow = os.environ.get("GITHUB_WORKFLOW_REF", "").partition("@")[0].split("/", 2)[-1]
    for place in (*filter(None, places), Place(str(root / workflow)), Place(str(root / "pyproject.toml"))):
        path = Path(os.path.realpath(place.file))
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        if os.path.isfile(path) and path.is_relative_to(root) and not is_installed:
            return Place(path.relative_to(root).as_posix(), place.line)
    return None


def annotations(verdict: Verdict, fallback: Place | None) -> Iterator[str]:
    """Yields a workflow command for each cause, and then the verdict line."""
    for finding in by_cause(verdict.findings):
        message = f"{finding.message}\nhelp: {finding.help}"
        yield _command(
            _LEVELS[finding.severity], f"rfcli ({finding.rule})", message, in_repository(finding.place, fallback)
        )
    yield printable(prose.verdict_line(verdict))


def error_annotation(error: RfcliError, fallback: Place | None) -> str:
    return _command("error", "rfcli could not analyse this", error.message, in_repository(error.place, fallback))


def _command(level: str, title: str, message: str, place: Place | None) -> str:
    properties = {"file": place and place.file, "line": place and place.line, "title": title}
    pairs = (f"{key}={_escaped(str(value), ':,')}" for key, value in properties.items() if value)
    return f"::{level} {','.join(pairs)}::{_escaped(message)}"


def _escaped(text: str, also: str = "") -> str:
    return printable(text.translate({ord(char): f"%{ord(char):02X}" for char in "%\r\n" + also}))


def to_sarif(verdicts: Sequence[tuple[Verdict, Place]], errors: Sequence[tuple[RfcliError, Place]]) -> str:
    """Returns verdicts and errors as SARIF. Each has a fallback place, since a result without one fails to upload."""
    driver = {"name": "rfcli", "version": __version__, "rules": list(map(_rule, RULES))}
    notifications = [
        {"level": "error", "message": _text(error.message), "locations": [_location(error.place, fallback)]}
        for error, fallback in errors
    ]
    run = {
        "tool": {"driver": driver},
        "invocations": [{"executionSuccessful": not errors, "toolExecutionNotifications": notifications}],
        "results": [
            _result(verdict, finding, fallback) for verdict, fallback in verdicts for finding in verdict.findings
        ],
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
