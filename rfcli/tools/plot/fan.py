"""The connections under one output, layer by layer, along one axis."""

from dataclasses import dataclass

from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rfcli.analysis import Analysis
from rfcli.analysis.influence import widest_output
from rfcli.errors import RfcliError
from rfcli.network import INPUT, SAME
from rfcli.tools.plot import style
from rfcli.tools.plot.view import beyond_the_window, origin_of, require_window

MAX_LINKS = 200_000
MAX_ROWS = 120
Node = tuple[int, int]
"""A layer and a position in it."""


@dataclass(frozen=True)
class Fan:
    axis: int
    top: Node
    links: list[tuple[Node, Node]]
    """Each connection from an output to one of its sources. Pointwise layers are skipped."""
    rows: dict[int, int]
    """The row at which each layer is drawn. Parallel branches share rows."""


def fan_of(analysis: Analysis) -> Fan:
    layers, end = analysis.network.layers, require_window(analysis)
    axis = len(analysis.network.axes) - 1 if analysis.network.time_axis is None else analysis.network.time_axis
    stands_for, rows, parents = {INPUT: INPUT}, {INPUT: 0}, {}
    for index in (index for index in analysis.network.feeding([end])[1:] if analysis.fields[index][axis].rf):
        steps = ((stands_for.get(edge.source), edge.steps[axis].local) for edge in layers[index].edges)
        edges = list(dict.fromkeys((source, step) for source, step in steps if source is not None and step))
        if len(edges) == 1 and edges[0][1] == SAME:
            stands_for[index] = edges[0][0]
        else:
            stands_for[index], parents[index], rows[index] = index, edges, 1 + max(rows[source] for source, _ in edges)
    top = (stands_for[end], widest_output(analysis, end)[axis])
    read: dict[int, set[int]] = {top[0]: {top[1]}}
    links: list[tuple[Node, Node]] = []
    for index in reversed(parents):
        for source, step in parents[index]:
            for n in sorted(read.get(index, ())):
                read.setdefault(source, set()).update(step.sources(n))
                links += [((index, n), (source, position)) for position in step.sources(n)]
                if len(links) > MAX_LINKS or rows[index] > MAX_ROWS:
                    raise RfcliError("there are too many connections to draw; --layer picks an earlier layer")
    return Fan(axis, top, links, {index: row for index, row in rows.items() if index in read})


def fan_figure(analysis: Analysis) -> Figure:
    fan, network = fan_of(analysis), analysis.network
    timed, origin = fan.axis == network.time_axis, origin_of(analysis, fan.top[0], fan.axis, fan.top[1])
    nodes = {fan.top, *(node for link in fan.links for node in link)}
    place = {node: (origin_of(analysis, node[0], fan.axis, node[1]) - origin, fan.rows[node[0]]) for node in nodes}
    height, taps = max(fan.rows.values()), {x for x, row in place.values() if row == 0}
    holes = sorted(set(range(min(taps), max(taps))) - taps) if taps and max(taps) - min(taps) < MAX_LINKS else []

    def colour(node: Node) -> str:
        return style.ORANGE if timed and place[node][0] > 0 else style.BLUE

    end = analysis.reported[0].layer
    title = f"{network.name}: the connections under one output of {network.title_of(end)}"
    figure = style.new_figure(
        max(3.2, 1.9 + min(0.42 * height, 1.5 + 0.17 * height)), title, beyond_the_window(analysis, end)
    )
    axes = figure.subplots()
    crowding = min(1.0, (150 / max(len(fan.links), 1)) ** 0.33)
    segments = [(place[above], place[below]) for above, below in fan.links]
    colours = [colour(below) for _, below in fan.links]
    axes.add_collection(LineCollection(segments, colors=colours, linewidths=0.9 * crowding, alpha=0.65))
    size = min(22.0, max(1.5, (330 / (max(taps, default=0) - min(taps, default=0) + 1)) ** 2))
    ordered = sorted(nodes)
    across, up = zip(*map(place.__getitem__, ordered))
    axes.scatter(across, up, s=size, c=list(map(colour, ordered)), linewidths=0, zorder=3)
    axes.scatter(*place[fan.top], s=40, c=style.INK, marker="s", zorder=4)
    handles = [_dot(style.INK, "the output", "s"), _dot(style.BLUE, "read, now or earlier" if timed else "read")]
    if any(colour(node) == style.ORANGE for node in nodes):
        handles.append(_dot(style.ORANGE, f"read, up to {max(taps, default=0)} ahead"))
        axes.axvspan(0, max(x for x, _ in place.values()), color=style.ORANGE, alpha=0.06, linewidth=0)
    if holes:
        axes.scatter(holes, [0] * len(holes), s=size, c="#777777", marker="x", linewidths=0.7, zorder=3)
        handles.append(_dot("#777777", f"holes: {len(holes)}", "x"))
    if timed:
        handles.append(axes.axvline(0, color=style.INK, linewidth=0.8, dashes=(4, 3), label="now"))
    axes.set_yticks(
        range(height + 1),
        [_row_label(analysis, fan, row) for row in range(height + 1)],
        fontsize=8 if height < 20 else 7,
    )
    axes.set(ylim=(-0.4, height + 0.4), ylabel="layer")
    axes.margins(x=0.03)
    style.label_positions(axes, "x", network, fan.axis, relative=True)
    style.add_legend(figure, handles, 5)
    return figure


def _dot(colour: str, label: str, marker: str = "o") -> Line2D:
    return Line2D([], [], color=colour, marker=marker, markersize=5, linestyle="", label=label)


def _row_label(analysis: Analysis, fan: Fan, row: int) -> str:
    first, *others = (analysis.network.layers[index] for index, its_row in fan.rows.items() if its_row == row)
    if others:
        return f"{style.shortened(first.name)} and {len(others)} more"
    dilation = getattr(first.edges[0].steps[fan.axis], "dilation", 1) if first.edges else 1
    return style.shortened(first.name) + f", d = {dilation}" * (dilation > 1)
