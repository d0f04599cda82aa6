"""Draws an influence map, with its window and its half-peak band."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke
from PIL.Image import Image

from rfcli.analysis import Analysis
from rfcli.errors import RfcliError, listing
from rfcli.network import INPUT, ceil_div
from rfcli.rules.phrases import per_axis
from rfcli.tools.plot import style
from rfcli.tools.plot.view import FieldView, require_window

_MOST_BARS = 2000
_MOST_PIXELS = 700


def structure_figure(analysis: Analysis, output: Sequence[int] | None, image: Image | None) -> Figure:
    """Draws the path counts. Over an image, the output is the central one unless another is chosen."""
    network, fields = analysis.network, analysis.fields[require_window(analysis)]
    if image and len(fields) != 2:
        raise RfcliError(f"--image needs a network with two axes, but {network.name} has {listing(network.axes)}")
    sizes = [field.size for field in fields]
    if image:
        on_image = [
            field.length_fn.length(side) if field.length_fn else 0 for field, side in zip(fields, image.size[::-1])
        ]
        sizes = [size or other for size, other in zip(sizes, on_image)]
        output = output or [max(size or 0, 0) // 2 for size in sizes]
    for axis, (position, size) in enumerate(zip(output or (), sizes)):
        if size and position >= size:
            raise RfcliError(f"--at: the outputs go from 0 to {size - 1} on the {network.axes[axis]} axis")
    return field_figure(FieldView.by_paths(analysis, output), absolute=output is not None, image=image)


def field_figure(
    view: FieldView, *, measured: bool = False, absolute: bool = False, image: Image | None = None
) -> Figure:
    """Draws an influence map. With `absolute`, axes show input positions; otherwise offsets from the output."""
    quantity = "mean absolute gradient" if measured else "paths to the output"
    which = f"output {','.join(map(str, view.output))}" if absolute else "one output"
    title = f"{view.network.name}: {'measured influence on' if measured else 'the field of'} {which}"
    flat, note = len(view.map_axes) == 1, "" if measured else " ".join(view.caveats())
    figure = style.new_figure(3.6 if flat else 5.4, f"{title} of {view.layer_name}", note, style.WIDTH if flat else 5.8)
    axes = figure.subplots()
    origins = [0 if absolute else view.origin(axis) for axis in range(len(view.output))]
    if flat:
        handles = _draw_profile(axes, view, origins[0])
        axes.set_ylabel(f"{quantity}\n(share of the peak)")
    else:
        handles = _draw_map(axes, view, origins, image)
        scale = ScalarMappable(Normalize(0, 1), "viridis")
        figure.colorbar(scale, ax=axes, label=f"{quantity} (share of the peak)", shrink=0.85)
        style.label_positions(axes, "y", view.network, view.map_axes[0], relative=not absolute)
    across = view.map_axes[-1]
    if across == view.network.time_axis:
        now = view.origin(across) - origins[across] + 0.5
        handles.append(axes.axvline(now, color=style.INK, linewidth=0.9, dashes=(4, 3), label="now"))
    style.label_positions(axes, "x", view.network, across, relative=not absolute)
    style.add_legend(figure, handles, 2 if len(handles) == 4 else 3)
    return figure


def _window(view: FieldView, axis: int) -> range | None:
    taps = view.analysis.fields[view.layer][axis].taps(view.output[axis])
    return range(taps.first, taps.last + 1) if taps else None


def _edges(span: range, origin: int) -> tuple[float, float]:
    return span.start - origin - 0.5, span.stop - origin - 0.5


def _draw_profile(axes: Axes, view: FieldView, origin: int) -> list[Any]:
    weights, read = view.projected([0])
    positions, timed = np.arange(len(weights)) + view.influence.first[0], view.network.time_axis == 0
    future = (positions > view.origin(0)) & timed
    handles: list[Any] = []
    past = "now or earlier" if timed else "read"
    for part, colour, label in ((~future, style.BLUE, past), (future, style.ORANGE, "ahead")):
        if weights[part].any():
            cuts = np.arange(0, part.sum(), ceil_div(len(weights), _MOST_BARS))
            edges = np.append(positions[part][cuts], positions[part][-1] + 1) - origin - 0.5
            heights = np.maximum.reduceat(weights[part], cuts)
            handles.append(axes.stairs(heights, edges, fill=True, color=colour, label=label, zorder=2))
    if (holes := positions[~read] - origin).size:
        shown, label = holes[:: ceil_div(holes.size, _MOST_BARS)], f"holes: {holes.size}"
        handles += axes.plot(shown, np.full(shown.size, -0.03), "|", color="#777777", markersize=5, label=label)
    if band := view.influence.half_peak(0):
        label = f"above half the peak: {len(band)}"
        handles.append(axes.axvspan(*_edges(band, origin), color=style.GREY, alpha=0.35, linewidth=0, label=label))
    if window := _window(view, 0):
        label = f"window: {len(window)}"
        handles += axes.plot(_edges(window, origin), [1.06, 1.06], "|-", color=style.INK, linewidth=1, label=label)
    axes.set(ylim=(-0.06 if holes.size else 0, 1.12), yticks=[0, 0.25, 0.5, 0.75, 1])
    axes.use_sticky_edges = False
    axes.margins(x=0.03)
    return handles


def _draw_map(axes: Axes, view: FieldView, origins: list[int], image: Image | None) -> list[Any]:
    weights, read = view.projected(view.map_axes)
    first = view.influence.first
    spans = [range(first[axis], first[axis] + n) for axis, n in zip(view.map_axes, read.shape)]
    (top, bottom), (left, right) = (_edges(span, origins[axis]) for axis, span in zip(view.map_axes, spans))
    share_read, count_read = read.mean(), int(read.sum())
    for dim, length in enumerate(read.shape):
        # Scaling down by the maximum keeps lone taps in sight.
        cuts = np.arange(0, length, ceil_div(length, _MOST_PIXELS))
        weights, read = np.maximum.reduceat(weights, cuts, dim), np.logical_or.reduceat(read, cuts, dim)
    colours = colormaps["viridis"](weights)
    colours[..., 3] = read * (1 if image is None else 0.25 + 0.5 * np.sqrt(weights))
    if image is not None:
        sizes = view.network.layers[INPUT].size
        height, width = (sizes[axis] or side for axis, side in zip(view.map_axes, image.size[::-1]))
        axes.imshow(image.convert("RGB"), extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    aspect: Any = "auto" if view.network.time_axis in view.map_axes else "equal"
    axes.imshow(colours, extent=(left, right, bottom, top), interpolation="nearest", aspect=aspect)
    handles = _box(axes, view, partial(_window, view), origins, "window", style.INK, "-")
    handles += _box(axes, view, view.influence.half_peak, origins, "above half the peak", style.ORANGE, "--")
    if view.own_position.is_read is False:
        down, across = (view.origin(axis) - origins[axis] for axis in view.map_axes)
        handles += axes.plot([across], [down], "x", color=style.ORANGE, label="its own position: not read")
    if share_read < 1:
        label = f"not read (read: {count_read}, {share_read:.1%})"
        handles.append(Patch(facecolor="white", edgecolor=style.GREY, label=label))
    axes.use_sticky_edges = False
    axes.margins(0.03)
    axes.autoscale()
    return handles


def _box(
    axes: Axes,
    view: FieldView,
    span_on: Callable[[int], range | None],
    origins: list[int],
    name: str,
    colour: str,
    ls: Any,
) -> list[Any]:
    known = [span for span in map(span_on, view.map_axes) if span]
    if len(known) < 2:
        return []
    (top, _), (left, _) = (_edges(span, origins[axis]) for axis, span in zip(view.map_axes, known))
    box = Rectangle((left, top), len(known[1]), len(known[0]), fill=False, edgecolor=colour, ls=ls, linewidth=1.3)
    box.set(label=f"{name}: {per_axis(list(map(len, known)))}")
    box.set_path_effects([withStroke(linewidth=2.6, foreground="white")] if view.influence.read.all() else [])
    return [axes.add_patch(box)]
