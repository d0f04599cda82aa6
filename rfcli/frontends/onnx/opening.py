"""From an ONNX file and the options to a model with its inputs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

import torch
from torch import Tensor

from rfcli.errors import Place, RfcliError, listing, suggest
from rfcli.frontends.onnx.auditing import audit
from rfcli.frontends.onnx.building import moved_by
from rfcli.frontends.onnx.file import read_onnx
from rfcli.frontends.onnx.interface import Port, given_values, ports_of
from rfcli.frontends.onnx.layouts import evidence_for, step_layout, whole_layout
from rfcli.frontends.onnx.model import Call, Cut, Step, Stream
from rfcli.frontends.onnx.runtime import Runtime
from rfcli.frontends.onnx.states import first_signal, paired
from rfcli.frontends.onnx.twin import Opaque
from rfcli.frontends.pytorch.harness.built import Built
from rfcli.frontends.pytorch.harness.state import borrowed
from rfcli.frontends.pytorch.harness.weights import wake
from rfcli.frontends.pytorch.options import PerInput, TraceOptions

T = TypeVar("T")

_WAVEFORM, _FRAMES, _SIDE, _VOXELS = (1920, 16000), (128, 1920), (224, 256), (32,)
"""The sizes that an open dimension is tried with."""
_CHUNKS = (512, 1, 8, 16, 128, 1920)
_FEWEST_STEPS, _MOST_STEPS = 16, 1024
_MOST_NODE_RUNS = 8_000


@dataclass
class _Opened:
    """A graph, with inputs that it runs on."""

    call: Call
    tensors: list[Tensor]
    signal: int
    results: dict[str, object]
    notes: list[str]


def onnx_model(name: str, options: TraceOptions) -> tuple[Built, TraceOptions]:
    """Opens a file. The options that it gives back describe the model's inputs in full."""
    opened = _opened(name, options)
    step = _step(opened, options)
    inputs = step.order[: len(step.order) - len(step.states)]
    ports, tensors = [opened.call.ports[index] for index in inputs], [opened.tensors[index] for index in inputs]
    grows = any(0 in state.shape for state in step.states) and any(ports[0].open_dims)
    is_stream = bool(step.states) and not grows
    if is_stream and not _by_port(options.shape, opened.call.ports, opened.signal, "--shape").get(ports[0].name):
        tensors = _shortest_chunks(step, ports, tensors)
    given = _by_port(options.layout, opened.call.ports, opened.signal, "--layout")
    layout = given.get(ports[0].name) or _layout(name, step, tensors, opened.signal, is_stream=is_stream)
    notes = opened.notes + [f"The input {ports[0]} is taken as {layout}; --layout sets that."] * (
        ports[0].name not in given and layout not in ("NT", "NCT", "NCHW")
    )
    shapes = [tuple(own.shape) for own in tensors]
    if ports[0].open_dims not in ([], [0]) and not options.shape:
        notes.append(f"The input {ports[0]} is given the shape {','.join(map(str, shapes[0]))}; --shape sets it.")
    model = Stream(step, 0, [], [], layout.index("N") if "N" in layout else None)
    if is_stream:
        model, shapes, layout = _stream(model, ports, tensors, layout, options)
    if step.states:
        pairs = listing(f"{own.output} to {opened.call.ports[own.input].name}" for own in step.states[:3])
        how = (
            f"It is run in chunks of {model.chunk}"
            if is_stream
            else "Only a first call, with an empty past, is checked"
        )
        pairs += ", and so on" * bool(step.states[3:])
        notes.append(f"This is a step graph, which hands {pairs}; --state INPUT=OUTPUT corrects that. {how}.")
    layouts = {port.name: given[port.name] for port in ports[1:] if port.name in given}
    described = replace(
        options,
        shape=tuple((port.name, shape) for port, shape in zip(ports, shapes)),
        layout=((ports[0].name, layout), *layouts.items()),
        dtype=tuple((port.name, str(port.dtype)) for port in ports),
        call_arg={},
    )
    return Built(
        model, notes=tuple(notes), layout_is_guessed=ports[0].name not in given and "T" not in layout
    ), described


def onnx_step(name: str, options: TraceOptions) -> Step:
    """Opens a file as the streaming version of another model."""
    return _step(_opened(name, options), options)


def _step(opened: _Opened, options: TraceOptions) -> Step:
    states = paired(opened.call.ports, opened.tensors, opened.results, options.pairs, opened.signal)
    return Step(opened.call, states, opened.signal)


