"""A report as Markdown, for a pull request or a README."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rfcli.report import prose
from rfcli.report.columns import columns_of
from rfcli.report.digest import by_cause
from rfcli.report.rows import View, rows_of
from rfcli.report.screen import Column, printable
from rfcli.report.summary import summary
from rfcli.rules import Verdict


def to_markdown(verdict: Verdict, view: View) -> str:
    rows = rows_of(verdict, view)
    names, *others = columns_of(verdict.analysis, rows, view)
    lines = [f"## {_escaped(prose.title(verdict.network))}", ""]
    for text in [*([prose.verdict_line(verdict)] if verdict.gate.enforced else []), *verdict.network.notes]:
        lines += [_escaped(text), ""]
    marked = [f"**{_escaped(row.name)}** (!)" if row.faults else _escaped(row.name) for row in rows]
    lines += _table([replace(names, cells=marked), *others])
    outputs, paragraphs = summary(verdict, view)
    if outputs:
        lines += ["", *_table([replace(column, cells=list(map(_escaped, column.cells))) for column in outputs])]
    for paragraph in paragraphs:
        lines += ["", *(f"- **{label}:** {_escaped(text)}" for label, text in paragraph)]
    if verdict.findings:
        lines += ["", "### Findings", ""]
    for finding in verdict.findings if view.every_layer else by_cause(verdict.findings):
        where = f" ({_escaped(str(finding.place))})" if finding.place else ""
        help = _escaped(finding.help)
        if not any("`" in layer.name for layer in verdict.network.layers):  # Then no code span comes from a name.
            parts = enumerate(finding.help.split("`"))
            help = "`".join(printable(part) if index % 2 else _escaped(part) for index, part in parts)
        lines.append(f"- **{finding.rule}**{where}: {_escaped(finding.message)}. Help: {help}.")
    return "\n".join(lines) + "\n"


def _table(columns: Sequence[Column]) -> Iterator[str]:
    yield _table_line(column.title for column in columns)
    yield _table_line("--:" if column.numeric else ":--" for column in columns)
    yield from map(_table_line, zip(*(column.cells for column in columns)))


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    """Escapes Markdown, including emoji codes such as `:100:`. An underscore inside a word needs no escape."""
    special = r"[\\`*\[\]<>|~&$#@]|:(?! )|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, lambda match: "\\" + match[0], printable(" ".join(text.split("\n"))))
