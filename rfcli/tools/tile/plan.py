"""Computes how to cut an input, or buffer a live signal, so that the outputs equal those of the whole."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rfcli.analysis import Analysis
from rfcli.analysis.coverage import fixed_size_layer
from rfcli.network import (
    INPUT,
    Change,
    Gather,
    LengthFunction,
    LocalStep,
    Reach,
    Resample,
    Role,
    Window,
    aligned,
    ceil_div,
)
from rfcli.stream.plan import Obstacle, least_hop

if TYPE_CHECKING:
    from rfcli.gate.wraps import MaskedWrap

MaskedWraps = Mapping[tuple[int, int], "MaskedWrap"]
"""By reported layer and axis, the evidence that no output reads across the wrap of a roll."""
_TAKE_STATISTICS = (Role.NORM, Role.BATCH_NORM, Role.STATISTIC, Role.POOL)


@dataclass(frozen=True)
class Tiling:
    """How to tile one axis. A tile is `before` + a multiple of `align` + `after` positions long."""

    align: int
    before: int
    after: int
    crop_before: int
    crop_after: int
    """Outputs to drop at each end of a tile's result."""
    history: int
    ahead: int
    """For a live signal: the samples that a hop of `align` samples needs before it (`history`) and after it."""
    per_align: int
    """The outputs for each `align` positions of the input."""


def tiling(
    analysis: Analysis, layer: int, axis: int, wrap: "MaskedWrap | None" = None, *, is_exact: bool = True
) -> Tiling | Obstacle:
    """Computes the context that a tile needs, so that no kept output reads past the tile's ends in any layer.

    Without `is_exact`, statistics over the whole axis are passed over, and only the windows count.
    """
    if fixed := fixed_size_layer(analysis, layer, axis):
        return Obstacle(fixed, "has a window that grows with the input, so it reads a tile otherwise than the whole")
    is_resized = any(analysis.fields[index][axis].drifts for index in analysis.network.feeding([layer]))
    analysis = analysis.after(_steady_resizes(analysis, axis)) if is_resized else analysis
    if obstacle := _wider_reach(analysis, layer, axis, is_exact) or _obstacle(analysis, layer, axis, wrap):
        return obstacle
    order = analysis.network.feeding([layer])
    fields = {index: analysis.fields[index][axis] for index in order}
    length_fns: dict[int, LengthFunction] = {
        index: field.length_fn for index, field in fields.items() if field.length_fn
    }
    align = least_hop(analysis, order, axis)
    length_fn = length_fns[layer]
    per_step = int(align / length_fn.jump)

    lowest = _furthest(analysis, layer, axis, 0, min)
    back = max(ceil_div(-n * length_fns[index].advance, len(length_fns[index].shortest)) for index, n in lowest.items())
    before = ceil_div(back, align) * align
    highest = _furthest(analysis, layer, axis, per_step - 1, max)
    least_after = max(0, *(length_fns[index].needs(n + 1) - align for index, n in highest.items()))
    keeps_remainder = is_resized or wrap is not None or _crops_by_size(analysis, order, axis, length_fn)
    remainder = (analysis.network.layers[INPUT].size[axis] or 0) % align * keeps_remainder
    after = aligned(least_after, remainder, align)
    eaten = max(0, length_fn.due(per_step - 1) + 1 - align)
    ahead = max(0, least_after - eaten)
    crop_after = length_fn.length(align + after) - per_step
    history = before + least_after - ahead
    return Tiling(align, before, after, int(before / length_fn.jump), crop_after, history, ahead, per_step)


def _furthest(
    analysis: Analysis, layer: int, axis: int, start: int, pick: Callable[[Iterable[int]], int]
) -> dict[int, int]:
    """Finds each layer's lowest position that outputs from `start` up read; with `max`, the highest from it down."""
    positions = {layer: start}
    for index in reversed(analysis.network.feeding([layer])):
        for edge in analysis.network.layers[index].edges if index in positions else ():
            step = edge.steps[axis].local
            if step is None or analysis.fields[edge.source][axis].length_fn is None:
                continue  # A statistic has no position.
            if ends := _ends_of_sources(step, positions[index], 1 if pick is min else -1):
                positions[edge.source] = pick([*ends, positions.get(edge.source, ends[0])])
    return positions


def _ends_of_sources(step: LocalStep, start: int, direction: int) -> list[int]:
    per_phase = (step.sources(start + direction * phase) for phase in range(step.cycle[0]))
    return [end for sources in per_phase if sources for end in (sources[0], sources[-1])]


