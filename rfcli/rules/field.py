"""Rules about the field itself: whether it is known, wide enough and free of holes."""

from collections.abc import Iterator

from rfcli.analysis import Analysis, Reach
from rfcli.errors import listing
from rfcli.network import Window
from rfcli.rules.rule import Fault, Gate, Rule
from rfcli.wording import length_on


def _unknown_ops(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    for index in analysis.feeding_reported():
        for reason in filter(None, (field.unknown_because for field in analysis.fields[index])):
            message = f"rfcli cannot model {analysis.network.layers[index].name}: {reason}"
            yield Fault(index, message, "nothing after it is known; --layer reports on an earlier layer")


def _short_fields(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    assert gate.target is not None
    network = analysis.network
    for end in analysis.reported:
        fields = analysis.fields[end.layer]
        short = [
            axis
            for axis in analysis.judged_axes
            if fields[axis].reach != Reach.UNKNOWN
            and not fields[axis].unbounded
            and (fields[axis].rf or 0) < gate.target
        ]
        if not short:
            continue
        axis = min(short, key=lambda axis: fields[axis].rf or 0)
        field, name = fields[axis], network.layers[end.layer].name
        seen = length_on(network, axis, field.rf) if field.rf else "no window"
        target = length_on(network, axis, gate.target)
        where = _on(analysis, [other for other in range(len(fields)) if fields[other].rf == field.rf])
        message = f"{name} sees {seen}{where}, short of the target of {target}"
        if field.reach != Reach.LOCAL:
            message += "; a pooled statistic does not count"
        missing = length_on(network, axis, gate.target - (field.rf or 0))
        yield Fault(end.layer, message, f"widen it by {missing}: add a layer, or raise a kernel or a dilation")


def _on(analysis: Analysis, axes: list[int]) -> str:
    """Names the axes, unless what is said holds for all of them."""
    names = analysis.network.axes
    return "" if len(axes) == len(names) else f" on {listing(names[axis] for axis in axes)}"


def _holes(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    network = analysis.network
    for end in analysis.reported:
        fields, name = analysis.fields[end.layer], network.layers[end.layer].name
        if uncounted := [field.rf for field in fields if field.rf and field.holes is None]:
            message = f"the field of {name} is too wide to count its holes: {uncounted[0]} positions"
            yield Fault(end.layer, message, "lower the largest dilation")
        by_cause: dict[int, list[int]] = {}
        for axis in (axis for axis, field in enumerate(fields) if field.holes):
            by_cause.setdefault(_where_holes_open(analysis, end.layer, axis), []).append(axis)
        for cause, axes in by_cause.items():
            counts = listing(dict.fromkeys(f"{fields[axis].holes} of the {fields[axis].rf}" for axis in axes))
            message = (
                f"{name} never reads {counts} positions in its window{_on(analysis, axes)}; "
                f"the holes open at {network.layers[cause].name}"
            )
            yield Fault(cause, message, _closing_holes(analysis, cause, axes[0]))


def _where_holes_open(analysis: Analysis, layer: int, axis: int) -> int:
    """Holes that a later layer fills again are not the cause."""
    while holed := [e.source for e in analysis.network.layers[layer].edges if analysis.fields[e.source][axis].holes]:
        layer = min(holed)
    return layer


def _closing_holes(analysis: Analysis, cause: int, axis: int) -> str:
    edge, *others = analysis.network.layers[cause].edges
    step, incoming = edge.steps[axis], analysis.fields[edge.source][axis]
    if others:
        return "its branches read windows that do not meet; widen one, or shift it less"
    if isinstance(step, Window) and incoming.rf and incoming.jump and incoming.jump.denominator == 1:
        if widest := incoming.rf // incoming.jump:
            return f"a dilation of at most {widest} opens no holes here"
        return f"its inputs lie {incoming.jump} apart but see only {incoming.rf}; widen a kernel before the stride"
    return "lower its dilation, or add an undilated layer"


UNKNOWN_OP = Rule("unknown-op", lambda gate: "error", _unknown_ops)
SHORT_FIELD = Rule("short-field", lambda gate: "error" if gate.target else None, _short_fields)
HOLES = Rule("holes", lambda gate: "error" if gate.no_holes else "warning", _holes)
