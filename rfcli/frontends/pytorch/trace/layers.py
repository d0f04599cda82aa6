"""Traces a model along its axes, and gives its layer list."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from rfcli.errors import Place, RfcliError
from rfcli.frontends.pytorch.trace.branches.conditions import Answers
from rfcli.frontends.pytorch.trace.flow.layer_plan import GaveUp
from rfcli.frontends.pytorch.trace.flow.output_layers import Reversed, joined_levels, output_layer
from rfcli.frontends.pytorch.trace.flow.pending_layers import Fitting, Operation, PendingLayer
from rfcli.frontends.pytorch.trace.flow.positions import Codes
from rfcli.frontends.pytorch.trace.hook_points import Placed
from rfcli.frontends.pytorch.trace.layer_names import exits_of_groups, group_outputs, layer_for, named_layers
from rfcli.frontends.pytorch.trace.path_search import record
from rfcli.frontends.pytorch.trace.recorder import Recorder
from rfcli.frontends.pytorch.trace.recording import Recording
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.inputs import Input, other_layout
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import Returned
from rfcli.model.sandbox import quietly
from rfcli.model.stepwise import Stepwise
from rfcli.network import INPUT, TIME, Layer, Network, NetworkInput, NoPattern, Output, Reach, Role, Unknown

_UNFITTED_SCAN = (NoPattern, Reversed)
"""The unknown steps that a scan along flattened axes may come out as."""


class NoOutput(RfcliError):
    """Nothing that the model returns depends on its input."""


@dataclass(frozen=True)
class Trace:
    """A model's layer list, with what else the run has shown."""

    loaded_model: LoadedModel
    """The model, with its inputs as the run has shown them to be."""
    settings: Settings
    network: Network
    returned: tuple[Placed, ...]
    """Where each output of the network can be watched."""
    hook_points: dict[int, Placed]
    """Where each layer's tensor can be watched in an untraced run."""
    soft_masks: dict[int, tuple[float, float]]
    """By layer: a fill that masks only while the scores are small, and the largest score."""
    training_statistics: tuple[Layer, ...]
    """The norms that take statistics along the axis in training mode."""
    written_out_norms: frozenset[tuple[str, Place | None]]
    """The operators that take such statistics for other norms than PyTorch's own, each with its line."""
    relied_on: frozenset[str]
    """The buffers that were taken as constant."""
    caches: list[str]
    """The parts of the result that are not judged."""
    calls: int
    """How many operators ran on tensors that depend on the input."""
    incidental_answers: Answers
    """The answers to the branch conditions that only a padding mask or a random draw decides."""
    routes: bool
    """Whether the model sorts or picks rows by their values, and puts them back."""
    works_in_pieces: bool
    """Whether the model loops over pieces of the signal, and single pieces have become layers."""
    has_graph_break: bool

    def noting(self, note: str) -> "Trace":
        """Returns the trace with a note for the user, which later traces of its loaded model keep."""
        if note in self.network.notes:
            return self
        loaded_model = replace(self.loaded_model, notes=(*self.loaded_model.notes, note))
        return replace(
            self, loaded_model=loaded_model, network=replace(self.network, notes=(*self.network.notes, note))
        )


def trace_layers(loaded_model: LoadedModel, settings: Settings) -> Trace:
    """Traces a model with the usual fitting; and with more patient ones, if that leaves a layer without a pattern."""
    if isinstance(loaded_model.model, Stepwise):
        return _traced(loaded_model, settings)
    axes = list(loaded_model.inputs[0].axes)
    if loaded_model.segments:
        settings = replace(settings, fitting=Fitting.exactly(axes))
    usual = _traced_unless_given_up(loaded_model, settings)
    loaded_model, has_given_up = usual.loaded_model if usual else loaded_model, usual is None
    for fitting in _other_fittings(usual, settings.fitting, axes):
        with quietly(), suppress(RfcliError):  # Following single elements may pass a limit.
            other = _traced_unless_given_up(loaded_model, replace(settings, fitting=fitting))
            if other and not _has_step(other.network, _UNFITTED_SCAN if fitting.scans else NoPattern):
                return other
            has_given_up |= other is None
    if usual and not has_given_up:
        return usual
    with quietly():
        return trace_layers(loaded_model, replace(settings, may_give_up=False))


