"""Traces the first calls of a step function, where those read other steps than the later calls do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

from torch import Tensor

from rfcli.frontends.pytorch.trace.settings import Settings
from rfcli.frontends.pytorch.trace.stateful.one_call import trace_one_call
from rfcli.frontends.pytorch.trace.stateful.output_time import rows_along
from rfcli.frontends.pytorch.trace.stateful.solver import Solver, StreamLayer
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.stepwise import Chunking, StatedOutput, StepFunction, Stepwise, TimeDim
from rfcli.network import ceil_div

Border = tuple[tuple[int, tuple[int, ...]], ...]
_MOST_NODE_RUNS = 20_000
"""The limit on node executions in the trace of the first calls."""


@dataclass(frozen=True)
class StartUp:
    borders: dict[str, Border]
    """By output, the steps that read newer samples than the later calls' pattern says. The delay is cropped off."""
    unknown_because: str | None = None


class _FirstCalls(StepFunction):
    """The first calls of a stream as one call without states, in which a counter is a constant."""

    def __init__(self, step: StepFunction, chunking: Chunking) -> None:
        super().__init__()
        self.states, self.outputs = [], [output.name for output in chunking.stated]
        dims = {output.name: TimeDim(output.dim) for output in chunking.stated}
        self.stream = Stepwise(step, replace(chunking, stated=()), dims)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.stream.over(list(tensors)).values())


def start_up_of(loaded_model: LoadedModel, settings: Settings, later: Mapping[str, StreamLayer]) -> StartUp:
    """Traces the calls that return the steps which are due before the start-up ends. No later one can leak by it.

    `later` holds the layer of each output after the start-up.
    """
    stream = loaded_model.model
    assert isinstance(stream, Stepwise)
    chunking = stream.chunking
    if not chunking.start_up:
        return StartUp({})
    calls = max(_calls_for_steps_due(output, chunking.length(chunking.start_up)) for output in chunking.stated)
    if calls * len(list(stream.step.modules())) > _MOST_NODE_RUNS:
        return StartUp({}, f"its first {calls:,} calls differ from the later ones, and are too many to trace")

    length = chunking.length(calls)
    as_one = Chunking(length, length, chunking.inputs, chunking.batch_dim)
    model = Stepwise(_FirstCalls(stream.step, chunking), as_one, {})
    call = trace_one_call(replace(loaded_model, model=model), settings)
    solver = Solver(call, as_one)
    solver.solve(term.layer for dep_map, _ in call.outputs.values() for term in dep_map.terms)
    borders = {}
    for output in (output for output in chunking.stated if output.name in later):
        rows = rows_along(call.outputs[output.name][0], (output.dim,), solver)
        borders[output.name] = _border(list(map(solver.newest, rows)), later[output.name], output.delay, chunking.hop)
    reasons = map(solver.unknown_because, range(len(call.builder.pending.layers)))
    reason = next(filter(None, reasons), None)
    return StartUp(borders, reason and f"in its first calls, {reason}")


def _border(newest: Sequence[int], later: StreamLayer, delay: int, hop: int) -> Border:
    """Returns each step whose newest sample is newer than usual, with the samples from the usual one up to that."""
    border = []
    for step, sample in enumerate(newest[delay:]):
        call, phase = divmod(step + delay, later.period)
        usual = later.newest[phase] + call * hop if later.rows[phase] else -1
        if newer := range(max(usual + 1, 0), sample + 1):
            border.append((step, tuple(newer)))
    return tuple(border)


def _calls_for_steps_due(output: StatedOutput, samples: int) -> int:
    """Returns a number of calls that return all the steps which are due within so many samples."""
    return ceil_div(output.delay + max(output.length(samples), ceil(samples / output.length_fn.jump)), output.steps)
