"""Changes of dilation that close holes or change the field's width. Each is analysed before it is offered.

`position` is an index into `Analysis.reported`, which stays valid when a change renumbers the layer list.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from math import ceil

from rfcli.analysis import MAX_STORED_BITS, Analysis, Field, field_of
from rfcli.errors import listing
from rfcli.network import INPUT, Change, Edge, Role, Window
from rfcli.rules.phrases import length_on, on_axes
from rfcli.rules.rule import Fix

_MOST_LAYERS_TO_TRY = 6
_MOST_LAYERS_TO_NAME = 12
Rates = dict[int, int]
"""Maps a layer's index to its dilation."""


class _Trial:
    """Tries out changes of dilation, applied equally to the given axes and computed from the first of them."""

    def __init__(self, analysis: Analysis, position: int, axes: Sequence[int]) -> None:
        self.analysis, self.position, self.axes = analysis, position, axes
        self.layers, self.end = analysis.network.layers, analysis.reported[position].layer
        self.fields = [analysis.fields[self.end][axis] for axis in axes]
        self.windows: dict[int, Window] = {}
        for index in analysis.network.feeding([self.end])[1:]:
            edge, *others = self.layers[index].edges
            steps = [step for axis in axes if isinstance(step := edge.steps[axis], Window) and step.kernel > 1]
            dilates = self.layers[index].role == Role.CONVOLUTION or any(step.dilation > 1 for step in steps)
            if len(steps) == len(axes) and not others and dilates and self.incoming(index).rf:
                self.windows[index] = steps[0]

    def incoming(self, index: int) -> Field:
        return self.analysis.fields[self.layers[index].edges[0].source][self.axes[0]]

    def rate_for(self, index: int, growth: int) -> int:
        """Returns the lowest dilation at which this layer widens the field by `growth`."""
        window, jump = self.windows[index], self.incoming(index).jump or 1
        return window.dilation + ceil(growth / ((window.kernel - 1) * jump))

    def changes(self, rates: Rates) -> tuple[Change, ...]:
        steps = ((index, axis, self.layers[index].edges[0].steps[axis]) for index in rates for axis in self.axes)
        return tuple(Change(i, axis, _redilated(s, rates[i]), s) for i, axis, s in steps if isinstance(s, Window))

    def added(self, windows: Iterable[Window]) -> tuple[Change, ...]:
        return tuple(Change(self.end, axis, window) for window in windows for axis in self.axes)

    def outcome(self, changes: Iterable[Change]) -> tuple[list[int], bool]:
        """Returns the RF on each axis after the changes, and whether there may be holes."""
        after = self.analysis.after(changes)
        fields = [after.fields[after.reported[self.position].layer][axis] for axis in self.axes]
        return [field.rf or 0 for field in fields], any(field.holes != 0 for field in fields)

    def one_change(self, tries: Iterable[Rates], is_met: Callable[[int], bool]) -> Fix | None:
        """Returns a fix for the first of these changes that meets `is_met` on every axis and opens no holes."""
        for rates in islice(tries, _MOST_LAYERS_TO_TRY):
            widths, holes = self.outcome(self.changes(rates))
            if all(map(is_met, widths)) and holes <= any(field.holes != 0 for field in self.fields):
                return Fix(f"{self.worded(rates)} gives {self.width(widths[0])}")
        return None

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
    """Changes a window's dilation. Both paddings grow in proportion, so that lengths and centres stay the same."""
    growth = (window.kernel - 1) * (dilation - window.dilation) * bool(window.before or window.after)
    left = growth * min(window.before, window.span - 1) // (window.span - 1)
    return replace(window, dilation=dilation, before=window.before + left, after=window.after + growth - left)


def widening(analysis: Analysis, position: int, axes: Sequence[int], target: int) -> Fix:
    """Proposes a higher dilation, or further layers, that bring the RF up to `target`."""
    trial = _Trial(analysis, position, axes)
    rf, jump = min(field.rf or 0 for field in trial.fields), trial.fields[0].jump
    if not rf or jump is None:
        return Fix("keep the axis to the end, so that there is a window to widen")
    raised = ({index: trial.rate_for(index, target - rf)} for index in reversed(trial.windows))
    if fix := trial.one_change(raised, lambda width: width >= target):
        return fix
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
    """Proposes a lower dilation that keeps the RF within `bound`, or else names the layer that exceeds it."""
    trial = _Trial(analysis, position, axes)
    excess = max(field.rf or 0 for field in trial.fields) - bound
    lowered = (
        {index: 2 * window.dilation - trial.rate_for(index, excess)}
        for index, window in reversed(trial.windows.items())
    )
    if fix := trial.one_change((rates for rates in lowered if min(rates.values()) > 0), lambda width: width <= bound):
        return fix
    widest = {
        index: max(analysis.fields[index][a].rf or 0 for a in axes) for index in analysis.network.feeding([trial.end])
    }
    first = next(index for index, rf in widest.items() if rf > bound)
    before = max(widest[edge.source] for edge in trial.layers[first].edges)
    return Fix(f"the field passes the bound at {trial.layers[first].name}; before it, it is {trial.width(before)}")


