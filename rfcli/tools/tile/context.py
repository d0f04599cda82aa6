"""How to cut an input so that the stitched outputs equal those of the whole."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from rfcli.analysis import Analysis
from rfcli.analysis.coverage import fixed_size_layer
from rfcli.analysis.streaming import Obstacle, least_hop
from rfcli.network import INPUT, Change, Clock, Gather, LocalStep, Reach, Resample, Window, ceil_div


@dataclass(frozen=True)
class Tiling:
    """On one axis. A tile is `before` + a multiple of `align` + `after` positions long."""

    align: int
    before: int
    after: int
    crop_before: int
    crop_after: int
    """Outputs to drop at each end of a tile's result."""
    history: int
    ahead: int
    """For a live signal: the least that a hop of `align` samples needs before it and after it."""


def tiling(analysis: Analysis, layer: int, axis: int) -> Tiling | Obstacle:
    """Works out the context that a tile needs: nothing on an output's way, in any layer, may lie past its ends."""
    if fixed := fixed_size_layer(analysis, layer, axis):
        return Obstacle(fixed, "keeps its size as the input grows, so it reads a tile otherwise than the whole")
    is_resized = any(analysis.fields[index][axis].drifts for index in analysis.network.feeding([layer]))
    analysis = analysis.after(_steady_resizes(analysis, axis)) if is_resized else analysis
    if obstacle := _obstacle(analysis, layer, axis):
        return obstacle
    order = analysis.network.feeding([layer])
    fields = {index: analysis.fields[index][axis] for index in order}
    clocks: dict[int, Clock] = {index: field.clock for index, field in fields.items() if field.clock}
    align = least_hop(analysis, order, axis)
    clock = clocks[layer]
    per_step = int(align / clock.jump)

    lowest = _furthest(analysis, layer, axis, 0, min)
    back = max(ceil_div(-n * clocks[index].advance, len(clocks[index].shortest)) for index, n in lowest.items())
    before = ceil_div(back, align) * align
    highest = _furthest(analysis, layer, axis, per_step - 1, max)
    least_after = max(0, *(clocks[index].needs(n + 1) - align for index, n in highest.items()))
    keeps_remainder = is_resized or _crops_by_size(analysis, order, axis, clock)
    remainder = (analysis.network.layers[INPUT].size[axis] or 0) % align * keeps_remainder
    after = ceil_div(least_after - remainder, align) * align + remainder
    eaten = max(0, clock.due(per_step - 1) + 1 - align)
    ahead = max(0, least_after - eaten)
    crop_after = clock.length(align + after) - per_step
    return Tiling(align, before, after, int(before / clock.jump), crop_after, before + least_after - ahead, ahead)


def _furthest(
    analysis: Analysis, layer: int, axis: int, start: int, pick: Callable[[Iterable[int]], int]
) -> dict[int, int]:
    """Finds in each layer the lowest position that outputs from `start` up read, or the highest for those down."""
    found = {layer: start}
    for index in reversed(analysis.network.feeding([layer])):
        for edge in analysis.network.layers[index].edges if index in found else ():
            step = edge.steps[axis].local
            assert step is not None
            if ends := _ends_of_sources(step, found[index], 1 if pick is min else -1):
                found[edge.source] = pick([*ends, found.get(edge.source, ends[0])])
    return found


def _ends_of_sources(step: LocalStep, start: int, direction: int) -> list[int]:
    each = (step.sources(start + direction * phase) for phase in range(step.cycle[0]))
    return [end for sources in each if sources for end in (sources[0], sources[-1])]


def _steady_resizes(analysis: Analysis, axis: int) -> Iterator[Change]:
    """Restates the resizes by nearest neighbour that read alike at every size with the same remainder."""
    layers = analysis.network.layers
    for index, layer in enumerate(layers):
        for edge in layer.edges if layer.sized else ():
            step, size, made = edge.steps[axis], layers[edge.source].size[axis], layer.size[axis]
            if isinstance(step, Resample) and step.mode == "nearest" and size and made:
                if made == size + 1:  # It only repeats the first position.
                    yield Change(index, axis, Window(before=1, mode="replicate"), step)
                elif (made + 1) % size == 0:  # It repeats each alike, but the last once less.
                    yield Change(index, axis, Gather(((0,),) * ((made + 1) // size), 1, (made, size)), step)


def _crops_by_size(analysis: Analysis, order: list[int], axis: int, clock: Clock) -> bool:
    """Whether tiles must keep the input's remainder, since an unpadded network works its crops out from the size."""
    steps = (edge.steps[axis] for index in order for edge in analysis.network.layers[index].edges)
    crops = any(step.local and not step.local.upsamples and step.local.crops[0] for step in steps)
    return crops and clock.needs(1) > clock.advance


def _obstacle(analysis: Analysis, layer: int, axis: int) -> Obstacle | None:
    field = analysis.fields[layer][axis]
    if field.reach_from is not None:
        why = "cannot be modelled" if field.reach == Reach.UNKNOWN else f"reads {field.reach.extent}"
        return Obstacle(field.reach_from, why)
    for index in analysis.network.feeding([layer]):
        steps = filter(None, (step.local for step in analysis.network.layers[index].along(axis)))
        if reason := next(filter(None, (step.depends_on_the_ends for step in steps)), None):
            return Obstacle(index, reason)
        if analysis.fields[index][axis].drifts:
            return Obstacle(index, "merges a branch that is resized by a factor which depends on the input's size")
    return None
