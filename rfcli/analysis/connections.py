"""Which inputs an output reads, and which outputs an input affects, on an input of finite length."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfcli.analysis.run import Analysis
from rfcli.network import INPUT, Reach, Role, Step
from rfcli.network.tables import reads_all, source_table

Flags = NDArray[np.bool_]
_MOST_PIECES = 256
"""A kernel's taps are processed in at most this many pieces, to bound the memory."""


class Locator:
    """Follows the connections between the input and one layer, along one axis.

    An axis that is pooled away has one position, and unknown layers read every position.
    """

    def __init__(self, analysis: Analysis, layer: int, axis: int, length: int) -> None:
        self.layers, self.layer, self.axis = analysis.network.layers, layer, axis
        self.order = analysis.network.feeding([layer])
        self.lengths = {}
        for index in self.order:
            field = analysis.fields[index][axis]
            size = field.size if length == self.layers[INPUT].size[axis] else None
            self.lengths[index] = size or (max(field.length_fn.length(length), 0) if field.length_fn else 1)
        if self.layers[layer].role == Role.ALIGNMENT:
            self.lengths |= self._flushed_lengths(analysis)

    def _flushed_lengths(self, analysis: Analysis) -> dict[int, int]:
        """Returns the lengths inside a step graph, which runs on past the input until its delayed output is whole."""
        edge, fields = self.layers[self.layer].edges[0], [field[self.axis] for field in analysis.fields]
        crop, source = edge.steps[self.axis].local, fields[edge.source].length_fn
        if crop is None or source is None:
            return {}
        fed = source.needs(crop.sources(self.lengths[self.layer])[0]) + (analysis.network.call_length or 0)
        return {index: length_fn.length(fed) for index in self.order[1:-1] if (length_fn := fields[index].length_fn)}

    def moved_by(self, positions: Sequence[int]) -> Flags:
        """Returns a matrix that says at [n, i] whether output n reads input positions[i]."""
        flags: dict[int, Flags] = {INPUT: np.arange(self.lengths[INPUT])[:, None] == np.array(positions)}
        last_reader = {edge.source: index for index in self.order for edge in self.layers[index].edges}
        for index in self.order[1:]:
            flags[index] = self.passed_on(index, flags)
            flags = {layer: value for layer, value in flags.items() if last_reader.get(layer, index + 1) > index}
        return flags[self.layer]

    def passed_on(self, index: int, flags: Mapping[int, Flags]) -> Flags:
        """Returns, for each position of a layer, the union of the flags of the positions that it reads."""
        result = np.zeros((self.lengths[index], flags[self.layers[index].edges[0].source].shape[1]), bool)
        for edge in self.layers[index].edges:
            result |= joined_sources(flags[edge.source], edge.steps[self.axis], self.lengths[index])
        return result

    def read_by(self, output: int | Flags) -> dict[int, Flags]:
        """Returns the positions that the given outputs read in each earlier layer, the input included."""
        flags = {index: np.zeros(length, bool) for index, length in self.lengths.items()}
        flags[self.layer][output] = True
        for index in reversed(self.order):
            for edge in self.layers[index].edges:
                flags[edge.source] |= _backward(flags[index], edge.steps[self.axis], self.lengths[edge.source])
        return flags


def joined_sources(values: NDArray[Any], step: Step, outputs: int, join: np.ufunc = np.maximum) -> NDArray[Any]:
    """Returns, for each output of a step along the first dimension, the join of the values that it reads, or 0."""
    if step.local is None or reads_all(step, len(values)):
        return np.asarray(join.reduce(values, keepdims=True))
    if step.reach == Reach.PAST:
        values = join.accumulate(values)
    padded = np.concatenate([values, np.zeros_like(values[:1])])
    result = np.zeros((outputs, *values.shape[1:]), values.dtype)
    table = source_table(step.local, len(values), outputs)
    for sources in np.array_split(table, min(table.shape[1], _MOST_PIECES), 1):
        result = join(result, join.reduce(padded[sources], 1))
    return result


def _backward(flags: Flags, step: Step, length: int) -> Flags:
    if step.local is None or reads_all(step, length):
        return np.full(length, flags.any())
    read = np.zeros(length + 1, bool)
    read[source_table(step.local, length, len(flags))[flags]] = True
    return np.logical_or.accumulate(read[-2::-1])[::-1] if step.reach == Reach.PAST else read[:-1]
