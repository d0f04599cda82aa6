"""A network with some layers changed or added, so that a fix can be analysed before it is offered."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rfcli.network.layers import Edge, Layer, Network
from rfcli.network.steps import SAME, Step


@dataclass(frozen=True)
class Change:
    """Replaces the step `old` with `step` on one axis of a layer. Without `old`, inserts a new layer after it."""

    layer: int
    axis: int
    step: Step
    old: Step | None = None


def edited(network: Network, changes: Iterable[Change]) -> tuple[Network, list[int]]:
    """Returns the changed network, and for each old layer the index of the layer that now produces its output."""
    by_layer: dict[int, list[Change]] = {}
    for change in changes:
        by_layer.setdefault(change.layer, []).append(change)
    layers: list[Layer] = []
    new_indices: list[int] = []
    for index, layer in enumerate(network.layers):
        layer_changes = by_layer.get(index, [])
        swaps = {(change.axis, change.old): change.step for change in layer_changes}
        edges = tuple(
            Edge(
                new_indices[edge.source],
                tuple(swaps.get(axis_and_step, axis_and_step[1]) for axis_and_step in enumerate(edge.steps)),
            )
            for edge in layer.edges
        )
        layers.append(replace(layer, edges=edges))
        for change in (change for change in layer_changes if change.old is None):
            steps = tuple(change.step if axis == change.axis else SAME for axis in range(len(network.axes)))
            layers.append(Layer(layer.name, "added", (Edge(len(layers) - 1, steps),), layer.size))
        new_indices.append(len(layers) - 1)
    outputs = tuple(replace(output, layer=new_indices[output.layer]) for output in network.outputs)
    return replace(network, layers=tuple(layers), outputs=outputs, group_outputs={}, module_calls={}), new_indices
