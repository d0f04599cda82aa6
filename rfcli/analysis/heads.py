"""Which layers the summary and the gate describe: the outputs, or for a classifier what its head reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from rfcli.analysis.field import Field
from rfcli.network import INPUT, SAME, Network, Output, Reach, Role, Step


@dataclass(frozen=True)
class Reported:
    """A layer that the summary and the gate describe."""

    layer: int
    output: str | None = None
    """The name of the output or module that the layer is reported for."""
    head: int | None = None
    """The first layer of the classifier head that follows it."""


def reported_layers(network: Network, fields: Sequence[Sequence[Field]]) -> list[Reported]:
    """Picks the layers that the summary and the gate describe. `fields` holds each layer's field per axis."""
    by_layer: dict[int, Reported] = {}
    for output in network.outputs:
        for reported in _before_head(network, fields, output) or [Reported(output.layer, output.name)]:
            first = by_layer.setdefault(reported.layer, reported)
            by_layer[reported.layer] = replace(first, head=first.head or reported.head)
    return list(by_layer.values())


def _before_head(network: Network, fields: Sequence[Sequence[Field]], output: Output) -> list[Reported]:
    """Returns the layers that the output's head reads; empty if the output has no head."""

    def axes_are_gone(index: int) -> bool:
        # An unknown layer may well have kept its axes.
        return all(field.length_fn is None and field.reach != Reach.UNKNOWN for field in fields[index])

    def only_pools_further(index: int) -> bool:
        """Whether the layer has lost an axis, and applies no weights or scan along the others."""
        layer = network.layers[index]
        steps = [step for edge in layer.edges for step in edge.steps]
        is_plain = all(map(_keeps_or_removes, steps)) or (
            layer.macs == 0 and not any(s.reach == Reach.PAST for s in steps)
        )
        return any(field.length_fn is None for field in fields[index]) and is_plain

    if output.grows or not axes_are_gone(output.layer):
        return []
    head, read_by = {output.layer}, {}
    for index in reversed(network.feeding([output.layer])):
        layer = network.layers[index]
        if index not in head and index not in read_by:
            continue
        if index in head or axes_are_gone(index) or layer.adaptive or only_pools_further(index):
            head.add(index)
            read_by.update({edge.source: index for edge in layer.edges})
    last_layers = sorted(set(read_by) - head, reverse=True)
    # A final state or a loss is returned beside the signal, and then needs no body of its own.
    is_auxiliary = not all(axes_are_gone(other.layer) for other in network.outputs)
    has_body = any(
        field.reach != Reach.LOCAL or (field.rf or 0) > 1 for index in last_layers for field in fields[index]
    )
    if any(_is_body(network, fields, index) for index in head) or not (has_body or is_auxiliary):
        return []
    if not (is_auxiliary and output.grows is False) and _may_be_a_signal(network, output, head):
        return []
    return [Reported(index, output.name, read_by[index]) for index in last_layers]


def _keeps_or_removes(step: Step) -> bool:
    return step == SAME or step.local is None


def _is_body(network: Network, fields: Sequence[Sequence[Field]], index: int) -> bool:
    """Whether the layer slides, scans or attends along an axis that has been mixed away, which no head does."""
    layer = network.layers[index]
    return layer.is_body or any(
        field.length_fn is None and step.slides
        for edge in layer.edges
        for field, step in zip(fields[edge.source], edge.steps)
    )


def _may_be_a_signal(network: Network, output: Output, head: set[int]) -> bool:
    """Whether the output is shaped like a signal, which a dense layer can produce again after the axis is gone.

    This matters mainly for an output whose growth was not measured.
    """
    lengths = [length for length in network.layers[output.layer].shape or () if length != 1]
    parts = [network.layers[index] for index in head]
    is_a_state = any(part.role == Role.RECURRENCE for part in parts) and all(part.macs == 0 for part in parts)
    if output.grows is None and len(lengths) > 1 and not is_a_state:
        return True
    if network.time_axis is None or network.layers[INPUT].size[network.time_axis] not in lengths:
        return False
    # After pooling alone, the dimension holds channels, even if their number equals the input's length.
    widening = [network.layers[index] for index in head if not _only_pools(network, index)]
    return any(output.grows is None or layer.macs == 0 for layer in widening)


def _only_pools(network: Network, index: int) -> bool:
    def elements(layer: int) -> int:
        return prod(length or 1 for length in network.layers[layer].shape or ())

    layer = network.layers[index]
    return layer.macs == 0 and elements(index) <= sum(elements(edge.source) for edge in layer.edges)
