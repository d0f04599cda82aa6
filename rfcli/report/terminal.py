"""Prints an analysis or a check on the terminal."""

import io
from collections.abc import Callable, Iterable

from rfcli.errors import listing
from rfcli.network import Network
from rfcli.report import prose
from rfcli.report.digest import digest
from rfcli.report.layer_table import print_layers
from rfcli.report.rows import View
from rfcli.report.screen import Screen
from rfcli.report.summary import summary
from rfcli.rules import Finding, Verdict
from rfcli.rules.stream_mismatch import chunks_text
from rfcli.units import counted

STYLES = {"error": "bold red", "warning": "bold color(172)", "note": "bold cyan"}


def as_text(verdict: Verdict, printer: Callable[[Screen, Verdict], None] | None = None) -> str:
    screen = Screen(text := io.StringIO())
    screen.has_colour = False
    if verdict.gate.enforced:
        (printer or print_check)(screen, verdict)
    else:
        print_analysis(screen, verdict, View(is_brief=True))
    return text.getvalue().rstrip()


def print_analysis(screen: Screen, verdict: Verdict, view: View) -> None:
    print_heading(screen, verdict.network)
    screen.line()
    print_layers(screen, verdict, view)
    if verdict.findings:
        screen.line()
    _print_findings(screen, verdict, in_full=view.every_layer)
    outputs, paragraphs = summary(verdict, view)
    if outputs:
        screen.line()
        screen.table(outputs)
    for paragraph in paragraphs:
        screen.paragraph(paragraph)


def print_check(screen: Screen, verdict: Verdict, *, in_full: bool = False) -> None:
    print_notes(screen, verdict.network.notes)
    _print_findings(screen, verdict, in_full=in_full)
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


def _print_findings(screen: Screen, verdict: Verdict, *, in_full: bool) -> None:
    shown, rest = (verdict.findings, "") if in_full else digest(verdict.findings)
    for finding in shown:
        _print_finding(screen, finding)
    screen.wrapped("", rest, "dim")
    fixable = (
        finding for finding in verdict.findings if finding.severity != "note" and finding.fix and finding.fix.keys
    )
    if verdict.network.syntax == "yaml" and any(fixable):
        screen.wrapped("", "`rfcli check --fix` writes such changes into the spec, where it can.", "dim")


def _print_finding(screen: Screen, finding: Finding) -> None:
    where = f"{finding.place}: " if finding.place else ""
    screen.write((where, ""), (f"{finding.severity}[{finding.rule}]", STYLES[finding.severity]))
    screen.wrapped("  ", finding.message)
    screen.wrapped("  help: ", finding.help, label_style="cyan")
