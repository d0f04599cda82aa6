"""The report of `rfcli tile` as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from math import prod

from rfcli.analysis import Analysis
from rfcli.errors import RfcliError
from rfcli.report.json_form import SCHEMA, Json
from rfcli.rules.phrases import length_on
from rfcli.stream.plan import Obstacle
from rfcli.tools.tile.plan import MaskedWraps, Tiling, tiling
from rfcli.units import milliseconds

TileChecks = Mapping[tuple[int, int], "TileCheck"]
"""By reported layer and axis, what came of running the tiles."""
_DIFFERS = (
    "gave other results in tiles than on the whole input when the model was run. A positional embedding, "
    "coordinates, a mask at a fixed position, padding that follows the size or random numbers do that"
)


@dataclass(frozen=True)
class TileCheck:
    """What came of running a model in tiles along one axis."""

    length: int | None = None
    """The length of the whole input that the tiles were compared with; None if nothing was compared."""
    differs: bool = False
    at_one_size: bool = False
    """Whether only tiles of that same length could be run."""
    skipped: str | None = None
    """Why nothing was compared."""


def tiles_record(
    analysis: Analysis, tile: Sequence[int] | None, wraps: MaskedWraps | None = None, checks: TileChecks | None = None
) -> Json:
    """Computes the tiling of each reported layer. `tile` is the largest allowed tile size on each axis."""
    outputs = [_output(analysis, tile, end.layer, wraps or {}, checks or {}) for end in analysis.reported]
    return {"schema": SCHEMA, "name": analysis.network.name, **outputs[0], "outputs": outputs}


def _output(analysis: Analysis, tile: Sequence[int] | None, layer: int, wraps: MaskedWraps, checks: TileChecks) -> Json:
    network = analysis.network
    masked = [wraps.get((layer, axis)) for axis in range(len(network.axes))]
    tilings = [tiling(analysis, layer, axis, wrap) for axis, wrap in enumerate(masked)]
    of_windows = [tiling(analysis, layer, axis, wrap, is_exact=False) for axis, wrap in enumerate(masked)]
    checked = [checks.get((layer, axis)) for axis in range(len(network.axes))]
    for axis in (axis for axis, check in enumerate(checked) if check and check.differs):
        tilings[axis] = of_windows[axis] = Obstacle(layer, _DIFFERS)
    is_inexact = any(isinstance(found, Tiling) and found != exact for found, exact in zip(of_windows, tilings))
    soft = next((wrap.weakest for wrap, found in zip(masked, of_windows) if wrap and isinstance(found, Tiling)), None)
    on_time = None if network.time_axis is None else tilings[network.time_axis]
    live = _live(analysis, layer, on_time) if isinstance(on_time, Tiling) else None
    record = {"layer": network.layers[layer].name, **_axes(analysis, tile, layer, tilings), "live": live}
    inexact = _axes(analysis, tile, layer, of_windows) if is_inexact else None
    for entry, exact in zip(inexact["axes"], record["axes"]) if inexact else ():
        entry["obstacle"] = exact["obstacle"]
    record["checks"] = [check and asdict(check) for check in checked]
    return record | {"inexact": inexact, "soft_mask": soft and {"layer": soft.layer, "fill": soft.fill}}


def _axes(analysis: Analysis, tile: Sequence[int] | None, layer: int, tilings: Sequence[Tiling | Obstacle]) -> Json:
    axes = [_axis(analysis, tile, layer, axis, found) for axis, found in enumerate(tilings)]
    sized = [axis for axis in axes if axis["tile"]]
    return {"axes": axes, "waste": 1 - prod(axis["step"] / axis["tile"] for axis in sized) if sized else None}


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
