"""Finds the windows that grow with the input, as behind a resize to a fixed size. One trace shows only a stride."""

from dataclasses import replace

from rfcli.analysis import Analysis
from rfcli.errors import listing
from rfcli.gate.baseline import Baseline
from rfcli.gate.hook_points import has_layer
from rfcli.gate.runs import Failure
from rfcli.network import INPUT, Layer, Network, Reach, Role, aligned, ceil_div

_WIDEST_ORDINARY_POOL = 3
"""A wider pooling kernel may have been computed from the input's size."""
_SMALL_GROWTH_DIVISOR = 4
"""One larger input to try exceeds the given size by size / this, rounded up to whole hops."""
_MIN_WINDOW_GROWTH = 0.4
"""The fraction of the input's growth by which a window must grow. Rounding in a resize changes it by less."""


def with_fixed_axes(baseline: Baseline, *, for_any_size: bool) -> Baseline:
    """Marks the layers at which the window starts to grow with the input, along each axis but time.

    This needs a second trace. Without `for_any_size`, it is made only if the model has a resize or a wide pool.
    """
    analysis, network = baseline.analysis, baseline.trace.network
    axes = [axis for axis in range(len(network.axes)) if axis != network.time_axis]
    layers = analysis.feeding_reported()
    suspects = {(index, axis) for index in layers for axis in axes if _may_be_fixed(network.layers[index], axis)}
    if not (suspects or (for_any_size and axes and network.time_axis is None)):
        return baseline
    for sizes in _larger_sizes(analysis, axes):
        resized = baseline.trace.loaded_model.resized(sizes)
        other = baseline.runs.trace(resized, baseline.trace.settings, "whether its windows grow with the input")
        if isinstance(other, Failure) and other.is_refusal:
            continue
        if isinstance(other, Failure) or not has_layer(other.network, baseline.layer):
            return _marked(baseline, suspects or {(analysis.reported[0].layer, axis) for axis in axes}, "may grow")
        larger = baseline.runs.analysis(other.network, baseline.layer)
        fixed = {
            (index, axis)
            for index, axis in suspects
            if (at := _index_in_larger(analysis, larger, index)) is not None
            and keeps_its_size(analysis.network, index, larger.network, at, axis)
        }
        return _marked(baseline, fixed or _first_to_grow(analysis, larger, axes), "grows")
    return baseline  # The model accepts no larger input.


def _may_be_fixed(layer: Layer, axis: int) -> bool:
    widest = max((step.kernel_size for step in layer.along(axis)), default=1)
    return bool(layer.size[axis]) and (layer.sized or (layer.role == Role.POOL and widest > _WIDEST_ORDINARY_POOL))


def _larger_sizes(analysis: Analysis, axes: list[int]) -> list[dict[str, int]]:
    """Returns the larger sizes to try: double, and a few hops more. For a volume, double is costly and comes last."""
    network, by_hops, doubled = analysis.network, {}, {}
    for axis in axes:
        name, size = network.axes[axis], network.layers[INPUT].size[axis] or 1
        jumps = (analysis.fields[index][axis].jump for index in analysis.feeding_reported())
        hop = max(int(jump) for jump in jumps if jump and jump.denominator == 1)
        by_hops[name], doubled[name] = aligned(size + ceil_div(size, _SMALL_GROWTH_DIVISOR), size, hop), 2 * size
    return [by_hops, doubled] if len(axes) > 2 else [doubled, by_hops]


def _index_in_larger(analysis: Analysis, larger: Analysis, index: int) -> int | None:
    name = analysis.network.layers[index].name
    return next((twin for twin, layer in enumerate(larger.network.layers) if layer.name == name), None)


def keeps_its_size(network: Network, index: int, other: Network, other_index: int, axis: int) -> bool:
    """Whether a layer's input size differs between two traces, while its output size stays the same."""

    def sizes(of: Network, at: int) -> tuple[int | None, int | None]:
        return of.layers[of.layers[at].edges[0].source].size[axis], of.layers[at].size[axis]

    (read, made), (other_read, other_made) = sizes(network, index), sizes(other, other_index)
    return bool(made) and made == other_made and read != other_read


def _first_to_grow(analysis: Analysis, larger: Analysis, axes: list[int]) -> set[tuple[int, int]]:
    """For each reported layer whose window grows with the input, finds the first such (layer, axis) upstream."""
    is_resized = any(layer.sized for layer in (*analysis.network.layers, *larger.network.layers))

    def grows(index: int, twin: int, axis: int) -> bool:
        old, new = analysis.fields[index][axis], larger.fields[twin][axis]
        if old.reach != Reach.LOCAL or not (old.rf and old.input_size and new.input_size):
            return False
        margin = _MIN_WINDOW_GROWTH * (new.input_size / old.input_size - 1) * (is_resized or old.at_one_size)
        return new.reach != Reach.LOCAL or (new.rf or 0) > old.rf * (1 + margin)

    first_growing = set()
    for end, twin in zip(analysis.reported, larger.reported):
        for axis in (axis for axis in axes if grows(end.layer, twin.layer, axis)):
            feeding = analysis.network.feeding([end.layer])
            first = (
                index
                for index in feeding
                if (at := _index_in_larger(analysis, larger, index)) and grows(index, at, axis)
            )
            first_growing.add((next(first, end.layer), axis))
    return first_growing


def _marked(baseline: Baseline, fixed: set[tuple[int, int]], verb: str) -> Baseline:
    if not fixed:
        return baseline
    network = baseline.trace.network
    layers = list(network.layers)
    for index, axis in sorted(fixed):
        layers[index] = replace(layers[index], fixed_axes=(*layers[index].fixed_axes, axis))
    network = replace(network, layers=tuple(layers))
    marked = replace(baseline, trace=replace(baseline.trace, network=network))
    marked = replace(marked, analysis=replace(baseline.analysis, network=network))
    first = layers[min(fixed)[0]]
    along = listing(network.axes[axis] for axis in first.fixed_axes)
    return marked.noting(
        f"From {first.name} on, the window {verb} with the input along {along}, as it does behind a resize to a fixed "
        "size. The figures hold at this size only."
    )
