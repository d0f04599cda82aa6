"""Corrects the length functions and sizes of a trace by how the model's lengths really grow."""

from dataclasses import replace

from rfcli.analysis import analyse
from rfcli.analysis.length_corrections import eaten_without_crops, length_fn_without_crops
from rfcli.frontends.pytorch.trace import Trace
from rfcli.gate.fixed_sizes import keeps_its_size
from rfcli.gate.hook_points import arrangement
from rfcli.gate.runs import Runs
from rfcli.model.runner import Returned
from rfcli.network import Global, LengthFunction, Network, Window, slowest
from rfcli.probe.growth import Growth


def true_length_fn(
    trace: Trace, end: int, traced: LengthFunction, measured: LengthFunction | None, base: int, runs: Runs
) -> LengthFunction:
    """Combines the traced and the measured length function of layer `end` into the one that the analysis uses."""
    network = trace.network
    if measured is None:  # There is no other length to go by.
        if traced.jump != 1 and network.layers[end].size[network.time_axis or 0] == trace.loaded_model.length:
            return LengthFunction()
        eaten = eaten_without_crops(network, end)
        return replace(traced, eats=eaten) if eaten < traced.eaten else traced
    if measured is traced or measured.jump != traced.jump:
        return measured
    if measured.eats is None and not _pads_by_length(trace, end, traced, measured, base, runs):
        return measured
    # Outputs that exist early only because the last hop is padded are not due early.
    return replace(traced if measured.eats is not None else slowest([traced, measured]), eats=measured.eaten)


def _pads_by_length(
    trace: Trace, end: int, traced: LengthFunction, measured: LengthFunction, base: int, runs: Runs
) -> bool:
    """Whether the model pads differently at a length where it returns more outputs than the trace predicts."""
    lengths = (measured.needs(measured.length(base) + count) for count in range(1, len(measured.shortest) + 1))
    length = next((length for length in lengths if measured.length(length) > traced.length(length)), None)
    other = runs.retrace(trace.loaded_model.at(length), trace.settings, "how it pads its last hop") if length else None
    if other is None or _pads_at_the_end(other.network) == _pads_at_the_end(trace.network):
        return False
    uncropped = length_fn_without_crops(trace.network, end)
    analysis = analyse(other.network)
    ends = (end.layer for end in analysis.reported if analysis.timing and analysis.timing.fields[end.layer].length_fn)
    other_uncropped = [length_fn_without_crops(other.network, end) for end in ends]
    return any(length_fn.jump == uncropped.jump for length_fn in other_uncropped) and uncropped not in other_uncropped


def _pads_at_the_end(network: Network) -> list[int]:
    """Lists the amounts of right padding. Fitted strided steps are left out: they vary by length but pad nothing."""
    steps = ((layer, step) for layer in network.layers for step in layer.along(network.time_axis or 0))
    return [
        step.after
        for layer, step in steps
        if isinstance(step, Window) and step.after > 0 and (step.kernel == step.stride == 1 or not layer.is_fitted)
    ]


def along_growing_dims(trace: Trace, growth: Growth, runs: Runs) -> Trace:
    """Traces again if an output's steps do not lie along the dimension that grows."""
    time, corrected_dims = trace.network.time_axis or 0, {}
    for output, (hook_point, codes) in zip(trace.network.outputs, trace.returned):
        dims, size = growth.growing_dims(hook_point), trace.network.layers[output.layer].size[time]
        if dims is None and (length := _reshaped_length(trace.network, output.layer)):
            # With one length nothing can be seen to grow. A user would take the dimension of that length for time.
            dims = [
                dim
                for dim, dim_size in enumerate(growth.shape(hook_point, trace.loaded_model.length) or ())
                if dim_size == length
            ]
        if dims and codes and size and size > 1 and isinstance(hook_point, Returned):
            layout = arrangement(codes[time], size)
            if layout is None or layout[0] not in dims or layout[2] not in (1, trace.loaded_model.rows):
                corrected_dims[hook_point.name] = dims[0]
    settings = replace(trace.settings, time_dims=corrected_dims)
    return (runs.retrace(trace.loaded_model, settings, "another dimension grows") if corrected_dims else None) or trace


def _reshaped_length(network: Network, index: int) -> int | None:
    """Returns the time length of a reshape layer's input; None for any other layer."""
    layer = network.layers[index]
    is_a_reshape = layer.type in ("reshape", "view", "unsafe_view")
    return network.layers[layer.edges[0].source].size[network.time_axis or 0] if is_a_reshape else None


def with_fixed_sizes(trace: Trace, growth: Growth, runs: Runs) -> Network:
    """Marks as global each pool or resize with a constant output size, since its window depends on the length."""
    network, time = trace.network, trace.network.time_axis or 0

    def resizes(of: Network) -> list[int]:
        return [index for index, layer in enumerate(of.layers) if layer.sized]

    if not (resizes(network) and growth.other_length):
        return network
    other = runs.retrace(
        trace.loaded_model.at(growth.other_length), trace.settings, "whether a resize follows the input"
    )
    if other is None or len(resizes(other.network)) != len(resizes(network)):
        return network

    layers = list(network.layers)
    for index, twin in zip(resizes(network), resizes(other.network)):
        if keeps_its_size(network, index, other.network, twin, time):
            whole = layers[index].edges[0].with_step(time, Global(keeps_positions=False))
            layers[index] = replace(layers[index], edges=(*layers[index].edges, whole))
    return replace(network, layers=tuple(layers))
