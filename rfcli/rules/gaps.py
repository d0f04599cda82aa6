"""Rules about inputs that go unread: by one output, or by all of them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from rfcli.analysis import Analysis, Field
from rfcli.errors import listing
from rfcli.network import Change, Window
from rfcli.rules import dilations
from rfcli.rules.phrases import on_axes
from rfcli.rules.rule import Example, Fault, Fix, Gate, Rule, Severity


def _by_cause(analysis: Analysis, layer: int, has_it: Callable[[Field], object]) -> dict[int, list[int]]:
    """Groups the axes that have a fault by the layer where it starts. A fault that a later layer repairs is skipped."""
    layers = analysis.network.layers
    by_cause: dict[int, list[int]] = {}
    for axis in (axis for axis, field in enumerate(analysis.fields[layer]) if has_it(field)):
        cause = layer
        while earlier := [edge.source for edge in layers[cause].edges if has_it(analysis.fields[edge.source][axis])]:
            cause = min(earlier)
        by_cause.setdefault(cause, []).append(axis)
    return by_cause


def _holes(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    network = analysis.network
    severity: Severity | None = "error" if gate.no_holes else None

    def has_holes(field: Field) -> object:
        return field.holes and (gate.no_holes or not field.at_one_size)  # A table, such as a filter bank, has no grid.

    for position, end in enumerate(analysis.reported):
        fields, name = analysis.fields[end.layer], network.title_of(end.layer)
        if uncounted := [field.rf for field in fields if field.rf and field.holes is None]:
            message = f"the field of {name} is too wide to count its holes: {uncounted[0]} positions"
            yield Fault(end.layer, message, Fix("lower the largest dilation"), severity)
        for cause, axes in _by_cause(analysis, end.layer, has_holes).items():
            counts = listing(dict.fromkeys(f"{fields[axis].holes} of the {fields[axis].rf}" for axis in axes))
            message = (
                f"{name} never reads {counts} positions in its window{on_axes(network, axes)}; "
                f"the holes open at {network.layers[cause].name}"
            )
            yield Fault(cause, message, dilations.closing_holes(analysis, position, axes), severity)


def _skipped_inputs(analysis: Analysis, gate: Gate) -> Iterator[Fault]:
    network = analysis.network
    for position, end in enumerate(analysis.reported):
        for cause, axes in _by_cause(
            analysis, end.layer, lambda field: field.skipped and not field.at_one_size
        ).items():
            share = analysis.fields[end.layer][axes[0]].skipped
            assert share is not None
            message = (
                f"no output of {network.title_of(end.layer)} reads {share.numerator} in every "
                f"{share.denominator} inputs{on_axes(network, axes)}; {network.layers[cause].name} steps over them"
            )
            yield Fault(cause, message, _covering_the_stride(analysis, position, cause, axes))


def _covering_the_stride(analysis: Analysis, position: int, cause: int, axes: list[int]) -> Fix:
    step = analysis.network.layers[cause].edges[0].steps[axes[0]]
    if isinstance(step, Window):
        wider = replace(step, kernel=max(step.kernel, step.stride), dilation=1)
        changes = tuple(Change(cause, axis, wider, step) for axis in axes)
        after = analysis.after(changes)
        if not any(after.fields[after.reported[position].layer][axis].skipped for axis in axes):
            undilated = " and no dilation" * (step.dilation > 1)
            return Fix(f"with a kernel of {wider.kernel}{undilated} here, every input is read")
    return Fix("give each strided layer an undilated kernel at least as wide as its stride")


RULES = (
    Rule(
        "holes",
        "warning",
        when="always; an error with --no-holes",
        what="An output never reads some positions inside its window.",
        why="Neighbouring outputs then read different inputs. That shows as a grid pattern, and lets small "
        "details fall through.",
        example=Example(
            failing="- {kernel: 3, dilation: 2}\n- {kernel: 3, dilation: 2}\n- {kernel: 3, dilation: 2}",
            fixed="- {kernel: 3, dilation: 1}\n- {kernel: 3, dilation: 2}\n- {kernel: 3, dilation: 3}",
        ),
        applies=lambda gate: True,
        find=_holes,
    ),
    Rule(
        "skipped-input",
        "warning",
        when="always",
        what="A stride is wider than the window, so no output at all reads some inputs.",
        why="Whatever happens at those positions is lost, and what lies between them aliases.",
        example=Example(failing="- {kernel: 2, stride: 4}", fixed="- {kernel: 4, stride: 4}"),
        applies=lambda gate: True,
        find=_skipped_inputs,
    ),
)
