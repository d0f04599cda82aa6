"""Turns a solved step function into the layers that a trace of the whole stream would give."""

from copy import copy
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import numpy as np

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.flow.arrays import along_dim, everywhere
from rfcli.frontends.pytorch.trace.flow.call_tables import TableMaker, differing_dims, grid_of, table_of
from rfcli.frontends.pytorch.trace.flow.drafts import Draft, Drafts, Operation, uncounted
from rfcli.frontends.pytorch.trace.flow.fitting import plainest
from rfcli.frontends.pytorch.trace.flow.layering import LayerMaker
from rfcli.frontends.pytorch.trace.flow.positions import EMPTY, Positions, solid
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow, Shape
from rfcli.frontends.pytorch.trace.flow.terms import Term
from rfcli.frontends.pytorch.trace.outlets import Outlets
from rfcli.frontends.pytorch.trace.running import Recording
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.frontends.pytorch.trace.stateful.one_call import TracedCall, trace_one_call
from rfcli.frontends.pytorch.trace.stateful.solver import Extent, Reads, Solver, StreamLayer
from rfcli.model.outputs import picked
from rfcli.model.stepwise import Chunking, Stepwise, TimeDim
from rfcli.model.subject import Subject
from rfcli.network import INPUT, SAME, Edge, Gather, Global, LocalStep, Resample, Scan, Transposed, Unknown

_FEWEST_TO_SPAN = 8
"""On fewer positions, an ordinary window may reach from the first of them to the last."""


@dataclass(frozen=True)
class _Output:
    layer: int
    shape: Shape
    """In one call."""
    time: TimeDim
    operation: Operation


@dataclass(frozen=True)
class _Solved:
    """The layers of a stream, with the sizes and the costs of one call."""

    call: TracedCall
    drafts: list[Draft]
    outputs: dict[str, _Output]
    module_outputs: dict[str, int]


def record_stream(subject: Subject, settings: Settings) -> Recording:
    """Gives what a traced run of the whole stream would. One call is traced, however long the signal is."""
    stream = subject.model
    assert isinstance(stream, Stepwise)
    key = stream.chunking, subject.rows, subject.scenario.padding, settings.scale
    if key not in settings.lessons.streams:
        settings.lessons.streams[key] = _solved(trace_one_call(subject, settings), stream.chunking)
    solved: _Solved = settings.lessons.streams[key]

    calls, recorder = stream.chunking.calls(subject.length), copy(solved.call.recording.recorder)
    if not calls:
        raise RfcliError(f"{subject.name} takes chunks of {stream.chunking.chunk}")
    first = replace(solved.drafts[INPUT], size=(subject.length,))
    recorder.drafts = Drafts([first, *(_over(calls, draft) for draft in solved.drafts[1:])])
    recorder.maker, recorder.outlets = LayerMaker(recorder.drafts), Outlets(recorder.shadows, recorder.drafts)
    recorder.module_outputs = solved.module_outputs
    judged = {f"output[{name!r}]": name for name in solved.outputs}
    if subject.pick is not None:
        judged = {"output": picked({name: name for name in solved.outputs}, subject.pick)}
    ends = {key: solved.outputs[name] for key, name in judged.items()}
    results = {key: (_shadow(end, calls, recorder.maker), end.operation) for key, end in ends.items()}
    model = Stepwise(stream.step, stream.chunking, {name: end.time for name, end in solved.outputs.items()})
    inputs = [replace(learned, shape=given.shape) for given, learned in zip(subject.inputs, recorder.feed.inputs)]
    return Recording(replace(subject, model=model, inputs=tuple(inputs)), recorder, results, [])