def _other_fittings(usual: Trace | None, tried: Fitting, axes: list[str]) -> list[Fitting]:
    """Lists the fittings that may do better than the one that was tried, the cheapest first."""
    every, time = frozenset(range(len(axes))), frozenset([axes.index(TIME)] if TIME in axes else [])
    lacks_a_pattern = usual is None or _has_step(usual.network, NoPattern)
    lists = [every - time, every] if lacks_a_pattern else [every - time]
    if usual and tried.exact:
        fittings = []
    elif usual and usual.works_in_pieces:
        fittings = [Fitting(listed, waits=time) for listed in lists]
    elif lacks_a_pattern:
        fittings = [Fitting(listed, waits=waits) for listed in lists for waits in (frozenset(), time)]
    else:
        fittings = []
    if len(axes) > 1 and not tried.exact and (usual is None or _has_step(usual.network, _UNFITTED_SCAN)):
        # A table would list a scan too, but only at this size. Along time, a loop over pieces is likelier.
        fittings.insert(len(fittings) if time else 0, Fitting(scans=every - time))
    return [fitting for fitting in dict.fromkeys(fittings) if fitting != tried]


def _traced_unless_given_up(loaded_model: LoadedModel, settings: Settings) -> Trace | None:
    try:
        return _traced(loaded_model, settings)
    except GaveUp:
        return None


def _has_step(network: Network, kind: type[Unknown] | tuple[type[Unknown], ...]) -> bool:
    layers = (network.layers[index] for index in network.feeding(output.layer for output in network.outputs))
    return any(isinstance(step, kind) for layer in layers for edge in layer.edges for step in edge.steps)


def _traced(loaded_model: LoadedModel, settings: Settings) -> Trace:
    stream = loaded_model.model if isinstance(loaded_model.model, Stepwise) else None
    if stream:
        from rfcli.frontends.pytorch.trace.stateful import record_stream  # It imports networkx, which is slow.

        recording = record_stream(loaded_model, settings)
    else:
        recording = record(loaded_model, settings)
    loaded_model, recorder, main = recording.loaded_model, recording.recorder, recording.loaded_model.inputs[0]
    ends, pending_layers = _ends(recording, settings), recorder.pending.layers
    shape = tuple(size for size, letter in zip(main.shape, main.layout) if letter != "N")
    kept = [*(pending_layer for pending_layer, _ in ends.values()), *recorder.module_outputs.values()]
    layers = named_layers(
        pending_layers, kept, shape, main.batch, loaded_model.swap.names_in_front if loaded_model.swap else ()
    )
    # What runs after a graph break may be no layer's work.
    if not recorder.routing.costs_are_known or recorder.pending.graph_break is not None:
        layers[INPUT] = replace(layers[INPUT], macs=None)
    position = {pending_layer: index for index, pending_layer in enumerate(layers)}
    network = Network(
        name=loaded_model.name,
        axes=tuple(main.axes),
        layers=tuple(layers.values()),
        outputs=tuple(
            Output(name if len(ends) > 1 else layers[pending_layer].name, position[pending_layer])
            for name, (pending_layer, _) in ends.items()
        ),
        params=sum(parameter.numel() for parameter in loaded_model.model.parameters()) + recorder.float_forms.params,
        syntax="python",
        group_outputs=group_outputs(
            loaded_model.model,
            {path: position[pending_layer] for path, pending_layer in recorder.module_outputs.items()},
        ),
        module_calls=exits_of_groups(
            list(layers.values()), [position[pending_layer] for pending_layer, _ in ends.values()]
        )
        if recorder.is_foreign
        else {
            path: tuple(None if pending_layer is None else position.get(pending_layer) for pending_layer in calls)
            for path, calls in recorder.module_calls.items()
            if calls[1:] and path and set(calls) != {INPUT}
        },
        is_exported=recorder.is_foreign,
        call_length=stream.chunking.chunk if stream else None,
        reads_further_in_longer_chunks=bool(stream and stream.chunking.lookahead_grows),
        least_latency=stream.chunking.wait if stream else 0,
        notes=(*loaded_model.notes, *loaded_model.gpu.notes),
        inputs=tuple(map(_network_input, loaded_model.inputs, count(1))),
        time_dim=main.layout.index("T")
        if TIME in main.axes and not (stream and stream.chunking.is_one_frame)
        else None,
        element_bytes=next(
            (
                parameter.element_size()
                for parameter in loaded_model.model.parameters()
                if parameter.is_floating_point()
            ),
            4,
        ),
    )
    if loaded_model.layout_is_guessed and _mixes_time_at_once(network) and (hint := other_layout(main)):
        network = replace(network, notes=(*network.notes, f"{network.layers[1].name} mixes the time axis away. {hint}"))
    hook_points: dict[int, Placed] = {
        position[at]: placed for at, placed in recorder.hook_points.by_layer.items() if at in position
    }
    hook_points |= {
        position[pending_layer]: (Returned(name), codes)
        for name, (pending_layer, codes) in ends.items()
        if name in recording.results or not codes
    }

    def layer_of(operation: Operation) -> int:
        """Returns the layer that has its work, or the next that was kept."""
        pending_layer = operation.pending_layer or 0
        while pending_layer not in position and (successor := pending_layers[pending_layer].successor):
            pending_layer = successor
        return position.get(pending_layer, INPUT)

    soft = (operation for operation in recorder.operations if operation.soft_mask)
    return Trace(
        loaded_model,
        settings,
        network,
        tuple((Returned(name), codes) for name, (_, codes) in ends.items()),
        hook_points,
        {layer_of(one): one.soft_mask for one in sorted(soft, key=_closeness) if one.soft_mask},
        tuple(map(layer_for, recorder.statistics.found)),
        frozenset(recorder.statistics.written_out),
        frozenset(recorder.constants.relied_on),
        recording.caches,
        len(recorder.operations),
        recorder.conditions.incidental_answers,
        any(order.is_put_back for order in recorder.routing.orders.all),
        _works_in_pieces(recorder, layers),
        recorder.pending.graph_break is not None,
    )


