"""The figures for tiling and streaming, in words."""

from collections.abc import Iterator

from rfcli.analysis import Analysis
from rfcli.network import Reach
from rfcli.report.json_form import Json
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_heading
from rfcli.rules.wording import Line, each_axis, length_on
from rfcli.units import decimal

_LENGTHS = ("align", "before", "after", "tile", "step")


def print_tiles(analysis: Analysis, screen: Screen, record: Json) -> None:
    print_heading(screen, analysis.network)
    for end, output in zip(analysis.reported, record["outputs"]):
        screen.paragraph(_lines(analysis, end.layer, output))


def _lines(analysis: Analysis, layer: int, record: Json) -> Iterator[Line]:
    network, axes = analysis.network, record["axes"]

    def worded(axis: int, template: str) -> str:
        lengths = {key: length_on(network, axis, axes[axis][key] or 0) for key in _LENGTHS}
        return template.format_map(axes[axis] | lengths) if axes[axis]["align"] else "take the whole axis"

    def each(template: str) -> str:
        return each_axis(network, [worded(axis, template) for axis in range(len(axes))])

    yield "Reported layer", network.title_of(layer)
    if any(one["obstacle"] for one in axes):
        blocked = [
            one["obstacle"]
            and "tiles differ however far they overlap, since {layer} {reason}".format(**one["obstacle"])
            for one in axes
        ]
        yield "Overlap", each_axis(network, [text or "see below" for text in blocked])
    if any(one["align"] for one in axes):
        yield "Origins", each("at multiples of {align}")
        yield "Context", each("{before} before, {after} after")
        yield "Crop", each("drop {crop_before} outputs at the start and {crop_after} at the end")
    if record["waste"] is not None:
        yield "Tiles", each("{tile} long, {step} apart; each keeps {keep} outputs")
        yield "Wasted work", f"{decimal(100 * record['waste'])}%"
    if (live := record["live"]) and network.time_axis is not None:
        history, hop, ahead, latency = (
            length_on(network, network.time_axis, live[key]) for key in ("history", "hop", "lookahead", "latency")
        )
        yield "Live history", f"keep {history}"
        yield "Live hop", f"{hop}, or any multiple"
        rest = live["latency"] - live["hop"] - live["lookahead"]
        parts = [f"{ahead} of lookahead"] if live["lookahead"] else []
        parts += [f"{length_on(network, network.time_axis, rest)} that a window needs to fill"] if rest else []
        yield "Live latency", f"{latency}: {', and '.join(['one hop', *parts])}"
    elif network.time_axis is not None and analysis.fields[layer][network.time_axis].reach == Reach.PAST:
        yield "Live", "it needs a state, not an overlap; `rfcli stream` gives the plan"
