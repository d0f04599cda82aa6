"""Draws the receptive field and the jump, layer by layer."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import cycle

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from rfcli.analysis import Analysis
from rfcli.errors import RfcliError
from rfcli.network import INPUT
from rfcli.project.lengths import at_least
from rfcli.rules.phrases import unit_of
from rfcli.tools.plot import style
from rfcli.tools.plot.view import beyond_the_window, require_window
from rfcli.units import Extent

_MOST_NAMES = 40


def widening_path(analysis: Analysis) -> list[int]:
    """Returns the input and the layers that change the field, along the path that makes the field widest."""
    axis, index, path = analysis.judged_axes[0], require_window(analysis), []
    while index != INPUT:
        sources = (edge.source for edge in analysis.network.layers[index].edges)
        source = max(sources, key=lambda source: analysis.fields[source][axis].rf or 0)
        after, before = analysis.fields[index][axis], analysis.fields[source][axis]
        path += [index] if after.rf and (after.rf, after.jump) != (before.rf, before.jump) else []
        index = source
    return [INPUT, *reversed(path)]


def _input_size(analyses: Sequence[Analysis]) -> int | None:
    """Returns the input size to mark, if all targets share it. One far above the field would squash the curves."""
    size, *others = {analysis.network.layers[INPUT].size[analysis.judged_axes[0]] for analysis in analyses}
    widest = max(analysis.fields[analysis.reported[0].layer][analysis.judged_axes[0]].rf or 0 for analysis in analyses)
    return size if size and not others and size <= 2 * widest else None


def marks_of(analyses: Sequence[Analysis], **lengths: Extent | None) -> dict[str, int | None]:
    """Returns the lengths to mark, by label, in input positions."""
    marks, *others = (
        {name: at_least(analysis.network, length, f"--{name}") for name, length in lengths.items()}
        for analysis in analyses
    )
    if any(other != marks for other in others):
        raise RfcliError(
            "the targets have different rates or spacings, so no one line marks that length; give it in positions"
        )
    return marks


def growth_figure(analyses: Sequence[Analysis], lines: Mapping[str, int | None]) -> Figure:
    """Draws how each field grows with depth. `lines` are lengths to mark, by label."""
    first, paths = analyses[0], list(map(widening_path, analyses))
    alone, axis = len(analyses) == 1, first.judged_axes[0]
    named = alone and len(paths[0]) <= _MOST_NAMES
    title = f"{first.network.name}: how the field grows" if alone else "How the fields grow"
    title += f" on the {first.network.axes[axis]} axis" if alone and len(first.network.axes) > 1 else ""
    figure = style.new_figure(5.4 if named else 4.8, title, beyond_the_window(first, first.reported[0].layer) * alone)
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 1.2))
    handles = []
    colours = [style.BLUE, style.ORANGE, style.GREEN, style.PINK, style.SKY]
    looks = zip(cycle(colours), cycle("os^Dv"), cycle(["-", "--", "-.", ":"]))
    for analysis, path, (colour, marker, dashes) in zip(analyses, paths, looks):
        fields = [analysis.fields[index][analysis.judged_axes[0]] for index in path]
        label = f"{style.shortened(analysis.network.name, 36)}: {fields[-1].rf}"
        label += " (local part)" * bool(beyond_the_window(analysis, analysis.reported[0].layer))
        look = {"color": colour, "marker": marker * (len(path) <= 2 * _MOST_NAMES), "markersize": 3.5, "ls": dashes}
        handles += above.plot([field.rf for field in fields], label=label, **look)
        below.plot([float(field.jump or 1) for field in fields], drawstyle="steps-post", **look)
    marks = [(label, length) for label, length in {**lines, "input": _input_size(analyses)}.items() if length]
    for (label, length), pattern in zip(marks, [(6, 3), (1, 2), (6, 2, 1, 2)]):
        handles += [above.axhline(length, color=style.INK, linewidth=0.9, dashes=pattern, label=f"{label}: {length}")]
    units = {unit_of(analysis.network, analysis.judged_axes[0]) for analysis in analyses}
    unit = units.pop() if len(units) == 1 else "position"
    above.set(ylabel=f"receptive field ({unit}s)", ylim=(0, None))
    above.yaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if len({analysis.network.rate for analysis in analyses}) == 1:
        style.add_milliseconds(above, "y", first.network, "receptive field")
    below.set_yscale("log", base=2)
    low, high = below.dataLim.intervaly
    below.set(ylabel=f"jump ({unit}s)", ylim=(low / 1.5, high * 1.5))
    below.yaxis.set_major_formatter(FuncFormatter(lambda value, _: str(Fraction(value))))
    below.yaxis.set_minor_locator(NullLocator())
    if named:
        names = [style.shortened(first.network.layers[index].name) for index in paths[0]]
        below.set_xticks(range(len(names)), names, rotation=50, ha="right", rotation_mode="anchor", fontsize=8)
    else:
        below.xaxis.set_major_locator(MaxNLocator(integer=True))
    below.set_xlabel("layer" if named else "layers that change the field, counted from the input")
    for axes in (above, below):
        axes.grid(axis="y", color="#EEEEEE")
    figure.align_ylabels()
    style.add_legend(figure, handles, 3 if alone else 2)
    return figure
