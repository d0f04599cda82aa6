"""The layer table as text cells, shared by the terminal and Markdown reports."""

from collections.abc import Callable, Sequence
from fractions import Fraction

from rfcli.analysis import Field
from rfcli.network import Reach
from rfcli.report.rows import Row
from rfcli.report.screen import Column
from rfcli.rules import Verdict
from rfcli.rules.phrases import per_axis
from rfcli.units import decimal, milliseconds


def columns_of(verdict: Verdict, rows: Sequence[Row], *, with_cost: bool) -> list[Column]:
    analysis, network = verdict.analysis, verdict.network
    fields = [analysis.fields[row.layer] for row in rows]
    shapes = [network.layers[row.layer].shape for row in rows]
    geometries = [row.geometry for row in rows]
    columns = [
        Column("layer", [row.name for row in rows], numeric=False, foldable=True),
        Column("kernel", [per_axis(g.kernel) if g else "" for g in geometries], "k"),
        Column("stride", [per_axis(g.stride) if g else "" for g in geometries], "s"),
        Column("dilation", [per_axis(g.dilation) if g else "" for g in geometries], "d"),
        Column("padding", [per_axis(list(map(_sides, g.padding))) if g else "" for g in geometries], "pad"),
    ]
    if any(shapes):
        columns.append(Column("output", [shape_text(shape) for shape in shapes]))

    def add_length(title: str, short: str, cells: list[str], on_time: Callable[[int], int | Fraction | None]) -> None:
        columns.append(Column(title, cells, short))
        if network.rate:
            lengths = [on_time(index) for index in range(len(rows))]
            times = ["-" if n is None else decimal(milliseconds(n, network.rate)) for n in lengths]
            columns.append(Column("ms", times))

    def add_measure(title: str, measure: Callable[[Field], int | Fraction | None]) -> None:
        cells = [per_axis([_measured(field, measure) for field in row]) for row in fields]
        add_length(title, title, cells, lambda index: measure(fields[index][network.time_axis or 0]))

    add_measure("RF", lambda field: field.rf)
    narrowest = [analysis.narrowest[row.layer] for row in rows]
    if narrowest != [tuple(field.rf for field in row) for row in fields]:
        columns.append(Column("min RF", list(map(per_axis, narrowest)), "min"))
    add_measure("jump", lambda field: field.jump)
    add_measure("holes", lambda field: field.holes)
    if network.rate and set(columns[-1].cells) <= {"0", "-"}:
        columns.pop()
    if analysis.timing:
        ahead = [analysis.lookahead(row.layer) for row in rows]
        reaches = [analysis.timing.fields[row.layer].reach for row in rows]
        words = {Reach.GLOBAL: "all", Reach.UNKNOWN: "?"}
        cells = [words.get(reach, "-") if n is None else str(n) for n, reach in zip(ahead, reaches)]
        add_length("lookahead", "ahead", cells, ahead.__getitem__)
    # A classifier's head is always global, so that alone does not add the column.
    if any(field.reach and (field.length_fn or field.reach == Reach.UNKNOWN) for row in fields for field in row):
        reach = [per_axis([field.reach for field in row], "/") for row in fields]
        columns.append(Column("reach", reach, numeric=False))
    if with_cost and network.params is not None:
        columns.append(Column("params", [_count(row.params) for row in rows]))
    if with_cost and verdict.network.macs is not None:
        columns.append(Column("multiply-adds", [_count(row.macs) for row in rows], "MACs"))
    return columns


def shape_text(shape: Sequence[int | None] | None) -> str:
    return "×".join("?" if length is None else str(length) for length in shape or ())


def _measured(field: Field, measure: Callable[[Field], object]) -> object:
    value = measure(field)
    return "?" if value is None and (field.reach == Reach.UNKNOWN or field.rf) else value


def _sides(pair: tuple[int, int] | None) -> str | None:
    if pair is None:
        return None
    return str(pair[0]) if pair[0] == pair[1] else f"{pair[0]},{pair[1]}"


def _count(count: int | None) -> str:
    return "?" if count is None else f"{count:,}" if count else ""
