"""Turns a solved step function into the layers that a trace of the whole stream would give."""

from copy import copy
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial

import numpy as np

from rfcli.errors import Place, RfcliError
from rfcli.frontends.pytorch.trace.flow.arrays import along_dim, everywhere
from rfcli.frontends.pytorch.trace.flow.call_tables import TableBuilder
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, Shape
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.patterns import plainest
from rfcli.frontends.pytorch.trace.flow.pending_layers import (
    ModuleCall,
    Operation,
    PendingLayer,
    PendingNetwork,
    uncounted,
)
from rfcli.frontends.pytorch.trace.flow.positions import EMPTY, Positions, solid
from rfcli.frontends.pytorch.trace.flow.terms import Term
from rfcli.frontends.pytorch.trace.hook_points import HookPoints
from rfcli.frontends.pytorch.trace.recording import Recording
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.frontends.pytorch.trace.stateful.one_call import TracedCall, trace_one_call
from rfcli.frontends.pytorch.trace.stateful.output_time import rows_along, time_dim_of
from rfcli.frontends.pytorch.trace.stateful.solver import Extent, Solver, StreamLayer
from rfcli.frontends.pytorch.trace.stateful.start_up import StartUp, start_up_of
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.outputs import picked
from rfcli.model.stepwise import Chunking, StatedOutput, Stepwise, TimeDim
from rfcli.network import INPUT, SAME, Edge, Gather, Global, LocalStep, Resample, Scan, Transposed, Unknown, Window


@dataclass(frozen=True)
class _Output:
    layer: int
    shape: Shape
    """The output's shape in one call, until it is scaled to the whole stream."""
    time: TimeDim
    operation: Operation


@dataclass(frozen=True)
class _Solved:
    """The layers of a stream, with the sizes and the costs of one call."""

    call: TracedCall
    layers: list[PendingLayer]
    outputs: dict[str, _Output]
    module_outputs: dict[str, int]
    overhangs: list[int]
    """For each layer, the extra steps that the last call computes from the overlap between chunks."""
    start_up: StartUp


def record_stream(loaded_model: LoadedModel, settings: Settings) -> Recording:
    """Returns the recording that a trace of the whole stream would give. Only one call is traced, for any length."""
    stream = loaded_model.model
    assert isinstance(stream, Stepwise)
    key = stream.chunking, loaded_model.rows, loaded_model.scenario.padding, settings.scale
    if key not in settings.lessons.streams:
        settings.lessons.streams[key] = _solved(loaded_model, stream, settings)
    solved: _Solved = settings.lessons.streams[key]

    calls, recorder = stream.chunking.calls(loaded_model.length), copy(solved.call.recording.recorder)
    if not calls:
        raise RfcliError(f"{loaded_model.name} takes chunks of {stream.chunking.chunk}")
    first = replace(solved.layers[INPUT], size=(loaded_model.length,))
    recorder.pending = PendingNetwork(
        [first, *map(partial(_scaled_to_calls, calls), solved.layers[1:], solved.overhangs[1:])]
    )
    recorder.builder, recorder.hook_points = (
        LayerBuilder(recorder.pending),
        HookPoints(recorder.dep_maps, recorder.pending),
    )
    recorder.module_outputs = solved.module_outputs
    judged = {f"output[{name!r}]": name for name in solved.outputs}
    if loaded_model.pick is not None:
        judged = {"output": picked({name: name for name in solved.outputs}, loaded_model.pick)}

    def whole(name: str) -> _Output:
        output, stated = _after_calls(solved.outputs[name], calls), stream.chunking.aligned.get(name)
        return _aligned(output, stated, solved.start_up, loaded_model, recorder.pending) if stated else output

    ends = {key: whole(name) for key, name in judged.items()}
    results = {key: (_dep_map(end, recorder.builder), end.operation) for key, end in ends.items()}
    model = Stepwise(stream.step, stream.chunking, {name: end.time for name, end in solved.outputs.items()})
    inputs = [
        replace(learned, shape=given.shape) for given, learned in zip(loaded_model.inputs, recorder.inputs.described)
    ]
    return Recording(replace(loaded_model, model=model, inputs=tuple(inputs)), recorder, results, [])


