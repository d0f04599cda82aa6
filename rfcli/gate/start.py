"""Makes the part of a model after the layer of --from a model of its own, which the gate judges like any other."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from math import ceil

from rfcli.analysis import Analysis, analyse
from rfcli.analysis.start import feeds_nothing, has_no_positions, network_after, start_at, start_layer
from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace import Settings, Trace, trace_layers
from rfcli.frontends.pytorch.trace.layers import NoOutput
from rfcli.gate.baseline import Baseline
from rfcli.gate.bypasses import UNTRACED, with_measured_bypasses, with_remainders, with_unswapped_paths
from rfcli.gate.first_trace import first_trace, with_settled_roles
from rfcli.gate.start_tensor import AxisInTensor, axes_in_tensor, batch_dim, call_of_layer, named_call
from rfcli.model.inputs import AXES, Input
from rfcli.model.loaded_model import LoadedModel, Slot
from rfcli.model.operators import map_only
from rfcli.model.runner import ModuleResult, run_untraced
from rfcli.model.sandbox import quietly
from rfcli.model.stepwise import Stepwise
from rfcli.model.swap import AxisSizes, FrontInput, Swap, dim_order_of, without_fast_paths
from rfcli.network import INPUT, TIME, Network, Start, total
from rfcli.network.cuts import descendants
from rfcli.probe.growth import Shape, shapes_at
from rfcli.scenario import GIVEN

_LETTERS = {name: letter for letter, name in AXES.items()}


def part_after(
    loaded_model: LoadedModel, name: str, layer: str | None, baseline_of: Callable[[LoadedModel], Baseline]
) -> tuple[Network, Baseline | None]:
    """Returns the layer list of the part after the named layer, and its baseline.

    If that part cannot be run by itself, the whole model's layer list is cut. There is then no baseline.
    """
    if isinstance(loaded_model.model, Stepwise):
        problem = "--from cannot start inside a step graph, since its states carry the signal past any layer"
        raise RfcliError(f"{loaded_model.name}: {problem}. Check the model that runs on a whole sequence")
    trace = with_settled_roles(first_trace(loaded_model, Settings()))
    whole, (index, call) = analyse(trace.network), _layer_and_call(trace, name)
    if index == INPUT:  # The input itself, or a module that hands it on as it is.
        baseline = baseline_of(trace.noting(f"{name} is the input as it is, so all of the model counts.").loaded_model)
        return baseline.trace.network, baseline
    start = _traced_start(trace, whole, index, name, layer)
    with without_fast_paths():
        axes = axes_in_tensor(trace, whole, index, call) if call else None
        swapped = _swapped(trace, index, call, axes) if call and axes else None
    if axes == {}:
        raise has_no_positions(trace.network, name)
    if not (call and axes and swapped):
        with quietly():
            return _cut(baseline_of(trace.loaded_model), name, layer, _obstacle(trace, index, name, call)), None

    try:
        with quietly():
            baseline = baseline_of(swapped)
    except NoOutput:
        raise feeds_nothing(loaded_model.name, name, layer) from None
    start = replace(start, jumps=tuple(axes[axis].jump if axis in axes else None for axis in start.input_axes))
    if any(isinstance(given, FrontInput) and _marks_padding(given.inner) for given in swapped.inputs):
        start = start.leaving_out("the model's masks and lengths mark no padding")
    if index is not None and not trace.has_graph_break:
        start = with_unswapped_paths(start, trace, whole, index, baseline)
    if TIME in axes:
        start = with_remainders(start, baseline, _within_one_hop(trace.loaded_model, call, baseline))
    network = baseline.trace.network
    params = total(*(each.params for each in network.layers))
    return replace(network, params=params, start=with_measured_bypasses(baseline, start, [GIVEN])), baseline


def _layer_and_call(trace: Trace, name: str) -> tuple[int | None, ModuleResult | None]:
    """Finds the name in the layer list and in the model. The list lacks it if the trace lost the signal before it."""
    call = named_call(trace.loaded_model, name)
    try:
        index = start_layer(trace.network, name)
    except RfcliError:
        if call is None:
            raise
        return None, call
    return index, call or call_of_layer(trace, index, name)


def _traced_start(trace: Trace, whole: Analysis, index: int | None, name: str, layer: str | None) -> Start:
    """Describes the start by the trace. The paths of the model's further inputs are left to the running model."""
    first, *others = trace.loaded_model.inputs
    untraced = Start(name, whole.network.axes, (None,) * len(whole.network.axes))
    if index is None or trace.has_graph_break:  # A value that has left PyTorch may come back anywhere.
        return untraced.leaving_out(UNTRACED)
    start = start_at(whole, index, name, layer)
    if not (start.bypasses and any(given.axes and not given.is_separate for given in others)):
        return start
    inputs = (first, *(replace(given, is_separate=bool(given.axes)) for given in others))
    try:
        with quietly():
            alone = analyse(trace_layers(replace(trace.loaded_model, inputs=inputs), trace.settings).network)
        return replace(start, bypasses=start_at(alone, start_layer(alone.network, name), name, layer).bypasses)
    except RfcliError:  # The layer reads only those further inputs.
        return start


