"""A report in plain words: its title, phrases for its figures, and the gate's verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from rfcli.analysis import NO_EVIDENCE, Analysis, End, Evidence, Field, Latency, StreamCheck, StreamRun
from rfcli.analysis.coverage import fixed_size_layer
from rfcli.analysis.questions import Horizon, MaxLookahead
from rfcli.errors import listing
from rfcli.network import INPUT, Layer, Network, Reach, Start
from rfcli.report.answers import answer_lines
from rfcli.report.columns import shape_text
from rfcli.rules import Verdict
from rfcli.rules.causality import SEGMENT_LEAK
from rfcli.rules.phrases import each_axis, is_image_axis, latency_shares, length_on, time_unit
from rfcli.rules.stream_mismatch import chunks_text
from rfcli.units import FrameRate, counted, decimal

_LONGEST_NAME = 48
_MOST_QUOTED = 3


def title(network: Network) -> str:
    shape, per_second = network.layers[INPUT].shape, "frames/s" if isinstance(network.rate, FrameRate) else "Hz"
    parts = [f"{'axis' if len(network.axes) == 1 else 'axes'} {', '.join(network.axes)}"]
    is_one_of_several = network.has_separate_signal
    if network.start:
        parts.append(f"from {network.start.name}" + (f", {shape_text(shape)}" if shape else ""))
    elif shape:
        parts.append(f"{network.inputs[0].title if is_one_of_several else 'input'} {shape_text(shape)}")
    parts += [f"{decimal(float(network.rate))} {per_second}"] if network.rate else []
    return f"{network.name} ({'; '.join(parts)})"


def window_text(network: Network, fields: Sequence[Field], no_holes: str = "no holes") -> str:
    def window(axis: int, field: Field) -> str:
        if field.rf is None:
            return "unknown" if field.reach == Reach.UNKNOWN else "no local window"
        holes = {0: no_holes, None: "holes not counted"}.get(field.holes)
        lines = len(fields) > 1 and is_image_axis(network, axis)
        count = f"{field.holes} of its rows or columns" if lines else length_on(network, axis, field.holes or 0)
        unread = holes or f"with holes: {count} never read"
        return f"{length_on(network, axis, field.rf)}, {unread}"

    return each_axis(network, [window(axis, field) for axis, field in enumerate(fields)])


def reach_text(network: Network, field: Field) -> str:
    if field.reach_from is None:
        return f"local: an output reads {field.reach.extent}"
    unknown = field.reach == Reach.UNKNOWN
    meaning = "rfcli cannot model that layer" if unknown else f"an output also reads {field.reach.extent}"
    return f"{field.reach} from {short_name(network.layers[field.reach_from])}: {meaning}"


def short_name(layer: Layer) -> str:
    """Returns the layer's name, or that of its module if the name would not fit on a line."""
    return layer.groups[-1] if layer.groups and len(layer.name) > _LONGEST_NAME else layer.name


def lookahead_text(analysis: Analysis, layer: int) -> str:
    timing = analysis.timing
    assert timing is not None
    field, ahead = timing.fields[layer], analysis.lookahead(layer)
    if field.reach == Reach.UNKNOWN:
        return "unknown"
    if ahead is None or field.length_fn is None:
        return "up to the end of the input: not causal"
    if ahead:
        words = f"{length_on(analysis.network, timing.axis, ahead)}: not causal"
    else:
        words = _no_lookahead_text(analysis, layer)
    due = field.length_fn.due(0)
    if due >= field.length_fn.jump:
        start = length_on(analysis.network, timing.axis, due + 1)
        step = time_unit(analysis.network)
        return f"{words}. Output 0 stands for input {step} {due}, so the outputs start after {start}"
    return words


def latency_text(network: Network, latency: Latency) -> str:
    words = f"{length_on(network, network.time_axis or 0, latency.samples)} {latency.when}".rstrip()
    words += f": {latency_shares(latency)}" if latency.shares[1:] else ""
    if network.start:
        return f"{words}. The part up to {network.start.name} adds its own"
    return words + ". Making the frames adds what their window overlaps" * isinstance(network.rate, FrameRate)