def closing_holes(analysis: Analysis, position: int, axes: Sequence[int]) -> Fix:
    """Proposes dilations, or a layer with a wide kernel, that leave no holes. Parallel rates stay as they are."""
    trial = _Trial(analysis, position, axes)
    rf = trial.fields[0].rf or 0
    pyramids = _pyramids(trial)
    rates = _hole_free_rates(trial, kept={index for layers in pyramids.values() for index in layers})
    widths, holes = trial.outcome(trial.changes(rates))
    fix = Fix("widen a kernel before the stride, or the windows of the branches, until the windows meet")
    if solid := bool(rates) and not holes:
        fix = Fix(f"{trial.worded(rates)} leaves no holes, in a field of {trial.width(widths[0])}")
        if 2 * widths[0] >= rf:
            return fix
    places = dict.fromkeys([*islice(pyramids, _MOST_LAYERS_TO_TRY), INPUT])
    smoothing = next(filter(None, (_smoothing(trial, after) for after in places)), None)
    if smoothing is None:
        return fix
    if solid:
        return Fix(f"{fix.help}; or {smoothing}")
    if pyramids:
        return Fix(
            f"keep the parallel rates: {smoothing}. If the block follows a backbone, analyse the two together, since "
            "a backbone's field can fill the holes too"
        )
    return Fix(smoothing)


def _smoothing(trial: _Trial, after: int) -> str | None:
    """Describes a new layer after this one, with a kernel that spans the gaps; None if holes remain."""
    jump = trial.analysis.fields[after][trial.axes[0]].jump or 1
    kernel = 1 + ceil(max(field.widest_gap for field in trial.fields) / jump)
    if trial.analysis.network.time_axis not in trial.axes:
        kernel |= 1  # An even kernel has no centre, and would shift an image.
    widths, holes = trial.outcome(Change(after, axis, Window(kernel, before=kernel - 1)) for axis in trial.axes)
    where = on_axes(trial.analysis.network, trial.axes)
    layer = f"a layer with kernel {kernel}{where} after {trial.layers[after].name}"
    layer = f"a first layer with kernel {kernel}{where}" if after == INPUT else layer
    return None if holes else f"{layer} leaves no holes, in a field of {trial.width(widths[0])}"


def _pyramids(trial: _Trial) -> dict[int, list[int]]:
    """Finds the forks whose branches differ in dilation, as in ASPP. Returns each with the dilated layers in it."""
    feeding = trial.analysis.network.feeding([trial.end])[1:]
    readers = Counter(edge.source for index in feeding for edge in trial.layers[index].edges)
    starts: dict[int, int] = {}  # For each layer on a branch, the first layer of that branch.
    forks: dict[int, dict[int, list[int]]] = {}
    for index in feeding:
        edge, *others = trial.layers[index].edges
        if not others and (readers[edge.source] > 1 or edge.source in starts):
            start = starts[index] = index if readers[edge.source] > 1 else starts[edge.source]
            if index in trial.windows:
                forks.setdefault(trial.layers[start].edges[0].source, {}).setdefault(start, []).append(index)
    return {
        fork: [index for branch in branches.values() for index in branch if trial.windows[index].dilation > 1]
        for fork, branches in forks.items()
        if len({max(trial.windows[index].dilation for index in branch) for branch in branches.values()}) > 1
    }


def _hole_free_rates(trial: _Trial, kept: Container[int]) -> Rates:
    """Caps each dilation at what the field before it covers. The last one may rise, to regain the lost width."""
    axis, rates = trial.axes[0], {}
    fields = [field[axis] for field in trial.analysis.fields]
    for index in trial.analysis.network.feeding([trial.end])[1:]:
        layer = trial.layers[index]
        if index not in kept and (window := trial.windows.get(index)):
            source, steps = layer.edges[0].source, list(layer.edges[0].steps)
            lost = ((trial.incoming(index).rf or 0) - (fields[source].rf or 0)) * (index == max(trial.windows))
            rates[index] = max(
                1, min(trial.rate_for(index, lost), (fields[source].rf or 1) // (fields[source].jump or 1))
            )
            steps[axis] = _redilated(window, rates[index])
            layer = replace(layer, edges=(Edge(source, tuple(steps)),))
        fields[index] = field_of(layer, index, axis, fields, MAX_STORED_BITS // len(fields))
    return rates
