"""The rows of a report: which layers show, alone or rolled up by module."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby

from rfcli.analysis import Analysis
from rfcli.network import SAME, Layer, Resample, Transposed, Window
from rfcli.network.counts import total
from rfcli.report.model import Report, View


@dataclass(frozen=True)
class Geometry:
    """Per axis. Upsampling has a fractional stride, and no kernel unless it is a convolution."""

    kernel: list[int | None]
    stride: list[Fraction | None]
    dilation: list[int | None]
    padding: list[tuple[int, int] | None]


@dataclass(frozen=True)
class Row:
    name: str
    type: str
    layer: int
    """The layer whose field and shape it shows."""
    geometry: Geometry | None
    params: int | None
    macs: int | None
    at_fault: bool


def rows_of(report: Report, view: View) -> list[Row]:
    layers = report.network.layers
    blamed = {finding.layer for finding in report.findings if finding.severity != "note"}
    reported = {end.layer for end in report.analysis.reported}

    def rolled_into(index: int) -> str | int:
        groups = layers[index].groups
        return groups[view.depth - 1] if view.depth and len(groups) >= view.depth else index

    rows = []
    for group, indices in groupby(range(1, len(layers)), rolled_into):
        members = list(indices)
        at_fault = any(layers[index].name in blamed for index in members)
        shaping = [index for index in members if _shapes_the_field(report.analysis, index)]
        if not (view.every_layer or at_fault or shaping or reported.intersection(members)):
            continue
        last = layers[members[-1]]
        alone = len(members) == 1
        telling = members if alone else shaping
        output = report.network.group_outputs.get(str(group))
        rows.append(
            Row(
                name=group if isinstance(group, str) else last.name,
                type=last.type if alone else "block",
                layer=output if output in members and output is not None else members[-1],
                geometry=_geometry(layers[telling[0]]) if len(telling) == 1 else None,
                params=total(*(layers[index].params for index in members)),
                macs=total(*(layers[index].macs for index in members)),
                at_fault=at_fault,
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
    sliding = [step for step in steps if isinstance(step, Window | Transposed | Resample)]
    convolves = layer.type == "conv" and len(sliding) == len(steps)
    if not convolves and all(step == SAME for step in sliding):
        return None
    windows = [step if isinstance(step, Window | Transposed) else None for step in steps]
    return Geometry(
        kernel=[window.kernel if window else None for window in windows],
        stride=[1 / step.scale if isinstance(step, Window | Transposed | Resample) else None for step in steps],
        dilation=[window.dilation if window else None for window in windows],
        padding=[(window.before, window.after) if window else None for window in windows],
    )
