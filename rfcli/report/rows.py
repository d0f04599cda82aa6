"""The rows of a report: which layers are shown, alone or collapsed into their module."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby

from rfcli.analysis import Analysis
from rfcli.network import SAME, Kernel, Layer, Resample, Role, ceil_div, total
from rfcli.rules import Verdict

MOST_ROWS = 40

Blocks = list[str | None]
"""For each layer, the name of the row that it is collapsed into; None if it has a row of its own."""


@dataclass(frozen=True)
class View:
    """Which rows a table has. By default, the layers that shape the field."""

    every_layer: bool = False
    depth: int | None = None
    is_brief: bool = False
    """Whether blocks are collapsed until the table fits on a screen."""


@dataclass(frozen=True)
class Geometry:
    """A layer's window settings, per axis. Upsampling has a fractional stride, and a kernel only if it convolves."""

    kernel: list[int | None]
    stride: list[Fraction | None]
    dilation: list[int | None]
    padding: list[tuple[int, int] | None]


@dataclass(frozen=True)
class Row:
    name: str
    type: str
    layer: int
    """The layer whose field and shape the row shows."""
    geometry: Geometry | None
    params: int | None
    macs: int | None
    at_fault: bool
    is_rolled_up: bool = False


def rows_of(verdict: Verdict, view: View) -> list[Row]:
    layers = verdict.network.layers
    rows = _rows(verdict, view, _by_depth(layers, view.depth))
    if not view.is_brief or view.every_layer or view.depth:
        return rows
    groupings = [(_by_repeats, 3), (_by_repeats, 2), (_by_repeats, 1), (_by_depth, 4), (_by_depth, 3), (_by_depth, 2)]
    for blocks, level in [*groupings, (_by_repeats, 0), (_by_depth, 1), (_in_equal_runs, MOST_ROWS)]:
        if len(rows) > MOST_ROWS:
            rows = _rows(verdict, view, blocks(layers, level))
    return rows


def _by_depth(layers: Sequence[Layer], depth: int | None) -> Blocks:
    return [layer.groups[depth - 1] if depth and len(layer.groups) >= depth else None for layer in layers]


def _by_repeats(layers: Sequence[Layer], level: int) -> Blocks:
    """Collapses all but the first of the blocks whose names differ only in a number.

    `level` selects which of a layer's numbered names is compared, from the outermost.
    """

    def block(layer: Layer) -> str:
        numbered = [name for name in (*layer.groups, layer.name) if re.search(r"\d$", name)]
        return next(iter(numbered[level:]), "")

    blocks: Blocks = []
    for stem, run in groupby(map(block, layers), lambda name: name.rstrip("0123456789")):
        names = list(run)
        _, *later = dict.fromkeys(names)
        title = f"{later[0]} to {later[-1].removeprefix(stem)}" if len(later) > 1 else None
        blocks += [None if name == names[0] else title for name in names]
    return blocks


def _in_equal_runs(layers: Sequence[Layer], count: int) -> Blocks:
    size = ceil_div(len(layers) - 1, count)
    return [
        None,
        *(f"up to {layers[min(n // size * size + size, len(layers) - 1)].name}" for n in range(len(layers) - 1)),
    ]


def _rows(verdict: Verdict, view: View, blocks: Blocks) -> list[Row]:
    layers = verdict.network.layers
    blamed = {finding.layer for finding in verdict.findings if finding.severity != "note"}
    reported = {end.layer for end in verdict.analysis.reported}

    rows = []
    for group, indices in groupby(range(1, len(layers)), lambda index: blocks[index] or index):
        members = list(indices)
        at_fault = any(layers[index].name in blamed for index in members)
        shaping = [index for index in members if _shapes_the_field(verdict.analysis, index)]
        if not (view.every_layer or at_fault or shaping or reported.intersection(members)):
            continue
        last = layers[members[-1]]
        alone = len(members) == 1
        with_geometry = members if alone else shaping
        output = verdict.network.group_outputs.get(str(group))
        rows.append(
            Row(
                name=group if isinstance(group, str) else last.name,
                type=last.type if alone else "block",
                layer=output if output in members and output is not None else members[-1],
                geometry=_geometry(layers[with_geometry[0]]) if len(with_geometry) == 1 else None,
                params=total(*(layers[index].params for index in members)),
                macs=total(*(layers[index].macs for index in members)),
                at_fault=at_fault,
                is_rolled_up=not alone,
            )
        )
    return rows


def _shapes_the_field(analysis: Analysis, index: int) -> bool:
    edges = analysis.network.layers[index].edges
    if any(step != SAME for edge in edges for step in edge.steps):
        return True
    return len(edges) > 1 and all(_measures(analysis, index) != _measures(analysis, e.source) for e in edges)


def _measures(analysis: Analysis, index: int) -> list[tuple[object, ...]]:
    return [(field.rf, field.offset, field.holes, field.reach) for field in analysis.fields[index]]


def _geometry(layer: Layer) -> Geometry | None:
    steps = layer.edges[0].steps if len(layer.edges) == 1 else ()
    sliding = [step if isinstance(step, Kernel | Resample) else None for step in steps]
    if set(sliding) <= {SAME, None} and not (layer.role == Role.CONVOLUTION and steps and all(sliding)):
        return None
    windows = [step if isinstance(step, Kernel) else None for step in steps]
    return Geometry(
        kernel=[window.kernel if window else None for window in windows],
        stride=[1 / step.rate if step else None for step in sliding],
        dilation=[window.dilation if window else None for window in windows],
        padding=[(window.before, window.after) if window else None for window in windows],
    )