def _solved(loaded_model: LoadedModel, stream: Stepwise, settings: Settings) -> _Solved:
    with stream.step.after_start_up():
        call, chunking = trace_one_call(loaded_model, settings), stream.chunking
    solver, recorder = Solver(call, chunking), call.recording.recorder
    solver.solve(term.layer for dep_map, _ in call.outputs.values() for term in dep_map.terms)
    stated = {output.name: output for output in chunking.stated}
    outputs = {
        name: _output(dep_map, operation, call, solver, chunking, stated.get(name))
        for name, (dep_map, operation) in call.outputs.items()
        if dep_map.terms or recorder.pending.graph_break is not None
    }
    later = {name: solver.layers[end.layer] for name, end in outputs.items()}
    start_up = start_up_of(loaded_model, settings, later)
    numbers = {layer: number for number, layer in enumerate(solver.layers)}
    new_indices = {
        old: numbers[layer] for layer, stream_layer in solver.layers.items() for old in (*stream_layer.absorbed, layer)
    }
    for operation in recorder.operations:
        operation.pending_layer = new_indices.get(operation.pending_layer or INPUT, len(numbers) - 1)
    layers = [_pending_layer(layer, solver, call.builder, chunking, numbers) for layer in solver.layers]
    outputs = {name: replace(end, layer=numbers[end.layer]) for name, end in outputs.items()}
    modules = {path: numbers[layer] for path, layer in recorder.module_outputs.items() if layer in numbers}
    return _Solved(call, layers, outputs, modules, [layer.overhang for layer in solver.layers.values()], start_up)


def _output(
    dep_map: DependencyMap,
    fallback: Operation,
    call: TracedCall,
    solver: Solver,
    chunking: Chunking,
    stated: StatedOutput | None,
) -> _Output:
    """Finds the layer that has one position for each step of an output, or makes it."""
    dim, pending = time_dim_of(dep_map, call, solver, chunking, stated), call.builder.pending
    time = TimeDim(dep_map.rank, is_added=True) if dim is None else TimeDim(dim)
    rows = rows_along(dep_map, () if dim is None else (dim,), solver)
    if chunking.hop < chunking.chunk and len(rows) > 1 and _covers_the_overlap(len(rows), chunking):
        problem = f"it returns {len(rows)} steps for a chunk of {chunking.chunk}, and so some for the overlap too"
        raise RfcliError(f"{call.recording.loaded_model.name}: {problem}. Crop those in the graph, or leave --hop out")
    if pending.graph_break is not None:
        rows = [{(pending.graph_break, Extent.WINDOW): solid(0, 1)}] * len(rows)

    layer = next(iter(rows[0]), (INPUT,))[0]
    as_it_stands = [{(layer, Extent.WINDOW): solid(n, 1)} for n in range(solver.layers[layer].period)]
    operation = dep_map.trail[-1] if dep_map.trail else replace(fallback, place=None)
    if layer == INPUT or rows != as_it_stands or solver.layers[layer].overhang:
        layer = pending.add([], (len(rows),), operation, uncounted(dep_map.trail))
        pending_layer = pending.layers[layer]
        pending_layer.shape, pending_layer.dims = dep_map.shape, (None if dim is None else dim - dep_map.rank,)
        solver.add(layer, rows)
    return _Output(layer, dep_map.shape, time, operation)


def _covers_the_overlap(steps: int, chunking: Chunking) -> bool:
    """Whether this number of output steps is a whole ratio of the chunk, overlap included, and not of the hop."""
    return steps % chunking.chunk == 0 or (chunking.chunk % steps == 0 and chunking.hop % steps > 0)


