"""Finds out whether a mask keeps apart the two ends of an axis that a roll has joined, as in shifted windows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfcli.frontends.pytorch.trace.flow.pending_layers import Fitting
from rfcli.frontends.pytorch.trace.ops.faint_masks import counting_faint_masks
from rfcli.gate.baseline import Baseline
from rfcli.gate.hook_points import has_layer
from rfcli.gate.runs import Failure
from rfcli.gate.trace_witness import LOUD
from rfcli.network import INPUT, Network, Reach
from rfcli.network.tables import Table, source_table

_NEGLIGIBLE = -20
"""A score this far below another gets a weight that single precision rounds away."""


@dataclass(frozen=True)
class SoftFill:
    """A mask's finite fill, with the most by which a masked score exceeded the open ones on loud noise."""

    layer: str
    fill: float
    excess: float

    @property
    def holds(self) -> bool:
        return self.fill + self.excess < _NEGLIGIBLE


@dataclass(frozen=True)
class MaskedWrap:
    """Says that no output reads across the wrap of a roll, if the masks hold."""

    weakest: SoftFill | None
    """The mask that is closest to failing; None if all of them are hard."""


def masked_wraps(baseline: Baseline) -> dict[tuple[int, int], MaskedWrap]:
    """Returns an entry for each reported layer and axis on which every wrap is masked.

    A pattern holds in the interior, and leaves out a mask at the border. So this takes a trace with exact tables.
    """
    axes = frozenset(range(len(baseline.analysis.network.axes)))
    settings = replace(baseline.trace.settings, fitting=Fitting(lists=axes, exact=axes), scale=LOUD)
    with counting_faint_masks() as faint:
        trace = baseline.runs.trace(baseline.trace.loaded_model, settings, "whether a mask cuts the wrap of a roll")
    if isinstance(trace, Failure) or not has_layer(trace.network, baseline.layer):
        return {}
    network, exact_ends = trace.network, baseline.runs.analysis(trace.network, baseline.layer).reported
    if len(exact_ends) != len(baseline.analysis.reported):
        return {}
    masked: dict[tuple[int, int], MaskedWrap] = {}
    for end, exact in zip(baseline.analysis.reported, exact_ends):
        feeding = network.feeding([exact.layer])
        fills = [
            SoftFill(network.layers[index].name, fill / faint.gain, excess)
            for index, (fill, excess) in trace.soft_masks.items()
            if index in feeding
        ]
        weakest = max(fills, key=lambda soft: soft.fill + soft.excess, default=None)
        masked |= {(end.layer, axis): MaskedWrap(weakest) for axis in axes if _never_wraps(network, exact.layer, axis)}
    return masked


def _never_wraps(network: Network, end: int, axis: int) -> bool:
    """Whether each path from this layer to the input goes round the axis as often backwards as forwards.

    The masks on the way may cut nothing but the wrap.
    It counts turns and not distances, since the window of a deep network may span the whole input anyway.
    """
    layers = network.layers
    # For each position of a layer: the most turns of any path from there, forwards and backwards.
    turns = {INPUT: np.zeros((layers[INPUT].size[axis] or 1, 2))}
    for index in network.feeding([end])[1:]:
        if any(step.reach == Reach.UNKNOWN or step.is_learned for step in layers[index].along(axis)):
            return False
        size = layers[index].size[axis]
        turns[index] = np.full((size or 1, 2), -np.inf)
        for edge in layers[index].edges:
            # What has lost its position, such as a norm's statistic, is judged by its reach.
            if size and layers[edge.source].size[axis]:
                step, earlier = edge.steps[axis].local, turns[edge.source]
                table = source_table(step, len(earlier), size) if step else np.full((size, 1), -1)
                if step and step.depends_on_the_ends and not _repeats_up_to_the_wrap(table, earlier):
                    return False
                turns[index] = np.maximum(turns[index], _turns_through(table, earlier).max(1))
    return bool((turns[end] <= 0).all())


def _turns_through(table: Table, earlier: NDArray[Any]) -> NDArray[Any]:
    """Returns the turns of each tap, with one more if it lies over half of the axis away from its output."""
    distances = (table + 0.5) / len(earlier) - (np.arange(len(table))[:, None] + 0.5) / len(table)
    turns = earlier[table] + np.round(distances)[..., None] * (1, -1)
    return np.where(table[..., None] >= 0, turns, -np.inf)


def _repeats_up_to_the_wrap(table: Table, earlier: NDArray[Any]) -> bool:
    """Whether the table has a pattern, but for taps across the wrap. Any other cut falls elsewhere in a tile."""
    own = _turns_through(table, earlier).max(1, keepdims=True)

    def holds(shift: int) -> bool:
        """Whether each output has the taps of the one that lies `shift` before it."""
        outputs = slice(shift, None) if shift > 0 else slice(shift)
        others = np.roll(table, shift, 0)
        expected = np.where(others >= 0, (others + round(shift * len(earlier) / len(table))) % len(earlier), -1)
        is_read = (expected[:, :, None] == table[:, None]).any(-1)
        turns = _turns_through(expected, earlier)
        return bool((is_read | (turns > own).any(-1) | np.isinf(turns).all(-1))[outputs].all())

    return any(holds(period) and holds(-period) for period in range(1, len(table) // 2 + 1))
