"""Handles figures that depend on the input's size: a window over the whole map, or a table without a pattern."""

from dataclasses import replace

from rfcli.analysis import Field, analyse
from rfcli.analysis.blame import overruns
from rfcli.errors import listing
from rfcli.gate.baseline import Baseline
from rfcli.gate.ladder import ladder_of
from rfcli.gate.lengths import hop_of
from rfcli.network import Edge, Gather, Global, Network, Reach, Role, Scan, Unknown, aligned, ceil_div

_LARGER = (2, 4)
"""The factors by which an input is enlarged, to get past an attention window."""


def beyond_its_windows(baseline: Baseline) -> Baseline:
    """Retraces on a larger input if an attention window covers the whole feature map."""
    covered, sizes = _covered_axes(baseline.trace.network), baseline.trace.loaded_model.inputs[0].axes
    if not covered:
        return baseline
    problem = f"At this size the window of {next(iter(covered.values()))} covers the whole map"
    for factor in _LARGER:
        larger = baseline.trace.loaded_model.resized({axis: sizes[axis] * factor for axis in covered})
        other = baseline.on(larger, "a window covers the whole map")
        if other is None:
            break
        if not _covered_axes(other.trace.network) and other.trace.settings.fitting == baseline.trace.settings.fitting:
            size = "×".join(map(str, larger.inputs[0].axes.values()))
            return other.noting(f"{problem}, so {size} was traced. The shapes and the cost are those of that size.")
    return baseline.noting(f"{problem}, and the model shows no more at a larger one. The figures hold at this size.")


def with_true_widths(baseline: Baseline, max_length: int | None) -> Baseline:
    """Checks the receptive field against a trace of a long input.

    A window that is longer than the given input shows there. One that grows with the input becomes `past`.
    """
    loaded_model, given_fields = baseline.trace.loaded_model, _time_fields(baseline)
    attends = any(layer.role in (Role.ATTENTION, Role.PRODUCT) for layer in baseline.trace.network.layers)
    may_be_a_window = Reach.GLOBAL if attends and baseline.runs.numbers.lengths else Reach.PAST
    if loaded_model.segments or any(
        field.reach > may_be_a_window or field.drifts or field.at_one_size for field in given_fields
    ):
        return baseline
    top = ladder_of(baseline, loaded_model, 1, 1, max_length).traced
    longer = baseline.on(loaded_model.at(top), "a long input") if top else None
    long_fields = _time_fields(longer) if longer else []
    if longer is None or [field.jump for field in long_fields] != [field.jump for field in given_fields]:
        return baseline
    wider = [index for index, (old, new) in enumerate(zip(given_fields, long_fields)) if _is_wider(new, old)]
    if not wider:
        return baseline
    long_length = longer.trace.loaded_model.length
    between = aligned(ceil_div(loaded_model.length + long_length, 2), long_length, hop_of(baseline.analysis))
    middle = baseline.on(loaded_model.at(between), "whether its window grows")
    halfway = _time_fields(middle) if middle else []
    if len(halfway) == len(long_fields) and not any(map(_grows, long_fields, halfway)):
        return longer.noting(f"A length of {loaded_model.length} is too short to show the field, so {top} was traced.")
    growing = [baseline.analysis.reported[index].layer for index in wider if given_fields[index].reach == Reach.LOCAL]
    return _reaching_back(baseline, growing) if growing else baseline


def _time_fields(baseline: Baseline) -> list[Field]:
    timing = baseline.analysis.timing
    assert timing is not None
    return [timing.fields[end.layer] for end in baseline.analysis.reported]


def _is_wider(longer: Field, short: Field) -> bool:
    """Whether the longer trace has a window where the short one has none, or has a narrower one."""
    return longer.reach == Reach.LOCAL and (short.reach != Reach.LOCAL or _grows(longer, short))


def _grows(longer: Field, short: Field) -> bool:
    return longer.reach == short.reach == Reach.LOCAL and (longer.rf or 0) > (short.rf or 0)


def _reaching_back(baseline: Baseline, ends: list[int]) -> Baseline:
    """Marks these layers as reading the whole past of their inputs."""
    network = baseline.trace.network
    layers, time = list(network.layers), network.time_axis or 0
    for index in ends:
        edges = (
            edge.with_step(time, Scan(step, learned=False))
            for edge in layers[index].edges
            if (step := edge.steps[time].local)
        )
        layers[index] = replace(layers[index], edges=(*layers[index].edges, *edges))
    trace = replace(baseline.trace, network=replace(network, layers=tuple(layers)))
    grown = Baseline.unmeasured(trace, baseline.layer, baseline.runs)
    return grown.noting("Its window grows with the input, so it reads as `past`. The width is that at this length.")


