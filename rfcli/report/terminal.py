"""Prints an analysis or a check on the terminal."""

import io
from collections.abc import Callable, Iterable, Sequence

from rfcli.errors import listing
from rfcli.network import Network
from rfcli.report import prose
from rfcli.report.columns import columns_of
from rfcli.report.digest import digest
from rfcli.report.rows import View, rows_of
from rfcli.report.screen import Column, Screen
from rfcli.rules import Finding, Verdict
from rfcli.rules.stream_mismatch import chunks_text
from rfcli.units import counted

STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_MARK = "!"


def as_text(verdict: Verdict, printer: Callable[[Screen, Verdict], None] | None = None) -> str:
    screen = Screen(text := io.StringIO())
    screen.has_colour = False
    if verdict.gate.enforced:
        (printer or print_check)(screen, verdict)
    else:
        print_analysis(screen, verdict, View(is_brief=True))
    return text.getvalue().rstrip()


def print_analysis(screen: Screen, verdict: Verdict, view: View) -> None:
    rows = rows_of(verdict, view)
    print_heading(screen, verdict.network)
    screen.line()
    marks = Column("", [_MARK * row.at_fault for row in rows])
    columns = columns_of(verdict, rows, with_cost=view.every_layer or view.depth is not None)
    screen.table([marks, *columns], ["yellow" * row.at_fault for row in rows])
    notes = [f"{_MARK} marks a layer with a warning."] if any(marks.cells) else []
    if any(column.title == "min RF" for column in columns):
        notes.append("min RF is the window along the shortest path.")
    if view.depth is None and any(row.is_rolled_up for row in rows):
        notes.append("Blocks are rolled up; --depth N opens them, and --all shows every layer.")
    elif view.depth is None and (hidden := len(verdict.network.layers) - 1 - len(rows)):
        notes.append(f"--all shows {hidden} more, which leave{'s' * (hidden == 1)} the field as it is.")
    screen.wrapped("", " ".join(notes), "dim")
    if verdict.findings:
        screen.line()
    _print_findings(screen, verdict.findings, in_full=view.every_layer)
    for paragraph in prose.summary(verdict):
        screen.paragraph(paragraph)


def print_check(screen: Screen, verdict: Verdict, *, in_full: bool = False) -> None:
    print_notes(screen, verdict.network.notes)
    _print_findings(screen, verdict.findings, in_full=in_full)
    _print_verdict(screen, verdict, prose.verdict_line(verdict))


def print_pass(screen: Screen, verdict: Verdict) -> None:
    """Prints the short form for one of many targets that passed: its verdict, and the rules with warnings."""
    label, words = prose.verdict_line(verdict).split(" ", 1)
    screen.write((label, "bold green"), (f" {words}", ""))
    if rules := dict.fromkeys(finding.rule for finding in verdict.findings if finding.severity == "warning"):
        screen.line(f"     --all shows the warnings of {listing(rules)}", "dim")


def print_stream_check(screen: Screen, verdict: Verdict) -> None:
    check, network = verdict.analysis.evidence.stream, verdict.network
    assert check is not None
    print_notes(screen, (*network.notes, *check.notes))
    for run in (run for run in check.runs if not run.mismatch):
        outcome = f"{counted(run.chunks, 'chunk')} agree within {run.difference:.1g}"
        outcome += f"; delay {run.delay}, warm-up {run.warm_up}" * bool(run.delay or run.warm_up)
        outcome += f"; some are merged, up to a length of {run.longest}" * bool(run.longest)
        screen.wrapped("", f"In {chunks_text(network, run)}: {f'it raises {run.refusal}' if run.refusal else outcome}")
    for run in check.tolerated:
        outcome = (run.mismatch and run.mismatch.problem) or "it differs"
        screen.wrapped("", f"In a later chunk of {run.sizes[0]}: {outcome}. With --chunk {run.sizes[0]}, that fails")
    for finding in verdict.findings:
        _print_finding(screen, finding)
    _print_verdict(
        screen, verdict, f"{'PASS' if verdict.passed else 'FAIL'} {network.name}: {prose.stream_fact(network, check)}"
    )


def _print_verdict(screen: Screen, verdict: Verdict, line: str) -> None:
    label, words = line.split(" ", 1)
    screen.wrapped(f"{label} ", words, label_style="bold green" if verdict.passed else "bold red")


def print_heading(screen: Screen, network: Network) -> None:
    screen.wrapped("", prose.title(network), "bold")
    print_notes(screen, network.notes)


def print_notes(screen: Screen, notes: Iterable[str]) -> None:
    for note in notes:
        screen.wrapped("note: ", note, label_style=STYLES["note"])


def _print_findings(screen: Screen, findings: Sequence[Finding], *, in_full: bool) -> None:
    shown, rest = (findings, "") if in_full else digest(findings)
    for finding in shown:
        _print_finding(screen, finding)
    screen.wrapped("", rest, "dim")


def _print_finding(screen: Screen, finding: Finding) -> None:
    where = f"{finding.place}: " if finding.place else ""
    screen.write((where, ""), (f"{finding.severity}[{finding.rule}]", STYLES[finding.severity]))
    screen.wrapped("  ", finding.message)
    screen.wrapped("  help: ", finding.help, label_style="cyan")
