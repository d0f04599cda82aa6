"""Finds a reported layer's tensor in the untraced model, and the dimension along which its steps lie."""

import numpy as np

from rfcli.crosscheck.growth import Growth
from rfcli.crosscheck.trials import Signal
from rfcli.network import SAME
from rfcli.trace import Trace
from rfcli.trace.outlets import Placed


def outlet_of(trace: Trace, layer: int, kinds: type | tuple[type, ...] = object) -> Placed | None:
    """Where the layer can be watched, or else one that only pointwise layers part from it."""
    layers = trace.network.layers
    roots = list(range(len(layers)))
    for index, own in enumerate(layers):
        if len(own.edges) == 1 and set(own.edges[0].steps) == {SAME}:
            roots[index] = roots[own.edges[0].source]
    twins = (layer, *(index for index, root in enumerate(roots) if root == roots[layer]))
    found = (trace.outlets[index] for index in twins if index in trace.outlets)
    return next((own for own in found if isinstance(own[0], kinds)), None)


def signal_for(end: int, placed: Placed, size: int | None, time: int, growth: Growth) -> Signal:
    outlet, codes = placed
    if codes and size and size > 1:
        dim, inner, outer = arrangement(codes[time], size) or (None, 1, 1)
        return Signal(end, outlet, dim, inner=inner, outer=outer)
    return Signal(end, outlet, next(iter(growth.growing_dims(outlet) or ()), None))


def arrangement(codes: np.ndarray, size: int) -> tuple[int, int, int] | None:
    """The one dimension along which the steps lie, the elements of each step, and how often all the steps come."""
    dims = [dim for dim, length in enumerate(codes.shape) if length > 1]
    if len(dims) != 1:
        return None
    line = codes.ravel()
    inner = int((line != line[0]).argmax()) or line.size
    in_order = line.size % (inner * size) == 0 and np.array_equal(line, np.arange(line.size) // inner % size)
    return (dims[0], inner, line.size // (inner * size)) if in_order else None
