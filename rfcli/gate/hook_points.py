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
    """Finds a hook point of the layer, or else of one that is connected to it by pointwise layers only."""
    layers = trace.network.layers
    roots = list(range(len(layers)))
    for index, reader in enumerate(layers):
        if len(reader.edges) == 1 and set(reader.edges[0].steps) == {SAME}:
            roots[index] = roots[reader.edges[0].source]
    candidates = (layer, *(index for index, root in enumerate(roots) if root == roots[layer]))
    hook_points = (trace.hook_points[index] for index in candidates if index in trace.hook_points)
    return next((placed for placed in hook_points if isinstance(placed[0], kinds)), None)


def signal_for(end: int, placed: Placed, size: int | None, time: int, growth: Growth) -> Signal:
    """Returns the signal for layer `end` at a hook point, with its time dimension if that can be found."""
    hook_point, codes = placed
    if codes and size and size > 1:
        dim, inner, outer = arrangement(codes[time], size) or (None, 1, 1)
        return Signal(end, hook_point, dim, inner=inner, outer=outer)
    return Signal(end, hook_point, next(iter(growth.growing_dims(hook_point) or ()), None))


def arrangement(codes: np.ndarray, size: int) -> tuple[int, int, int] | None:
    """Returns a tensor's time dimension, its elements per step, and how often the sequence of steps repeats."""
    dims = varying(codes)
    runs = runs_of(codes.ravel(), size) if len(dims) == 1 else None
    return runs and (dims[0], *runs)
