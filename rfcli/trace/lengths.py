"""Tells a crop by so many steps from a crop to so many steps, which one trace cannot.

`x[..., :-2]` delays the due time of every output, and `x[..., :100]` does not. Likewise a pool to a fixed
size depends on the whole length. So where such layers occur, the model runs again on a longer input.
"""

from dataclasses import replace
from math import lcm

from rfcli.network import INPUT, SAME, TIME, Edge, Gather, Global, Layer, Network, Scan, Step, Window, local_part
from rfcli.network.clock import clocks_after
from rfcli.trace.running import ModelRaised, Trace, trace_once

_LEAST_CHANGE = 8


def with_true_lengths(trace: Trace) -> Network:
    network, time = trace.network, trace.network.time_axis
    if time is None:
        return network
    sized = {index for index, operation in enumerate(trace.operations) if operation and operation.sized}
    sized = {index for index in sized if network.layers[index].size[time]}
    cropping = {index for index, layer in enumerate(network.layers) if _crops(network, layer, time)}
    other = _at_another_length(trace, time) if sized or cropping else None
    if other is None:  # A model that takes only one length has no other to be judged by.
        return network
    twins = {layer.name: layer for layer in other.layers}
    if [layer.name for layer in network.layers] != list(twins) and _grows_in_step(network, other, time):
        return network  # A loop over steps makes other layers at another length.
    layers = list(network.layers)
    for index in sized | cropping:
        layer, twin = layers[index], twins.get(layers[index].name)
        if index in sized:
            if (
                twin
                and twin.size[time] == layer.size[time]
                and _reads(other, twin, time) != _reads(network, layer, time)
            ):
                steps = tuple(Global(False) if a == time else s for a, s in enumerate(layer.edges[0].steps))
                layers[index] = replace(layer, edges=(*layer.edges, Edge(layer.edges[0].source, steps)))
        elif twin is None or _crops(other, twin, time) != _crops(network, layer, time):
            layers[index] = replace(layer, edges=tuple(_uncropped(network, edge, time) for edge in layer.edges))
    return replace(network, layers=tuple(layers))


def _at_another_length(trace: Trace, time: int) -> Network | None:
    # A whole number of the coarsest steps, so that every stride leaves the same remainder.
    hop = lcm(*(clock.advance for clock in clocks_after(trace.network.layers, time).values()))
    change = hop * -(-_LEAST_CHANGE // hop) * 2
    length = trace.network.layers[INPUT].size[time] or 0
    for steps in (change, -change) if change < length else (change,):
        inputs = tuple(given.resized({TIME: length + steps}) for given in trace.subject.inputs)
        try:
            return trace_once(replace(trace.subject, inputs=inputs)).network
        except ModelRaised:
            continue
    return None


def _grows_in_step(network: Network, other: Network, time: int) -> bool:
    def length(of: Network, layer: int) -> int | None:
        return of.layers[layer].size[time]

    clocks = clocks_after(network.layers, time)
    change = (length(other, INPUT) or 0) - (length(network, INPUT) or 0)
    pairs = [(ours.layer, theirs.layer) for ours, theirs in zip(network.outputs, other.outputs)]
    return all(
        ours in clocks and ((length(other, theirs) or 0) - (length(network, ours) or 0)) * clocks[ours].jump == change
        for ours, theirs in pairs
    )


def _reads(network: Network, layer: Layer, time: int) -> int | None:
    return network.layers[layer.edges[0].source].size[time]


def _crops(network: Network, layer: Layer, time: int) -> list[int]:
    return list(filter(None, (_unread_at_end(network, edge, time) for edge in layer.edges)))


def _unread_at_end(network: Network, edge: Edge, time: int) -> int:
    """How many steps an output waits for beyond the last one that it reads."""
    step = local_part(edge.steps[time])
    if isinstance(step, Window):
        return max(0, -step.after)
    if isinstance(step, Gather) and step.fit:
        waits = (step.needs(n + 1) - 1 - max(step.sources(n)) for n in range(len(step.phases)) if step.phases[n])
        return max(0, min(waits, default=0))
    return 0


def _uncropped(network: Network, edge: Edge, time: int) -> Edge:
    unread, step = _unread_at_end(network, edge, time), edge.steps[time]
    local = local_part(step)
    fixed: Step = SAME
    if not unread:
        return edge
    if isinstance(local, Window):
        fixed = replace(local, after=0)
    elif isinstance(local, Gather) and local.fit:
        fixed = replace(local, fit=(local.fit[0], local.fit[1] - unread))
    if isinstance(step, Scan) and isinstance(fixed, Window | Gather):
        fixed = replace(step, newest=fixed)
    return replace(edge, steps=tuple(fixed if axis == time else own for axis, own in enumerate(edge.steps)))