def _swapped(
    trace: Trace, index: int | None, call: ModuleResult, axes: Mapping[str, AxisInTensor]
) -> LoadedModel | None:
    """Returns the model with the module's result as its first input; None if that has no dimension for the rows."""
    loaded_model = _in_whole_hops(trace.loaded_model, call, axes.get(TIME))
    letters = {each.dim: _LETTERS[axis] for axis, each in axes.items()}
    if loaded_model.rows:
        if (rows := batch_dim(loaded_model.runnable, call, list(letters))) is None:
            return None
        letters[rows] = "N"
    (result,) = run_untraced(loaded_model.runnable, loaded_model.runnable.samples(), [call])
    (shape,) = (loaded_model.narrowed and shapes_at(loaded_model, [call])) or [tuple(result.shape)]
    first = Input(shape, "".join(letters.get(dim, "C") for dim in range(len(shape))), result.dtype)
    first = replace(first, example=result) if first.is_whole else first  # The codes that the model is known to take.
    links = tuple(
        AxisSizes(axis, loaded_model.inputs[0].axes[axis], shape[each.dim], each.jump)
        for axis, each in axes.items()
        if each.jump and each.grows
    )
    after = set(descendants(trace.network, index)[1:]) if index is not None else None
    in_front = (each.name for at, each in enumerate(trace.network.layers) if at and (after is None or at not in after))
    narrowed = tuple((dim, size) for dim, size in enumerate(result.shape) if size != shape[dim])
    arguments = loaded_model.arguments
    args, kwargs = map_only(Slot, lambda slot: Slot(slot.index + 1), (arguments.args, dict(arguments.kwargs)))
    return replace(
        loaded_model,
        inputs=(first, *(_in_front(given, links, loaded_model.length) for given in loaded_model.inputs)),
        arguments=replace(arguments, args=args, kwargs=kwargs),
        swap=Swap(call.path, call.turn, tuple(in_front), narrowed, dim_order_of(result)),
        guessed_from=None,
        layout_is_guessed=False,
    )


def _in_whole_hops(loaded_model: LoadedModel, call: ModuleResult, time: AxisInTensor | None) -> LoadedModel:
    """Rounds the input to whole hops. An output that is cropped within the last hop would seem to be due later."""
    shapes = shapes_at(loaded_model.runnable, [call])
    if not (shapes and time and time.jump and time.jump.denominator == 1):
        return loaded_model
    whole = loaded_model.at(int(shapes[0][time.dim] * time.jump))
    return whole if shapes_at(whole.runnable, [call]) == shapes else loaded_model


def _within_one_hop(whole: LoadedModel, call: ModuleResult, baseline: Baseline) -> list[LoadedModel]:
    """Returns the baseline's call, and then others with the same swapped tensor, but a longer or shorter input."""
    swapped = baseline.trace.loaded_model
    first, own, *_ = swapped.inputs
    assert isinstance(own, FrontInput)
    hop = next((ceil(link.jump) for link in own.links if link.axis == TIME), 1)

    def shapes(length: int) -> list[Shape] | None:
        with without_fast_paths():
            return shapes_at(whole.at(length).runnable, [call])

    def at(length: int) -> LoadedModel:
        inputs = (FrontInput.of(given, (), length) for given in whole.at(length).inputs)
        return replace(swapped, inputs=(first, *inputs))

    changes = sorted({change * sign for change in (1, hop // 2, hop - 1) for sign in (1, -1) if 0 < change < hop})
    lengths, usual = [own.length + change for change in changes if own.length + change > 0], shapes(own.length)
    return [at(length) for length in (own.length, *(length for length in lengths if shapes(length) == usual))]


def _marks_padding(given: Input) -> bool:
    return given.is_length or given.is_padding_mask


def _in_front(given: Input, links: tuple[AxisSizes, ...], length: int) -> Input:
    """Returns one of the model's own inputs as a further input of the part after the swap."""
    if not (given.axes or given.is_length):
        return given
    time = next((link for link in links if link.axis == TIME), None)
    has_a_rate = time and time.jump.denominator == 1 and time.at_input == time.swapped * time.jump
    if time and has_a_rate and _marks_padding(given) and given.axes.keys() <= {TIME}:
        # The scenarios can pad such a mask along with the swapped tensor.
        return replace(given, is_separate=not given.is_length, rates=((TIME, Fraction(given.rate * time.jump)),))
    return FrontInput.of(given, links, length)


def _obstacle(trace: Trace, index: int | None, name: str, call: ModuleResult | None) -> str:
    """Says why the part after the layer cannot be run by itself."""
    if call:
        return f"the result of {name} was not found with a dimension for each axis and one for the rows"
    network = trace.network
    earlier = [at for at in network.feeding([index or INPUT]) if at in network.group_outputs.values()]
    return f"{name} is no module's result" + (f", as {network.title_of(earlier[-1])} before it is" if earlier else "")


def _cut(baseline: Baseline, name: str, layer: str | None, obstacle: str) -> Network:
    """Cuts the layer list of the whole model, unless what comes after the layer rests on more than its steps."""
    trace, network = baseline.trace, baseline.trace.network
    index = start_layer(network, name) if network.has(name) and not trace.has_graph_break else None
    if index is None or any(network.layers[after].measured_length_fns for after in descendants(network, index)):
        raise RfcliError(f"{network.name}: --from cannot start there, since {obstacle}")
    start = replace(start_at(baseline.analysis, index, name, layer), obstacle=obstacle)
    if any(given.is_separate and given.is_signal for given in trace.loaded_model.inputs):
        start = start.leaving_out("the paths of the further inputs are not followed")
    return network_after(baseline.analysis, index, start)
