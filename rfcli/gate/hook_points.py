"""Finds a reported layer's tensor in the untraced model, and the dimension along which its steps lie."""

import numpy as np

from rfcli.frontends.pytorch.trace import Trace
from rfcli.frontends.pytorch.trace.flow.arrays import varying
from rfcli.frontends.pytorch.trace.flow.positions import runs_of
from rfcli.frontends.pytorch.trace.hook_points import Placed
from rfcli.network import SAME, Network
from rfcli.probe.growth import Growth
from rfcli.probe.searches import Signal


def has_layer(network: Network, name: str | None) -> bool:
    return name is None or network.has(name)


def hook_point_of(trace: Trace, layer: int, kinds: type | tuple[type, ...] = object) -> Placed | None:
    """Finds where the layer can be watched, or else one that only pointwise layers part from it."""
    layers = trace.network.layers
    roots = list(range(len(layers)))
    for index, reader in enumerate(layers):
        if len(reader.edges) == 1 and set(reader.edges[0].steps) == {SAME}:
            roots[index] = roots[reader.edges[0].source]
    twins = (layer, *(index for index, root in enumerate(roots) if root == roots[layer]))
    found = (trace.hook_points[index] for index in twins if index in trace.hook_points)
    return next((placed for placed in found if isinstance(placed[0], kinds)), None)


def signal_for(end: int, placed: Placed, size: int | None, time: int, growth: Growth) -> Signal:
    hook_point, codes = placed
    if codes and size and size > 1:
        dim, inner, outer = arrangement(codes[time], size) or (None, 1, 1)
        return Signal(end, hook_point, dim, inner=inner, outer=outer)
    return Signal(end, hook_point, next(iter(growth.growing_dims(hook_point) or ()), None))


def arrangement(codes: np.ndarray, size: int) -> tuple[int, int, int] | None:
    """Finds the dimension of the steps, the elements of each step, and how often all the steps come."""
    dims = varying(codes)
    runs = runs_of(codes.ravel(), size) if len(dims) == 1 else None
    return runs and (dims[0], *runs)
