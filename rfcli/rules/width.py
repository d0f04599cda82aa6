"""Rules about the field's width: whether it is known, and within the bounds that were asked for."""

from collections.abc import Iterator
from dataclasses import replace

from rfcli.analysis import Analysis
from rfcli.analysis.coverage import fixed_size_layer
from rfcli.network import Contradicted, Reach
from rfcli.rules import dilations
from rfcli.rules.conditions import at_every_length
from rfcli.rules.phrases import length_on, on_axes
from rfcli.rules.questions import unknown_answers
from rfcli.rules.rule import Example, Fault, Fix, Gate, Rule

_NOT_RUN = "the model takes such a call, so no verdict holds without it; -v shows each run"


def _unknown_ops(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    help = "nothing after it is known; --layer reports on an earlier layer"
    if analysis.network.is_exported:
        help = "nothing after it is known. `rfcli verify` measures the file, and --layer reports on an earlier layer"
    elif analysis.network.syntax == "python":
        help = "nothing after it is known. `rfcli verify` measures the model, and `rfcli.rule_for` declares a rule"
    # The iterations of a loop count as one cause.
    causes: dict[object, Fault] = {}
    for index in analysis.feeding_reported() if gate.rests_on_layers or not gate.questions else ():
        layer = analysis.network.layers[index]
        if any(isinstance(step, Contradicted) for edge in layer.edges for step in edge.steps):
            continue  # The counterexample has a finding of its own.
        for reason in filter(None, (field.unknown_because for field in analysis.fields[index])):
            fault = Fault(index, f"rfcli cannot model {layer.name}: {reason}", Fix(help))
            causes.setdefault((layer.groups, layer.place or index, reason), fault)
    yield from causes.values()
    yield from unknown_answers(analysis)
    end = analysis.reported[0].layer
    for remark in analysis.evidence.unknown:
        if gate.causal or gate.segments or not remark.scenario.training:
            message = ", ".join(filter(None, (remark.scenario.when, remark.problem)))
            layer = remark.layer or replace(analysis.network.layers[end], place=remark.place)
            yield Fault(end, message, Fix(help if remark.layer else _NOT_RUN), elsewhere=layer)


def _short_fields(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    assert gate.target is not None
    network, targets = analysis.network, analysis.by_axis(gate.target)
    for position, end in enumerate(analysis.reported):
        fields = analysis.fields[end.layer]
        bounded = [a for a in targets if fields[a].reach != Reach.UNKNOWN and not fields[a].unbounded]
        short = [axis for axis in bounded if (fields[axis].rf or 0) < targets[axis]]
        if not short:
            continue
        axis = min(short, key=lambda axis: (fields[axis].rf or 0) / targets[axis])
        field, name, alike = fields[axis], network.title_of(end.layer), _alike(analysis, targets, axis)
        seen = length_on(network, axis, field.rf) if field.rf else "no window"
        where = on_axes(network, [other for other in alike if fields[other].rf == field.rf])
        message = f"{name} sees {seen}{where}, short of the target of {length_on(network, axis, targets[axis])}"
        if field.reach != Reach.LOCAL:
            message += "; a pooled statistic does not count"
        axes = [other for other in short if other in alike]
        yield Fault(end.layer, message, dilations.widening(analysis, position, axes, targets[axis]))


def _alike(analysis: Analysis, lengths: dict[int, int], axis: int) -> list[int]:
    """Returns the axes that one message speaks for: those with the spacing of this one, and no other length."""
    network = analysis.network
    return [
        other
        for other in range(len(network.axes))
        if lengths.get(other, lengths[axis]) == lengths[axis] and network.spacing_on(other) == network.spacing_on(axis)
    ]


def _long_fields(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    assert gate.max_rf is not None
    yield from _long_fields_of_other_signals(analysis, gate)
    network, bounds = analysis.network, analysis.by_axis(gate.max_rf)
    for position, end in enumerate(analysis.reported):
        fields, name = analysis.fields[end.layer], network.title_of(end.layer)
        too_wide = [axis for axis in bounds if (fields[axis].rf or 0) > bounds[axis]]
        for axis in bounds:
            field, bound = fields[axis], length_on(network, axis, bounds[axis])
            wide = [other for other in _alike(analysis, bounds, axis) if other in too_wide]
            if field.reach_from is not None and field.reach != Reach.UNKNOWN:
                message = (
                    f"{network.layers[field.reach_from].name} reads {field.reach.extent}, so no bound of {bound} holds"
                )
                yield Fault(field.reach_from, message, Fix("put a layer with a window in its place"))
            elif field.reach != Reach.UNKNOWN and (fixed := fixed_size_layer(analysis, end.layer, axis)):
                message = f"from {network.layers[fixed].name} on, the window grows with the input"
                yield Fault(
                    fixed,
                    f"{message}, so no bound of {bound} holds",
                    Fix("resize, pool and stride by a factor that does not depend on the size"),
                )
            elif field.rf and axis in wide:
                message = f"{name} sees {length_on(network, axis, field.rf)}{on_axes(network, wide)}, more than {bound}"
                yield Fault(end.layer, message, dilations.narrowing(analysis, position, wide, bounds[axis]))


def _long_fields_of_other_signals(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    """Holds each separate signal's window in time against the bound, in steps of the first signal."""
    assert gate.max_rf is not None
    axis, least = min(analysis.by_axis(gate.max_rf).items(), key=lambda axis_and_bound: axis_and_bound[1])
    for figures in analysis.evidence.signals:
        given, alone = figures.input, figures.analysis
        if not given.is_separate or given.title in gate.free or not (alone or figures.problem):
            continue
        fields = [alone.fields[end.layer][a] for end in alone.reported for a in alone.judged_axes] if alone else []
        widest = max((field.rf or 0 for field in fields), default=0) / given.rate
        if not fields or any(field.reach != Reach.LOCAL for field in fields) or widest > least:
            bound = length_on(analysis.network, axis, least)
            message = f"the receptive field in {given.title} is not within {bound}"
            help = "`rfcli analyze` gives the field in each signal"
            yield Fault(analysis.reported[0].layer, message, Fix(help), input=figures.index)


_NET = """import torch


class Net(torch.nn.Conv1d):
    def __init__(self):
        super().__init__(1, 1, 3)

    def forward(self, x):
"""
UNKNOWN_OP = Rule(
    "unknown-op",
    "error",
    when="always; it cannot be ignored",
    what="An operation has no rule, or a value that depends on the input leaves PyTorch.",
    why="rfcli does not guess: behind such a layer the field is unknown, and a leak could hide. "
    "Keep the value in PyTorch, or declare what the module reads with rfcli.rule_for.",
    example=Example(
        failing=_NET + "        return super().forward(torch.from_numpy(abs(x.numpy())))",
        fixed=_NET + "        return super().forward(x.abs())",
        language="python",
    ),
    applies=lambda gate: True,
    find=_unknown_ops,
)
RULES = (
    at_every_length(UNKNOWN_OP),
    Rule(
        "short-field",
        "error",
        when="with --target",
        what="The receptive field is shorter than the target.",
        why="No output can see the whole of an event or object of that length. Recurrence and attention reach "
        "any target; a pooled statistic does not.",
        example=Example(
            failing="- {kernel: 5}\n- {kernel: 5, dilation: 2}",
            fixed="- {kernel: 5}\n- {kernel: 5, dilation: 4}",
            options="--target 20",
        ),
        applies=lambda gate: gate.target,
        find=_short_fields,
    ),
    at_every_length(
        Rule(
            "long-field",
            "error",
            when="with --max-rf",
            what="The receptive field is longer than the bound, or has no end.",
            why="The model needs more history than the device keeps, or sees past the patch that it should judge.",
            example=Example(
                failing="- {kernel: 5}\n- {kernel: 5, dilation: 4}",
                fixed="- {kernel: 5}\n- {kernel: 5, dilation: 2}",
                options="--max-rf 16",
            ),
            applies=lambda gate: gate.max_rf,
            find=_long_fields,
            is_budget=True,
        )
    ),
)
