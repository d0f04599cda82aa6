"""Whether an output reads its own position, and how its taps lie in raster order, far from any border."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rfcli.analysis.run import Analysis
from rfcli.network import Reach

if TYPE_CHECKING:
    from rfcli.analysis.influence import Influence


def own_position(analysis: Analysis, layer: int, axis: int, output: int) -> int | None:
    """Returns the input position of an output; None unless the jump is 1. In space, unpadded layers crop both sides."""
    length_fn = analysis.fields[layer][axis].length_fn
    if length_fn is None or length_fn.jump != 1:
        return None
    if axis == analysis.network.time_axis:
        return length_fn.due(output)
    return output + (length_fn.needs(1) - 1) // 2


def overstated_by(analysis: Analysis, layer: int) -> str | None:
    """Returns the first layer that may read less than a map shows, because its mask could not be traced in full."""
    layers = (analysis.network.layers[index] for index in analysis.network.feeding([layer]))
    rough = (each for each in layers if each.masks_by_channel or any(edge.boxes is None for edge in each.edges))
    return next((each.name for each in rough), None)


def steps_behind(analysis: Analysis, layer: int) -> int:
    """Returns by how many samples, at the least, every output's newest tap lies before its due one; else 0."""
    traces = [analysis, *(variant.analysis for variant in analysis.evidence.variants)]
    ends = [
        (trace, end)
        for trace in traces
        for end in ([layer] if trace is analysis else [end.layer for end in trace.reported])
    ]
    if not analysis.is_causal(layer) or any(trace.border_reads[end].early for trace, end in ends):
        return 0
    return max(0, -max((trace.timing.lead[end] or 0) if trace.timing else 0 for trace, end in ends))


@dataclass(frozen=True)
class OwnPosition:
    """What one output's map of paths says. None where it cannot tell."""

    is_read: bool | None = None
    reads_later: bool | None = None
    """Whether it reads a position that comes after its own, row by row."""

    @classmethod
    def of(cls, analysis: Analysis, layer: int, output: tuple[int, ...], influence: "Influence") -> "OwnPosition":
        positions = [own_position(analysis, layer, axis, n) for axis, n in enumerate(output)]
        if None in positions:
            return cls()
        own = [(place or 0) - first for place, first in zip(positions, influence.first)]
        is_read = (
            all(0 <= place < size for place, size in zip(own, influence.read.shape)) and influence.read[tuple(own)]
        )
        reads_later = [int(places[-1]) for places in influence.read.nonzero()] > own
        reach, is_exact = max(field.reach for field in analysis.fields[layer]), not overstated_by(analysis, layer)

        def sure(is_shown: bool) -> bool | None:
            return (is_exact or None) if is_shown else False if reach == Reach.LOCAL else None

        is_behind = analysis.timing is not None and reach == Reach.PAST and (analysis.timing.lead[layer] or 0) < 0
        return cls(False if is_behind else sure(bool(is_read)), sure(reads_later))
