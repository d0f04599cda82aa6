"""A report as Markdown, for a pull request or a README."""

import re
from collections.abc import Iterable

from rfcli.report import prose
from rfcli.report.columns import columns_of
from rfcli.report.digest import by_cause
from rfcli.report.rows import View, rows_of
from rfcli.report.screen import printable
from rfcli.rules import Verdict


def to_markdown(verdict: Verdict, view: View) -> str:
    rows = rows_of(verdict, view)
    names, *others = columns_of(verdict, rows, with_cost=True)
    lines = [f"## {_escaped(prose.title(verdict.network))}", ""]
    for text in [*([prose.verdict_line(verdict)] if verdict.gate.enforced else []), *verdict.network.notes]:
        lines += [_escaped(text), ""]
    lines.append(_table_line(column.title for column in (names, *others)))
    lines.append(_table_line("--:" if column.numeric else ":--" for column in (names, *others)))
    for index, row in enumerate(rows):
        name = f"**{_escaped(row.name)}** (!)" if row.at_fault else _escaped(row.name)
        lines.append(_table_line([name, *(column.cells[index] for column in others)]))
    for paragraph in prose.summary(verdict):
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


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    """Escapes Markdown, including emoji codes such as `:100:`. An underscore inside a word needs no escape."""
    special = r"[\\`*\[\]<>|~&$#@]|:(?! )|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, lambda match: "\\" + match[0], printable(" ".join(text.split("\n"))))
