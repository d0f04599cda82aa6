"""The summary below the layer table: the figures of each reported layer and signal, and the cost."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from rfcli.analysis import Analysis, Field, Reported, SignalFigures
from rfcli.analysis.coverage import beyond_the_input
from rfcli.errors import listing
from rfcli.network import TIME, Network, NetworkInput, Reach
from rfcli.report.answers import answer_lines
from rfcli.report.columns import field_columns, in_milliseconds, shape_text
from rfcli.report.effective import object_record, object_text, structural_estimates
from rfcli.report.own_position import own_position_lines
from rfcli.report.prose import latency_text, lookahead_text, reach_text, short_name, window_text
from rfcli.report.rows import View
from rfcli.report.screen import Column
from rfcli.rules import Verdict
from rfcli.rules.phrases import Line, abbreviated, each_axis, length_on, lengths

_MOST_NAMES = 8


def summary(verdict: Verdict, view: View) -> tuple[list[Column], list[list[Line]]]:
    """Returns a table of the reported layers if there are several, and paragraphs of labelled lines."""
    analysis, network = verdict.analysis, verdict.network
    ends = analysis.reported
    own_positions = (line for end in ends for line in own_position_lines(analysis, end.layer))
    is_a_table = len(ends) > 1 and not view.every_layer and not any(own_positions)
    if is_a_table:
        paragraphs = [list(_describe_all(analysis))]
    else:
        paragraphs = [list(_describe(verdict, end, view)) for end in ends]
    paragraphs[-1] += answer_lines(analysis)
    paragraphs += [list(_describe_signal(verdict, figures)) for figures in analysis.evidence.signals]
    paragraphs += [[]] if analysis.evidence.signals else []
    costs = [f"{network.params:,} parameters"] if network.params is not None else []
    costs += [f"{abbreviated(network.macs)} multiply-adds"] if network.macs is not None else []
    if costs:
        paragraphs[-1].append(("Cost", ", ".join(costs)))
    if idle := beyond_the_input(analysis):
        paragraphs[-1].append(("Fit to input", _fit_to_input_text(verdict, idle)))
    return list(_output_columns(verdict)) if is_a_table else [], list(filter(None, paragraphs))


def _output_columns(verdict: Verdict) -> Iterator[Column]:
    analysis, network = verdict.analysis, verdict.network
    layers = [end.layer for end in analysis.reported]
    titles, outputs = list(map(network.title_of, layers)), [end.output or "" for end in analysis.reported]
    if any(output not in ("", title) for output, title in zip(outputs, titles)):
        yield Column("output", outputs, numeric=False)
    yield Column("reported layer", titles, "layer", numeric=False, foldable=True)
    if any(map(any, sizes := [network.layers[layer].size for layer in layers])):
        yield Column("size", list(map(shape_text, sizes)), is_optional=True)
    yield from field_columns(analysis, layers, is_short=True)
    if analysis.timing:
        latencies = [latency.samples if latency else None for latency in map(analysis.latency, layers)]
        yield Column("latency", ["-" if latency is None else str(latency) for latency in latencies])
        yield from in_milliseconds(analysis, latencies)
        words = {True: "yes", False: "no", None: "unknown"}
        yield Column("causal", [words[analysis.is_causal_in_every_signal(layer)] for layer in layers], numeric=False)
    if size := verdict.gate.object_size:
        records = (object_record(analysis, layer, size, structural_estimates(analysis, layer)) for layer in layers)
        yield Column("object", [record["best"]["verdict"] or "no verdict" for record in records], numeric=False)


def _describe_all(analysis: Analysis) -> Iterator[Line]:
    """Yields what the table of the reported layers has no room for."""
    network = analysis.network
    reported = (analysis.fields[end.layer] for end in analysis.reported)
    wide = (fields for fields in reported if any(field.reach for field in fields))
    for text in dict.fromkeys(each_axis(network, [reach_text(network, field) for field in fields]) for fields in wide):
        yield "Reach", text
    if before_a_head := [network.title_of(end.layer) for end in analysis.reported if _feeds_a_head(network, end)]:
        yield "Before the head", listing(before_a_head)


def _describe(verdict: Verdict, end: Reported, view: View) -> Iterator[Line]:
    analysis, network, fields = verdict.analysis, verdict.network, verdict.analysis.fields[end.layer]
    yield "Reported layer", _which_layer(network, end, view)
    yield from field_lines(network, fields)
    if any(field.rf for field in fields):
        yield "Jump", lengths(network, [field.jump for field in fields])
    if any(field.rf for field in fields) and not view.is_short:
        yield "Offset", lengths(network, [field.offset for field in fields]) + ": where the window of output 0 starts"
    if not any(field.reach for field in fields):
        yield "Reach", reach_text(network, fields[0])
    if analysis.timing:
        yield "Lookahead", lookahead_text(analysis, end.layer)
        if latency := analysis.latency(end.layer):
            yield "Latency", latency_text(network, latency)
    yield from own_position_lines(analysis, end.layer)
    if size := verdict.gate.object_size:
        record = object_record(analysis, end.layer, size, structural_estimates(analysis, end.layer))
        yield "Object", object_text(analysis, end.layer, record)


def field_lines(network: Network, fields: Sequence[Field]) -> Iterator[Line]:
    """Yields the receptive field. Where an output reads more than its window, that comes first."""
    if not any(field.reach for field in fields):
        yield "Receptive field", window_text(network, fields)
        return
    yield "Receptive field", each_axis(network, [_extent_text(network, field) for field in fields])
    if any(field.rf and field.reach != Reach.UNKNOWN for field in fields):
        yield "Local window", window_text(network, fields)


def _extent_text(network: Network, field: Field) -> str:
    if field.reach_from is None:
        return "only the window"
    if field.reach == Reach.UNKNOWN:
        return reach_text(network, field)
    return f"{field.reach.extent} ({field.reach}), from {short_name(network.layers[field.reach_from])} on"


def _which_layer(network: Network, end: Reported, view: View) -> str:
    name, title = network.layers[end.layer].name, network.title_of(end.layer)
    if end.output != title != name and end.head is not None:
        name = title if view.is_short else f"the output of {title} ({name})"
    if _feeds_a_head(network, end):
        return f"{name}, the last layer before the head"
    return name if end.output in (None, name) else f"{name}, which gives {end.output}"


def _feeds_a_head(network: Network, end: Reported) -> bool:
    return end.head is not None and end.layer not in (output.layer for output in network.outputs)


def _describe_signal(verdict: Verdict, figures: SignalFigures) -> Iterator[Line]:
    given, alone = figures.input, figures.analysis
    rate = f", at {given.rate} of the first one's rate" * (given.rate != 1)
    yield "Signal", f"{given.title}{rate}"
    if alone is None:
        yield "Receptive field", f"unknown, since {figures.problem}" if figures.problem else "no output reads it"
        return
    network, time = replace(alone.network, rate=_rate_of(verdict.network, given)), alone.network.time_axis
    fields = alone.fields[alone.reported[0].layer]
    if time is None:
        yield from field_lines(network, fields)
        return
    ahead = verdict.analysis.signal_lookahead(figures)
    lookahead = "not known, or without a bound" if ahead is None else length_on(network, time, ahead)
    lines = {
        **dict(field_lines(replace(network, axes=(TIME,)), [fields[time]])),
        "Lookahead": "any: it may be read in full" if given.title in verdict.gate.free else lookahead,
    }
    # Its steps are not the samples that the other lines count.
    yield from ((label, text.replace(" sample", " step") if given.rate != 1 else text) for label, text in lines.items())


def _rate_of(network: Network, given: NetworkInput) -> Fraction | None:
    """Returns a signal's steps per second, if the network has a rate."""
    return network.rate if given.rate == 1 or not network.rate else network.rate * given.rate


def _fit_to_input_text(verdict: Verdict, idle: list[int]) -> str:
    names = [verdict.network.layers[index].name for index in idle]
    which = listing(names) if len(names) <= _MOST_NAMES else f"{len(names)} convolutions, from {names[0]} on,"
    return f"{which} add{'s' * (len(names) == 1)} no context: the smallest window there exceeds the input already"
