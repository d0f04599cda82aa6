"""The taps of one output, drawn with characters."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfcli.network import ceil_div
from rfcli.report import prose
from rfcli.report.data import start_record
from rfcli.report.effective import estimate_lines, estimates, object_record, object_text
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.own_position import lines_of
from rfcli.report.screen import Piece, Screen
from rfcli.report.terminal import print_heading, print_notes
from rfcli.rules.phrases import Line, length_on, unit_of
from rfcli.tools.plot.view import FieldView
from rfcli.units import counted, decimal

_MARGIN = 7
_BAR_ROWS = 6
_MOST_ROWS = 36
_PAST, _FUTURE = "color(32)", "color(208)"


@dataclass(frozen=True)
class _Glyphs:
    shades: str
    bars: str
    hole: str


_UNICODE, _ASCII = _Glyphs("░▒▓█", " ▁▂▃▄▅▆▇█", "·"), _Glyphs("-+*#", " ___nnnn#", ".")


@dataclass(frozen=True)
class _Cells:
    """A downscaled influence map. A cell has the mean weight of its taps, so holes do not dilute it."""

    weight: NDArray[np.float64]
    some: NDArray[np.bool_]
    every: NDArray[np.bool_]
    starts: list[NDArray[np.int64]]
    """Per axis, each cell's first position, counted from the origin."""
    ends: list[int]
    scale: list[int]

    @classmethod
    def of(cls, view: FieldView, axes: list[int], room: list[int]) -> "_Cells":
        weights, read = view.projected(axes)
        scale = [1 if length <= most else ceil_div(length, most - 1) for length, most in zip(read.shape, room)]
        scale = scale if view.network.time_axis in axes else [max(scale)] * len(scale)
        sums: list[Any] = [weights, read.astype(np.int64), np.ones(read.shape, np.int64)]
        starts, ends = [], []
        for dim, (axis, step) in enumerate(zip(axes, scale)):
            positions = np.arange(read.shape[dim]) + view.influence.first[axis] - view.origin(axis)
            # On a time axis a cell ends at "now", so that none mixes the past with the future.
            shift = 1 if axis == view.network.time_axis else -(step // 2)
            cuts = np.unique((positions - shift) // step, return_index=True)[1]
            sums = [np.add.reduceat(array, cuts, dim) for array in sums]
            starts.append(positions[cuts])
            ends.append(int(positions[-1]))
        weight = sums[0] / np.maximum(sums[1], 1)
        return cls(weight / (weight.max() or 1), sums[1] > 0, sums[1] == sums[2], starts, ends, scale)


def taps_record(view: FieldView, object_size: int | None) -> Json:
    effective, read = estimates(view.analysis, view.layer, view.influence), view.influence.read
    return {
        "schema": SCHEMA,
        "name": view.network.name,
        "axes": view.network.axes,
        "layer": view.network.layers[view.layer].name,
        "measured_from": start_record(view.network),
        "window": read.shape,
        "read": int(read.sum()),
        "share_read": float(read.mean()),
        "read_is_exact": view.overstated_by is None,
        "reads_own_position": view.own_position.is_read,
        "reads_later_positions": view.own_position.reads_later,
        "effective": effective,
        "object": object_size and object_record(view.analysis, view.layer, object_size, effective),
    }


def print_taps(view: FieldView, screen: Screen, record: Json) -> None:
    glyphs = _UNICODE if screen.is_unicode else _ASCII
    print_heading(screen, view.network)
    print_notes(screen, view.caveats())
    room, time = max(screen.width - _MARGIN - 1, 16), view.network.time_axis
    if len(view.map_axes) == 2:
        _print_map(screen, view, _Cells.of(view, view.map_axes, [_MOST_ROWS, min(room // 2, _MOST_ROWS)]), glyphs)
    if time is not None and (len(view.network.axes) == 3 or view.map_axes == [time]):
        _print_strip(screen, view, time, room, glyphs)
    elif len(view.map_axes) == 1:
        _print_strip(screen, view, 0, room, glyphs)
    screen.paragraph(_lines(view, record))


def _shade(glyphs: _Glyphs, weight: float) -> str:
    return glyphs.shades[min(int(round(weight, 9) * len(glyphs.shades)), len(glyphs.shades) - 1)]


def _row(label: str, texts: list[str], future: NDArray[np.bool_]) -> list[Piece]:
    runs = groupby(zip(future.tolist(), texts), lambda cell: cell[0])
    cells = (("".join(text for _, text in run), _FUTURE if late else _PAST) for late, run in runs)
    return [(f"{label:>{_MARGIN - 1}} ", ""), *cells]


def _future(view: FieldView, axis: int, cells: _Cells) -> NDArray[np.bool_]:
    return np.asarray((cells.starts[-1] > 0) & (axis == view.network.time_axis))


def _print_strip(screen: Screen, view: FieldView, axis: int, room: int, glyphs: _Glyphs) -> None:
    cells = _Cells.of(view, [axis], [room])
    wide, future = min(4, room // len(cells.weight)), _future(view, axis, cells)
    eighths = np.where(cells.some, np.maximum(np.round(cells.weight * 8 * _BAR_ROWS), 1), 0).astype(int)
    screen.line()
    for row in reversed(range(_BAR_ROWS)):
        bars = [glyphs.bars[min(max(n - 8 * row, 0), 8)] * wide for n in eighths]
        screen.write(*_row("paths" * (row == 0), bars, future))
    taps = [(_shade(glyphs, weight) if some else glyphs.hole) * wide for weight, some in zip(cells.weight, cells.some)]
    screen.write(*_row("taps", taps, future))
    if cells.scale[0] > 1 and not cells.every.all():
        screen.write(*_row("holes", [(" " if every else glyphs.hole) * wide for every in cells.every], future))
    _print_ruler(screen, view, axis, cells, wide)
    each = f"A column is {length_on(view.network, axis, cells.scale[0])}. " if cells.scale[0] > 1 else ""
    screen.wrapped("", f"{each}{glyphs.shades}: few to many paths. {glyphs.hole}: not read.", "dim")


def _print_map(screen: Screen, view: FieldView, cells: _Cells, glyphs: _Glyphs) -> None:
    down, across = view.map_axes
    future, centre = _future(view, across, cells), int(np.searchsorted(cells.starts[0], 0, "right")) - 1
    labels = {centre: 0, 0: cells.starts[0][0], len(cells.weight) - 1: cells.ends[0]}
    screen.line()
    for row, line in enumerate(zip(cells.weight, cells.some, cells.every)):
        texts = [
            _shade(glyphs, weight) * 2 if every else (_shade(glyphs, weight) if some else " ") + glyphs.hole
            for weight, some, every in zip(*line)
        ]
        screen.write(*_row(str(labels.get(row, "")), texts, future))
    _print_ruler(screen, view, across, cells, 2)
    names, partial = view.network.axes, (cells.some & ~cells.every).any()
    legend = f"Down: {names[down]}. Across: {names[across]}. "
    legend += f"A cell is {cells.scale[0]}×{cells.scale[1]}. " if max(cells.scale) > 1 else ""
    legend += f"{glyphs.shades}: few to many paths. {glyphs.hole}: not read."
    screen.wrapped("", legend + f" {glyphs.shades[-1]}{glyphs.hole}: partly read." * int(partial), "dim")


def _print_ruler(screen: Screen, view: FieldView, axis: int, cells: _Cells, wide: int) -> None:
    starts, last, timed = cells.starts[-1], cells.ends[-1], axis == view.network.time_axis
    width, zero = len(starts) * wide, int(np.searchsorted(starts, 0, "right")) * wide - 1
    inside = starts[0] <= 0 <= last
    marks = [">" if timed and column > zero else "^" if inside and column == zero else "─" for column in range(width)]
    screen.write(*_row("", marks, np.array([mark == ">" for mark in marks])))
    line = " " * (_MARGIN + width + 24)
    middle = [("now" if timed else "0", _MARGIN + zero - timed)] if inside else []
    ends = [(f"{last:+}", _MARGIN + width - len(f"{last:+}"))] if last else []
    ends += [(f"{starts[0]:+}", _MARGIN)] if starts[0] else []
    for text, column in (*middle, *ends):
        # A label that would touch another moves outwards.
        while line[max(column - 1, 0) : column + len(text) + 1].strip() and column > 0:
            column += -1 if text.startswith("-") else 1
        line = line[:column] + text + line[column + len(text) :]
    screen.line(line)


def _lines(view: FieldView, record: Json) -> Iterator[Line]:
    analysis, read = view.analysis, view.influence.read
    unit = unit_of(view.network, 0) if view.network.time_axis is None or read.ndim == 1 else "position"
    yield "Layer", view.layer_name
    no_holes = "no holes" if read.all() else "no holes along an axis"
    yield "Receptive field", prose.window_text(view.network, analysis.fields[view.layer], no_holes)
    bound = "" if record["read_is_exact"] else "at most "
    yield "Read", f"{bound}{record['read']} of {counted(read.size, unit)} ({decimal(100 * record['share_read'])}%)"
    yield from lines_of(analysis, view.layer, view.own_position)
    if analysis.timing:
        yield "Lookahead", prose.lookahead_text(analysis, view.layer)
    yield from estimate_lines(analysis, record["effective"])
    if record["object"]:
        yield "Object", object_text(analysis, view.layer, record["object"])
