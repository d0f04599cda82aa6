"""Finds the resizes and pools to a fixed size. One trace cannot tell them from a stride."""

from dataclasses import replace

from rfcli.errors import listing
from rfcli.gate.baseline import Baseline
from rfcli.gate.runs import Failure
from rfcli.network import Layer, Network, Role, ceil_div

_WIDEST_ORDINARY_POOL = 3
"""A wider one may have been worked out from the input's size."""
_MORE = 4
"""The larger input has at least one part in so many more."""


def with_fixed_axes(baseline: Baseline) -> Baseline:
    """Marks the layers whose size stays on a larger input, along each axis but time."""
    network, loaded_model = baseline.trace.network, baseline.trace.loaded_model
    axes = [axis for axis in range(len(network.axes)) if axis != network.time_axis]
    suspects = {
        (index, axis)
        for index in baseline.analysis.feeding_reported()
        for axis in axes
        if _may_be_fixed(network.layers[index], axis)
    }
    if not suspects:
        return baseline
    for sizes in _larger_sizes(baseline, axes):
        other = baseline.runs.trace(
            loaded_model.resized(sizes), baseline.trace.settings, "whether a resize follows the input"
        )
        if not isinstance(other, Failure):
            return _marked(baseline, {pair for pair in suspects if _stays(network, other.network, *pair)})
        if not other.is_refusal:
            return _marked(baseline, suspects, "may keep")
    return baseline  # It takes no larger input.


def _may_be_fixed(layer: Layer, axis: int) -> bool:
    is_wide_pool = layer.role == Role.POOL and any(
        step.kernel_size > _WIDEST_ORDINARY_POOL for step in layer.along(axis)
    )
    return bool(layer.size[axis]) and (layer.sized or is_wide_pool)


def _larger_sizes(baseline: Baseline, axes: list[int]) -> list[dict[str, int]]:
    """Gives sizes at which every layer that follows the input is larger: by whole hops, and by a whole factor."""
    network, analysis = baseline.trace.network, baseline.analysis
    by_hops, doubled = {}, {}
    for axis in axes:
        name, size = network.axes[axis], network.layers[0].size[axis] or 1
        jumps = (analysis.fields[index][axis].jump for index in analysis.feeding_reported())
        hop = max(int(jump) for jump in jumps if jump and jump.denominator == 1)
        by_hops[name], doubled[name] = size + hop * ceil_div(size, _MORE * hop), 2 * size
    return [by_hops, doubled]


def _stays(network: Network, larger: Network, index: int, axis: int) -> bool:
    """Whether the layer reads more positions in the larger network, and makes as many. So it is if it has no twin."""
    layer = network.layers[index]
    twin = next((other for other in larger.layers if other.name == layer.name), None)
    if twin is None:
        return True
    read, twin_read = (of.layers[one.edges[0].source].size[axis] for of, one in ((network, layer), (larger, twin)))
    return layer.size[axis] == twin.size[axis] and read != twin_read


def _marked(baseline: Baseline, fixed: set[tuple[int, int]], verb: str = "keeps") -> Baseline:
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
        f"{first.name} {verb} its size along {along} as the input grows, and then the window grows instead. "
        "The figures hold at this size only."
    )
