"""Loads an ONNX file as a model, and works out its inputs, states and layout from the graph and the options."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from rfcli.errors import Place, RfcliError, listing, suggest
from rfcli.frontends.onnx.audit import audit
from rfcli.frontends.onnx.chunks import frame_of, outputs_per_call, stream_of, usual_chunks
from rfcli.frontends.onnx.file import read_onnx
from rfcli.frontends.onnx.graph_builder import dependents_of
from rfcli.frontends.onnx.layouts import evidence_for, step_layout, time_first_layout, whole_layout
from rfcli.frontends.onnx.lowered_model import Opaque
from rfcli.frontends.onnx.metadata import StreamMetadata
from rfcli.frontends.onnx.model import GraphCall, StepGraph, WholeCall
from rfcli.frontends.onnx.ports import Port, given_values, ports_of, trial_inputs, with_batch_dims
from rfcli.frontends.onnx.runtime import Runtime
from rfcli.frontends.onnx.sizes import require_computed_sizes
from rfcli.frontends.onnx.stated import metadata_of, stated_outputs, summary_of
from rfcli.frontends.onnx.states import caches_among, first_signal, hide_counters, paired
from rfcli.model.built import Built
from rfcli.model.isolation import borrowed
from rfcli.model.options import PerInput, TraceOptions
from rfcli.model.stepwise import StatedOutput
from rfcli.model.weights import randomise_zero_weights

T = TypeVar("T")
_OTHER_CHUNKS = "The options describe other chunks than its metadata does, so no delay of its outputs is undone."


@dataclass
class _Opened:
    """A graph, with inputs that it accepts and its results on them. `signal` is the index of the main input."""

    call: GraphCall
    tensors: list[Tensor]
    signal: int
    results: dict[str, object]
    notes: list[str]
    metadata: StreamMetadata | None
    time_first: str | None
    """The signal's layout, if none is given and the graph recurs along its first dimension."""


def onnx_model(name: str, options: TraceOptions) -> tuple[Built, TraceOptions]:
    """Loads an ONNX file. Returns the model, and options that spell out each input's shape, layout and dtype."""
    opened = _opened(name, options)
    step = _step(opened, options)
    inputs = step.order[: len(step.order) - len(step.states)]
    ports, tensors = [opened.call.ports[index] for index in inputs], [opened.tensors[index] for index in inputs]
    shapes_given = _by_port(options.shape, opened.call.ports, opened.signal, "--shape")
    has_shape = bool(options.examples) or ports[0].name in shapes_given
    is_stream = bool(options.hop or step.states or opened.metadata)
    chunks = usual_chunks(step, ports, tensors, options.chunk) if is_stream and not has_shape else tensors
    if (
        any(0 in state.shape for state in step.states)
        and ports[0].open_lengths
        and not (options.hop or opened.metadata)
    ):
        # A mask or positions that span the past would have to grow from call to call, and only its caller knows how.
        has_open_inputs = any(port.open_lengths for port in ports[1:])
        is_stream = not has_open_inputs and outputs_per_call(step, chunks, 1) > 0
    tensors = chunks if is_stream else tensors
    given_layouts = _given_layouts(options, opened.call.ports, opened.signal, opened.metadata)
    layout = given_layouts.get(ports[0].name) or opened.time_first
    layout = layout or _layout(name, step, tensors, opened.signal, is_stream=is_stream)

    notes, shapes = list(opened.notes), [tuple(tensor.shape) for tensor in tensors]
    if ports[0].name not in given_layouts and layout not in ("NT", "NCT", "NCHW"):
        notes.append(f"The input {ports[0]} is taken as {layout}; --layout sets that.")
    if ports[0].open_lengths and not has_shape:
        notes.append(f"The input {ports[0]} is given the shape {','.join(map(str, shapes[0]))}; --shape sets it.")
    layouts = {ports[0].name: layout} | {
        port.name: given_layouts[port.name] for port in ports[1:] if port.name in given_layouts
    }
    built = Built(
        WholeCall(step, layout.index("N") if "N" in layout else None),
        layout_is_guessed=ports[0].name not in given_layouts and "T" not in layout and not is_stream,
    )
    stated = _stated(opened, step, layout, options.hop)
    if opened.metadata:
        notes.append(summary_of(opened.metadata) if stated else _OTHER_CHUNKS)
    elif step.states:
        pairs = listing(f"{state.output} to {state.input}" for state in step.states[:3])
        pairs += ", and so on" * bool(step.states[3:])
        notes.append(f"This is a step graph, which hands {pairs}; --state INPUT=OUTPUT corrects that.")
    if is_stream:
        stream = stream_of(step, ports, tensors, layouts, options, has_shape=has_shape, stated=stated)
        frame = None if ports[0].name in given_layouts else frame_of(tensors[0], layout, step)
        built = replace(built, model=stream.model, guessed_frame=frame, left_out=tuple(stream.left_out))
        shapes, layouts, notes = stream.shapes, stream.layouts, notes + stream.notes
    elif step.states:
        built = replace(built, left_out=("only a first call, with an empty past",))
    described = replace(
        options,
        shape=tuple((port.name, shape) for port, shape in zip(ports, shapes)),
        layout=tuple(layouts.items()),
        dtype=tuple((port.name, str(port.dtype)) for port in ports),
        call_arg={},
        examples=None if is_stream else options.examples,
    )
    built.model.eval()  # Otherwise each run would set the mode of every node, and put it back.
    return replace(built, notes=tuple(notes)), described


def onnx_step(name: str, options: TraceOptions) -> StepGraph:
    """Loads an ONNX file as the streaming version of another model."""
    return _step(_opened(name, options), options)