def _no_lookahead_text(analysis: Analysis, layer: int) -> str:
    causal = analysis.is_causal(layer)
    if causal:
        is_one_of_several = analysis.network.has_separate_signal
        return f"0: causal in {analysis.network.inputs[0].title}" if is_one_of_several else "0: causal"
    if analysis.border_leaks[layer]:
        return "0, but outputs at the border read ahead: not causal"
    return f"0 as traced here, but see the warnings: {'causality unknown' if causal is None else 'not causal'}"


def _span(verdict: Verdict, length: int) -> str:
    return length_on(verdict.network, verdict.analysis.judged_axes[0], length)


def verdict_line(verdict: Verdict) -> str:
    """Returns the PASS or FAIL line, which says what the gate checked and with what result."""
    gate, analysis = verdict.gate, verdict.analysis
    layers = [end.layer for end in analysis.reported]
    facts = [_causal_fact(verdict, layers)] if gate.causal or gate.states_lookahead else []
    if any(each.input == 0 and isinstance(each, MaxLookahead) for each in gate.questions) and verdict.within_budget:
        facts = []  # That question says more.
    facts += (text for _, text in answer_lines(analysis, after_the_layers=bool(facts)))
    if gate.causal or gate.states_lookahead or gate.max_latency:
        facts += _latency_facts(verdict)
    if gate.causal or gate.states_lookahead or gate.max_latency or gate.questions:
        facts += _scope_facts(verdict)
    if gate.target:
        facts.append(_target_fact(verdict, layers, gate.target))
    if gate.max_rf:
        facts.append(_bound_fact(verdict, layers, gate.max_rf))
    if gate.no_holes:
        holes = [field.holes for layer in layers for field in analysis.fields[layer]]
        facts.append("has holes" if any(holes) else "holes unknown" if None in holes else "no holes")
    if (gate.target or gate.max_rf or gate.no_holes) and verdict.network.has_separate_signal:
        facts.append(f"the field is that of {verdict.network.inputs[0].title}")
    if gate.segments:
        facts.append(_segments_fact(verdict))
    if stream := analysis.evidence.stream:
        facts.append(stream_fact(verdict.network, stream))
    facts += [f"{listing(gate.free)} may be read in full"] if gate.free else []
    if not (
        gate.causal or gate.states_lookahead or any(isinstance(each, MaxLookahead | Horizon) for each in gate.questions)
    ):
        facts += ["causality not checked (--no-causal)"] if analysis.timing else []
        facts += ["causality not checked (no time axis)"] if not (analysis.timing or gate.questions) else []
    facts += _evidence_facts(analysis.evidence, verdict.network) if verdict.passed else ()
    if start := verdict.network.start:
        facts = [f"only the part after `{start.name}` is judged", *facts, *_start_facts(start)]
    severities = [finding.severity for finding in verdict.findings]
    counts = [counted(severities.count(kind), kind) for kind in ("error", "warning") if kind in severities]
    counts += [f"{len(verdict.judged.ignored)} ignored"] if verdict.judged.ignored else []
    facts += [listing(counts)] if counts else []
    return f"{'PASS' if verdict.passed else 'FAIL'} {verdict.network.name}: {'; '.join(facts)}"


def _start_facts(start: Start) -> Iterator[str]:
    if sources := [f"`{bypass.source.known_as}`" for bypass in start.bypasses]:
        named = listing(sources if len(sources) <= _MOST_QUOTED else [*sources[:2], f"{len(sources) - 2} more"])
        yield f"not judged: what bypasses it from {named}"
    yield from start.left_out


def _evidence_facts(evidence: Evidence, network: Network) -> Iterator[str]:
    """Yields phrases on the scope of a PASS: the lengths checked, the cross-check, and what was left out."""
    if network.call_length:
        yield f"fed {counted(network.call_length, time_unit(network))} at a time"
    elif network.time_axis is None and evidence.scenarios:
        given = tuple(size for _, size in network.inputs[0].axes)
        held = (result.scenario.size or given for result in evidence.scenarios if result.end is not End.REFUSED)
        sizes = ["×".join(map(str, size)) for size in sorted(set(held), key=prod)]
        yield f"sizes {sizes[0]} to {sizes[-1]}" if sizes[1:] else f"size {sizes[0]}"
    elif lengths := sorted({result.length for result in evidence.scenarios if result.end is not End.REFUSED}):
        yield f"lengths {lengths[0]:,} to {lengths[-1]:,}" if lengths[1:] else f"length {lengths[0]:,}"
    if checked := evidence.cross_check:
        yield f"not cross-checked, since {checked.obstacle}" if checked.obstacle else "cross-checked"
    yield from evidence.left_out