def _pending_layer(
    layer: int, solver: Solver, builder: TableBuilder, chunking: Chunking, numbers: dict[int, int]
) -> PendingLayer:
    stream_layer, traced = solver.layers[layer], builder.pending.layers[layer]
    work = [builder.pending.layers[index] for index in (*stream_layer.absorbed, layer)]
    pending_layer = replace(
        traced, params=sum(part.params for part in work), macs=sum(part.macs for part in work), successor=None
    )
    if reason := solver.unknown_because(layer):
        return replace(pending_layer, edges=(Edge(INPUT, (Unknown(reason),)),))
    edges = _edges(stream_layer, solver, chunking, builder.made.transposed.get(layer))
    if layer != INPUT and not edges:  # The layer reads only states that never receive the signal.
        edges = [Edge(INPUT, (_no_taps(stream_layer.period, chunking.hop),))]
    return replace(
        pending_layer,
        edges=tuple(replace(edge, source=numbers[edge.source]) for edge in edges),
        size=(stream_layer.period,),
        is_fitted=any(isinstance(edge.steps[0].local, Gather) for edge in edges),
    )


def _edges(layer: StreamLayer, solver: Solver, chunking: Chunking, transposed: Transposed | None) -> list[Edge]:
    def overlap_read(of: StreamLayer) -> int:
        return max(0, max(of.newest) + 1 - chunking.hop)

    def spans_the_chunk(of: StreamLayer) -> bool:
        return of.period > 1 and of.newest[0] == chunking.hop - 1

    edges = []
    for source, extent in sorted({key for row in layer.rows for key in row}):
        before, table = solver.layers[source], [row.get((source, extent), EMPTY) for row in layer.rows]
        # Like a window without padding, a layer that reads the overlap waits for it.
        waits = max(0, overlap_read(layer) - overlap_read(before)) * before.period // chunking.hop
        step = _step_of(table, before.period, waits, transposed)
        reads_the_end = table[0].bits and solver.newest_of(source, table[0].last) == chunking.hop - 1
        is_learned, is_global = extent is Extent.LEARNED_PAST, chunking.stands_for_any and spans_the_chunk(layer)
        # Where a layer reads all of a chunk of any length, a pattern that is tied to the chunk's borders is no window.
        is_tied, is_ahead = is_global and step.cycle[0] == layer.period, _reads_ahead(table, before.period)
        if is_global and reads_the_end and (not spans_the_chunk(before) or (is_tied and is_ahead)):
            edges.append(Edge(source, (Global(before.period == layer.period, learned=is_learned),)))
        elif is_tied and not is_ahead and before.period >= layer.period:
            edges.append(Edge(source, (Scan(_in_step(layer.period, before.period), is_learned),)))
        elif is_tied and not is_ahead:  # A coarser source has no step that ends at each of the layer's.
            edges.append(Edge(source, (_no_taps(layer.period, before.period),)))
            edges.append(Edge(INPUT, (Scan(_in_step(layer.period, chunking.hop), is_learned),)))
        else:
            edges.append(Edge(source, (Scan(step, is_learned) if extent else step,)))
    if edges and not any(edge.steps[0].local for edge in edges):
        edges.append(Edge(INPUT, (_in_step(layer.period, chunking.hop),)))
    return list(dict.fromkeys(edges))


def _in_step(outputs: int, inputs: int) -> LocalStep:
    """Returns the step by which each of one call's outputs reads the input at its own time."""
    return SAME if outputs == inputs else Resample(Fraction(outputs, inputs))


def _no_taps(outputs: int, inputs: int) -> Gather:
    """Returns the step by which one call's outputs keep pace with its inputs, and read none of them."""
    return Gather(((),) * outputs, inputs, (outputs, inputs))


