"""The part of a network after one of its layers, which then stands for the input."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from rfcli.network.counts import total
from rfcli.network.layers import INPUT, Bypass, Edge, Layer, Network

T = TypeVar("T")


def descendants(network: Network, start: int) -> list[int]:
    """Returns this layer and all that it feeds, in execution order."""
    found = {start}
    for index, layer in enumerate(network.layers[start:], start):
        if any(edge.source in found for edge in layer.edges):
            found.add(index)
    return sorted(found)


def bypasses(network: Network, start: int, ends: Iterable[int]) -> tuple[Bypass, ...]:
    """Finds each layer that reaches one of the ends by a path that joins the others only after `start`."""
    after, layers = set(descendants(network, start)), network.layers
    found: dict[int, Bypass] = {}
    for reader in (index for index in network.feeding(ends) if index in after and index != start):
        for source in (edge.source for edge in layers[reader].edges if edge.source not in after):
            named = replace(layers[source], name=network.title_of(source), edges=())
            found.setdefault(source, Bypass(named, layers[reader].known_as))
    return tuple(found.values())


def cut(network: Network, start: int, axes: Sequence[int]) -> Network:
    """Returns the network from this layer on, along these of its axes. Edges that bypass the layer are dropped."""
    moved = {old: new for new, old in enumerate(descendants(network, start))}

    def kept(by_axis: Sequence[T]) -> tuple[T, ...]:
        return tuple(by_axis[axis] for axis in axes) if by_axis else ()

    def moved_layer(layer: Layer) -> Layer:
        edges = tuple(
            Edge(moved[edge.source], kept(edge.steps), edge.boxes and tuple(map(kept, edge.boxes)))
            for edge in layer.edges
            if edge.source in moved
        )
        fixed_axes = tuple(axes.index(axis) for axis in layer.fixed_axes if axis in axes)
        return replace(layer, edges=edges, size=kept(layer.size), dims=kept(layer.dims), fixed_axes=fixed_axes)

    first = network.layers[start]
    layers = (
        Layer(network.layers[INPUT].name, "input", (), kept(first.size), first.shape, elements=first.elements),
        *(moved_layer(network.layers[index]) for index in moved if index != start),
    )
    return replace(
        network,
        axes=kept(network.axes),
        layers=layers,
        outputs=tuple(replace(end, layer=moved[end.layer]) for end in network.outputs if moved.get(end.layer)),
        params=total(*(layer.params for layer in layers)),
        group_outputs={name: moved[index] for name, index in network.group_outputs.items() if moved.get(index)},
        module_calls={
            name: tuple(None if index is None else moved.get(index, INPUT) for index in calls)
            for name, calls in network.module_calls.items()
        },
        time_dim=None,
        given_cost=None,
        inputs=(),
    )
