"""Traces one call of a step function, with its states as further sources."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace.exploring import record
from rfcli.frontends.pytorch.trace.flow.call_tables import TableMaker, differing_dims, grid_of, table_of
from rfcli.frontends.pytorch.trace.flow.drafts import Operation
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow, Shape
from rfcli.frontends.pytorch.trace.flow.terms import gathered
from rfcli.frontends.pytorch.trace.running import Recording
from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.model.inputs import Input
from rfcli.model.places import first_line
from rfcli.model.stepwise import OneCall, Stepwise
from rfcli.model.subject import Arguments, Slot, Subject


@dataclass(frozen=True)
class TracedCall:
    recording: Recording
    maker: TableMaker
    """Its tables include those of the states."""
    outputs: dict[str, tuple[Shadow, Operation]]
    growing: frozenset[int]
    """The layers of the states that keep all the past."""


def trace_one_call(subject: Subject, settings: Settings) -> TracedCall:
    """Tells apart as few elements of each state as will do.

    Elements along a dimension can share a cell if they read alike when they come out, given that they do going in.
    """
    stream = subject.model
    assert isinstance(stream, Stepwise)
    call, first = _subject_of_one_call(subject, stream), len(subject.inputs)
    states = dict(enumerate(stream.step.states, first))
    dims: dict[int, tuple[int, ...]] = {
        index: () if state.time_dim is None else (state.time_dim,)
        for index, state in states.items()
        if not state.is_counter
    }
    while True:
        recording = record(call, replace(settings, state_dims=dims, may_give_up=False))
        call, results = recording.subject, list(recording.results.values())
        returned = {index: shadow for index, (shadow, _) in zip(states, results[len(stream.step.outputs) :])}
        handed_on = {index: _cut_to(returned[index], call.inputs[index].shape) for index in dims}
        needed = {index: tuple(sorted({*dims[index], *differing_dims(handed_on[index])})) for index in dims}
        if needed == dims:
            break
        dims = needed

    maker = recording.recorder.maker
    assert isinstance(maker, TableMaker)
    for index, shadow in handed_on.items():
        maker.made.tables[maker.made.states[index]] = table_of(shadow, grid_of(shadow.shape, dims[index]))
    growing = (maker.made.states[index] for index in dims if returned[index].shape != handed_on[index].shape)
    return TracedCall(recording, maker, dict(zip(stream.step.outputs, results)), frozenset(growing))


def _subject_of_one_call(subject: Subject, stream: Stepwise) -> Subject:
    model, chunk = OneCall(stream.step, stream.chunking), subject.at(stream.chunking.chunk)
    try:
        with torch.no_grad():
            states = model.settled_states(chunk.samples())
    except Exception as error:
        raise RfcliError(f"{subject.name} does not take the states that it returns: {first_line(error)}") from None
    given = (Input(tuple(state.shape), "C" * state.dim(), state.dtype, example=state) for state in states)
    inputs = (*chunk.inputs, *given)
    return replace(
        chunk, model=model, inputs=inputs, arguments=Arguments(tuple(map(Slot, range(len(inputs))))), pick=None
    )


def _cut_to(shadow: Shadow, shape: Shape) -> Shadow:
    """Gives a state that has grown its old shape again. Its oldest place then stands for all that came before."""
    for dim, (size, old) in enumerate(zip(shadow.shape, shape)):
        if size > old:
            table = np.full((old, size - old + 1), -1)
            table[:, 0], table[0] = np.arange(size - old, size), np.arange(size - old + 1)
            shorter = (*shadow.shape[:dim], old, *shadow.shape[dim + 1 :])
            shadow = shadow.mapped(shorter, partial(gathered, dim=dim, table=table))
    return shadow