def noting_one_size(baseline: Baseline) -> Baseline:
    """Adds a note if the figures hold only at the traced size."""
    analysis, timing = baseline.analysis, baseline.analysis.timing
    reaches_back = timing and any(timing.fields[end.layer].reach == Reach.PAST for end in analysis.reported)
    if reaches_back and baseline.trace.settings.fitting.waits:
        baseline = baseline.noting("In a loop over pieces, a window longer than the input reads as `past`.")
    fields = zip(analysis.network.axes, zip(*(analysis.fields[end.layer] for end in analysis.reported)))
    axes = [axis for axis, along in fields if any(field.at_one_size for field in along)]
    if not axes:
        return baseline
    note = f"Along {listing(axes)}, what the outputs read follows no pattern. The figures are exact at this size only."
    return baseline.noting(note)


def without_impossible_lookahead(baseline: Baseline) -> Baseline:
    """Marks a fitted layer as unknown if it makes an output read further ahead than the input is long.

    The fitted pattern is kept only if a longer input gives the same lookahead.
    """
    analysis, timing, length = baseline.analysis, baseline.analysis.timing, baseline.trace.loaded_model.length
    assert timing is not None
    ends = (end.layer for end in analysis.reported if (analysis.lookahead(end.layer) or 0) >= length)
    layers = list(analysis.network.layers)
    faults = [fault.layer for end in ends for fault in overruns(timing, end) if layers[fault.layer].is_fitted]
    if not faults:
        return baseline
    lookaheads = [analysis.lookahead(end.layer) for end in analysis.reported]
    room = hop_of(analysis) * ceil_div(2 * max(filter(None, lookaheads)), hop_of(analysis))
    longer = baseline.on(
        baseline.trace.loaded_model.at(length + room), "whether it reads as far ahead in a longer input"
    )
    if longer and [longer.analysis.lookahead(end.layer) for end in longer.analysis.reported] == lookaheads:
        return baseline
    unknown = (Unknown("what it reads or appends seems to grow with the input's length"),) * len(analysis.network.axes)
    first = layers[min(faults)]
    layers[min(faults)] = replace(first, edges=tuple(Edge(edge.source, unknown) for edge in first.edges))
    network = replace(analysis.network, layers=tuple(layers))
    return replace(baseline, trace=replace(baseline.trace, network=network), analysis=analyse(network, baseline.layer))


def without_growing_lookahead(baseline: Baseline) -> Baseline:
    """Marks as global the steps that read ahead without a pattern, unless the model accepts only one length.

    Their lookahead holds at this length alone, so no budget can cover it.
    """
    network, timing = baseline.analysis.network, baseline.analysis.timing
    assert timing is not None
    ahead = [end.layer for end in baseline.analysis.reported if baseline.analysis.local_lookahead(end.layer)]
    if not (baseline.growth and baseline.growth.other_length and any(timing.fields[end].at_one_size for end in ahead)):
        return baseline
    layers = list(network.layers)
    for index in network.feeding(ahead):
        for edge, lead in zip(layers[index].edges, timing.edge_leads[index]):
            step = edge.steps[timing.axis].local
            if step and not step.repeats and (lead or 0) > max(0, timing.lead[edge.source] or 0):
                keeps = step.rate == 1
                others = (other for other in layers[index].edges if other is not edge or not keeps)
                layers[index] = replace(layers[index], edges=(*others, edge.with_step(timing.axis, Global(keeps))))
    network = replace(network, layers=tuple(layers))
    return replace(baseline, trace=replace(baseline.trace, network=network), analysis=analyse(network, baseline.layer))


def _covered_axes(network: Network) -> dict[str, str]:
    """Returns the axes that an attention window may cover only because they are short, with the first such layer.

    An example is the last stage of Swin on a 224 image. Its window is real, and shows on a larger image.
    """
    widest, covered = [1] * len(network.axes), dict[str, str]()
    for layer in network.layers:
        if layer.role not in (Role.ATTENTION, Role.PRODUCT) or not all(layer.size):
            continue
        for edge in layer.edges:
            for axis, (step, length) in enumerate(zip(edge.steps, network.layers[edge.source].size)):
                if isinstance(step, Gather) and step.rate == 1 and step.repeats:
                    widest[axis] = max(widest[axis], step.advance)
                elif step.reach == Reach.GLOBAL and length and length <= widest[axis]:
                    covered.setdefault(network.axes[axis], layer.name)
    return covered
