"""Which layers the summary and the gate describe: the outputs, or for a classifier what its head reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from rfcli.analysis.field import Field, Reach
from rfcli.network import INPUT, Network, Output


@dataclass(frozen=True)
class Reported:
    layer: int
    output: str | None = None
    """The output or module that it stands for."""
    head: int | None = None
    """The first layer of the classifier head that follows it."""


def reported_layers(network: Network, fields: Sequence[Sequence[Field]]) -> list[Reported]:
    """`fields` holds each layer's field per axis."""
    found: dict[int, Reported] = {}
    for output in network.outputs:
        for reported in _before_head(network, fields, output) or [Reported(output.layer, output.name)]:
            found.setdefault(reported.layer, reported)
    return list(found.values())


def _before_head(network: Network, fields: Sequence[Sequence[Field]], output: Output) -> list[Reported]:
    def axes_are_gone(index: int) -> bool:
        # An unknown layer may well have kept its axes.
        return all(field.clock is None and field.reach != Reach.UNKNOWN for field in fields[index])

    if not axes_are_gone(output.layer):
        return []
    head, read_by = {output.layer}, {}
    for index in reversed(network.feeding([output.layer])):
        layer = network.layers[index]
        if index not in head and index not in read_by:
            continue
        partly_pooled = any(field.clock is None for field in fields[index])
        if index in head or axes_are_gone(index) or layer.adaptive or partly_pooled:
            head.add(index)
            read_by.update({edge.source: index for edge in layer.edges})
    if not _leaves_only_features(network, output.layer, head):
        return []
    last_layers = sorted(set(read_by) - head, reverse=True)
    return [Reported(index, output.name, read_by[index]) for index in last_layers]


def _leaves_only_features(network: Network, output: int, head: set[int]) -> bool:
    """False for an output that may well be a signal again, such as a dense layer as long as the input."""
    lengths = [length for length in network.layers[output].shape or () if length != 1]
    if len(lengths) > 1:
        return False
    if network.time_axis is None or all(_only_pools(network, index) for index in head):
        return True
    duration = network.layers[INPUT].size[network.time_axis]
    return duration is None or lengths != [duration]


def _only_pools(network: Network, index: int) -> bool:
    """Then its outputs are channels, even if there are as many as the input has steps."""

    def elements(layer: int) -> int:
        return prod(length or 1 for length in network.layers[layer].shape or ())

    layer = network.layers[index]
    return layer.macs == 0 and elements(index) <= sum(elements(edge.source) for edge in layer.edges)