def _stated(opened: _Opened, step: StepGraph, layout: str, hop: int | None) -> tuple[StatedOutput, ...]:
    """Returns the timing that the metadata gives the outputs, unless the user's options cut the signal another way."""
    metadata, signal = opened.metadata, opened.call.ports[opened.signal].name
    if not metadata or signal not in metadata.signals:
        return ()
    if layout.find("T") != metadata.layouts[signal].index("T") or hop not in (None, metadata.hop):
        return ()
    return stated_outputs(metadata, opened.results, step.outputs, Place(opened.call.runtime().file.name))


def _given_layouts(
    options: TraceOptions, ports: Sequence[Port], signal: int, metadata: StreamMetadata | None
) -> dict[str, str]:
    """Returns the layouts that the user or else the metadata gives, by input name."""
    return (metadata.layouts if metadata else {}) | _by_port(options.layout, ports, signal, "--layout")


def _step(opened: _Opened, options: TraceOptions) -> StepGraph:
    states = paired(opened.call, opened.tensors, opened.results, options.pairs, opened.signal, opened.metadata)
    step = StepGraph(opened.call, states, opened.signal)
    hide_counters(step)
    return step


def _opened(name: str, options: TraceOptions) -> _Opened:
    """Reads and lowers a file, finds inputs that it runs on, and checks the converters against onnxruntime."""
    if options.arg or options.dtype:
        raise RfcliError(
            "the file holds a built model with its types, so it takes no --arg and no --dtype", Place(name)
        )
    file = read_onnx(name)
    declared = ports_of(file)
    require_computed_sizes(file)
    metadata = metadata_of(file, declared)
    given, notes = given_values(file, declared, options.call_arg)
    ports = [port for port in declared if port.name not in given]
    outputs = [value.name for value in file.model.graph.output]
    signal = first_signal(ports, outputs, options.pairs, metadata.signals if metadata else ())
    layouts = _given_layouts(options, ports, signal, metadata)
    call = GraphCall(Runtime(file), ports, given)
    shapes = _by_port(options.shape, ports, signal, "--shape")
    if options.examples:
        by_order = tuple((None, tuple(example.shape)) for example in options.examples[0])
        shapes = _by_port(
            (*by_order, *((key, tuple(example.shape)) for key, example in options.examples[1].items())),
            ports,
            signal,
            "--shape",
        )
    time_first = None if ports[signal].name in layouts else time_first_layout(call, signal, shapes)
    call.ports = with_batch_dims(ports, signal, layouts | ({ports[signal].name: time_first} if time_first else {}))
    problem = ""
    for tensors in trial_inputs(call.ports, signal, shapes, file):
        try:
            results = call.native(tensors, call.graph.outputs)
        except Exception as error:
            reason = str(error).strip().splitlines()[0].rstrip(".")
            problem = problem or f"onnxruntime cannot run it on {list(tensors[signal].shape)}: {reason}"
            continue
        for node, reason in audit(call.graph, call.runtime(), call.feeds(tensors)).items():
            node.give_up(reason)
        return _Opened(call, tensors, signal, dict(zip(call.graph.outputs, results)), notes, metadata, time_first)
    if any(isinstance(module, Opaque) for module in call.modules()):  # Then that operator is the finding.
        with suppress(Exception), torch.no_grad():
            tensors = next(trial_inputs(call.ports, signal, shapes, file))
            lowered = dict(zip(call.graph.outputs, call.lowered(tensors)))
            return _Opened(call, tensors, signal, lowered, notes, metadata, time_first)
    raise RfcliError(
        problem + ". --shape NAME=SIZES sets an input's open dimensions" * any(port.open_dims for port in ports),
        Place(name),
    )


def _by_port(values: PerInput[T], ports: Sequence[Port], signal: int, option: str) -> dict[str, T]:
    """Returns an option's values by input name. Values without a name go by position, the signal first."""
    names = [ports[signal].name, *(port.name for index, port in enumerate(ports) if index != signal)]
    by_order = [value for name, value in values if name is None]
    if len(by_order) > len(names):
        raise RfcliError(f"{option} is given {len(by_order)} times, but the graph's inputs are {listing(names)}")
    for name in (name for name, _ in values if name and name not in names):
        hint = suggest(name, names, 1) or f" They are {listing(names)}."
        raise RfcliError(f"{option} names {name}, which is none of the inputs.{hint}")
    return dict(zip(names, by_order)) | {name: value for name, value in values if name}


def _layout(name: str, step: StepGraph, tensors: list[Tensor], signal: int, *, is_stream: bool) -> str:
    """Infers the signal's layout by perturbing it, and raises if the graph does not show it."""
    call, graph = step.call, step.call.runtime().file.model.graph
    states, port = {state.input for state in step.states}, call.ports[signal]
    of_states = dependents_of(graph, states) - dependents_of(graph, {port.name for port in call.ports} - states)
    of_caches = of_states & dependents_of(graph, caches_among(step))
    with borrowed(call):
        randomise_zero_weights(call, biases=False)
        evidence = evidence_for(
            call,
            step.in_order([*tensors, *(state.zeros(len(tensors[0])) for state in step.states)]),
            signal,
            of_states,
            of_caches,
        )
    if layout := (step_layout if is_stream else whole_layout)(tensors[0].shape, port.open_dims, evidence):
        return layout
    usual = {2: "NT or TC", 3: "NCT or NTC", 4: "NCHW, NHWC or NCFT"}.get(tensors[0].dim(), "NCTHW")
    raise RfcliError(
        f"the graph does not show where the axes of its input {port} lie; give --layout, such as {usual}", Place(name)
    )