def _causal_fact(verdict: Verdict, layers: list[int]) -> str:
    analysis, budget = verdict.analysis, verdict.gate.max_lookahead
    chunks = f" in chunks of {_span(verdict, analysis.chunk)}" if analysis.chunk > 1 else ""
    if verdict.network.has_separate_signal:
        chunks = f" in {verdict.network.inputs[0].title}{chunks}"
    if (causal := verdict.causal_in_the_layer_list) is not False:
        return f"causal{chunks}{_extent(verdict)}" if causal else "causality unknown"
    aheads, in_eval = [analysis.worst_lookahead(layer) for layer in layers], analysis.lookahead_in_eval
    if verdict.gate.states_lookahead and not verdict.within_budget and in_eval is not None and in_eval <= budget:
        return f"not causal{chunks}; in eval mode, within the budget of {_span(verdict, budget)}"
    if None in aheads:
        return f"not causal{chunks}"
    reads = f"reads {_span(verdict, max(ahead or 0 for ahead in aheads))} ahead"
    reads += _when_worst(analysis) + (_extent(verdict) if verdict.within_budget else "")
    if not budget or not verdict.gate.has_lookahead_budget:
        return f"not causal{chunks}, {reads}"
    return f"{reads}{chunks}, {'within' if verdict.within_budget else 'over'} the budget of {_span(verdict, budget)}"


def _latency_facts(verdict: Verdict) -> Iterator[str]:
    """Yields a phrase on the latency, if it has a budget or exceeds one sample."""
    latency, budget = verdict.analysis.worst_latency, verdict.gate.max_latency
    if latency and budget:
        kept = "within" if verdict.is_fast_enough else "over"
        yield f"latency {_span(verdict, latency.samples)}, {kept} the budget of {_span(verdict, budget)}"
    elif budget:
        yield "latency unknown" if verdict.causal is None else "latency has no bound"
    elif latency and latency.samples > 1:
        yield f"latency {_span(verdict, latency.samples)}"


def _when_worst(analysis: Analysis) -> str:
    """Returns a phrase for the scenario with the largest lookahead; empty if none exceeds the first trace's."""

    def worst(of: Analysis) -> int:
        return max(of.worst_lookahead(end.layer) or 0 for end in of.reported)

    plain = worst(replace(analysis, evidence=NO_EVIDENCE))
    further = (variant for variant in analysis.evidence.variants if plain < worst(variant.analysis) == worst(analysis))
    return next((f" {variant.when}" for variant in further), "")


def _extent(verdict: Verdict) -> str:
    """Returns " up to" and the reported layers' names, or an empty string if one of them is a network output."""
    ends = [end.layer for end in verdict.analysis.reported]
    if any(output.layer in ends for output in verdict.network.outputs):
        return ""
    return f" up to {_quoted(verdict.network, ends, are_ends=True)}"


def _scope_facts(verdict: Verdict) -> Iterator[str]:
    network, heads = verdict.network, verdict.analysis.heads
    leaves_heads_out = any(question.needs_own_position for question in verdict.gate.questions) and verdict.passed
    if heads and (
        (verdict.gate.rests_on_layers and (verdict.within_budget or verdict.is_fast_enough)) or leaves_heads_out
    ):
        noun, verb = ("heads", "read") if heads[1:] else ("head", "reads")
        yield f"the {noun} {_quoted(network, heads)} {verb} the whole input"
    if network.time_dim is not None:
        yield f"time is dimension {network.time_dim}"


def _quoted(network: Network, layers: Sequence[int], *, are_ends: bool = False) -> str:
    names = [f"`{network.title_of(index) if are_ends else network.layers[index].name}`" for index in layers]
    return listing(names if len(names) <= _MOST_QUOTED else [*names[:2], f"{len(names) - 2} more"])


