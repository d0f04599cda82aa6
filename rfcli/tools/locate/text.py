"""A location in words."""

from collections.abc import Iterator

from rfcli.network import INPUT
from rfcli.report.json_form import Json
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_heading
from rfcli.rules.wording import Line, each_axis, per_axis, unit_of
from rfcli.tools.locate.positions import Location
from rfcli.units import counted, decimal

_MOST_RUNS_TO_PRINT = 3


def print_location(location: Location, screen: Screen, record: Json) -> None:
    print_heading(screen, location.analysis.network)
    screen.paragraph(_lines(location, record))


def _lines(location: Location, record: Json) -> Iterator[Line]:
    network, axes = location.analysis.network, record["axes"]
    where = ",".join(map(str, location.position))
    spans = [_span(one, unit_of(network, axis) if location.of_output else "output") for axis, one in enumerate(axes)]
    if location.of_output:
        yield "Output", f"{where} of {network.title_of(location.layer)}"
        yield "Reads", each_axis(network, spans)
        windows = [one["window"] or [0, 0] for one in axes]
        if any(first < 0 or last >= one["input_size"] for (first, last), one in zip(windows, axes)):
            yield "Window", each_axis(network, [f"{first} to {last}" for first, last in windows]) + ", with the padding"
    else:
        yield "Input", where
        yield "Can change", f"in {network.title_of(location.layer)}, {each_axis(network, spans)}"
    if location.size or not all(network.layers[INPUT].size):
        assumed = "" if location.size else ", assumed; --size sets it"
        yield "Input size", per_axis([one["input_size"] for one in axes]) + assumed


def _span(found: Json, unit: str) -> str:
    if not found["count"]:
        return "unknown" if found["count"] is None else "nothing"
    runs = found["runs"] if len(found["runs"]) <= _MOST_RUNS_TO_PRINT else [[found["first"], found["last"]]]
    text = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in runs)
    times = " ({} to {} ms)".format(*map(decimal, found["ms"])) if found["ms"] else ""
    return f"{text}{times}: {counted(found['count'], unit)}{'' if runs == found['runs'] else ', with holes between'}"
