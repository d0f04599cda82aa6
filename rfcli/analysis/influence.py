"""The number of paths from each input position to one output: the field's shape before any training.

Every path counts once, whichever branch it takes, and channels are not counted. So the counts are the
gradient of the same network with one channel, every weight 1, and sums for its pools and merges.
"""

from dataclasses import dataclass
from math import exp, log, prod

import numpy as np
from numpy.typing import NDArray

from rfcli.analysis.run import Analysis
from rfcli.network import INPUT, SAME, Edge, LocalStep
from rfcli.network.tables import NO_SOURCE, endless_table

MAX_CELLS = 1 << 25
Weights = NDArray[np.float64]


@dataclass(frozen=True)
class Influence:
    """The influence of each position in a box on one output. `first` is the box's first position per axis."""

    first: tuple[int, ...]
    weights: Weights
    """The influence per position, scaled so that the largest is 1."""
    read: NDArray[np.bool_]
    """Whether each position is read at all. This is exact, even where a weight underflows."""
    log_peak: float = 0.0
    """The logarithm of the largest path count, which itself would overflow in a deep network."""

    def profile(self, axis: int) -> Weights:
        """Sums the weights over the other axes, and scales the largest to 1."""
        sums: Weights = self.weights.sum(tuple(other for other in range(self.weights.ndim) if other != axis))
        return sums / (sums.max() or 1)

    def half_peak(self, axis: int) -> range:
        """Returns the span from the first position above half the peak to the last."""
        above = np.flatnonzero(self.profile(axis) > 0.5 + 1e-12) + self.first[axis]
        return range(above[0], above[-1] + 1) if above.size else range(0)

    def deviation(self, axis: int) -> float:
        """Returns the standard deviation of the profile on this axis, in positions."""
        profile = self.profile(axis)
        return float(np.sqrt(np.cov(np.arange(len(profile)), aweights=profile, ddof=0))) if profile.any() else 0.0

    def area_holding(self, share: float) -> int:
        """Returns the fewest positions that hold this share of the influence."""
        running = np.cumsum(np.sort(self.weights, None)[::-1])
        return int(np.searchsorted(running, share * running[-1] * (1 - 1e-12))) + 1


def widest_output(analysis: Analysis, layer: int) -> tuple[int, ...]:
    """Returns, per axis, an output with the widest window; on the time axis, the one that reads furthest ahead."""

    def best(axis: int) -> int:
        field, timed = analysis.fields[layer][axis], axis == analysis.network.time_axis
        scores = {
            n: (
                taps.width,
                taps.last - field.length_fn.due(n) if timed else -abs(2 * n - len(field.outputs_of_every_phase)),
            )
            for n in field.outputs_of_every_phase
            if field.length_fn and (taps := field.taps(n))
        }
        return max(scores, key=scores.__getitem__, default=0)

    return tuple(map(best, range(len(analysis.network.axes))))


def path_counts(analysis: Analysis, layer: int, output: tuple[int, ...] | None = None) -> Influence | None:
    """Counts the paths through the local window, far from any border; None without a window, or above MAX_CELLS."""
    widths = [field.rf or 0 for field in analysis.fields[layer]]
    if not 0 < prod(widths) <= MAX_CELLS:
        return None
    ones = np.ones((1,) * len(widths))
    maps = {layer: Influence(output or widest_output(analysis, layer), ones, ones > 0)}
    for index in reversed(analysis.network.feeding([layer])[1:]):
        later = maps.pop(index, None)
        edges = analysis.network.layers[index].edges if later else ()
        for edge in (Edge(whole.source, box) for whole in edges for box in whole.boxes or [whole.steps]):
            steps = [step.local for step in edge.steps if step.local]
            placed = len(steps) == len(widths) and all(field.length_fn for field in analysis.fields[edge.source])
            earlier = later if placed else None
            for axis, step in enumerate(steps):
                earlier = earlier and _spread(earlier, axis, step)
            if earlier:
                maps[edge.source] = _added(maps[edge.source], earlier) if edge.source in maps else earlier
    return maps.get(INPUT)


def _spread(later: Influence, axis: int, step: LocalStep) -> Influence | None:
    if step == SAME:
        return later
    weights, read = np.moveaxis(later.weights, axis, 0), np.moveaxis(later.read, axis, 0)
    read_positions = np.flatnonzero(read.reshape(len(read), -1).any(1))
    table = endless_table(step, later.first[axis] + read_positions)
    sources = table[table != NO_SOURCE]
    if not sources.size:
        return None
    first = int(sources.min())
    spread = np.zeros((int(sources.max()) - first + 1, *weights.shape[1:]))
    reached = np.zeros(spread.shape, bool)
    lines = (table, np.broadcast_to(read_positions[:, None], table.shape))
    for line, outputs in zip(*(array if len(table) < table.shape[1] else array.T for array in lines)):
        rows, targets = outputs[line != NO_SOURCE], line[line != NO_SOURCE] - first
        if step.cycle[0] == 1:  # Then no line has the same target twice, so plain indexed addition is right.
            spread[targets] += weights[rows]
            reached[targets] |= read[rows]
        else:
            np.add.at(spread, targets, weights[rows])
            np.logical_or.at(reached, targets, read[rows])
    start = (*later.first[:axis], first, *later.first[axis + 1 :])
    return _normalised(start, np.moveaxis(spread, 0, axis), np.moveaxis(reached, 0, axis), later.log_peak)


def _added(*parts: Influence) -> Influence:
    first = np.min([part.first for part in parts], 0)
    stop = np.max([np.add(part.first, part.weights.shape) for part in parts], 0)
    log_peak = max(part.log_peak for part in parts)
    weights, read = np.zeros(stop - first), np.zeros(stop - first, bool)
    for part in parts:
        box = tuple(slice(start, start + size) for start, size in zip(part.first - first, part.weights.shape))
        weights[box] += part.weights * exp(part.log_peak - log_peak)
        read[box] |= part.read
    return _normalised(tuple(first.tolist()), weights, read, log_peak)


def _normalised(first: tuple[int, ...], weights: Weights, read: NDArray[np.bool_], log_scale: float) -> Influence:
    peak = float(weights.max()) or 1.0
    return Influence(first, weights / peak, read, log_scale + log(peak))
