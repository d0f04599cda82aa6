"""The figures of some layers as columns of text, shared by the terminal and Markdown reports."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from rfcli.analysis import Analysis, Field
from rfcli.network import Reach
from rfcli.report.rows import Row, View
from rfcli.report.screen import Column
from rfcli.rules.phrases import per_axis
from rfcli.units import decimal, millimetres, milliseconds

Measure = Callable[[Field], int | Fraction | None]
_REACH_STYLES = {Reach.LOCAL: "", Reach.PAST: "magenta", Reach.GLOBAL: "bold magenta", Reach.UNKNOWN: "bold red"}


def columns_of(analysis: Analysis, rows: Sequence[Row], view: View) -> list[Column]:
    """Returns the columns of the layer table."""
    network, layers = analysis.network, [row.layer for row in rows]
    columns = [Column("layer", [row.name for row in rows], numeric=False, foldable=True)]
    columns += _geometry_columns(rows, view)
    if any(shapes := [network.layers[layer].shape for layer in layers]):
        columns.append(Column("output", list(map(shape_text, shapes))))
    columns += field_columns(analysis, layers, is_short=view.is_short)
    has_costs = view.has_all_costs or not view.is_brief
    if has_costs and network.params is not None:
        columns.append(Column("params", [count_text(row.params) for row in rows]))
    if has_costs and network.macs is not None:
        columns.append(Column("multiply-adds", [count_text(row.macs) for row in rows], "MACs"))
    return columns


def _geometry_columns(rows: Sequence[Row], view: View) -> Iterator[Column]:
    geometries = [row.geometry for row in rows]
    if view.is_short and not any(geometries):
        return
    yield Column("kernel", [per_axis(g.kernel) if g else "" for g in geometries], "k")
    yield Column("stride", [per_axis(g.stride) if g else "" for g in geometries], "s")
    if not view.is_short or any(dilation not in (1, None) for g in geometries if g for dilation in g.dilation):
        yield Column("dilation", [per_axis(g.dilation) if g else "" for g in geometries], "d")
    yield Column("padding", [per_axis(list(map(_sides, g.padding))) if g else "" for g in geometries], "pad")


def field_columns(analysis: Analysis, layers: Sequence[int], *, is_short: bool) -> Iterator[Column]:
    """Yields the columns from the RF to the reach. With `is_short`, those that have nothing to tell are left out."""
    fields = [analysis.fields[layer] for layer in layers]
    reaches = [max(field.reach for field in row) for row in fields]

    # Where an output reads beyond its window, the RF is not the whole story.
    rf_styles = ["" if reach else "bold cyan" for reach in reaches]
    yield from _measure_columns(analysis, fields, "RF", lambda field: field.rf, rf_styles)
    if not is_short:
        narrowest = [analysis.narrowest[layer] for layer in layers]
        if narrowest != [tuple(field.rf for field in row) for row in fields]:
            yield Column("min RF", list(map(per_axis, narrowest)), "min")
    yield from _measure_columns(analysis, fields, "jump", lambda field: field.jump)
    holes, *in_units = _measure_columns(analysis, fields, "holes", lambda field: field.holes)
    if any(field.holes != 0 for row in fields for field in row if field.rf):
        yield from (holes, *in_units)
    elif not is_short:
        yield holes
    if timing := analysis.timing:
        ahead = [analysis.lookahead(layer) for layer in layers]
        words = {Reach.GLOBAL: "all", Reach.UNKNOWN: "?"}
        cells = [words.get(timing.fields[layer].reach, "-") if n is None else str(n) for n, layer in zip(ahead, layers)]
        yield Column("lookahead", cells, "ahead")
        yield from in_milliseconds(analysis, ahead)
    # A classifier's head is always global, so that alone does not add the column.
    if any(field.reach and (field.length_fn or field.reach == Reach.UNKNOWN) for row in fields for field in row):
        cells = [per_axis([field.reach for field in row], "/") for row in fields]
        yield Column("reach", cells, numeric=False, styles=[_REACH_STYLES[reach] for reach in reaches])


def _measure_columns(
    analysis: Analysis, fields: Sequence[Sequence[Field]], title: str, measure: Measure, styles: Sequence[str] = ()
) -> Iterator[Column]:
    """Yields a length in positions, and in milliseconds and millimetres where those are known."""
    network = analysis.network
    yield Column(title, [per_axis([_measured(field, measure) for field in row]) for row in fields], styles=styles)
    yield from in_milliseconds(analysis, [measure(row[network.time_axis or 0]) for row in fields])
    if spacings := {axis: spacing for axis, spacing in enumerate(network.spacing or ()) if spacing}:
        lengths = ([(measure(row[axis]), spacing) for axis, spacing in spacings.items()] for row in fields)
        cells = [per_axis([n and decimal(millimetres(n, spacing)) for n, spacing in row]) for row in lengths]
        yield Column("mm", cells, is_optional=title != "RF")


def in_milliseconds(analysis: Analysis, lengths: Sequence[int | Fraction | None]) -> Iterator[Column]:
    """Yields a column of these lengths in time, if the network has a rate."""
    if rate := analysis.network.rate:
        yield Column("ms", ["-" if n is None else decimal(milliseconds(n, rate)) for n in lengths])


def shape_text(shape: Sequence[int | None] | None) -> str:
    return "×".join("?" if length is None else str(length) for length in shape or ())


def count_text(count: int | None) -> str:
    return "?" if count is None else f"{count:,}" if count else ""


def _measured(field: Field, measure: Callable[[Field], object]) -> object:
    value = measure(field)
    return "?" if value is None and (field.reach == Reach.UNKNOWN or field.rf) else value


def _sides(pair: tuple[int, int] | None) -> str | None:
    if pair is None:
        return None
    return str(pair[0]) if pair[0] == pair[1] else f"{pair[0]},{pair[1]}"