def _opened(name: str, options: TraceOptions) -> _Opened:
    if options.arg or options.dtype:
        raise RfcliError(
            "the file holds a built model with its types, so it takes no --arg and no --dtype", Place(name)
        )
    file = read_onnx(name)
    declared = ports_of(file)
    given, notes = given_values(file, declared, options.call_arg)
    ports = [port for port in declared if port.name not in given]
    call, signal = Call(Runtime(file), ports, given), first_signal(ports, options.pairs)
    shapes = _by_port(options.shape, ports, signal, "--shape")
    if options.examples:
        by_order = tuple((None, tuple(own.shape)) for own in options.examples[0])
        shapes = _by_port(
            (*by_order, *((key, tuple(own.shape)) for key, own in options.examples[1].items())),
            ports,
            signal,
            "--shape",
        )
    problem, attempts = "", list(_attempts(ports, signal, shapes, name))
    for tensors in attempts:
        try:
            results = call.native(tensors, call.graph.outputs)
        except Exception as error:
            reason = str(error).strip().splitlines()[0].rstrip(".")
            problem = problem or f"onnxruntime cannot run it on {list(tensors[signal].shape)}: {reason}"
            continue
        for node, reason in audit(call.graph, call.runtime(), call.feeds(tensors)).items():
            node.give_up(reason)
        return _Opened(call, tensors, signal, dict(zip(call.graph.outputs, results)), notes)
    if any(isinstance(own, Opaque) for own in call.modules()):  # Then that operator is the finding.
        with suppress(Exception), torch.no_grad():
            return _Opened(call, attempts[0], signal, dict(zip(call.graph.outputs, call.twin(attempts[0]))), notes)
    raise RfcliError(
        problem + ". --shape NAME=SIZES sets an input's open dimensions" * any(port.open_dims for port in ports),
        Place(name),
    )


def _by_port(values: PerInput[T], ports: Sequence[Port], signal: int, option: str) -> dict[str, T]:
    names = [ports[signal].name, *(port.name for index, port in enumerate(ports) if index != signal)]
    by_order = [value for name, value in values if name is None]
    if len(by_order) > len(names):
        raise RfcliError(f"{option} is given {len(by_order)} times, but the graph's inputs are {listing(names)}")
    for name in (name for name, _ in values if name and name not in names):
        hint = suggest(name, names, 1) or f" They are {listing(names)}."
        raise RfcliError(f"{option} names {name}, which is none of the inputs.{hint}")
    return dict(zip(names, by_order)) | {name: value for name, value in values if name}


def _attempts(
    ports: Sequence[Port], signal: int, shapes: dict[str, tuple[int, ...]], name: str
) -> Iterator[list[Tensor]]:
    """Yields inputs to try: with each usual size for the signal's open dimensions, and for those of the others."""
    for port in ports:
        shape = shapes.get(port.name)
        if shape is None and port.dims is None:
            raise RfcliError(
                f"it declares no shape for its input; give one, as in --shape {port.name}=1,4,128", Place(name)
            )
        if shape and not port.takes(shape):
            raise RfcliError(f"--shape {','.join(map(str, shape))} does not fit its input {port}", Place(name))
    main = ports[signal]
    dims, stretchy = main.dims or (), [dim for dim in main.open_dims if dim or len(main.dims or ()) == 1]
    features = prod(own for own in dims if isinstance(own, int))
    is_waveform = main.dtype.is_floating_point and features <= 2 and len(dims) <= 3
    sizes = {1: _WAVEFORM if is_waveform else _FRAMES, 2: _SIDE}.get(len(stretchy), _VOXELS)
    for size in (*sizes, 1) if stretchy and main.name not in shapes else sizes[:1]:
        shape = shapes.get(main.name) or tuple(
            own if isinstance(own, int) else size if dim in stretchy else 1 for dim, own in enumerate(dims)
        )
        symbols = {own: length for own, length in zip(dims, shape) if own and isinstance(own, str)}
        longest = max((shape[dim] for dim in stretchy), default=1)
        for rest in dict.fromkeys([1, longest, 0]):
            each = (shapes.get(port.name) or _filled(port, symbols, longest, rest) for port in ports)
            yield [_noise(port, shape if port is main else own, longest) for port, own in zip(ports, each)]


def _filled(port: Port, symbols: dict[str, int], longest: int, rest: int) -> tuple[int, ...]:
    """Sizes a further input's open dimensions: as the signal's of the same name, and else as `rest`."""

    def size(dim: int, own: int | str) -> int:
        is_a_length = rest == 0 and not port.dtype.is_floating_point  # A mask spans the signal and an empty past.
        return (
            own if isinstance(own, int) else symbols.get(own) or (1 if dim == 0 else longest if is_a_length else rest)
        )

    return tuple(size(*own) for own in enumerate(port.dims or ()))


