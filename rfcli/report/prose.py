"""A report in plain words: its title, its summary and the gate's verdict."""

from collections.abc import Callable, Iterator
from fractions import Fraction

from rfcli.analysis import Field, Reach, Reported
from rfcli.analysis.coverage import EFFECTIVE_SHARE
from rfcli.errors import listing
from rfcli.network import INPUT
from rfcli.report.columns import shape_text
from rfcli.report.model import Report
from rfcli.units import decimal
from rfcli.wording import counted, length_on

Line = tuple[str, str]


def title(report: Report) -> str:
    network = report.network
    shape = network.layers[INPUT].shape
    parts = [f"{'axis' if len(network.axes) == 1 else 'axes'} {', '.join(network.axes)}"]
    parts += [f"input {shape_text(shape)}"] if shape else []
    parts += [f"{decimal(float(network.rate))} Hz"] if network.rate else []
    return f"{network.name} ({'; '.join(parts)})"


def summary(report: Report) -> list[list[Line]]:
    """A paragraph of labelled lines for each reported layer."""
    paragraphs = [list(_describe(report, end)) for end in report.analysis.reported]
    costs = [f"{report.network.params:,} parameters"] if report.network.params is not None else []
    costs += [f"{_abbreviated(report.macs)} multiply-adds"] if report.macs is not None else []
    if costs:
        paragraphs[-1].append(("Cost", ", ".join(costs)))
    return paragraphs


def _describe(report: Report, end: Reported) -> Iterator[Line]:
    network, fields = report.network, report.analysis.fields[end.layer]

    def each_axis(describe: Callable[[int, Field], str]) -> str:
        texts = [describe(axis, field) for axis, field in enumerate(fields)]
        return texts[0] if len(set(texts)) == 1 else "; ".join(f"{a}: {t}" for a, t in zip(network.axes, texts))

    def window(axis: int, field: Field) -> str:
        if field.rf is None:
            return "unknown" if field.reach == Reach.UNKNOWN else "no local window"
        holes = {0: "no holes", None: "holes not counted"}.get(field.holes)
        unread = holes or f"with holes: {length_on(network, axis, field.holes or 0)} never read"
        return f"{length_on(network, axis, field.rf)}, {unread}"

    def length(axis: int, value: int | Fraction | None) -> str:
        return length_on(network, axis, value) if value is not None else "none"

    yield "Reported layer", _which_layer(report, end)
    yield "Receptive field", each_axis(window)
    if any(field.rf for field in fields):
        yield "Jump", each_axis(lambda axis, f: length(axis, f.jump)) + " between neighbouring outputs"
        yield (
            "Offset",
            "the window of output 0 starts at " + each_axis(lambda axis, f: length(axis, f.offset)),
        )
    yield "Reach", each_axis(lambda _, field: _reach(report, field))
    if report.analysis.timing:
        yield "Lookahead", _lookahead(report, end.layer)
    if report.object_size:
        yield "Object", _object(report, end.layer)


def _which_layer(report: Report, end: Reported) -> str:
    name = report.network.layers[end.layer].name
    if end.head is not None:
        return f"{name}, the last layer before the head"
    return name if end.output in (None, name) else f"{name}, which gives {end.output}"


def _reach(report: Report, field: Field) -> str:
    if field.reach_from is None:
        return "local: an output reads only its window"
    meaning = {
        Reach.PAST: "an output also reads all earlier steps",
        Reach.GLOBAL: "an output also reads the whole axis",
        Reach.UNKNOWN: "rfcli cannot model that layer",
    }
    return f"{field.reach} from {report.network.layers[field.reach_from].name}: {meaning[field.reach]}"


def _lookahead(report: Report, layer: int) -> str:
    analysis, timing = report.analysis, report.analysis.timing
    assert timing is not None
    field, ahead = timing.fields[layer], analysis.lookahead(layer)
    if field.reach == Reach.UNKNOWN:
        return "unknown"
    if ahead is None or field.clock is None:
        return "up to the end of the input: not causal"
    if ahead:
        words = f"{length_on(report.network, timing.axis, ahead)}: not causal"
    else:
        words = "0: causal" if analysis.is_causal(layer) else "0, but outputs at the border read ahead: not causal"
    due = field.clock.due(0)
    if due >= field.clock.jump:
        return f"{words}. Output 0 stands for input sample {due}, so the outputs start after {_span(report, due + 1)}"
    return words


def _span(report: Report, length: int) -> str:
    return length_on(report.network, report.analysis.judged_axes[0], length)


def _object(report: Report, layer: int) -> str:
    assert report.object_size is not None
    verdict, rf = report.object_verdict(layer), report.narrowest(layer)
    size = _span(report, report.object_size)
    if rf is None:
        return f"{size}: no verdict without a known window"
    if verdict is None:
        return f"{size}: no verdict, since recurrence or attention sees past the window"
    effective = f"{float(EFFECTIVE_SHARE)} × {rf} = {decimal(float(EFFECTIVE_SHARE * rf))}"
    return f"{size}: {verdict}. Most of the influence lies within {effective}, by a rule of thumb"


def verdict(report: Report) -> str:
    """What the gate checked, and how that went."""
    gate, analysis = report.gate, report.analysis
    layers = [end.layer for end in analysis.reported]
    facts = []
    if gate.causal:
        causal = [analysis.is_causal(layer) for layer in layers]
        aheads = [analysis.lookahead(layer) for layer in layers]
        worst = 0 if None in aheads else max(filter(None, aheads), default=0)
        by = f", reads {_span(report, worst)} ahead" if worst else ""
        facts.append(f"not causal{by}" if False in causal else "causality unknown" if None in causal else "causal")
    if gate.target:
        facts.append(_target_fact(report, layers, gate.target))
    if gate.no_holes:
        holes = [field.holes for layer in layers for field in analysis.fields[layer]]
        facts.append("has holes" if any(holes) else "holes unknown" if None in holes else "no holes")
    if not gate.causal:
        facts.append("causality not checked" + (" (--no-causal)" if analysis.timing else " (no time axis)"))
    severities = [finding.severity for finding in report.findings]
    counts = [counted(severities.count(kind), kind) for kind in ("error", "warning") if kind in severities]
    return f"{'; '.join(facts)}{'; ' + listing(counts) if counts else ''}"


def _target_fact(report: Report, layers: list[int], target: int) -> str:
    fields = [report.analysis.fields[layer][axis] for layer in layers for axis in report.analysis.judged_axes]
    if any(field.reach == Reach.UNKNOWN for field in fields):
        return "RF unknown"
    widths = [field.rf or 0 for field in fields if not field.unbounded or (field.rf or 0) >= target]
    if len(widths) < len(fields) and min(widths, default=target) >= target:
        return f"reaches {_span(report, target)} by recurrence or attention"
    return f"RF {min(widths)} {'reaches' if min(widths) >= target else 'is short of'} {_span(report, target)}"


def _abbreviated(count: int) -> str:
    for size, prefix in ((10**12, "T"), (10**9, "G"), (10**6, "M")):
        if count >= size:
            whole_digits = len(str(count // size))
            return f"{count / size:.{max(0, 4 - whole_digits)}f} {prefix}"
    return f"{count:,}"
