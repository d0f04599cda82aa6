"""Answers the questions from a layer list alone, as for a spec, by following taints through its steps."""

from collections.abc import Sequence
from functools import partial
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfcli.analysis.answers import Answer
from rfcli.analysis.breaches import Applied, breach_of, lookahead_of
from rfcli.analysis.connections import Locator, joined_sources
from rfcli.analysis.positions import due_samples, grid_positions, require_room_for_sets
from rfcli.analysis.questions import Horizon, MaxLookahead, Question
from rfcli.analysis.run import Analysis
from rfcli.errors import RfcliError
from rfcli.network import INPUT, SAME, Reach
from rfcli.network.taint import Node, Numbers, Reads

_MARGIN = 8
"""The positions that an input of open size has beyond two windows."""


def answer_from_layers(analysis: Analysis, question: Question) -> Answer:
    network = analysis.network
    axes = list(range(len(network.axes))) if question.is_on_grid else [network.time_axis or 0]
    ends = [end.layer for end in analysis.reported]
    if analysis.heads and not question.needs_own_position:
        ends = [output.layer for output in network.outputs]
    if unknown := [field for end in ends for field in analysis.fields[end] if field.reach == Reach.UNKNOWN]:
        layer = network.layers[unknown[0].reach_from or ends[0]]
        return Answer(question, doubt=f"rfcli cannot model {layer.name}", doubted=layer)
    grid = tuple(_size_for(analysis, question, ends, axis) for axis in axes)
    require_room_for_sets(question, grid, network.name, "`input`")
    applied, aheads, traced = Applied(question, grid, prod(grid)), [], None
    for end in ends:
        node = _followed(analysis, end, axes, applied)
        own = _own_positions(analysis, end, axes, applied, node.shape)
        aheads += [lookahead_of(applied, node, 0, own)] if isinstance(question, MaxLookahead) else []
        name = f"the output of {network.title_of(end)}" if ends[1:] or analysis.heads else "the output"
        traced = traced or breach_of(applied, node, 0, own, name)
    ahead = max((ahead for ahead in aheads if ahead is not None), default=None)
    reads_all = any(analysis.fields[end][axes[0]].reach == Reach.GLOBAL for end in ends)
    has_no_bound = reads_all and (ahead or 0) > 0
    return Answer(question, breach=traced.breach if traced else None, ahead=ahead, has_no_bound=has_no_bound)


def _size_for(analysis: Analysis, question: Question, ends: Sequence[int], axis: int) -> int:
    """Returns the input's size on an axis, or one that has room for the whole field."""
    fields = [analysis.fields[index][axis] for index in analysis.network.feeding(ends)]
    enough = _MARGIN + max(2 * (field.rf or 0) + ceil(2 * (field.jump or 1)) for field in fields)
    enough += max(field.length_fn.needs(1) for field in fields if field.length_fn)
    given = analysis.network.layers[INPUT].size[axis]
    if isinstance(question, Horizon):
        return given or enough + question.steps
    if isinstance(question, MaxLookahead) and not question.is_on_grid:
        enough += abs(question.budget + question.shared_budget) + question.chunk
        return given if given and analysis.network.call_length else max(given or 0, enough)
    return given or enough


def _followed(analysis: Analysis, end: int, axes: Sequence[int], applied: Applied) -> Node:
    """Returns the node of the layer `end`. Each value is a position plus 1, or a set of positions as bits."""
    layers, excludes = analysis.network.layers, applied.question.excludes
    lengths = [Locator(analysis, end, axis, size).lengths for axis, size in zip(axes, applied.grid)]
    positions = np.arange(applied.length)
    first = np.zeros((applied.length, -(-applied.length // 8)), np.uint8) if excludes else positions[:, None] + 1
    if excludes:
        first[positions, positions // 8] = 1 << positions % 8
    values: dict[int, NDArray[Any]] = {INPUT: first.reshape(*applied.grid, -1)}
    join = np.bitwise_or if excludes else np.maximum
    nodes: dict[int, Node] = {}
    for index in analysis.network.feeding([end]):
        layer, shape = layers[index], tuple(length[index] for length in lengths)
        if 0 in shape:
            raise RfcliError(f"{analysis.network.name}: its input is too short for any output of {layer.name}")
        values.setdefault(index, np.zeros((*shape, first.shape[1]), first.dtype))
        for edge in layer.edges:
            for box in edge.boxes or [edge.steps]:
                moved = values[edge.source]
                for dim, axis in ((dim, axis) for dim, axis in enumerate(axes) if box[axis] != SAME):
                    moved = joined_sources(moved.swapaxes(0, dim), box[axis], shape[dim], join).swapaxes(0, dim)
                values[index] = join(values[index], moved[tuple(map(slice, shape))])
        sources = tuple(nodes[edge.source] for edge in layer.edges)
        nodes[index] = Node(partial(layers.__getitem__, index), sources, shape, {0: _reads(values[index], excludes)})
    return nodes[end]


def _reads(values: NDArray[Any], are_sets: bool) -> Reads:
    if not are_sets:
        return Reads(values[..., 0] - 1)

    def includes(positions: Numbers) -> NDArray[np.bool_]:
        at = np.broadcast_to(positions, values.shape[:-1])[..., None]
        return np.asarray((np.take_along_axis(values, at // 8, -1) >> at % 8 & 1)[..., 0], bool)

    return Reads(values.sum(-1, dtype=np.int64) - 1, includes)


def _own_positions(
    analysis: Analysis, end: int, axes: Sequence[int], applied: Applied, shape: tuple[int, ...]
) -> Numbers:
    fields = [analysis.fields[end][axis] for axis in axes]
    if not applied.question.is_on_grid:
        return due_samples(fields[0].length_fn, shape[0]) if fields[0].length_fn else np.zeros(1, int)
    is_cropped = all(field.jump == 1 for field in fields)
    own = grid_positions(shape, range(len(shape)), applied.grid, is_cropped=is_cropped)
    if own is None:
        sizes = ("×".join(map(str, sizes)) for sizes in (shape, applied.grid))
        problem = "has {} outputs for {} inputs, so an output has no one position of its own".format(*sizes)
        raise RfcliError(f"{analysis.network.name}: {analysis.network.title_of(end)} {problem}. --layer picks another")
    return own