def _noise(port: Port, shape: Sequence[int], length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    if port.dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(port.dtype)
    return torch.full(shape, length if len(shape) == 1 and re.search("len", port.name) else 1).to(port.dtype)


def _shortest_chunks(step: Step, ports: Sequence[Port], tensors: list[Tensor]) -> list[Tensor]:
    """Shrinks an open length to that of a usual chunk."""
    stretchy = [dim for dim in ports[0].open_dims if dim]
    for size in _CHUNKS[tensors[0].numel() > 2 * max(tensors[0].shape) :] if len(stretchy) == 1 else ():
        length = tensors[0].shape[stretchy[0]]
        shapes = (
            [size if dim in port.open_dims and own == length else own for dim, own in enumerate(tensor.shape)]
            for port, tensor in zip(ports, tensors)
        )
        chunks = [_noise(port, shape, size) for port, shape in zip(ports, shapes)]
        with suppress(Exception):
            if all(
                own.numel() for own in step(*chunks, *(state.zeros() for state in step.states))[: len(step.results)]
            ):
                return chunks
    return tensors


def _layout(name: str, step: Step, tensors: list[Tensor], signal: int, *, is_stream: bool) -> str:
    call, graph = step.call, step.call.runtime().file.model.graph
    states, port = {call.ports[own.input].name for own in step.states}, call.ports[signal]
    of_states = moved_by(graph, states) - moved_by(graph, {own.name for own in call.ports} - states)
    with borrowed(call) as protect:
        wake(call, protect, biases=False)
        evidence = evidence_for(
            call, step.in_order([*tensors, *(own.zeros() for own in step.states)]), signal, of_states
        )
    if layout := (step_layout if is_stream else whole_layout)(tensors[0].shape, port.open_dims, evidence):
        return layout
    usual = {2: "NT or TC", 3: "NCT or NTC", 4: "NCHW, NHWC or NCFT"}.get(tensors[0].dim(), "NCTHW")
    raise RfcliError(
        f"the graph does not show where the axes of its input {port} lie; give --layout, such as {usual}", Place(name)
    )


def _stream(
    single: Stream, ports: Sequence[Port], chunks: list[Tensor], layout: str, options: TraceOptions
) -> tuple[Stream, list[tuple[int, ...]], str]:
    """Makes the model that runs a step graph on a signal long enough to fill its caches."""
    step, main = single.step, chunks[0]
    if len(layout) != main.dim():
        raise RfcliError(f"--layout {layout} has {len(layout)} letters for a shape of {main.dim()} dimensions")
    cut = Cut(layout.index("T")) if "T" in layout else Cut(main.dim(), is_added=True)
    size = 1 if cut.is_added else main.shape[cut.dim]
    # A further input that is shaped like the chunk comes with each chunk. Any other stays the same.
    cuts = [cut if own.dim() == main.dim() and (cut.is_added or own.shape[cut.dim] == size) else None for own in chunks]
    outputs = step(*chunks, *(state.zeros() for state in step.states))[: len(step.results)]
    joins = [_join(own, main, cut, size) for own in outputs]
    steps = _steps_to_fill(step, chunks)

    def whole(chunk: Tensor, own: Cut | None) -> tuple[int, ...]:
        if own is None or own.is_added:
            return (*chunk.shape, *(steps,) * bool(own))
        return tuple(length * steps if dim == own.dim else length for dim, length in enumerate(chunk.shape))

    return Stream(step, size, cuts, joins, single.batch), list(map(whole, chunks, cuts)), layout + "T" * cut.is_added


def _join(output: Tensor, chunk: Tensor, cut: Cut, size: int) -> Cut:
    """Finds the dimension along which the outputs of the steps follow each other."""
    if not cut.is_added and output.dim() == chunk.dim():
        made = output.shape[cut.dim]
        if made == size or (size > 1 and (size % made == 0 or made % size == 0) and size not in output.shape):
            return cut
    alike = [dim for dim in range(1, output.dim()) if output.shape[dim] == size > 1]
    return Cut(alike[-1]) if alike else Cut(output.dim(), is_added=True)


def _steps_to_fill(step: Step, chunks: list[Tensor]) -> int:
    """Allows three times as many steps as the states remember a chunk. A recurrence gets what is affordable."""
    nodes = sum(1 for _ in step.modules())
    most = max(_FEWEST_STEPS, min(_MOST_STEPS, _MOST_NODE_RUNS // nodes))
    deepest = sum(max(state.shape, default=1) for state in step.states)
    other = [own * 3 + 1 if own.is_floating_point() else torch.zeros_like(own) for own in chunks]
    with borrowed(step) as protect:
        wake(step, protect, biases=False)
        states = [step(*first, *(own.zeros() for own in step.states))[len(step.results) :] for first in (chunks, other)]
        for steps in range(1, min(deepest, most // 3) + 1):
            if all(map(torch.equal, *states)):
                return max(_FEWEST_STEPS, 3 * steps + 8)
            states = [step(*chunks, *own)[len(step.results) :] for own in states]
    return max(_FEWEST_STEPS, min(most, 3 * deepest, 3 * _FEWEST_STEPS))
