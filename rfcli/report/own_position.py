"""The lines of a report that say whether an output reads its own position, or a later one in raster order."""

from collections.abc import Iterator

from rfcli.analysis import Analysis
from rfcli.analysis.own_position import OwnPosition, own_position, steps_behind
from rfcli.network import Reach
from rfcli.rules.phrases import Line, length_on


def own_position_lines(analysis: Analysis, layer: int) -> Iterator[Line]:
    """Yields the lines for `analyze`, if the network looks built to leave positions out."""
    if analysis.timing and (behind := steps_behind(analysis, layer)):
        yield (
            "Own step",
            f"not read: the newest tap is {length_on(analysis.network, analysis.timing.axis, behind)} earlier",
        )
    elif _is_masked(analysis, layer) or (analysis.timing is None and _is_one_sided(analysis, layer)):
        from rfcli.analysis.influence import path_counts, widest_output

        output = widest_output(analysis, layer)
        if influence := path_counts(analysis, layer, output):
            yield from lines_of(analysis, layer, OwnPosition.of(analysis, layer, output, influence))


def lines_of(analysis: Analysis, layer: int, own: OwnPosition) -> Iterator[Line]:
    is_masked = _is_masked(analysis, layer)
    if own.is_read is not None:
        read = "read" + ", so there is no blind spot" * is_masked
        yield "Own position", read if own.is_read else "not read: the output has a blind spot there"
    if len(analysis.network.axes) > 1 and own.reads_later is not None and (is_masked or _is_one_sided(analysis, layer)):
        yield "Raster order", "a later position is read" if own.reads_later else "no later position is read"


def _is_masked(analysis: Analysis, layer: int) -> bool:
    layers = analysis.network.layers
    return any(edge.boxes for index in analysis.network.feeding([layer]) for edge in layers[index].edges)


def _is_one_sided(analysis: Analysis, layer: int) -> bool:
    """Whether the window reaches back along the first axis, and not forwards, as that of shifted stacks does."""
    field, own = analysis.fields[layer][0], own_position(analysis, layer, 0, 0)
    taps = field.taps(0) if field.reach <= Reach.PAST and own is not None else None
    return taps is not None and own is not None and taps.first < own >= taps.last
