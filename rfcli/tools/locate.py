"""`rfcli locate`: the inputs that one output reads, or the outputs that one input moves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from rfcli.analysis import Analysis
from rfcli.analysis.connections import Locator
from rfcli.errors import RfcliError
from rfcli.network import INPUT, Reach
from rfcli.report.data import start_record
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_heading
from rfcli.rules.phrases import Line, each_axis, per_axis, unit_of
from rfcli.units import counted, decimal, millimetres, milliseconds

MAX_LENGTH = 1 << 24
_MOST_RUNS_TO_PRINT = 3


@dataclass(frozen=True)
class Location:
    """A position to look up: an output of the reported layer if `of_output`, and otherwise an input."""

    analysis: Analysis
    position: Sequence[int]
    of_output: bool
    size: Sequence[int] | None = None

    @property
    def layer(self) -> int:
        return self.analysis.reported[0].layer

    def length(self, axis: int) -> int:
        """Returns the input's length, or, if none is given, a length at which the far border is out of reach."""
        field = self.analysis.fields[self.layer][axis]
        if given := (self.size or self.analysis.network.layers[INPUT].size)[axis]:
            return given
        advance = field.length_fn.advance if field.length_fn else 1
        start = ceil(self.position[axis] * (field.jump or 1)) if self.of_output else self.position[axis]
        return (start + 2 * (field.rf or 1) + 2 * abs(field.offset or 0)) // advance * advance + 4 * advance

    def along(self, axis: int) -> Json:
        """Returns the JSON record of what the position reads or affects along one axis."""
        network, field = self.analysis.network, self.analysis.fields[self.layer][axis]
        length, position = self.length(axis), self.position[axis]
        record: Json = {"axis": network.axes[axis], "position": position, "input_size": length}
        record |= {"reach": str(field.reach)} | dict.fromkeys(["first", "last", "count", "runs", "window", "ms", "mm"])
        if field.reach == Reach.UNKNOWN:
            return record
        if max(length, length / (field.jump or 1)) > MAX_LENGTH:
            raise RfcliError(f"{network.name}: locate takes axes of up to {MAX_LENGTH:,} positions")
        locator = Locator(self.analysis, self.layer, axis, length)
        if not all(locator.lengths.values()):
            raise RfcliError(f"{network.name}: an input of {length} on the {network.axes[axis]} axis is too small")
        holder = self.layer if self.of_output else INPUT
        if position >= locator.lengths[holder]:
            has = f"{network.layers[holder].name} has positions 0 to {locator.lengths[holder] - 1}"
            raise RfcliError(f"there is no position {position} on the {network.axes[axis]} axis: {has}")
        connected = np.flatnonzero(locator.read_by(position)[INPUT] if self.of_output else locator.moved_by([position]))
        runs = [
            [int(run[0]), int(run[-1])]
            for run in np.split(connected, np.flatnonzero(np.diff(connected) > 1) + 1)
            if run.size
        ]
        record |= {"count": len(connected), "runs": runs} | ({"first": runs[0][0], "last": runs[-1][1]} if runs else {})
        if self.of_output and (taps := field.taps(position)):
            record["window"] = [taps.first, taps.last]
        if runs and network.rate and axis == network.time_axis and (self.of_output or field.length_fn):
            ends = [
                n if self.of_output or not field.length_fn else field.length_fn.due(n)
                for n in (runs[0][0], runs[-1][1])
            ]
            record["ms"] = [milliseconds(sample, network.rate) for sample in ends]
        if runs and self.of_output and (spacing := network.spacing_on(axis)):
            record["mm"] = [millimetres(end, spacing) for end in (runs[0][0], runs[-1][1])]
        return record


def location_record(location: Location) -> Json:
    network = location.analysis.network
    return {
        "schema": SCHEMA,
        "name": network.name,
        "layer": network.layers[location.layer].name,
        "measured_from": start_record(network),
        "from": "output" if location.of_output else "input",
        "axes": [location.along(axis) for axis in range(len(network.axes))],
    }


def print_location(location: Location, screen: Screen, record: Json) -> None:
    print_heading(screen, location.analysis.network)
    screen.paragraph(_lines(location, record))


def _lines(location: Location, record: Json) -> Iterator[Line]:
    network, axes = location.analysis.network, record["axes"]
    where = ",".join(map(str, location.position))
    spans = [
        _span(entry, unit_of(network, axis) if location.of_output else "output") for axis, entry in enumerate(axes)
    ]
    if location.of_output:
        yield "Output", f"{where} of {network.title_of(location.layer)}"
        yield "Reads", (f"in {network.start.name}, " if network.start else "") + each_axis(network, spans)
        windows = [entry["window"] or [0, 0] for entry in axes]
        if any(first < 0 or last >= entry["input_size"] for (first, last), entry in zip(windows, axes)):
            yield "Window", each_axis(network, [f"{first} to {last}" for first, last in windows]) + ", with the padding"
    else:
        yield "Input", f"{where} of {network.start.name}" if network.start else where
        yield "Can change", f"in {network.title_of(location.layer)}, {each_axis(network, spans)}"
    if location.size or not all(network.layers[INPUT].size):
        assumed = "" if location.size else ", assumed; --size sets it"
        yield "Input size", per_axis([entry["input_size"] for entry in axes]) + assumed


def _span(found: Json, unit: str) -> str:
    if not found["count"]:
        return "unknown" if found["count"] is None else "nothing"
    runs = found["runs"] if len(found["runs"]) <= _MOST_RUNS_TO_PRINT else [[found["first"], found["last"]]]
    text = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in runs)
    times = "".join(" ({} to {} {})".format(*map(decimal, found[key]), key) for key in ("ms", "mm") if found[key])
    return f"{text}{times}: {counted(found['count'], unit)}{'' if runs == found['runs'] else ', with holes between'}"