def _reads_ahead(table: list[Positions], advance: int) -> bool:
    """Whether a position of one call reads its source beyond its own share of that call."""
    return any(row.bits and row.last * len(table) >= (n + 1) * advance for n, row in enumerate(table))


def _step_of(table: list[Positions], advance: int, waits: int, transposed: Transposed | None) -> LocalStep:
    """Returns the simplest step for the table of one call, where each call advances the source by `advance`."""
    count, listed = len(table), cache(Positions.listed)
    period = next(
        period
        for period in range(1, count + 1)
        if count % period == 0 == advance * period % count
        if all(later == row.shifted(advance * period // count) for row, later in zip(table, table[period:]))
    )
    step = Gather(tuple(map(listed, table[:period])), advance * period // count, (count, advance + waits))
    if transposed and step.cycle == transposed.cycle and not waits:
        causal = replace(transposed, before=0, after=transposed.span - transposed.stride, extra=0)
        if all(tuple(causal.sources(n)) == phase for n, phase in enumerate(step.phases)):
            return causal
    return plainest(step)


def _scaled_to_calls(calls: int, pending_layer: PendingLayer, overhang: int) -> PendingLayer:
    """Returns the layer with its size and costs scaled from one call to `calls` calls."""
    size = pending_layer.size[0] and pending_layer.size[0] * calls + overhang
    shape, (dim,) = list(pending_layer.shape), pending_layer.dims or (None,)
    if dim is None:  # With one step per call, the trace does not show the time dimension.
        dim = next((dim - len(shape) for dim in reversed(range(1, len(shape))) if shape[dim] == 1), None)
    if size and dim is not None:
        shape[dim] = size
    elif size:
        shape.append(size)
    return replace(
        pending_layer,
        size=(size,),
        shape=tuple(shape),
        macs=pending_layer.macs * calls,
        held=pending_layer.held * calls,
    )


def _with_steps(output: _Output, steps: int) -> _Output:
    dim = output.time.dim
    return replace(output, shape=(*output.shape[:dim], steps, *output.shape[dim + 1 :]))


def _after_calls(output: _Output, calls: int) -> _Output:
    return _with_steps(output, calls if output.time.is_added else calls * output.shape[output.time.dim])


def _aligned(
    output: _Output, stated: StatedOutput, start_up: StartUp, loaded_model: LoadedModel, pending: PendingNetwork
) -> _Output:
    """Adds a layer that crops the delay off an output, and gives it the length that it has offline.

    What the start-up reads becomes the layer's border.
    """
    output = _with_steps(output, size := stated.length(loaded_model.length))
    edges = [Edge(output.layer, (Window(before=-stated.delay, after=stated.owed),))]
    if start_up.unknown_because:
        edges.append(Edge(INPUT, (Unknown(start_up.unknown_because),)))
    elif border := start_up.borders.get(stated.name):
        jump = stated.length_fn.jump
        edges.append(Edge(INPUT, (Gather(((),) * jump.denominator, jump.numerator, None, border),)))
    caller, place = ModuleCall(loaded_model.model, "", 1), Place(loaded_model.name)
    operation = Operation(f"{stated.name}.aligned", "align", caller, place, 0, output.shape)
    layer = pending.add(edges, (size,), operation)
    pending.layers[layer].dims = (stated.dim - len(output.shape),)
    pending.layers[layer].length_fns = {0: stated.length_fn}
    return replace(output, layer=layer, operation=operation)


def _dep_map(output: _Output, builder: LayerBuilder) -> DependencyMap:
    dim, shape = output.time.dim, output.shape
    if builder.pending.layers[output.layer].size[0] is None:
        builder.pending.layers[output.layer].shape = shape
        return builder.spread(output.layer, shape)
    codes = along_dim(np.arange(shape[dim], dtype=np.int32), dim, len(shape))
    return DependencyMap(
        shape, (Term(output.layer, builder.pending.books(output.layer), (codes,), everywhere(len(shape))),)
    )
