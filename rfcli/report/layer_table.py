"""Prints the layer table on the terminal, with a bar for each RF and a mark on each cell at fault."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil

from rfcli.analysis import Analysis
from rfcli.network import INPUT, Network, Reach, total
from rfcli.report.columns import columns_of, count_text
from rfcli.report.rows import Row, View, branches, rows_of
from rfcli.report.screen import BAR_EIGHTHS, Column, Screen
from rfcli.rules import Verdict
from rfcli.rules.phrases import per_axis

_FAULT, _BRANCH, _BEYOND = "!", "└", "░"
_FAULT_STYLE = "not dim bold color(16) on color(220)"
"""Black on gold, from the fixed palette, since a theme's own yellow is too faint on white."""
_BAR_WIDTH = 10
_CAUSES = {
    "future-padding": ("padding", "lookahead"),
    "edge-leak": ("padding", "lookahead"),
    "upsample-lookahead": ("lookahead",),
    "long-lookahead": ("lookahead",),
    "global-mixing": ("reach", "lookahead"),
    "unknown-op": ("reach",),
    "holes": ("dilation", "stride", "holes"),
    "skipped-input": ("stride",),
    "short-field": ("RF",),
    "long-field": ("RF",),
}
"""For each rule, the columns that may show its cause, the likeliest first. Any other rule marks the layer's name."""
_HARMLESS = {"padding": ("", "-", "0"), "dilation": ("", "-", "1"), "stride": ("", "-", "1")}


def print_layers(screen: Screen, verdict: Verdict, view: View) -> None:
    analysis, network, rows = verdict.analysis, verdict.network, rows_of(verdict, view)
    is_branch = branches(network, rows)
    columns = _with_bars(analysis, rows, columns_of(analysis, rows, view))
    columns = _with_faults(rows, _with_branches(is_branch, columns))
    rules = dict(_where_it_covers_the_input(analysis, rows))
    if view.has_all_costs and (totals := list(_totals(network, rows))):
        columns = [_extended(column, [line.get(column.title, "") for line in totals]) for column in columns]
        rules[len(rows) + len(totals) - 1] = ""
    screen.table(columns, rules=rules)
    screen.wrapped("", " ".join(_legend(network, rows, view, columns, any(is_branch))), "dim")


def _with_bars(analysis: Analysis, rows: Sequence[Row], columns: list[Column]) -> list[Column]:
    """Adds a bar for each RF, after the columns of the RF. The part beyond a window that is also read is shaded."""
    if len(rows) < 2:
        return columns
    fields = [[analysis.fields[row.layer][axis] for axis in analysis.judged_axes] for row in rows]
    widths = [max(field.rf or 0 for field in row) for row in fields]
    reaches = [max(field.reach for field in row) for row in fields]
    longest = max(widths, default=0)
    if any(width and reach for width, reach in zip(widths, reaches)):
        sizes = (analysis.network.layers[INPUT].size[axis] or 0 for axis in analysis.judged_axes)
        longest = max(ceil(longest * _BAR_WIDTH / (_BAR_WIDTH - 1)), *sizes)  # Leave room for the shading.
    bars = [
        "" if not width or reach == Reach.UNKNOWN else bar(width / longest).ljust(_BAR_WIDTH * bool(reach), _BEYOND)
        for width, reach in zip(widths, reaches)
    ]
    after = next(index for index, column in enumerate(columns) if column.title in ("min RF", "jump"))
    bar_column = Column("", bars, numeric=False, styles=["cyan"] * len(rows), is_optional=True)
    return [*columns[:after], bar_column, *columns[after:]]


def bar(share: float) -> str:
    """Draws a share of the full width, and at least a sliver.

    >>> bar(1), bar(0.25), bar(0.001)
    ('██████████', '██▌', '▏')
    """
    whole, eighths = divmod(max(1, round(share * _BAR_WIDTH * 8)) - 1, 8)
    return BAR_EIGHTHS[-1] * whole + BAR_EIGHTHS[eighths]


def _with_branches(is_branch: Sequence[bool], columns: list[Column]) -> list[Column]:
    names, *others = columns
    marked = [f"{_BRANCH} {name}" if starts_one else name for name, starts_one in zip(names.cells, is_branch)]
    return [replace(names, cells=marked), *others]


def _with_faults(rows: Sequence[Row], columns: list[Column]) -> list[Column]:
    """Marks the cell that shows the cause of each warning."""
    cells = {column.title: column.cells for column in columns}

    def cause(rule: str, index: int) -> str:
        titles = (title for title in _CAUSES.get(rule, ()) if title in cells)
        return next((title for title in titles if cells[title][index] not in _HARMLESS.get(title, ())), "layer")

    at_fault = {(cause(rule, index), index) for index, row in enumerate(rows) for rule in row.faults}

    def marked(column: Column) -> Column:
        texts, styles = list(column.cells), list(column.styles or [""] * len(rows))
        for index in (index for title, index in at_fault if title == column.title):
            texts[index], styles[index] = _FAULT + texts[index], _FAULT_STYLE
        return replace(column, cells=texts, styles=styles)

    return list(map(marked, columns))


def _where_it_covers_the_input(analysis: Analysis, rows: Sequence[Row]) -> Iterator[tuple[int, str]]:
    """Yields the first row whose window is as large as the input on every judged axis, with a caption."""
    sizes = {axis: analysis.network.layers[INPUT].size[axis] for axis in analysis.judged_axes}
    for index, row in enumerate(rows):
        if all(
            size and size > 1 and (analysis.fields[row.layer][axis].rf or 0) >= size for axis, size in sizes.items()
        ):
            yield index, f"the window is now as large as the input, {per_axis(list(sizes.values()))}"
            return


def _totals(network: Network, rows: Sequence[Row]) -> Iterator[dict[str, str]]:
    """Yields the lines below the rows, as cells by column title."""
    in_rows = total(*(row.params for row in rows))
    if network.params is not None and in_rows is not None and in_rows < network.params:
        label = "(other signals, or unused)" if network.has_separate_signal else "(in no layer)"
        yield {"layer": label, "params": count_text(network.params - in_rows)}
    if network.params or network.macs:
        yield {"layer": "total", "params": count_text(network.params), "multiply-adds": count_text(network.macs)}


def _extended(column: Column, cells: Sequence[str]) -> Column:
    return replace(column, cells=[*column.cells, *cells])


def _legend(
    network: Network, rows: Sequence[Row], view: View, columns: Sequence[Column], has_branches: bool
) -> Iterator[str]:
    if any(row.faults for row in rows):
        yield f"{_FAULT} marks the cause of a warning."
    if has_branches:
        yield f"{_BRANCH} marks a shortcut or a branch, which skips the row above."
    if any(column.title == "min RF" for column in columns):
        yield "min RF is the window along the shortest path."
    if view.depth is None and any(row.is_rolled_up for row in rows):
        yield "Blocks are rolled up; --depth N opens them, and --all shows every layer."
    elif view.depth is None and (hidden := len(network.layers) - 1 - len(rows)):
        yield f"--all shows {hidden} more, which leave{'s' * (hidden == 1)} the field as it is."
