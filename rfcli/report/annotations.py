"""Findings as GitHub Actions workflow commands."""

from collections.abc import Iterator

from rfcli.errors import Place, RfcliError
from rfcli.report import prose
from rfcli.report.digest import by_cause
from rfcli.report.paths import in_repository
from rfcli.rules import Verdict

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def annotations(verdict: Verdict, fallback: Place | None) -> Iterator[str]:
    for finding in by_cause(verdict.findings):
        message = f"{finding.message}\nhelp: {finding.help}"
        yield _command(
            _LEVELS[finding.severity], f"rfcli ({finding.rule})", message, in_repository(finding.place, fallback)
        )
    # Escaped as well, and led by a word, so that no name can start a command of its own.
    yield _escaped(prose.verdict_line(verdict)).replace("##[", "## [")


def error_annotation(error: RfcliError, fallback: Place | None) -> str:
    return _command("error", "rfcli could not analyse this", error.message, in_repository(error.place, fallback))


def _command(level: str, title: str, message: str, place: Place | None) -> str:
    properties = {"file": place and place.file, "line": place and place.line, "title": title}
    pairs = (f"{key}={_escaped(str(value), ':,')}" for key, value in properties.items() if value)
    return f"::{level} {','.join(pairs)}::{_escaped(message)}"


def _escaped(text: str, also: str = "") -> str:
    return text.translate({ord(char): f"%{ord(char):02X}" for char in "%\r\n" + also})