def _solved(call: TracedCall, chunking: Chunking) -> _Solved:
    solver, recorder = Solver(call, chunking), call.recording.recorder
    solver.solve(term.layer for shadow, _ in call.outputs.values() for term in shadow.terms)
    rank = len(call.recording.subject.inputs[0].shape)
    outputs = {
        name: _output(shadow, operation, call.maker, solver, chunking, rank)
        for name, (shadow, operation) in call.outputs.items()
        if shadow.terms or recorder.drafts.escape is not None
    }
    numbers = {layer: number for number, layer in enumerate(solver.layers)}
    heirs = {old: numbers[layer] for layer, found in solver.layers.items() for old in (*found.absorbed, layer)}
    for operation in recorder.operations:
        operation.draft = heirs.get(operation.draft or INPUT, len(numbers) - 1)
    drafts = [_draft(layer, solver, call.maker, chunking, numbers) for layer in solver.layers]
    outputs = {name: replace(end, layer=numbers[end.layer]) for name, end in outputs.items()}
    modules = {path: numbers[layer] for path, layer in recorder.module_outputs.items() if layer in numbers}
    return _Solved(call, drafts, outputs, modules)


def _output(
    shadow: Shadow, fallback: Operation, maker: TableMaker, solver: Solver, chunking: Chunking, rank: int
) -> _Output:
    """Finds the layer that has one position for each step of an output, or makes it."""
    by_dim = {dim: _rows_along(shadow, (dim,), solver) for dim in differing_dims(shadow)}
    dim = _time_dim(shadow, by_dim, maker, solver, chunking, rank)
    time = TimeDim(shadow.rank, is_added=True) if dim is None else TimeDim(dim)
    rows = _rows_along(shadow, () if dim is None else (dim,), solver)
    if maker.drafts.escape is not None:
        rows = [{(maker.drafts.escape, Extent.WINDOW): solid(0, 1)}] * len(rows)

    layer = next(iter(rows[0]), (INPUT,))[0]
    as_it_stands = [{(layer, Extent.WINDOW): solid(n, 1)} for n in range(solver.layers[layer].period)]
    operation = shadow.trail[-1] if shadow.trail else fallback
    if layer == INPUT or rows != as_it_stands:
        layer = maker.drafts.add([], (len(rows),), operation, uncounted(shadow.trail))
        draft = maker.drafts.layers[layer]
        draft.shape, draft.dims = shadow.shape, (None if dim is None else dim - shadow.rank,)
        solver.add(layer, rows)
    return _Output(layer, shadow.shape, time, operation)


def _rows_along(shadow: Shadow, dims: tuple[int, ...], solver: Solver) -> list[Reads]:
    grid = grid_of(shadow.shape, dims)
    joined = shadow.reduced(set(differing_dims(shadow)) - set(dims))
    return solver.rows_of(table_of(joined, grid), max(grid, default=1))


def _time_dim(
    shadow: Shadow, by_dim: dict[int, list[Reads]], maker: TableMaker, solver: Solver, chunking: Chunking, rank: int
) -> int | None:
    """Finds the dimension along which an output has several steps in one call; None if a call makes one.

    `rank` is that of the chunk.
    """

    def travel(dim: int) -> int:
        newest = [solver.newest(row) for row in by_dim[dim] if row]
        return max(newest, default=0) - min(newest, default=0)

    def has_steps(dim: int) -> bool:
        """Channels that read different steps differ too, and so do the last few frames if they are stacked."""
        rows = by_dim[dim]
        sources = {key for row in rows for key in row if solver.layers[key[0]].period > 1}
        differ = any(len({row[key] for row in rows if key in row}) > 1 for key in sources)
        if not sources and travel(dim) >= (len(rows) - 1) * chunking.hop:
            return False
        return maker.is_time(shadow, dim) or (differ and shadow.varies_along(dim))

    timed = list(filter(has_steps, by_dim))
    if timed or chunking.hop == 1:
        return max(timed, key=travel, default=None)
    hop, given = chunking.hop, chunking.inputs[0]
    is_convolved = any(draft.has_body for draft in maker.drafts.layers)

    def may_have_steps(dim: int) -> bool:
        """The turns of a loop are layers of their own, and a dense layer lets every step read the whole chunk."""
        size = shadow.shape[dim]
        if dim in by_dim and (0 < travel(dim) < hop or (size > 2 and not (hop % size and size % hop))):
            return True
        return size == hop or (is_convolved and size % hop == 0)

    assert given is not None
    dims = [given.dim] if shadow.rank == rank and shadow.shape[given.dim] == 1 else range(shadow.rank)
    return max(filter(may_have_steps, dims), key=lambda dim: (dim in by_dim, dim == given.dim, dim), default=None)


