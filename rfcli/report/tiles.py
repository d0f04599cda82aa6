"""The figures for tiling and streaming, as JSON and in words."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from math import prod

from rfcli.analysis import Analysis
from rfcli.analysis.tiling import Obstacle, Tiling, tiling
from rfcli.errors import RfcliError
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.screen import Screen
from rfcli.report.terminal import print_heading
from rfcli.units import decimal, milliseconds
from rfcli.wording import Line, each_axis, length_on

_LENGTHS = ("align", "before", "after", "tile", "step")


@dataclass(frozen=True)
class Tiles:
    analysis: Analysis
    tile: Sequence[int] | None
    """The largest size that a tile may have, per axis."""

    def records(self) -> list[Json]:
        return [self._of(end.layer) for end in self.analysis.reported]

    def _of(self, layer: int) -> Json:
        network = self.analysis.network
        found = [tiling(self.analysis, layer, axis) for axis in range(len(network.axes))]
        axes = [self._axis(layer, axis, one) for axis, one in enumerate(found)]
        sized = [axis for axis in axes if axis["tile"]]
        waste = 1 - prod(axis["step"] / axis["tile"] for axis in sized) if sized else None
        on_time = None if network.time_axis is None else found[network.time_axis]
        live = self._live(on_time) if isinstance(on_time, Tiling) else None
        return {"layer": network.layers[layer].name, "axes": axes, "waste": waste, "live": live}

    def _axis(self, layer: int, axis: int, found: Tiling | Obstacle) -> Json:
        network = self.analysis.network
        keys = ("align", "before", "after", "crop_before", "crop_after", "tile", "step", "keep", "obstacle")
        record: Json = {"axis": network.axes[axis], **dict.fromkeys(keys)}
        if isinstance(found, Obstacle):
            return record | {"obstacle": {"layer": network.layers[found.layer].name, "reason": found.reason}}
        record |= {key: value for key, value in asdict(found).items() if key in keys}
        if self.tile:
            context = found.before + found.after
            step = (self.tile[axis] - context) // found.align * found.align
            if step <= 0:
                least = length_on(network, axis, context + found.align)
                raise RfcliError(
                    f"{network.name}: a tile of {self.tile[axis]} is all context; it needs at least {least}"
                )
            record |= {
                "tile": step + context,
                "step": step,
                "keep": int(step / (self.analysis.fields[layer][axis].jump or 1)),
            }
        return record

    def _live(self, found: Tiling) -> Json:
        rate = self.analysis.network.rate
        lengths = {
            "history": found.history,
            "hop": found.align,
            "lookahead": found.ahead,
            "latency": found.align + found.ahead,
        }
        return lengths | {"ms": rate and {key: milliseconds(value, rate) for key, value in lengths.items()}}


def tiles_record(tiles: Tiles) -> Json:
    outputs = tiles.records()
    return {"schema": SCHEMA, "name": tiles.analysis.network.name, **outputs[0], "outputs": outputs}


def print_tiles(screen: Screen, tiles: Tiles) -> None:
    records = tiles.records()
    print_heading(screen, tiles.analysis.network)
    for record in records:
        screen.paragraph(_lines(tiles.analysis, record))


def _lines(analysis: Analysis, record: Json) -> Iterator[Line]:
    network, axes = analysis.network, record["axes"]

    def worded(axis: int, template: str) -> str:
        lengths = {key: length_on(network, axis, axes[axis][key] or 0) for key in _LENGTHS}
        return template.format_map(axes[axis] | lengths) if axes[axis]["align"] else "take the whole axis"

    def each(template: str) -> str:
        return each_axis(network, [worded(axis, template) for axis in range(len(axes))])

    yield "Reported layer", record["layer"]
    if any(one["obstacle"] for one in axes):
        blocked = [
            one["obstacle"] and "no overlap is enough: {layer} {reason}".format(**one["obstacle"]) for one in axes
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
        yield "Live latency", f"{latency}: one hop" + (f", and {ahead} of lookahead" if live["lookahead"] else "")
