"""Figures that depend on the input's size: a window that covers the whole map, or a table without a pattern."""

from dataclasses import replace

from rfcli.analysis import analyse
from rfcli.errors import listing
from rfcli.examine.retracing import has_layer, trace_again
from rfcli.examine.timed import Timed
from rfcli.network import Gather, Global, Network, Reach, Role

_LARGER = (2, 4)


def beyond_its_windows(timed: Timed) -> Timed:
    """Swaps a trace in which an attention window covers the whole map for one on a larger input."""
    covered, sizes = _covered_axes(timed.trace.network), timed.trace.subject.inputs[0].axes
    if not covered:
        return timed
    problem = f"At this size the window of {next(iter(covered.values()))} covers the whole map"
    for factor in _LARGER:
        larger = timed.trace.subject.resized({axis: sizes[axis] * factor for axis in covered})
        other = trace_again(replace(timed.trace, subject=larger), larger.length)
        if other is None:
            break
        if (
            not _covered_axes(other.network)
            and other.settings.fitting == timed.trace.settings.fitting
            and has_layer(other.network, timed.layer)
        ):
            size = "×".join(map(str, larger.inputs[0].axes.values()))
            note = f"{problem}, so {size} was traced. The shapes and the cost are those of that size."
            return Timed.unmeasured(other.noting(note), timed.layer)
    return timed.noting(f"{problem}, and the model shows no more at a larger one. The figures hold at this size.")


def noting_one_size(timed: Timed) -> Timed:
    """Says where the figures hold only at the traced size."""
    analysis, timing = timed.analysis, timed.analysis.timing
    reaches_back = timing and any(timing.fields[end.layer].reach == Reach.PAST for end in analysis.reported)
    if reaches_back and timed.trace.settings.fitting.waits:
        timed = timed.noting("In a loop over pieces, a window longer than the input reads as `past`.")
    fields = zip(analysis.network.axes, zip(*(analysis.fields[end.layer] for end in analysis.reported)))
    axes = [axis for axis, own in fields if any(field.at_one_size for field in own)]
    if not axes:
        return timed
    note = f"Along {listing(axes)}, what the outputs read follows no pattern. The figures are exact at this size only."
    return timed.noting(note)


def without_growing_lookahead(timed: Timed) -> Timed:
    """Makes global the steps without a pattern that read ahead, unless the model has only one length.

    Their lookahead holds at this length alone, so no budget can cover it.
    """
    network, timing = timed.analysis.network, timed.analysis.timing
    assert timing is not None
    ahead = [end.layer for end in timed.analysis.reported if timed.analysis.local_lookahead(end.layer)]
    if not (timed.growth and timed.growth.other_length and any(timing.fields[end].at_one_size for end in ahead)):
        return timed
    layers = list(network.layers)
    for index in network.feeding(ahead):
        for edge, lead in zip(layers[index].edges, timing.edge_leads[index]):
            step = edge.steps[timing.axis].local
            if step and not step.repeats and (lead or 0) > max(0, timing.lead[edge.source] or 0):
                keeps = step.rate == 1
                others = (own for own in layers[index].edges if own is not edge or not keeps)
                layers[index] = replace(layers[index], edges=(*others, edge.with_step(timing.axis, Global(keeps))))
    network = replace(network, layers=tuple(layers))
    return replace(timed, trace=replace(timed.trace, network=network), analysis=analyse(network, timed.layer))


def _covered_axes(network: Network) -> dict[str, str]:
    """Gives the axes that an attention window may cover only since they are short, each with the first such layer.

    The last stage of a Swin on a 224 image is one. Its window is real, and shows on a larger image.
    """
    widest, found = [1] * len(network.axes), dict[str, str]()
    for layer in network.layers:
        if layer.role not in (Role.ATTENTION, Role.PRODUCT) or not all(layer.size):
            continue
        for edge in layer.edges:
            for axis, (step, length) in enumerate(zip(edge.steps, network.layers[edge.source].size)):
                if isinstance(step, Gather) and step.rate == 1 and step.repeats:
                    widest[axis] = max(widest[axis], step.advance)
                elif step.reach == Reach.GLOBAL and length and length <= widest[axis]:
                    found.setdefault(network.axes[axis], layer.name)
    return found
