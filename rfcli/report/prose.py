"""A report in plain words: its title, its summary and the gate's verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rfcli.analysis import Analysis, Field, Reach, Reported
from rfcli.analysis.coverage import beyond_the_input
from rfcli.analysis.evidence import NO_EVIDENCE
from rfcli.errors import listing
from rfcli.network import INPUT, Network
from rfcli.report.columns import shape_text
from rfcli.report.effective import object_record, object_text, structural_estimates
from rfcli.report.model import Report
from rfcli.units import decimal
from rfcli.wording import Line, abbreviated, counted, each_axis, length_on, lengths, unit_of

_MOST_NAMES = 8
_MOST_QUOTED = 3


def title(network: Network) -> str:
    shape = network.layers[INPUT].shape
    parts = [f"{'axis' if len(network.axes) == 1 else 'axes'} {', '.join(network.axes)}"]
    parts += [f"input {shape_text(shape)}"] if shape else []
    parts += [f"{decimal(float(network.rate))} Hz"] if network.rate else []
    return f"{network.name} ({'; '.join(parts)})"


def summary(report: Report) -> list[list[Line]]:
    """A paragraph of labelled lines for each reported layer."""
    paragraphs = [list(_describe(report, end)) for end in report.analysis.reported]
    costs = [f"{report.network.params:,} parameters"] if report.network.params is not None else []
    costs += [f"{abbreviated(report.macs)} multiply-adds"] if report.macs is not None else []
    if costs:
        paragraphs[-1].append(("Cost", ", ".join(costs)))
    if idle := beyond_the_input(report.analysis):
        paragraphs[-1].append(("Fit to input", _fit(report, idle)))
    return paragraphs


def _fit(report: Report, idle: list[int]) -> str:
    names = [report.network.layers[index].name for index in idle]
    which = listing(names) if len(names) <= _MOST_NAMES else f"{len(names)} convolutions, from {names[0]} on,"
    return f"{which} add{'s' * (len(names) == 1)} no context: the smallest window there exceeds the input already"


def _describe(report: Report, end: Reported) -> Iterator[Line]:
    analysis, network, fields = report.analysis, report.network, report.analysis.fields[end.layer]
    yield "Reported layer", _which_layer(report, end)
    yield "Receptive field", window_text(network, fields)
    if any(field.rf for field in fields):
        yield "Jump", lengths(network, [field.jump for field in fields])
        yield "Offset", lengths(network, [field.offset for field in fields]) + ": where the window of output 0 starts"
    yield "Reach", each_axis(network, [reach_text(network, field) for field in fields])
    if analysis.timing:
        yield "Lookahead", lookahead_text(analysis, end.layer)
    if report.object_size:
        found = structural_estimates(analysis, end.layer)
        yield "Object", object_text(analysis, end.layer, object_record(analysis, end.layer, report.object_size, found))


def window_text(network: Network, fields: Sequence[Field]) -> str:
    def window(axis: int, field: Field) -> str:
        if field.rf is None:
            return "unknown" if field.reach == Reach.UNKNOWN else "no local window"
        holes = {0: "no holes", None: "holes not counted"}.get(field.holes)
        lines = len(fields) > 1 and unit_of(network, axis) == "pixel"
        count = f"{field.holes} of its rows or columns" if lines else length_on(network, axis, field.holes or 0)
        unread = holes or f"with holes: {count} never read"
        return f"{length_on(network, axis, field.rf)}, {unread}"

    return each_axis(network, [window(axis, field) for axis, field in enumerate(fields)])


def _which_layer(report: Report, end: Reported) -> str:
    name = report.network.layers[end.layer].name
    if end.head is not None and end.layer not in (output.layer for output in report.network.outputs):
        return f"{name}, the last layer before the head"
    return name if end.output in (None, name) else f"{name}, which gives {end.output}"


def reach_text(network: Network, field: Field) -> str:
    if field.reach_from is None:
        return f"local: an output reads {field.reach.extent}"
    unknown = field.reach == Reach.UNKNOWN
    meaning = "rfcli cannot model that layer" if unknown else f"an output also reads {field.reach.extent}"
    return f"{field.reach} from {network.layers[field.reach_from].name}: {meaning}"


def lookahead_text(analysis: Analysis, layer: int) -> str:
    timing = analysis.timing
    assert timing is not None
    field, ahead = timing.fields[layer], analysis.lookahead(layer)
    if field.reach == Reach.UNKNOWN:
        return "unknown"
    if ahead is None or field.clock is None:
        return "up to the end of the input: not causal"
    if ahead:
        words = f"{length_on(analysis.network, timing.axis, ahead)}: not causal"
    else:
        words = _no_lookahead_text(analysis, layer)
    due = field.clock.due(0)
    if due >= field.clock.jump:
        start = length_on(analysis.network, timing.axis, due + 1)
        return f"{words}. Output 0 stands for input sample {due}, so the outputs start after {start}"
    return words


def _no_lookahead_text(analysis: Analysis, layer: int) -> str:
    causal = analysis.is_causal(layer)
    if causal:
        return "0: causal"
    if analysis.border_leaks[layer]:
        return "0, but outputs at the border read ahead: not causal"
    return f"0 as traced here, but see the warnings: {'causality unknown' if causal is None else 'not causal'}"


def _span(report: Report, length: int) -> str:
    return length_on(report.network, report.analysis.judged_axes[0], length)


def verdict_line(report: Report) -> str:
    """What the gate checked, and how that went."""
    gate, analysis = report.gate, report.analysis
    layers = [end.layer for end in analysis.reported]
    facts = [_causal_fact(report, layers), *_scope_facts(report)] if gate.causal else []
    if gate.target:
        facts.append(_target_fact(report, layers, gate.target))
    if gate.max_rf:
        facts.append(_bound_fact(report, layers, gate.max_rf))
    if gate.no_holes:
        holes = [field.holes for layer in layers for field in analysis.fields[layer]]
        facts.append("has holes" if any(holes) else "holes unknown" if None in holes else "no holes")
    if not gate.causal:
        facts.append("causality not checked" + (" (--no-causal)" if analysis.timing else " (no time axis)"))
    if (checked := analysis.evidence.cross_check) and report.passed:
        facts.append(f"not cross-checked, since {checked.obstacle}" if checked.obstacle else "cross-checked")
    severities = [finding.severity for finding in report.findings]
    counts = [counted(severities.count(kind), kind) for kind in ("error", "warning") if kind in severities]
    counts += [f"{len(report.judged.ignored)} ignored"] if report.judged.ignored else []
    facts += [listing(counts)] if counts else []
    return f"{'PASS' if report.passed else 'FAIL'} {report.network.name}: {'; '.join(facts)}"


def _causal_fact(report: Report, layers: list[int]) -> str:
    analysis, budget = report.analysis, report.gate.max_lookahead
    chunks = f" in chunks of {_span(report, analysis.chunk)}" if analysis.chunk > 1 else ""
    if report.causal is not False:
        return f"causal{chunks}{_extent(report)}" if report.causal else "causality unknown"
    aheads = [analysis.worst_lookahead(layer) for layer in layers]
    if None in aheads:
        return f"not causal{chunks}"
    reads = f"reads {_span(report, max(ahead or 0 for ahead in aheads))} ahead"
    reads += _when_worst(analysis) + (_extent(report) if report.within_budget else "")
    if not budget:
        return f"not causal{chunks}, {reads}"
    return f"{reads}{chunks}, {'within' if report.within_budget else 'over'} the budget of {_span(report, budget)}"


def _when_worst(analysis: Analysis) -> str:
    """The condition under which the model reads furthest ahead, unless that is just as it was traced."""

    def worst(of: Analysis) -> int:
        return max(of.worst_lookahead(end.layer) or 0 for end in of.reported)

    plain = worst(replace(analysis, evidence=NO_EVIDENCE))
    further = (variant for variant in analysis.evidence.variants if plain < worst(variant.analysis) == worst(analysis))
    return next((f" {variant.when}" for variant in further), "")


def _extent(report: Report) -> str:
    """How far into the network the verdict reaches, if to none of its outputs."""
    ends = [end.layer for end in report.analysis.reported]
    if any(output.layer in ends for output in report.network.outputs):
        return ""
    return f" up to {_quoted(report.network, ends)}"


def _scope_facts(report: Report) -> Iterator[str]:
    network, heads = report.network, report.analysis.heads
    if heads and report.within_budget:
        noun, verb = ("heads", "read") if heads[1:] else ("head", "reads")
        yield f"the {noun} {_quoted(network, heads)} {verb} the whole input"
    if network.time_dim is not None:
        yield f"time is dimension {network.time_dim}"


def _quoted(network: Network, layers: Sequence[int]) -> str:
    names = [f"`{network.layers[index].name}`" for index in layers]
    return listing(names if len(names) <= _MOST_QUOTED else [*names[:2], f"{len(names) - 2} more"])


def _bound_fact(report: Report, layers: list[int], bound: int) -> str:
    fields = [report.analysis.fields[layer][axis] for layer in layers for axis in report.analysis.judged_axes]
    if reach := max(field.reach for field in fields):
        return "RF unknown" if reach == Reach.UNKNOWN else "RF has no bound"
    widest = max(field.rf or 0 for field in fields)
    return f"RF {widest} {'is within' if widest <= bound else 'exceeds'} {_span(report, bound)}"


def _target_fact(report: Report, layers: list[int], target: int) -> str:
    fields = [report.analysis.fields[layer][axis] for layer in layers for axis in report.analysis.judged_axes]
    if any(field.reach == Reach.UNKNOWN for field in fields):
        return "RF unknown"
    widths = [field.rf or 0 for field in fields if not field.unbounded or (field.rf or 0) >= target]
    if len(widths) < len(fields) and min(widths, default=target) >= target:
        return f"reaches {_span(report, target)} by recurrence or attention"
    return f"RF {min(widths)} {'reaches' if min(widths) >= target else 'is short of'} {_span(report, target)}"
