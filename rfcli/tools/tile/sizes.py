"""Sizes the tiles, and the buffer for a live signal."""

from collections.abc import Sequence
from dataclasses import asdict
from math import prod

from rfcli.analysis import Analysis
from rfcli.errors import RfcliError
from rfcli.report.json_form import SCHEMA, Json
from rfcli.rules.wording import length_on
from rfcli.tools.tile.context import Obstacle, Tiling, tiling
from rfcli.units import milliseconds


def tiles_record(analysis: Analysis, tile: Sequence[int] | None) -> Json:
    """Works out the tiles of each reported layer. `tile` is the largest size that one may have, per axis."""
    outputs = [_output(analysis, tile, end.layer) for end in analysis.reported]
    return {"schema": SCHEMA, "name": analysis.network.name, **outputs[0], "outputs": outputs}


def _output(analysis: Analysis, tile: Sequence[int] | None, layer: int) -> Json:
    network = analysis.network
    found = [tiling(analysis, layer, axis) for axis in range(len(network.axes))]
    axes = [_axis(analysis, tile, layer, axis, one) for axis, one in enumerate(found)]
    sized = [axis for axis in axes if axis["tile"]]
    waste = 1 - prod(axis["step"] / axis["tile"] for axis in sized) if sized else None
    on_time = None if network.time_axis is None else found[network.time_axis]
    live = _live(analysis, layer, on_time) if isinstance(on_time, Tiling) else None
    return {"layer": network.layers[layer].name, "axes": axes, "waste": waste, "live": live}


def _axis(analysis: Analysis, tile: Sequence[int] | None, layer: int, axis: int, found: Tiling | Obstacle) -> Json:
    network = analysis.network
    keys = ("align", "before", "after", "crop_before", "crop_after", "tile", "step", "keep", "obstacle")
    record: Json = {"axis": network.axes[axis], **dict.fromkeys(keys)}
    if isinstance(found, Obstacle):
        return record | {"obstacle": {"layer": network.layers[found.layer].name, "reason": found.reason}}
    record |= {key: value for key, value in asdict(found).items() if key in keys}
    if tile:
        context = found.before + found.after
        step = (tile[axis] - context) // found.align * found.align
        if step <= 0:
            least = length_on(network, axis, context + found.align)
            raise RfcliError(f"{network.name}: a tile of {tile[axis]} is all context; it needs at least {least}")
        record |= {"tile": step + context, "step": step, "keep": int(step / (analysis.fields[layer][axis].jump or 1))}
    return record


def _live(analysis: Analysis, layer: int, found: Tiling) -> Json:
    rate, least = analysis.network.rate, analysis.latency(layer)
    lengths = {
        "history": found.history,
        "hop": found.align,
        "lookahead": found.ahead,
        "latency": max(found.align + found.history - found.before + found.ahead, least.samples if least else 0),
    }
    return lengths | {"ms": rate and {key: milliseconds(value, rate) for key, value in lengths.items()}}