def stream_fact(network: Network, check: StreamCheck) -> str:
    if check.failed:
        return f"{check.name} differs from it"
    ran = [run for run in check.runs if run.agrees]
    plain, prompts = [run for run in ran if not run.prompt], sorted(run.prompt for run in ran if run.prompt)
    if plain[1:]:
        ways = f"chunks of {listing('uneven ones' if run.sizes[1:] else run.sizes[0] for run in plain)}"
    else:
        ways = chunks_text(network, replace((plain or ran)[0], prompt=0))
    if prompts:
        ways += f"{', also' * bool(plain)} after a prompt of {listing(prompts, 'or')}"
    words = f"{check.name} equals it in {ways}"
    delay, warm_up = max((run.delay for run in ran), key=abs), max(run.warm_up for run in ran)
    words += f", {counted(abs(delay), 'output')} {'late' if delay > 0 else 'early'}" * bool(delay)
    words += f", after a warm-up of {counted(warm_up, 'output')}" * bool(warm_up)
    limits = [_later_chunk(run) for run in check.tolerated]
    if refused := sorted({run.prompt or run.sizes[0] for run in check.runs if run.refusal}):
        limits.insert(0, f"raises on a chunk of {listing(refused, 'or')}")
    return words + (f", but {listing(limits)}" if limits else "")


def _later_chunk(run: StreamRun) -> str:
    return f"{'raises on' if run.mismatch and run.mismatch.raises else 'differs in'} a later chunk of {run.sizes[0]}"


def stream_caveat(verdict: Verdict) -> str | None:
    """Returns a warning if a stream that passed gives wrong outputs, without raising, in chunks it need not take."""
    check = verdict.analysis.evidence.stream
    if check is None or all(run.mismatch and run.mismatch.raises for run in check.tolerated):
        return None
    return f"{verdict.network.name}: {stream_fact(verdict.network, check)}. Give `chunk` to test only the size in use"


def _segments_fact(verdict: Verdict) -> str:
    analysis, count = verdict.analysis, len(verdict.gate.segments)
    if any(finding.rule == SEGMENT_LEAK.name for finding in (*verdict.findings, *verdict.judged.ignored)):
        return f"reads across the borders of {count} segments"
    return "segments unknown" if analysis.is_unknown else f"keeps {count} segments apart"


def _bound_fact(verdict: Verdict, layers: list[int], bound: int) -> str:
    analysis, bounds = verdict.analysis, verdict.analysis.by_axis(bound)
    if reach := max(analysis.fields[layer][axis].reach for layer in layers for axis in bounds):
        return "RF unknown" if reach == Reach.UNKNOWN else "RF has no bound"
    if any(fixed_size_layer(analysis, layer, axis) for layer in layers for axis in bounds):
        return "RF grows with the input"
    widest = {axis: max(analysis.fields[layer][axis].rf or 0 for layer in layers) for axis in bounds}
    axis = max(bounds, key=lambda axis: widest[axis] / bounds[axis])
    verb = "is within" if widest[axis] <= bounds[axis] else "exceeds"
    return f"RF {widest[axis]} {verb} {verdict.limit_text(bounds, axis)}"


def _target_fact(verdict: Verdict, layers: list[int], target: int) -> str:
    targets = verdict.analysis.by_axis(target)
    fields = [(axis, verdict.analysis.fields[layer][axis]) for layer in layers for axis in targets]
    if any(field.reach == Reach.UNKNOWN for _, field in fields):
        return "RF unknown"
    widths = [
        (axis, field.rf or 0) for axis, field in fields if not field.unbounded or (field.rf or 0) >= targets[axis]
    ]
    axis, width = min(widths, key=lambda pair: pair[1] / targets[pair[0]], default=next(iter(targets.items())))
    limit = verdict.limit_text(targets, axis)
    if len(widths) < len(fields) and width >= targets[axis]:
        return f"reaches {limit} by recurrence or attention"
    return f"RF {width} {'reaches' if width >= targets[axis] else 'is short of'} {limit}"
