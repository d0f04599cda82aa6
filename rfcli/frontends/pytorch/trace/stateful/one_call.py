"""Traces one call of a step function, with each state as an extra source layer."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.flow.call_tables import TableBuilder, differing_dims, grid_of, table_of
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, Shape
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.flow.terms import gathered
from rfcli.frontends.pytorch.trace.path_search import record
from rfcli.frontends.pytorch.trace.recording import Recording
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.inputs import Input
from rfcli.model.loaded_model import Arguments, LoadedModel, Slot
from rfcli.model.places import first_line
from rfcli.model.stepwise import OneCall, Stepwise


@dataclass(frozen=True)
class TracedCall:
    """The trace of one call of a step function."""

    recording: Recording
    builder: TableBuilder
    """Holds the dependency tables of the layers and of the states."""
    outputs: dict[str, tuple[DependencyMap, Operation]]
    growing: frozenset[int]
    """The layers of the states that grow with each call, and so keep the whole past."""


def trace_one_call(loaded_model: LoadedModel, settings: Settings) -> TracedCall:
    """Traces one call, with each state split into as few cells as possible.

    A state's elements along a dimension can share a cell if they still have the same dependencies when the call returns
    them. Otherwise the call is traced again, with that dimension split.
    """
    stream = loaded_model.model
    assert isinstance(stream, Stepwise)
    call, first = _model_of_one_call(loaded_model, stream), len(loaded_model.inputs)
    states = dict(enumerate(stream.step.states, first))
    dims: dict[int, tuple[int, ...]] = {
        index: () if state.time_dim is None else (state.time_dim,)
        for index, state in states.items()
        if not state.is_counter
    }
    # A generated step masks the first entries of a growing cache, if they came in before the signal had reached it.
    share_of_past = 0.5 if stream.chunking.stated else 0
    while True:
        recording = record(call, replace(settings, state_dims=dims, may_give_up=False))
        call, results = recording.loaded_model, list(recording.results.values())
        returned = {index: dep_map for index, (dep_map, _) in zip(states, results[len(stream.step.outputs) :])}
        handed_on = {index: _cut_to(returned[index], call.inputs[index].shape, share_of_past) for index in dims}
        needed = {index: tuple(sorted({*dims[index], *differing_dims(handed_on[index])})) for index in dims}
        if needed == dims:
            break
        dims = needed

    builder = recording.recorder.builder
    assert isinstance(builder, TableBuilder)
    for index, dep_map in handed_on.items():
        builder.made.tables[builder.made.states[index]] = table_of(dep_map, grid_of(dep_map.shape, dims[index]))
    growing = (builder.made.states[index] for index in dims if returned[index].shape != handed_on[index].shape)
    return TracedCall(recording, builder, dict(zip(stream.step.outputs, results)), frozenset(growing))


def _model_of_one_call(loaded_model: LoadedModel, stream: Stepwise) -> LoadedModel:
    model, chunk = OneCall(stream.step, stream.chunking), loaded_model.at(stream.chunking.chunk)
    try:
        with torch.no_grad():
            states = model.settled_states(chunk.samples())
    except Exception as error:
        raise RfcliError(f"{loaded_model.name} does not take the states that it returns: {first_line(error)}") from None
    given = (Input(tuple(state.shape), "C" * state.dim(), state.dtype, example=state) for state in states)
    inputs = (*chunk.inputs, *given)
    return replace(
        chunk, model=model, inputs=inputs, arguments=Arguments(tuple(map(Slot, range(len(inputs))))), pick=None
    )


def _cut_to(dep_map: DependencyMap, shape: Shape, share_of_past: float) -> DependencyMap:
    """Cuts the map of a state that has grown back to `shape`.

    Index 0 then also reads what the dropped ones read. It stands for all the past, as does this share of the oldest.
    """
    for dim, (size, old) in enumerate(zip(dep_map.shape, shape)):
        if size > old:
            table = np.full((old, size - old + 1), -1)
            table[:, 0], table[0] = np.arange(size - old, size), np.arange(size - old + 1)
            oldest = np.arange(1, int(old * share_of_past))
            table[oldest, 1] = oldest
            shorter = (*dep_map.shape[:dim], old, *dep_map.shape[dim + 1 :])
            dep_map = dep_map.mapped(shorter, partial(gathered, dim=dim, table=table))
    return dep_map
