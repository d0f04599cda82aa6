"""What all plots share: colours that colour-blind readers can tell apart, axes with units, and saving."""

import io
import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rfcli.network import Network
from rfcli.project.files import stamped, write_file
from rfcli.report.screen import printable
from rfcli.rules.phrases import unit_of

# The palette of Okabe and Ito.
BLUE, ORANGE, GREEN, PINK, SKY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#56B4E9"
GREY, INK = "#BBBBBB", "#222222"
WIDTH = 7.0
_SETTINGS: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # A `$` in a name is text.
    "pdf.fonttype": 42,
    "svg.hashsalt": "rfcli",
}


def save(draw: Callable[[], Figure], path: Path) -> None:
    buffer = io.BytesIO()
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw().savefig(buffer, format=path.suffix.lower()[1:], dpi=200)
    write_file(path, stamped(buffer.getvalue(), path.suffix.lower()))


def new_figure(height: float, title: str, note: str = "", width: float = WIDTH) -> Figure:
    figure = Figure((width, height), layout="constrained")
    lines = [line for text in (title, note) for line in textwrap.wrap(printable(text), int(12 * width))]
    figure.suptitle("\n".join(lines), fontsize=10)
    return figure


def add_legend(figure: Figure, handles: list[Any], columns: int = 3) -> None:
    """Puts the legend below the axes, where it covers nothing."""
    labels = [printable(handle.get_label()) for handle in handles]
    figure.legend(handles, labels, loc="outside lower center", ncols=min(columns, len(handles)))


def label_positions(axes: Axes, side: str, network: Network, axis: int, *, relative: bool) -> None:
    """Labels the "x" or "y" side. A time axis with a rate gets milliseconds on the far side."""
    timed = axis == network.time_axis
    what = printable(network.axes[axis]) + (" from now" if timed else ", from the centre") * relative
    ruler = axes.xaxis if side == "x" else axes.yaxis
    ruler.set_label_text(f"{what} ({unit_of(network, axis)}s)")
    ruler.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if timed:
        add_milliseconds(axes, side, network, what)


def add_milliseconds(axes: Axes, side: str, network: Network, what: str) -> None:
    if network.rate:
        scale = float(1000 / network.rate)
        functions: Any = (lambda samples: samples * scale, lambda ms: ms / scale)
        if side == "x":
            axes.secondary_xaxis("top", functions=functions).set_xlabel(f"{what} (ms)")
        else:
            axes.secondary_yaxis("right", functions=functions).set_ylabel(f"{what} (ms)")


def shortened(name: str, most: int = 28) -> str:
    return printable(name if len(name) <= most else "…" + name[1 - most :])
