"""A network with some layers changed or added, so that a fix can be analysed before it is offered."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rfcli.network.layers import Edge, Layer, Network
from rfcli.network.steps import SAME, Step


@dataclass(frozen=True)
class Change:
    """Puts `step` in place of `old` on one axis of a layer; without `old`, in a new layer after it."""

    layer: int
    axis: int
    step: Step
    old: Step | None = None


def edited(network: Network, changes: Iterable[Change]) -> tuple[Network, list[int]]:
    """Applies the changes. Also gives, for each old layer, the layer whose output takes the place of its own."""
    by_layer: dict[int, list[Change]] = {}
    for change in changes:
        by_layer.setdefault(change.layer, []).append(change)
    layers: list[Layer] = []
    moved: list[int] = []
    for index, layer in enumerate(network.layers):
        here = by_layer.get(index, [])
        swaps = {(change.axis, change.old): change.step for change in here}
        edges = tuple(
            Edge(moved[edge.source], tuple(swaps.get(found, found[1]) for found in enumerate(edge.steps)))
            for edge in layer.edges
        )
        layers.append(replace(layer, edges=edges))
        for change in (change for change in here if change.old is None):
            steps = tuple(change.step if axis == change.axis else SAME for axis in range(len(network.axes)))
            layers.append(Layer(layer.name, "added", (Edge(len(layers) - 1, steps),), layer.size))
        moved.append(len(layers) - 1)
    outputs = tuple(replace(output, layer=moved[output.layer]) for output in network.outputs)
    return replace(network, layers=tuple(layers), outputs=outputs, group_outputs={}, module_calls={}), moved
