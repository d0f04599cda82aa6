"""Changes of dilation that close holes or move the field's width. Each is analysed before it is offered.

`position` counts the reported layers, which stay the same ones when a change renumbers the layer list.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import ceil, gcd

from rfcli.analysis import Analysis, Field
from rfcli.analysis.field import MAX_STORED_BITS, field_of
from rfcli.errors import listing
from rfcli.network import Edge, Window
from rfcli.network.editing import Change
from rfcli.rules.rule import Fix
from rfcli.wording import length_on, on_axes

_MOST_LAYERS_TO_TRY = 6
_MOST_LAYERS_TO_NAME = 12
Rates = dict[int, int]
"""Dilations by layer."""


class _Trial:
    """Tries changes that are alike on each of some axes; the first of them leads."""

    def __init__(self, analysis: Analysis, position: int, axes: Sequence[int]) -> None:
        self.analysis, self.position, self.axes = analysis, position, axes
        self.layers, self.end = analysis.network.layers, analysis.reported[position].layer
        self.fields = [analysis.fields[self.end][axis] for axis in axes]
        self.windows: dict[int, Window] = {}
        for index in analysis.network.feeding([self.end])[1:]:
            edge, *others = self.layers[index].edges
            steps = [step for axis in axes if isinstance(step := edge.steps[axis], Window) and step.kernel > 1]
            dilates = self.layers[index].type == "conv" or any(step.dilation > 1 for step in steps)
            if len(steps) == len(axes) and not others and dilates and self.incoming(index).rf:
                self.windows[index] = steps[0]

    def incoming(self, index: int) -> Field:
        return self.analysis.fields[self.layers[index].edges[0].source][self.axes[0]]

    def rate_for(self, index: int, growth: int) -> int:
        """The lowest dilation at which this layer widens the field by `growth`."""
        window, jump = self.windows[index], self.incoming(index).jump or 1
        return window.dilation + ceil(growth / ((window.kernel - 1) * jump))

    def changes(self, rates: Rates) -> tuple[Change, ...]:
        steps = ((index, axis, self.layers[index].edges[0].steps[axis]) for index in rates for axis in self.axes)
        return tuple(Change(i, axis, _redilated(s, rates[i]), s) for i, axis, s in steps if isinstance(s, Window))

    def added(self, windows: Iterable[Window]) -> tuple[Change, ...]:
        return tuple(Change(self.end, axis, window) for window in windows for axis in self.axes)

    def outcome(self, changes: Iterable[Change]) -> tuple[list[int], bool]:
        """The widths, and whether there are holes."""
        after = self.analysis.after(changes)
        fields = [after.fields[after.reported[self.position].layer][axis] for axis in self.axes]
        return [field.rf or 0 for field in fields], any(field.holes != 0 for field in fields)

    def worded(self, rates: Rates) -> str:
        changed = {index: rate for index, rate in sorted(rates.items()) if rate != self.windows[index].dilation}
        names = [self.layers[index].name for index in changed]
        where = on_axes(self.analysis.network, self.axes)
        if len(changed) > _MOST_LAYERS_TO_NAME:
            return f"dilations{where} of {listing(changed.values())} for the layers from {names[0]} on"
        pairs = (f"{rate} for {name}" for rate, name in zip(changed.values(), names))
        return f"a dilation{where} of {listing(pairs)}"

    def width(self, rf: int) -> str:
        return length_on(self.analysis.network, self.axes[0], rf)


def _redilated(window: Window, dilation: int) -> Window:
    """Padding grows with the window, each side in its old share, so that lengths and centres stay."""
    growth = (window.kernel - 1) * (dilation - window.dilation) * bool(window.before or window.after)
    left = growth * min(window.before, window.span - 1) // (window.span - 1)
    return replace(window, dilation=dilation, before=window.before + left, after=window.after + growth - left)


def widening(analysis: Analysis, position: int, axes: Sequence[int], target: int) -> Fix:
    trial = _Trial(analysis, position, axes)
    rf, jump = min(field.rf or 0 for field in trial.fields), trial.fields[0].jump
    if not rf or jump is None:
        return Fix("keep the axis to the end, so that there is a window to widen")
    had_holes = any(field.holes != 0 for field in trial.fields)
    for index in list(reversed(trial.windows))[:_MOST_LAYERS_TO_TRY]:
        rates = {index: trial.rate_for(index, target - rf)}
        widths, holes = trial.outcome(trial.changes(rates))
        if min(widths) >= target and holes <= had_holes:
            return Fix(f"{trial.worded(rates)} gives {trial.width(min(widths))}")
    dilations: list[int] = []
    step = jump.denominator
    while rf < target:
        dilations.append(step * max(1, min(rf // jump.numerator, ceil((target - rf) / (2 * jump.numerator)))))
        rf += int(2 * dilations[-1] * jump)
    changes = trial.added(Window(3, 1, dilation, 2 * dilation) for dilation in dilations)
    layers = "a layer with kernel 3 and dilation" if len(dilations) == 1 else "layers with kernel 3 and dilations"
    reached = trial.width(min(trial.outcome(changes)[0]))
    return Fix(f"add {layers} {listing(dilations)} after {trial.layers[trial.end].name}: that gives {reached}")


def narrowing(analysis: Analysis, position: int, axes: Sequence[int], bound: int) -> Fix:
    trial = _Trial(analysis, position, axes)
    excess = max(field.rf or 0 for field in trial.fields) - bound
    lowered = (
        {index: 2 * own.dilation - trial.rate_for(index, excess)} for index, own in reversed(trial.windows.items())
    )
    for rates in [rates for rates in lowered if min(rates.values()) > 0][:_MOST_LAYERS_TO_TRY]:
        widths, holes = trial.outcome(trial.changes(rates))
        if max(widths) <= bound and holes <= any(field.holes != 0 for field in trial.fields):
            return Fix(f"{trial.worded(rates)} gives {trial.width(max(widths))}")
    widest = {
        index: max(analysis.fields[index][a].rf or 0 for a in axes) for index in analysis.network.feeding([trial.end])
    }
    first = next(index for index, rf in widest.items() if rf > bound)
    before = max(widest[edge.source] for edge in trial.layers[first].edges)
    return Fix(f"the field passes the bound at {trial.layers[first].name}; before it, it is {trial.width(before)}")


def closing_holes(analysis: Analysis, position: int, axes: Sequence[int]) -> Fix:
    trial = _Trial(analysis, position, axes)
    rf = trial.fields[0].rf or 0
    solid = [
        (widths[0], rates)
        for rates in _lower_rates(trial)
        for widths, holes in [trial.outcome(trial.changes(rates))]
        if not holes
    ]
    fix = Fix("widen a kernel before the stride, or the windows of the branches, until the windows meet")
    if solid:
        width, rates = max(solid, key=lambda found: found[0])
        if width < rf:
            last = max(trial.windows)
            regained = rates | {last: rates[last] + trial.rate_for(last, rf - width) - trial.windows[last].dilation}
            widths, holes = trial.outcome(trial.changes(regained))
            width, rates = (width, rates) if holes else (widths[0], regained)
        fix = Fix(f"{trial.worded(rates)} leaves no holes, in a field of {trial.width(width)}")
        if 2 * width >= rf:
            return fix
    kernel = 1 + max(field.widest_gap for field in trial.fields)
    changes = tuple(Change(0, axis, Window(kernel, before=kernel - 1)) for axis in axes)
    widths, holes = trial.outcome(changes)
    if holes:
        return fix
    smoothing = f"a first layer with kernel {kernel} leaves no holes, in a field of {trial.width(widths[0])}"
    return Fix(f"{fix.help}; or {smoothing}" if solid else smoothing)


def _lower_rates(trial: _Trial) -> Iterator[Rates]:
    """Each dilation as high as the window before it allows; then all of them over their common factor."""
    if not trial.windows:
        return
    axis, rates = trial.axes[0], {}
    fields = [own[axis] for own in trial.analysis.fields]
    for index in trial.analysis.network.feeding([trial.end])[1:]:
        layer = trial.layers[index]
        if window := trial.windows.get(index):
            source, steps = layer.edges[0].source, list(layer.edges[0].steps)
            rates[index] = max(1, min(window.dilation, (fields[source].rf or 1) // (fields[source].jump or 1)))
            steps[axis] = _redilated(window, rates[index])
            layer = replace(layer, edges=(Edge(source, tuple(steps)),))
        fields[index] = field_of(layer, index, axis, fields, MAX_STORED_BITS // len(fields))
    yield rates
    if (factor := gcd(*(window.dilation for window in trial.windows.values() if window.dilation > 1))) > 1:
        yield {index: max(1, window.dilation // factor) for index, window in trial.windows.items()}
