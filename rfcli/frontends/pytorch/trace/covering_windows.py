"""Tells attention over a whole axis from windowed attention on an axis that is no longer than the window.

The last stage of a Swin on a 224 image is the second kind. Its window is real and would show on a
larger image, so to call it global and report the field before it would show a bound as exact.
"""

from dataclasses import replace

from rfcli.network import Edge, Gather, Network, Reach, Role, Unknown

_COVERS_THE_MAP = Unknown("its attention window covers the whole map at this input size; a larger --shape shows it")


def with_covering_windows_unknown(network: Network) -> Network:
    widest = [1] * len(network.axes)
    layers = list(network.layers)
    for index, layer in enumerate(layers):
        if layer.role not in (Role.ATTENTION, Role.PRODUCT) or not all(layer.size):
            continue
        for edge in layer.edges:
            for axis, (step, length) in enumerate(zip(edge.steps, layers[edge.source].size)):
                if isinstance(step, Gather) and step.rate == 1:
                    widest[axis] = max(widest[axis], step.advance)
                elif step.reach == Reach.GLOBAL and length and length <= widest[axis]:
                    layers[index] = replace(layer, edges=(Edge(edge.source, (_COVERS_THE_MAP,) * len(widest)),))
    return replace(network, layers=tuple(layers))