def _draft(layer: int, solver: Solver, maker: TableMaker, chunking: Chunking, numbers: dict[int, int]) -> Draft:
    found, traced = solver.layers[layer], maker.drafts.layers[layer]
    work = [maker.drafts.layers[index] for index in (*found.absorbed, layer)]
    draft = replace(traced, params=sum(one.params for one in work), macs=sum(one.macs for one in work), successor=None)
    if reason := solver.unknown_because(layer):
        return replace(draft, edges=(Edge(INPUT, (Unknown(reason),)),))
    edges = _edges(found, solver, chunking, maker.made.transposed.get(layer))
    if layer != INPUT and not edges:  # It reads only states that nothing is ever put into.
        edges = [Edge(INPUT, (Gather(((),) * found.period, chunking.hop, (found.period, chunking.hop)),))]
    return replace(
        draft,
        edges=tuple(replace(edge, source=numbers[edge.source]) for edge in edges),
        size=(found.period,),
        is_fitted=any(isinstance(edge.steps[0].local, Gather) for edge in edges),
    )


def _edges(layer: StreamLayer, solver: Solver, chunking: Chunking, transposed: Transposed | None) -> list[Edge]:
    def overlap_read(of: StreamLayer) -> int:
        return max(0, max(of.newest) + 1 - chunking.hop)

    def spans_the_chunk(of: StreamLayer) -> bool:
        return of.period >= _FEWEST_TO_SPAN and of.newest[0] == chunking.hop - 1

    edges = []
    for source, extent in sorted({key for row in layer.rows for key in row}):
        before, table = solver.layers[source], [row.get((source, extent), EMPTY) for row in layer.rows]
        # Like a window without padding, a layer that reads the overlap waits for it.
        waits = max(0, overlap_read(layer) - overlap_read(before)) * before.period // chunking.hop
        step = _step_of(table, before.period, waits, transposed)
        reads_the_end = table[0].bits and solver.newest_of(source, table[0].last) == chunking.hop - 1
        if chunking.stands_for_any and spans_the_chunk(layer) and reads_the_end and not spans_the_chunk(before):
            keeps = before.period == layer.period
            edges.append(Edge(source, (Global(keeps, learned=extent is Extent.LEARNED_PAST),)))
        else:
            edges.append(Edge(source, (Scan(step, extent is Extent.LEARNED_PAST) if extent else step,)))
    if edges and not any(edge.steps[0].local for edge in edges):
        rate = Fraction(layer.period, chunking.hop)
        edges.append(Edge(INPUT, (SAME if rate == 1 else Resample(rate),)))
    return edges


def _step_of(table: list[Positions], advance: int, waits: int, transposed: Transposed | None) -> LocalStep:
    """Gives the plainest step for the rows of one call, after which the source has gone `advance` positions on."""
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


def _over(calls: int, draft: Draft) -> Draft:
    """Gives a layer with the size and the costs of so many calls."""
    size = draft.size[0] and draft.size[0] * calls
    shape, (dim,) = list(draft.shape), draft.dims or (None,)
    if dim is None:  # One step in each call leaves no trace of where time lies.
        dim = next((dim - len(shape) for dim in reversed(range(1, len(shape))) if shape[dim] == 1), None)
    if size and dim is not None:
        shape[dim] = size
    elif size:
        shape.append(size)
    return replace(draft, size=(size,), shape=tuple(shape), macs=draft.macs * calls, held=draft.held * calls)


def _shadow(output: _Output, calls: int, maker: LayerMaker) -> Shadow:
    dim, shape = output.time.dim, list(output.shape)
    shape[dim : dim + 1] = [calls if output.time.is_added else calls * shape[dim]]
    if maker.drafts.layers[output.layer].size[0] is None:
        maker.drafts.layers[output.layer].shape = tuple(shape)
        return maker.spread(output.layer, tuple(shape))
    codes = along_dim(np.arange(shape[dim], dtype=np.int32), dim, len(shape))
    return Shadow(
        tuple(shape), (Term(output.layer, maker.drafts.books(output.layer), (codes,), everywhere(len(shape))),)
    )
