"""Prints lines, labelled paragraphs and tables. Markup and control characters in users' text are not interpreted."""

import os
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from shutil import get_terminal_size
from typing import TextIO

from rich.cells import cell_len

from rfcli.rules.phrases import Line

BAR_EIGHTHS = "▏▎▍▌▋▊▉█"
_LABEL_WIDTH = 17
_NARROWEST_NAMES = 16
_ASCII = str.maketrans(
    {"×": "x", "─": "-", "−": "-", "µ": "u", "┄": "-", "└": "\\", "░": "."} | dict.fromkeys(BAR_EIGHTHS, "#")
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""Control characters, and those of Unicode that break a line or turn its direction."""
_LENGTH_IN_MILLIMETRES = r"(?<![\d.,/])[\d.,/]+ [a-z]+ \([\d.,]+ mm\)"
Piece = tuple[str, str]
"""Text and its rich style."""


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[str]
    short_title: str | None = None
    numeric: bool = True
    foldable: bool = False
    styles: Sequence[str] = ()
    """The rich style of each cell."""
    is_optional: bool = False
    """Whether the column is left out of a table that is too wide with it."""

    def width(self) -> int:
        return max(cell_len(line) for cell in (self.title, *self.cells) for line in cell.split("\n"))


class Screen:
    """Writes to a terminal or a file. rich's styles are imported only for colour, since they are slow to load."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.width = file, get_terminal_size().columns
        self.is_terminal = file.isatty()
        self.is_unicode = (file.encoding or "utf-8").lower().startswith("utf")
        wanted = (self.is_terminal and os.environ.get("TERM") != "dumb") or os.environ.get("FORCE_COLOR")
        self.has_colour = bool(wanted) and not os.environ.get("NO_COLOR")

    def write(self, *pieces: Piece) -> None:
        line = _without_commands("".join(self._styled(printable(text), style) for text, style in pieces).rstrip(" "))
        self.file.write((line if self.is_unicode else line.translate(_ASCII)) + "\n")

    def _styled(self, text: str, style: str) -> str:
        if not (style and self.has_colour):
            return text
        from rich.style import Style

        return Style.parse(style).render(text)

    def line(self, text: str = "", style: str = "") -> None:
        self.write((text, style))

    def wrapped(self, label: str, text: str, style: str = "", label_style: str = "bold") -> None:
        """Prints text wrapped to the screen's width, with a hanging indent after its label."""
        for index, line in enumerate(wrap(printable(text), max(self.width - len(label), 20))):
            self.write((" " * len(label), "") if index else (label, label_style), (line, style))

    def paragraph(self, lines: Iterable[Line]) -> None:
        self.line()
        for label, text in lines:
            self.wrapped(label.ljust(_LABEL_WIDTH), text)

    def table(
        self, columns: Sequence[Column], row_styles: Sequence[str] = (), rules: Mapping[int, str] | None = None
    ) -> None:
        """Prints a table. `rules` holds the captions of the lines to draw, by the row that follows each."""
        columns, gap = self._fitted(columns)
        widths = [column.width() for column in columns]
        total_width = sum(widths) + gap * (len(widths) - 1)

        def row(cells: Iterable[str], styles: Sequence[str]) -> None:
            for parts in zip_longest(*(cell.split("\n") for cell in cells), fillvalue=""):
                pieces: list[Piece] = []
                for part, style, width, column in zip(parts, styles, widths, columns):
                    cell = [(part, style if part else ""), (" " * (width - cell_len(part)), "")]
                    pieces += [*(reversed(cell) if column.numeric else cell), (" " * gap, "")]
                self.write(*pieces)

        row((column.title for column in columns), ["bold"] * len(columns))
        self.line("─" * total_width, "dim")
        for index, cells in enumerate(zip(*(column.cells for column in columns))):
            if rules and index in rules:
                caption = rules[index]
                self.line(f"┄┄ {caption} ".ljust(total_width, "┄") if caption else "─" * total_width, "dim")
            styles = (column.styles or row_styles for column in columns)
            row(cells, [of_column[index] if index < len(of_column) else "" for of_column in styles])

    def _fitted(self, columns: Sequence[Column]) -> tuple[list[Column], int]:
        """Returns the columns and the gap between them that fit the screen best.

        Gaps and titles shrink first, then optional columns go, and then names wrap. A number is never cut.
        """
        full = [
            replace(original, title=printable(original.title), cells=list(map(printable, original.cells)))
            for original in columns
            if original.title or any(original.cells)
        ]
        short = [replace(column, title=column.short_title or column.title) for column in full]
        fewest = [column for column in short if not column.is_optional]
        for fitted, gap in ((full, 2), (full, 1), (short, 2), (short, 1), (fewest, 2), (fewest, 1)):
            excess = sum(column.width() + gap for column in fitted) - gap - self.width
            if excess <= 0:
                break
        if excess > 0 and self.is_terminal:
            fitted = [_folded(column, excess) if column.foldable else column for column in fitted]
        return fitted, gap


def wrap(text: str, width: int, indent: str = "", kept_whole: Iterable[str] = ()) -> list[str]:
    """Breaks text at spaces, but not within `code` or one of `kept_whole`, so that those can be copied.

    A length stays on one line with its millimetres.
    """
    spaced = sorted((part for part in kept_whole if " " in part.strip()), key=len, reverse=True)
    whole = "|".join([*map(re.escape, spaced), "`[^`]*`", _LENGTH_IN_MILLIMETRES])
    glued = re.sub(whole, lambda match: match[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _folded(column: Column, excess: int) -> Column:
    """Breaks long module paths after their dots."""
    room, cells = max(column.width() - excess, _NARROWEST_NAMES), []
    for name in column.cells:
        lines = [""]
        for part in re.findall(r"[^.]*\.|[^.]+", name):
            if lines[-1].strip() and cell_len(lines[-1] + part) > room:
                lines.append("  ")
            lines[-1] += part
        cells.append("\n".join(lines))
    return replace(column, cells=cells)


def printable(text: str) -> str:
    r"""Escapes what a terminal or a CI runner would act on: control characters, and GitHub's workflow commands.

    >>> print(printable("::error::a\rb"))
    \::error::a\rb
    """
    return _without_commands(_CONTROL.sub(lambda control: ascii(control[0])[1:-1], text))


def _without_commands(line: str) -> str:
    """A runner obeys a line that starts with `::`, after any indent, or that has `##[` anywhere."""
    return re.sub(r"^(\s*)::", r"\1\\::", line).replace("##[", r"##\[")
