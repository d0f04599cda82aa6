"""The smallest window over all paths: what a layer sees if it takes every shortcut."""

from collections.abc import Sequence

from rfcli.analysis.field import Field
from rfcli.analysis.taps import Taps
from rfcli.network import SAME, Network
from rfcli.network.cycle import Cycle


def narrowest_windows(network: Network, axis: int, fields: Sequence[Field]) -> list[int | None]:
    """Returns each layer's min RF on this axis; None for a layer without a local window."""
    paths: list[Cycle[Taps] | None] = [Cycle((Taps(0, 0),), 1)]
    for layer, field in zip(network.layers[1:], fields[1:]):
        arrivals: list[Cycle[Taps]] = []
        for edge in layer.edges if field.rf else ():
            path, step = paths[edge.source], edge.steps[axis].local
            if path and step:
                arrivals += [path] if step == SAME else field.in_step([path.through(step, _hull)], _hull)
        paths.append(min(filter(_width, arrivals), key=_width, default=None))
    return [_width(path) if path else None for path in paths]


def _hull(sets: Sequence[Taps]) -> Taps:
    return Taps(min(taps.first for taps in sets), max(taps.last for taps in sets))


def _width(path: Cycle[Taps]) -> int:
    return max((taps.width for taps in path.phases if taps), default=0)
