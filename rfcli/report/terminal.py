"""A report for the terminal. Users' text goes in as `Text`, so it is never read as markup or emoji."""

import re
import textwrap
from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rfcli.report import prose
from rfcli.report.columns import Column, columns_of
from rfcli.report.model import Report, View
from rfcli.report.rows import Row, rows_of
from rfcli.rules import Finding

_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_LABEL_WIDTH = 17
_NARROWEST_NAMES = 16
_MARK = "!"


def print_analysis(console: Console, report: Report, view: View) -> None:
    rows = rows_of(report, view)
    _line(console, prose.title(report), "bold")
    _print_notes(console, report)
    console.print()
    console.print(_table(console, report, rows, view), crop=False)
    notes = [f"{_MARK} marks a layer with a warning."] if any(row.at_fault for row in rows) else []
    if hidden := len(rows_of(report, View(every_layer=True, depth=view.depth))) - len(rows):
        notes.append(f"--all shows {hidden} more, which leave{'s' * (hidden == 1)} the field as it is.")
    if notes:
        _wrapped(console, "", " ".join(notes), "dim")
    for paragraph in prose.summary(report):
        console.print()
        for label, text in paragraph:
            _wrapped(console, label.ljust(_LABEL_WIDTH), text)
    if report.findings:
        console.print()
    for finding in report.findings:
        _print_finding(console, finding)


def print_check(console: Console, report: Report) -> None:
    _print_notes(console, report)
    for finding in report.findings:
        _print_finding(console, finding)
    label, style = ("PASS ", "bold green") if report.passed else ("FAIL ", "bold red")
    _wrapped(console, label, f"{report.network.name}: {prose.verdict(report)}", label_style=style)


def _print_notes(console: Console, report: Report) -> None:
    for note in report.network.notes:
        _wrapped(console, "note: ", note, label_style=_STYLES["note"])


def _print_finding(console: Console, finding: Finding) -> None:
    where = printable(f"{finding.place}: ") if finding.place else ""
    heading = Text.assemble(where, (f"{finding.severity}[{finding.rule}]", _STYLES[finding.severity]))
    console.print(heading, soft_wrap=True)
    _wrapped(console, "  ", finding.message)
    _wrapped(console, "  help: ", finding.help, label_style="cyan")


def _table(console: Console, report: Report, rows: Sequence[Row], view: View) -> Table:
    names, *others = columns_of(report, rows, with_cost=view.every_layer or view.depth is not None)
    marks = [Column("", "", [_MARK * row.at_fault for row in rows])] if any(r.at_fault for r in rows) else []
    names = Column(names.title, names.short_title, [printable(name) for name in names.cells], numeric=False)

    def width(columns: Sequence[Column], short: bool, gap: int) -> int:
        return sum(_width(column, short) + gap for column in columns) - gap

    # Titles, then gaps, then names give way to a narrow terminal. Numbers never do.
    columns = [*marks, names, *others]
    layouts = [(False, 2), (False, 1), (True, 2), (True, 1)]
    short, gap = next((layout for layout in layouts if width(columns, *layout) <= console.width), layouts[-1])
    excess = width(columns, short, gap) - console.width
    if excess > 0 and console.is_terminal:
        room = max(_width(names, short) - excess, _NARROWEST_NAMES)
        columns[len(marks)] = Column("layer", "layer", [_folded(n, room) for n in names.cells], numeric=False)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
    table.width = width(columns, short, gap)
    for column in columns:
        title = column.short_title if short else column.title
        table.add_column(title, justify="right" if column.numeric else "left", no_wrap=True)
    for index, row in enumerate(rows):
        table.add_row(*(Text(column.cells[index]) for column in columns), style="yellow" if row.at_fault else "")
    return table


def _width(column: Column, short: bool) -> int:
    lines = (line for cell in column.cells for line in cell.split("\n"))
    return max(map(cell_len, [column.short_title if short else column.title, *lines]))


def _folded(name: str, room: int) -> str:
    """Breaks a long module path after its dots."""
    lines = [""]
    for part in re.findall(r"[^.]*\.|[^.]+", name):
        if lines[-1].strip() and cell_len(lines[-1] + part) > room:
            lines.append("  ")
        lines[-1] += part
    return "\n".join(lines)


def _line(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def _wrapped(console: Console, label: str, text: str, style: str = "", label_style: str = "bold") -> None:
    room = max(console.width - len(label), 20)
    # Code stays on one line, so that it can be copied.
    glued = re.sub(r"`[^`]*`|F\.pad\([^)]*\)\)", lambda code: code[0].replace(" ", "\0"), printable(text))
    lines = textwrap.wrap(glued, room, break_long_words=False, break_on_hyphens=False)
    for index, line in enumerate(lines):
        margin = " " * len(label) if index else label
        console.print(Text.assemble((margin, label_style), (line.replace("\0", " "), style)), soft_wrap=True)


def printable(text: str) -> str:
    """Shows control characters instead of letting the terminal obey them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
