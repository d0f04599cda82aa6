"""Corrects a traced layer list to match the measured growth of an output's length.

One trace cannot tell `x[..., :-2]` from `x[..., :62]`, nor a resize by a factor from one to the input's length.
The first of each pair changes when outputs are due, and the second does not.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from math import ceil

from rfcli.network import INPUT, Layer, LengthFunction, LocalStep, Network, length_fns_after
from rfcli.network.cycle import common_period


def retimed(network: Network, end: int, length_fn: LengthFunction) -> Network:
    """Returns a network in which the layer `end` has this length function in time.

    The crops and the resize that explain the difference are changed too, so that the blame falls on the right layers.
    """
    time = network.time_axis
    assert time is not None
    layers, order = list(network.layers), network.feeding([end])
    traced = _length_fn_of(layers, time, end)
    if traced.jump == length_fn.jump and not any(_lateness(traced, length_fn)):
        return network
    if traced.jump != length_fn.jump:
        layers = _with_resize_matched(layers, order, time, length_fn.jump)
    if _length_fn_of(layers, time, end).jump == length_fn.jump:
        layers = _with_consistent_crops(layers, order, time, length_fn)
    traced = _length_fn_of(layers, time, end)
    if traced.jump != length_fn.jump or any(_lateness(traced, length_fn)):
        layers[end] = replace(layers[end], measured_length_fns={time: length_fn})
    return replace(network, layers=tuple(layers))


def length_fn_without_crops(network: Network, end: int) -> LengthFunction:
    """Returns a layer's length function with the crops undone. Two traces differ in it only if their padding does."""
    assert network.time_axis is not None
    return _length_fn_of(
        [_with_crop_limit(layer, network.time_axis, 0) for layer in network.layers], network.time_axis, end
    )


def eaten_without_crops(network: Network, end: int) -> Fraction:
    """Returns the samples lost to unpadded layers. A crop counts only as far as it removes surplus padding."""
    time = network.time_axis
    assert time is not None
    length_fns = length_fns_after(network.layers, time)
    delays = {INPUT: (Fraction(0), Fraction(0))}
    """For each layer, the samples lost so far, and the largest such loss on any path to it."""
    for index in (index for index in network.feeding([end])[1:] if index in length_fns):
        arrivals = []
        for edge in network.layers[index].edges:
            step = edge.steps[time].local
            if step and edge.source in delays and length_fns[edge.source].through(step):
                (delay, peak), jump = delays[edge.source], length_fns[edge.source].jump
                delay += min(step.needs(count) - count / step.rate for count in range(step.rate.numerator)) * jump
                uncropped = delay - sum(step.crops) * jump
                arrivals.append((max(uncropped, min(delay, peak)), max(uncropped, peak)))
        delays[index] = max(delay for delay, _ in arrivals), max(peak for _, peak in arrivals)
    return max(Fraction(0), delays[end][0])


def _length_fn_of(layers: Sequence[Layer], time: int, end: int) -> LengthFunction:
    return length_fns_after(layers[: end + 1], time)[end]


def _lateness(length_fn: LengthFunction, other: LengthFunction) -> list[int]:
    """Gives, for each phase, how much later the first length function's output is due. They share a jump."""
    return [
        length_fn.due(n) - other.due(n) for n in range(common_period([len(length_fn.shortest), len(other.shortest)]))
    ]


def _with_resize_matched(layers: list[Layer], order: list[int], time: int, jump: Fraction) -> list[Layer]:
    """Assigns a resize the length function of an earlier layer of the same size, if the output then has this jump."""
    length_fns = length_fns_after(layers, time)
    for index in (index for index in reversed(order) if layers[index].sized):
        peers = (peer for peer in length_fns if peer < index and layers[peer].size[time] == layers[index].size[time])
        for length_fn in dict.fromkeys(length_fns[peer] for peer in peers):
            tried = [
                *layers[:index],
                replace(layers[index], measured_length_fns={time: length_fn}),
                *layers[index + 1 :],
            ]
            if _length_fn_of(tried, time, order[-1]).jump == jump:
                return tried
    return layers


def _with_consistent_crops(layers: list[Layer], order: list[int], time: int, length_fn: LengthFunction) -> list[Layer]:
    """Removes every crop, then restores as much as the length function allows, small and whole crops first."""
    if max(_lateness(_length_fn_of(layers, time, order[-1]), length_fn)) <= 0:
        return layers
    crops = {index: crop for index in order if (crop := _crop(layers[index], time))}
    eased = [_with_crop_limit(layer, time, 0) if index in crops else layer for index, layer in enumerate(layers)]

    def lateness(index: int, amount: int) -> int:
        tried = [*eased[:index], _with_crop_limit(layers[index], time, amount), *eased[index + 1 :]]
        return max(_lateness(_length_fn_of(tried, time, order[-1]), length_fn))

    allowed = max(0, lateness(INPUT, 0))
    for index in sorted(crops, key=crops.__getitem__):
        if lateness(index, crops[index]) <= allowed:
            eased[index] = layers[index]
    for index in (index for index in crops if eased[index] is not layers[index]):
        too_much = bisect_left(range(crops[index]), True, key=lambda amount: lateness(index, amount) > allowed)
        eased[index] = _with_crop_limit(layers[index], time, too_much - 1)
    return eased


def _crop(layer: Layer, time: int) -> int:
    return max((ceil(step.local.crops[1]) for step in layer.along(time) if step.local), default=0)


def _with_crop_limit(layer: Layer, time: int, most: int) -> Layer:
    """Returns the layer with at most `most` positions cropped off the end."""

    def eased(step: LocalStep) -> LocalStep:
        return step.with_less_crop(step.crops[1] - most) if step.crops[1] > most else step

    edges = (edge.with_step(time, edge.steps[time].with_local(eased)) for edge in layer.edges)
    return replace(layer, edges=tuple(edges))