def _steady_resizes(analysis: Analysis, axis: int) -> Iterator[Change]:
    """Rewrites as periodic steps the nearest resizes that read the same at every size with the same remainder."""
    layers = analysis.network.layers
    for index, layer in enumerate(layers):
        for edge in layer.edges if layer.sized else ():
            step, size, made = edge.steps[axis], layers[edge.source].size[axis], layer.size[axis]
            if isinstance(step, Resample) and step.mode == "nearest" and size and made:
                if made == size + 1:  # The resize only repeats the first position.
                    yield Change(index, axis, Window(before=1, mode="replicate"), step)
                elif (made + 1) % size == 0:  # It repeats each position equally, but the last one once less.
                    yield Change(index, axis, Gather(((0,),) * ((made + 1) // size), 1, (made, size)), step)


def _crops_by_size(analysis: Analysis, order: list[int], axis: int, length_fn: LengthFunction) -> bool:
    """Whether tiles must keep the input's remainder, since an unpadded network computes its crops from the size."""
    steps = (edge.steps[axis] for index in order for edge in analysis.network.layers[index].edges)
    crops = any(step.local and not step.local.upsamples and step.local.crops[0] for step in steps)
    return crops and length_fn.needs(1) > length_fn.advance


def _wider_reach(analysis: Analysis, layer: int, axis: int, is_exact: bool) -> Obstacle | None:
    field = analysis.fields[layer][axis]
    if field.reach_from is None or (not is_exact and _has_only_statistics(analysis, layer, axis)):
        return None
    why = "cannot be modelled" if field.reach == Reach.UNKNOWN else f"reads {field.reach.extent}"
    return Obstacle(field.reach_from, why)


def _has_only_statistics(analysis: Analysis, layer: int, axis: int) -> bool:
    """Whether the layer has a window, and reads beyond it only through means, variances and the like."""
    field, layers = analysis.fields[layer][axis], analysis.network.layers
    return bool(field.rf and field.length_fn) and all(
        step.reach == Reach.GLOBAL and not step.is_learned and layers[index].role in _TAKE_STATISTICS
        for index in analysis.network.feeding([layer])
        for step in layers[index].along(axis)
        if step.reach != Reach.LOCAL
    )


def _end_steps(analysis: Analysis, index: int, axis: int) -> Iterator[tuple[str, bool]]:
    """Yields, for each step of a layer that depends on the ends of the axis, why it does and whether it is a roll."""
    for edge in analysis.network.layers[index].edges:
        step, length = edge.steps[axis].local, analysis.network.layers[edge.source].size[axis]
        if step and (reason := step.depends_on_the_ends):
            yield reason, bool(length and step.is_a_roll(length))


def needs_masks(analysis: Analysis) -> bool:
    """Whether some axis has a roll, and no wider reach that rules tiles out anyway."""
    return any(
        is_a_roll
        for layer, axis in _layers_and_axes(analysis)
        if not _wider_reach(analysis, layer, axis, is_exact=False)
        for index in analysis.network.feeding([layer])
        for _, is_a_roll in _end_steps(analysis, index, axis)
    )


def _layers_and_axes(analysis: Analysis) -> list[tuple[int, int]]:
    return [(end.layer, axis) for end in analysis.reported for axis in range(len(analysis.network.axes))]


def exact_tilings(analysis: Analysis, wraps: MaskedWraps) -> dict[tuple[int, int], Tiling]:
    """Returns, by reported layer and axis, each tiling that is exact as far as the layer list shows."""
    tilings = {key: tiling(analysis, *key, wraps.get(key)) for key in _layers_and_axes(analysis)}
    return {key: found for key, found in tilings.items() if isinstance(found, Tiling)}


def _obstacle(analysis: Analysis, layer: int, axis: int, wrap: "MaskedWrap | None") -> Obstacle | None:
    for index in analysis.network.feeding([layer]):
        for reason, is_a_roll in _end_steps(analysis, index, axis):
            if not (is_a_roll and wrap):
                return Obstacle(index, reason)
            if (soft := wrap.weakest) and not soft.holds:
                overcome = f"the scores of {soft.layer} overcome its mask of {soft.fill:.3g}"
                return Obstacle(index, f"wraps around to the other end of the input, and {overcome}")
        if analysis.fields[index][axis].drifts:
            return Obstacle(index, "merges a branch that is resized by a factor which depends on the input's size")
    return None
