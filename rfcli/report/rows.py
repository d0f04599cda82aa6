"""The rows of a report: which layers are shown, alone or collapsed into their module."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from itertools import groupby, pairwise
from math import inf
from operator import or_

from rfcli.analysis import Analysis
from rfcli.network import SAME, Kernel, Layer, Network, Resample, Role, total
from rfcli.report.blocks import Blocks, by_depth, by_repeats, in_equal_runs
from rfcli.rules import Verdict

MOST_ROWS = 40
_FEWEST_ROWS = 3
"""A long table that is rolled up into fewer rows than this shows nothing."""
_FEWEST_ALIKE = 3
_LONGEST_NAME = 36
"""A longer name leaves too little of 80 columns for the figures."""


@dataclass(frozen=True)
class View:
    """Which rows a table has. By default, the layers that shape the field."""

    every_layer: bool = False
    depth: int | None = None
    is_brief: bool = False
    """Whether the table is for a screen: blocks are rolled up until it fits, and it has only what tells most."""

    @property
    def is_short(self) -> bool:
        """Whether the figures that few readers need are left out."""
        return self.is_brief and not self.every_layer

    @property
    def has_all_costs(self) -> bool:
        """Whether every layer with a cost is in some row."""
        return self.every_layer or self.depth is not None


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
    faults: frozenset[str]
    """The rules that blame one of its layers."""
    members: range
    """The layers that the row stands for."""

    @property
    def is_rolled_up(self) -> bool:
        return len(self.members) > 1


def rows_of(verdict: Verdict, view: View) -> list[Row]:
    layers = verdict.network.layers
    rows = _rows(verdict, view, by_depth(layers, view.depth))
    if not view.is_short or view.depth:
        return rows
    rows = list(_with_like_rows_joined(verdict.analysis, rows))
    groupings = [(by_repeats, 3), (by_repeats, 2), (by_repeats, 1), (by_depth, 4), (by_depth, 3), (by_depth, 2)]
    for blocks, level in [*groupings, (by_repeats, 0), (by_depth, 1), (in_equal_runs, MOST_ROWS)]:
        if len(rows) > MOST_ROWS:
            fewer = list(_with_like_rows_joined(verdict.analysis, _rows(verdict, view, blocks(layers, level))))
            rows = fewer if len(fewer) >= _FEWEST_ROWS or blocks is in_equal_runs else rows
    return _with_short_names(verdict.network, rows)


def _rows(verdict: Verdict, view: View, blocks: Blocks) -> list[Row]:
    analysis, layers = verdict.analysis, verdict.network.layers
    blamed: dict[str | None, set[str]] = {}
    for finding in (finding for finding in verdict.findings if finding.severity != "note"):
        blamed.setdefault(finding.layer, set()).add(finding.rule)
    reported, judged = {end.layer for end in analysis.reported}, set(analysis.feeding_reported())

    rows: list[Row] = []
    for group, indices in groupby(range(1, len(layers)), lambda index: blocks[index] or index):
        members = list(indices)
        shaping = [index for index in members if _shapes_the_field(analysis, index)]
        last, alone = layers[members[-1]], len(members) == 1
        with_geometry = members if alone else shaping
        row = Row(
            name=group if isinstance(group, str) else last.name,
            type=last.type if alone else "block",
            layer=members[0] if alone else _result_of(analysis, str(group), members, judged),
            geometry=_geometry(layers[with_geometry[0]]) if len(with_geometry) == 1 else None,
            params=total(*(layers[index].params for index in members)),
            macs=total(*(layers[index].macs for index in members)),
            faults=frozenset(rule for index in members for rule in blamed.get(layers[index].name, ())),
            members=range(members[0], members[-1] + 1),
        )
        has_a_cost = (row.params, row.macs) != (0, 0)
        if reported.isdisjoint(members):
            is_telling = view.has_all_costs and has_a_cost
        else:  # The last activation of a block only repeats the figures of the row above.
            is_telling = not (view.is_short and rows) or has_a_cost or not _are_alike(analysis, rows[-1], row)
        if view.every_layer or row.faults or shaping or is_telling:
            rows.append(row)
    return rows


def _result_of(analysis: Analysis, block: str, members: Sequence[int], judged: Container[int]) -> int:
    """Returns the layer that a block ends in. Of several, such as a list of heads has, the one that sees furthest."""
    network, module = analysis.network, block.partition(".call_")[0]
    returned = {network.group_outputs.get(module), *network.module_calls.get(module, ())}
    results = {index for index in members if index in returned} or {index for index in members if index in judged}
    superseded: set[int] = set()  # The members that a result builds on.
    for index in reversed(members):
        if index in superseded or index in results:
            superseded.update(edge.source for edge in network.layers[index].edges)

    def sight(index: int) -> tuple[float, ...]:
        fields, ahead = [analysis.fields[index][axis] for axis in analysis.judged_axes], analysis.lookahead(index)
        widest = max(field.rf or 0 for field in fields)
        return inf if ahead is None else max(ahead, 0), max(field.reach for field in fields), widest, index

    return max(results - superseded, key=sight, default=members[-1])


def _are_alike(analysis: Analysis, first: Row, second: Row) -> bool:
    """Whether two rows have the same field and the same lookahead."""

    def figures(layer: int) -> object:
        return _measures(analysis, layer), [field.jump for field in analysis.fields[layer]], analysis.lookahead(layer)

    return figures(first.layer) == figures(second.layer)


def _with_like_rows_joined(analysis: Analysis, rows: Sequence[Row]) -> Iterator[Row]:
    """Joins the rows that follow each other and differ only in the number of their block."""

    def likeness(row: Row) -> object:
        shape = analysis.network.layers[row.layer].shape
        figures = _measures(analysis, row.layer), analysis.lookahead(row.layer)
        return re.sub(r"\d+", "0", row.name), row.geometry, row.faults, shape, figures

    for _, run in groupby(rows, likeness):
        alike = list(run)
        first, last = alike[0], alike[-1]
        if len(alike) >= _FEWEST_ALIKE and (name := _name_of_span(first.name, last.name)):
            yield replace(last, name=name, members=range(first.members.start, last.members.stop))
        else:
            yield from alike


def _name_of_span(first: str, last: str) -> str | None:
    """Names the blocks from one to another, if one number tells them apart.

    >>> _name_of_span("layers.0.attention", "layers.11.attention")
    'layers.0 to 11'
    """
    first_parts, last_parts = re.split(r"(\d+)", first), re.split(r"(\d+)", last)
    differing = [index for index, (one, other) in enumerate(zip(first_parts, last_parts)) if one != other]
    return f"{''.join(first_parts[: differing[0] + 1])} to {last_parts[differing[0]]}" if len(differing) == 1 else None


def _with_short_names(network: Network, rows: Sequence[Row]) -> list[Row]:
    """Names a row with a long name after a module around it, in which it is the only row."""
    rows_within = Counter(group for row in rows for group in network.layers[row.layer].groups)

    def name_of(row: Row) -> str:
        own = [group for group in network.layers[row.layer].groups if rows_within[group] == 1]
        if row.is_rolled_up or row.faults or len(row.name) <= _LONGEST_NAME or not own:
            return row.name
        return next((group for group in reversed(own) if len(group) <= _LONGEST_NAME), own[0])

    return [replace(row, name=name_of(row)) for row in rows]


def branches(network: Network, rows: Sequence[Row]) -> list[bool]:
    """Tells for each row whether it starts a shortcut or a branch, since it does not build on the row above."""
    ancestors: list[int] = []  # For each layer, a bit for itself and for each layer that feeds it.
    for index, layer in enumerate(network.layers):
        ancestors.append(reduce(or_, (ancestors[edge.source] for edge in layer.edges), 1 << index))

    def builds_on(row: Row, above: Row) -> bool:
        return bool(ancestors[row.layer] >> above.layer & 1)

    return [False, *(not builds_on(row, above) for above, row in pairwise(rows))][: len(rows)]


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