def _network_input(given: Input, number: int) -> NetworkInput:
    is_signal = given.is_signal or number == 1 or bool(given.axes and given.option_name and not given.is_constant)
    axes = tuple(given.axes.items())
    return NetworkInput(
        given.title(number), axes, is_signal, given.is_separate, given.rate, given.option_name, given.is_free
    )


def _works_in_pieces(recorder: Recorder, kept: Collection[int]) -> bool:
    """Whether some work ran on several pieces of the signal, and that on a single piece has become a layer."""
    turns = Counter(
        (operation.caller.path, operation.place) for operation in recorder.operations if operation.on_a_piece
    )

    def is_a_turn(pending_layer: PendingLayer) -> bool:
        if (operation := pending_layer.operation) is None:
            return False
        has_others = bool(pending_layer.piece_of) and recorder.pending.failures[operation.caller, operation.name] > 1
        return has_others or turns[operation.caller.path, operation.place] > 1

    return recorder.pending.has_rough_loop or any(is_a_turn(recorder.pending.layers[index]) for index in kept)


def _closeness(operation: Operation) -> float:
    fill, score = operation.soft_mask or (1, 0)
    return abs(score / fill)


def _ends(recording: Recording, settings: Settings) -> dict[str, tuple[int, tuple[Codes, ...] | None]]:
    """Returns the pending layer behind each output that depends on the input."""
    recorder, axes = recording.recorder, list(recording.loaded_model.inputs[0].axes)
    ends: dict[str, tuple[int, tuple[Codes, ...] | None]] = {}
    for name, (dep_map, operation) in recording.results.items():
        if dep_map.terms and TIME not in axes and (levels := joined_levels(dep_map)):
            ends |= {
                f"{name}[{span}]": output_layer(recorder.builder, level, operation, None)
                for span, level in levels.items()
            }
        elif dep_map.terms:
            time = (axes.index(TIME), settings.time_dims[name]) if name in settings.time_dims else None
            ends[name] = output_layer(recorder.builder, dep_map, operation, time)
        elif recorder.pending.graph_break is not None:
            ends[name] = recorder.pending.graph_break, None
    if not ends and recorder.pending.graph_break is not None:
        ends["output"] = recorder.pending.graph_break, None
    if not ends:
        raise NoOutput(f"{recording.loaded_model.name} returns no tensor that depends on its input")
    return ends


def _mixes_time_at_once(network: Network) -> bool:
    if network.time_axis is None or len(network.layers) == 1:
        return False
    first = network.layers[INPUT + 1]
    mixes = any(edge.steps[network.time_axis].reach >= Reach.GLOBAL for edge in first.edges)
    return mixes and first.role in (Role.DENSE, Role.PRODUCT, Role.CONVOLUTION, Role.NORM, Role.RECURRENCE)
