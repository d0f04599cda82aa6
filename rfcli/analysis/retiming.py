"""Brings a traced layer list into line with how an output's length really grows.

One trace cannot tell `x[..., :-2]` from `x[..., :62]`, nor a resize by a factor from one to the input's length.
The first of each pair changes when outputs are due, and the second does not.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from math import ceil

from rfcli.network import INPUT, Clock, Layer, LocalStep, Network, clocks_after
from rfcli.network.cycle import common_period


def retimed(network: Network, end: int, clock: Clock) -> Network:
    """Gives the network in which the layer `end` has this clock in time.

    The crops and the resize that explain the difference are changed too, so that the blame falls on the right layers.
    """
    time = network.time_axis
    assert time is not None
    layers, order = list(network.layers), network.feeding([end])
    traced = _clock_of(layers, time, end)
    if traced.jump == clock.jump and not any(_lateness(traced, clock)):
        return network
    if traced.jump != clock.jump:
        layers = _with_resize_following(layers, order, time, clock.jump)
    if _clock_of(layers, time, end).jump == clock.jump:
        layers = _with_earned_crops(layers, order, time, clock)
    traced = _clock_of(layers, time, end)
    if traced.jump != clock.jump or any(_lateness(traced, clock)):
        layers[end] = replace(layers[end], measured_clocks={time: clock})
    return replace(network, layers=tuple(layers))


def clock_without_crops(network: Network, end: int) -> Clock:
    """Gives a layer's clock with the crops undone. It differs between two traces only if the padding does."""
    assert network.time_axis is not None
    return _clock_of([_cropping(layer, network.time_axis, 0) for layer in network.layers], network.time_axis, end)


def eaten_without_crops(network: Network, end: int) -> Fraction:
    """Gives what unpadded layers use up. A crop may take surplus padding back, and counts for no more than that."""
    time = network.time_axis
    assert time is not None
    clocks = clocks_after(network.layers, time)
    delays = {INPUT: (Fraction(0), Fraction(0))}
    """By layer: the samples used up, and the most that were on the way."""
    for index in (index for index in network.feeding([end])[1:] if index in clocks):
        arrivals = []
        for edge in network.layers[index].edges:
            step = edge.steps[time].local
            if step and edge.source in delays and clocks[edge.source].through(step):
                (delay, most), jump = delays[edge.source], clocks[edge.source].jump
                delay += min(step.needs(count) - count / step.rate for count in range(step.rate.numerator)) * jump
                uncropped = delay - sum(step.crops) * jump
                arrivals.append((max(uncropped, min(delay, most)), max(uncropped, most)))
        delays[index] = max(delay for delay, _ in arrivals), max(most for _, most in arrivals)
    return max(Fraction(0), delays[end][0])


def _clock_of(layers: Sequence[Layer], time: int, end: int) -> Clock:
    return clocks_after(layers[: end + 1], time)[end]


def _lateness(clock: Clock, other: Clock) -> list[int]:
    """Gives, for each phase, how much later the first clock's output is due. They share a jump."""
    return [clock.due(n) - other.due(n) for n in range(common_period([len(clock.shortest), len(other.shortest)]))]


def _with_resize_following(layers: list[Layer], order: list[int], time: int, jump: Fraction) -> list[Layer]:
    """Lets a resize take the clock of the earlier layer whose size it has, if the output then has this jump."""
    clocks = clocks_after(layers, time)
    for index in (index for index in reversed(order) if layers[index].sized):
        peers = (clock for clock in clocks if clock < index and layers[clock].size[time] == layers[index].size[time])
        for clock in dict.fromkeys(clocks[peer] for peer in peers):
            tried = [*layers[:index], replace(layers[index], measured_clocks={time: clock}), *layers[index + 1 :]]
            if _clock_of(tried, time, order[-1]).jump == jump:
                return tried
    return layers


def _with_earned_crops(layers: list[Layer], order: list[int], time: int, clock: Clock) -> list[Layer]:
    """Takes out every crop, then gives back as much as the clock allows: whole crops first, and of those the small."""
    if max(_lateness(_clock_of(layers, time, order[-1]), clock)) <= 0:
        return layers
    crops = {index: crop for index in order if (crop := _crop(layers[index], time))}
    eased = [_cropping(layer, time, 0) if index in crops else layer for index, layer in enumerate(layers)]

    def lateness(index: int, amount: int) -> int:
        tried = [*eased[:index], _cropping(layers[index], time, amount), *eased[index + 1 :]]
        return max(_lateness(_clock_of(tried, time, order[-1]), clock))

    allowed = max(0, lateness(INPUT, 0))
    for index in sorted(crops, key=crops.__getitem__):
        if lateness(index, crops[index]) <= allowed:
            eased[index] = layers[index]
    for index in (index for index in crops if eased[index] is not layers[index]):
        too_much = bisect_left(range(crops[index]), True, key=lambda amount: lateness(index, amount) > allowed)
        eased[index] = _cropping(layers[index], time, too_much - 1)
    return eased


def _crop(layer: Layer, time: int) -> int:
    return max((ceil(step.local.crops[1]) for step in layer.along(time) if step.local), default=0)


def _cropping(layer: Layer, time: int, most: int) -> Layer:
    """Gives the layer with at most `most` positions cropped off the end."""

    def eased(step: LocalStep) -> LocalStep:
        return step.with_less_crop(step.crops[1] - most) if step.crops[1] > most else step

    edges = (edge.with_step(time, edge.steps[time].with_local(eased)) for edge in layer.edges)
    return replace(layer, edges=tuple(edges))
