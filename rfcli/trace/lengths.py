"""Tells a crop by so many steps from a crop to so many steps, which one trace cannot.

`x[..., :-2]` delays the due time of every output, and `x[..., :100]` does not. Nor does `x[..., :skip.shape[-1]]`
by the part that only a stride's remainder makes. Likewise a pool to a fixed size depends on the whole length.
So where such layers occur, the model runs again at other lengths.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import lcm

from rfcli.network import INPUT, TIME, Edge, Gather, Global, Layer, Network, Scan, Step, Window, local_part
from rfcli.network.clock import Clock, clocks_after
from rfcli.network.steps import ceil_div
from rfcli.trace.running import ModelRaised, Trace, trace_once

_LEAST_CHANGE = 8
_MOST_REMAINDERS = 8


def with_true_lengths(trace: Trace) -> Network:
    network, time = trace.network, trace.network.time_axis
    if time is None:
        return network
    layers = _despite_growth(trace, time)
    return replace(network, layers=tuple(_despite_remainders(trace, layers, time)))


def _despite_growth(trace: Trace, time: int) -> list[Layer]:
    network, layers = trace.network, list(trace.network.layers)
    sized = {index for index, operation in enumerate(trace.operations) if operation and operation.sized}
    sized = {index for index in sized if layers[index].size[time]}
    cropping = {index for index, layer in enumerate(layers) if _crop(layer, time)}
    if not (sized or cropping):
        return layers
    # A whole number of the coarsest steps, so that every stride leaves the same remainder.
    hop = lcm(*(clock.advance for clock in clocks_after(layers, time).values()))
    change = hop * ceil_div(_LEAST_CHANGE, hop) * 2
    other = _longer_by(trace, time, change) or _longer_by(trace, time, -change)
    if other is None:  # A model that takes only one length has no other to be judged by.
        return layers
    twins = {layer.name: layer for layer in other.layers}
    if [layer.name for layer in layers] != list(twins) and _grows_in_step(network, other, time):
        return layers  # A loop over steps makes other layers at another length.
    for index in sized | cropping:
        layer, twin = layers[index], twins.get(layers[index].name)
        if index not in sized:
            layers[index] = layer if twin and _crop(twin, time) == _crop(layer, time) else _cropping(layer, time, 0)
        elif twin and twin.size[time] == layer.size[time] and _reads(other, twin, time) != _reads(network, layer, time):
            steps = tuple(Global(False) if axis == time else step for axis, step in enumerate(layer.edges[0].steps))
            layers[index] = replace(layer, edges=(*layer.edges, Edge(layer.edges[0].source, steps)))
    return layers


def _despite_remainders(trace: Trace, layers: list[Layer], time: int) -> list[Layer]:
    """Each crop keeps only the part that it has at every length."""
    tried: set[int] = set()
    while doubts := [doubt for doubt in _doubts(layers, time) if doubt[1] not in tried]:
        index, steps, least = doubts[0]
        if len(tried) == _MOST_REMAINDERS:
            layers[index] = _cropping(layers[index], time, least)
            continue
        tried.add(steps)
        other = _longer_by(trace, time, steps)
        twins = {layer.name: layer for layer in other.layers} if other else {}
        for own, layer in enumerate(layers):
            if other and _crop(layer, time):
                # A crop of nothing makes no layer, and then another crop in its module may take its name.
                twin = twins.get(layer.name)
                same = twin and _source(other.layers, twin) == _source(layers, layer)
                doubted = min((bound for at, _, bound in doubts if at == own), default=_crop(layer, time))
                layers[own] = _cropping(layer, time, _crop(twin, time) if twin and same else doubted)
    return layers


def _doubts(layers: Sequence[Layer], time: int) -> Iterator[tuple[int, int, int]]:
    """For each crop to another layer's length: the further steps of input that would make it least, and how little."""
    cropping = [index for index, layer in enumerate(layers) if _crop(layer, time)]
    clocks = clocks_after(layers, time) if cropping else {}
    by_size: dict[int | None, set[Clock]] = {}
    for index, clock in clocks.items():
        by_size.setdefault(layers[index].size[time], set()).add(clock)
    length = layers[INPUT].size[time] or 0
    for index in (index for index in cropping if index in clocks):
        own, crop = clocks[index], _crop(layers[index], time)
        for other in (other for other in by_size[layers[index].size[time]] if other.jump == own.jump):
            # It lags furthest behind the other just before it gains an output.
            period = lcm(own.advance, other.advance)
            starts = {(need - 1 - length) % own.advance for need in own.shortest}
            tries = (steps for start in starts for steps in range(start, period, own.advance))
            lead, steps = min((own.length(length + steps) - other.length(length + steps), steps) for steps in tries)
            if lead < 0 < steps:
                yield index, steps, max(0, crop + lead)


def _longer_by(trace: Trace, time: int, steps: int) -> Network | None:
    length = (trace.network.layers[INPUT].size[time] or 0) + steps
    inputs = tuple(given.resized({TIME: length}) for given in trace.subject.inputs)
    try:
        return trace_once(replace(trace.subject, inputs=inputs)).network if length > 0 else None
    except ModelRaised:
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


def _source(layers: Sequence[Layer], layer: Layer) -> str:
    return layers[layer.edges[0].source].name


def _reads(network: Network, layer: Layer, time: int) -> int | None:
    return network.layers[layer.edges[0].source].size[time]


def _crop(layer: Layer, time: int) -> int:
    return max((_unread_at_end(edge.steps[time]) for edge in layer.edges), default=0)


def _unread_at_end(step: Step) -> int:
    """How many steps an output waits for beyond the last one that it reads."""
    local = local_part(step)
    if isinstance(local, Window):
        return max(0, -local.after)
    if isinstance(local, Gather) and local.fit:
        waits = (local.needs(n + 1) - 1 - max(local.sources(n)) for n in range(len(local.phases)) if local.phases[n])
        return max(0, min(waits, default=0))
    return 0


def _cropping(layer: Layer, time: int, most: int) -> Layer:
    """The layer with its crop cut down to `most`."""

    def eased(step: Step) -> Step:
        local, excess = local_part(step), _unread_at_end(step) - most
        if isinstance(local, Window) and excess > 0:
            local = replace(local, after=-most)
        elif isinstance(local, Gather) and local.fit and excess > 0:
            local = replace(local, fit=(local.fit[0], local.fit[1] - excess))
        else:
            return step
        return replace(step, newest=local) if isinstance(step, Scan) else local

    edges = (
        Edge(edge.source, tuple(eased(s) if axis == time else s for axis, s in enumerate(edge.steps)))
        for edge in layer.edges
    )
    return replace(layer, edges=tuple(edges))
