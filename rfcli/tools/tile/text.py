"""The report of `rfcli tile` as text."""

from collections.abc import Iterator, Sequence

from rfcli.analysis import Analysis
from rfcli.network import Network, Reach
from rfcli.report.json_form import Json
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_heading
from rfcli.rules.phrases import Line, each_axis, length_on, on_axes
from rfcli.units import decimal

_LENGTHS = ("align", "before", "after", "tile", "step")


def print_tiles(analysis: Analysis, screen: Screen, record: Json) -> None:
    print_heading(screen, analysis.network)
    for end, output in zip(analysis.reported, record["outputs"]):
        screen.paragraph(_lines(analysis, end.layer, output))


def _lines(analysis: Analysis, layer: int, record: Json) -> Iterator[Line]:
    figures = record["inexact"] or record
    network, axes = analysis.network, figures["axes"]

    def worded(axis: int, template: str) -> str:
        lengths = {key: length_on(network, axis, axes[axis][key] or 0) for key in _LENGTHS}
        return template.format_map(axes[axis] | lengths) if axes[axis]["align"] else "take the whole axis"

    def each(template: str) -> str:
        return each_axis(network, [worded(axis, template) for axis in range(len(axes))])

    yield "Reported layer", network.title_of(layer)
    if any(entry["obstacle"] for entry in axes):
        blocked = [
            entry["obstacle"]
            and "tiles differ however far they overlap, since {layer} {reason}".format(**entry["obstacle"])
            for entry in axes
        ]
        yield "Overlap", each_axis(network, [text or "see below" for text in blocked])
    if record["inexact"]:
        why = "each tile has statistics of its own, so the results will still differ from those of the whole input"
        yield "Not exact", f"the context below is only what the windows need; {why}"
    if soft := record["soft_mask"]:
        condition = f"while no score overcomes its fill of {soft['fill']:.3g}, as in {soft['layer']}"
        yield "Shifted windows", f"a mask keeps the input's two ends apart, {condition}"
    yield from _check_lines(network, record["checks"])
    if any(entry["align"] for entry in axes):
        yield "Origins", each("at multiples of {align}")
        yield "Context", each("{before} before, {after} after")
        yield "Crop", each("drop {crop_before} outputs at the start and {crop_after} at the end")
    if figures["waste"] is not None:
        yield "Tiles", each("{tile} long, {step} apart; each keeps {keep} outputs")
        yield "Wasted work", f"{decimal(100 * figures['waste'])}%"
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


def _check_lines(network: Network, checks: Sequence[Json | None]) -> Iterator[Line]:
    """Says on which axes the tiles were run, and what was left out. Axes with the same outcome share a line."""
    axes_by_line: dict[Line, list[int]] = {}
    for axis, check in enumerate(checks):
        if check and not check["differs"]:
            axes_by_line.setdefault(_check_line(network, axis, check), []).append(axis)
    for (label, text), axes in axes_by_line.items():
        along = on_axes(network, axes).strip()
        yield label, f"{along}, {text}" if along else text


def _check_line(network: Network, axis: int, check: Json) -> Line:
    if check["skipped"]:
        condition = "the tiles are exact only if nothing depends on the position, as a positional embedding does"
        return "Not checked", f"{condition}. They were not compared with the whole: {check['skipped']}"
    length = length_on(network, axis, check["length"])
    if check["at_one_size"]:
        return "Checked", f"overlapping tiles of {length} agree on noise; no other size could be run"
    return "Checked", f"tiles equal the whole on {length} of noise"
