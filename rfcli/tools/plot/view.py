"""One output's influence map, and what every picture of it marks."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from rfcli.analysis import Analysis
from rfcli.analysis.influence import MAX_CELLS, Influence, Weights, path_counts, widest_output
from rfcli.analysis.own_position import OwnPosition, overstated_by, own_position
from rfcli.errors import RfcliError
from rfcli.network import Network, Reach
from rfcli.report.prose import reach_text


@dataclass(frozen=True)
class FieldView:
    analysis: Analysis
    layer: int
    output: tuple[int, ...]
    influence: Influence

    @classmethod
    def by_paths(cls, analysis: Analysis, output: Sequence[int] | None = None) -> "FieldView":
        """Builds the view from path counts, at `output` or else at the output with the widest field."""
        layer = require_window(analysis)
        at = tuple(output or widest_output(analysis, layer))
        if influence := path_counts(analysis, layer, at):
            return cls(analysis, layer, at, influence)
        cells = prod(field.rf or 0 for field in analysis.fields[layer])
        too_many = f"has {cells:,} positions in its window, over the limit of {MAX_CELLS:,}"
        problem = too_many if cells > MAX_CELLS else "reads no input at that output"
        raise RfcliError(f"{analysis.network.title_of(layer)} {problem}")

    @property
    def network(self) -> Network:
        return self.analysis.network

    @property
    def layer_name(self) -> str:
        return self.network.title_of(self.layer)

    @property
    def map_axes(self) -> list[int]:
        """The axes of a 2D picture, the horizontal one last. With three axes, time or else the first is summed out."""
        axes = sorted(range(len(self.network.axes)), key=lambda axis: axis == self.network.time_axis)
        return axes if len(axes) < 3 else axes[:2] if self.network.time_axis is not None else axes[1:]

    def projected(self, axes: Sequence[int]) -> tuple[Weights, NDArray[np.bool_]]:
        """Returns the normalised weights and the mask of read positions, summed over all axes but `axes`."""
        others = [axis for axis in range(len(self.network.axes)) if axis not in axes]
        order, summed = (*others, *axes), tuple(range(len(others)))
        weights = self.influence.weights.transpose(order).sum(summed)
        return weights / (weights.max() or 1), np.asarray(self.influence.read.transpose(order).any(summed))

    def origin(self, axis: int) -> int:
        """Returns the input position that is labelled 0: "now", the output's own position, or the window's centre."""
        return origin_of(self.analysis, self.layer, axis, self.output[axis], self.influence.weights.shape[axis] // 2)

    @property
    def overstated_by(self) -> str | None:
        return overstated_by(self.analysis, self.layer)

    @property
    def own_position(self) -> OwnPosition:
        return OwnPosition.of(self.analysis, self.layer, self.output, self.influence)

    def caveats(self) -> list[str]:
        """Says how the map of path counts differs from what is read."""
        notes = [beyond_the_window(self.analysis, self.layer)]
        if name := self.overstated_by:
            notes.append(f"The map may show more than is read: the mask in {name} could not be followed in full.")
        return list(filter(None, notes))


def origin_of(analysis: Analysis, layer: int, axis: int, output: int, fallback: int = 0) -> int:
    """Returns the input position at which an output is drawn, or `fallback` if it has no taps."""
    field = analysis.fields[layer][axis]
    if field.length_fn and axis == analysis.network.time_axis:
        return field.length_fn.due(output)
    taps, position = field.taps(output), own_position(analysis, layer, axis, output)
    if position is not None and len(field.outputs_of_every_phase) == 1:
        return position
    return (taps.first + taps.last) // 2 if taps else fallback


def beyond_the_window(analysis: Analysis, layer: int) -> str:
    """Says what a picture of the local window leaves out; empty if nothing."""
    field = max(analysis.fields[layer], key=lambda field: field.reach)
    note = f"Only the local window is drawn. The reach is {reach_text(analysis.network, field)}."
    return "" if field.reach == Reach.LOCAL else note


def require_window(analysis: Analysis) -> int:
    """Returns the first reported layer, and raises if it has no local window to draw."""
    layer = analysis.reported[0].layer
    if bare := next((field for field in analysis.fields[layer] if not field.rf), None):
        name, why = analysis.network.title_of(layer), reach_text(analysis.network, bare)
        raise RfcliError(f"{name} has no window to draw; its reach is {why}. --layer picks an earlier layer")
    return layer
