"""Runs a step function, which takes one chunk and its states per call, over a whole signal."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
from torch import Tensor

from rfcli.model.chunks import fed_in_chunks, spans_of
from rfcli.model.foreign import Foreign
from rfcli.network import LengthFunction, ceil_div

FEWEST_CALLS = 3
"""The calls that exercise a state: one starts from zeros, one gets its state, and one gets a state built on that."""
_LONGEST_CACHE = 1024
"""A state that is still growing at this length is taken to keep all the past."""


@dataclass(frozen=True)
class State:
    """A tensor that each call returns under the name `output`, and that the next call takes as `input`."""

    input: str
    output: str
    shape: tuple[int, ...]
    """The shape at the start of a stream, with a batch size of 1. A dimension that grows has size 0."""
    batch_dims: tuple[int, ...]
    dtype: torch.dtype
    time_dim: int | None = None
    """For a cache that is concatenated with the new steps, the dimension of that concatenation."""
    is_counter: bool = False
    """Whether the state is independent of the signal, as a position counter is."""

    def zeros(self, rows: int = 1) -> Tensor:
        shape = [rows if dim in self.batch_dims else size for dim, size in enumerate(self.shape)]
        return torch.zeros(shape, dtype=self.dtype)


class StepFunction(Foreign):
    """One step of a streaming model: `forward(*chunks, *states)` returns `(*outputs, *states)`."""

    states: list[State]
    outputs: list[str]

    def after_start_up(self) -> AbstractContextManager[None]:
        """Makes the lowered model do what every call does once the start-up is over."""
        return nullcontext()


@dataclass(frozen=True)
class TimeDim:
    """Where time lies in one input or output of a stream."""

    dim: int
    is_added: bool = False
    """Whether only the whole stream has this dimension, and a single call's tensor does not."""


@dataclass(frozen=True)
class StatedOutput:
    """How an output of a step function lines up with that of the offline model, as a file's metadata states it."""

    name: str
    dim: int
    steps: int
    """The number of steps that one call returns."""
    delay: int
    """The number of steps that the calls return before the offline model's first."""
    length_fn: LengthFunction
    """The output's length in the offline model."""

    @property
    def owed(self) -> int:
        """The number of steps at the end of the offline result that only further calls return."""
        samples = self.length_fn.advance * self.steps
        return self.length_fn.length(samples) - len(self.length_fn.shortest) * self.steps + self.delay

    @property
    def needs_aligning(self) -> bool:
        """Whether it is delayed, or its steps are due at other samples than their places in the chunk say."""
        by_place, phases = LengthFunction.steady(self.length_fn.jump, Fraction(0)), range(len(self.length_fn.shortest))
        return self.delay > 0 or any(self.length_fn.due(n) != by_place.due(n) for n in phases)

    def length(self, samples: int) -> int:
        return max(0, self.length_fn.length(samples))

    def calls_for(self, samples: int) -> int:
        """Returns the number of calls that return all of the offline result for a signal of this length."""
        return ceil_div(self.delay + self.length(samples), self.steps)


@dataclass(frozen=True)
class Chunking:
    """How a signal is cut into chunks. Call n gets `chunk` samples, starting at sample `n * hop`."""

    chunk: int
    hop: int
    inputs: tuple[TimeDim | None, ...]
    """The time dimension of each input; None for an input that every call gets whole."""
    batch_dim: int | None
    lengths: tuple[int, ...] = ()
    """The indices of the inputs that hold the chunk's length."""
    wait: int = 0
    """The number of samples that a caller must gather before the first call; 0 if the caller may choose."""
    long_chunk: int | None = None
    """A longer chunk length that the step also accepts, and for which it returns more outputs."""
    lookahead_grows: bool = False
    """Whether a still longer chunk than the long one reads further ahead again."""
    stands_for_any: bool = False
    """Whether `chunk` is the long chunk. A layer that reads all of that would read all of a chunk of any length."""
    stated: tuple[StatedOutput, ...] = ()
    start_up: int = 0
    """The number of calls at the start that read other steps than the later ones. Only with every output stated."""

    @property
    def aligned(self) -> dict[str, StatedOutput]:
        """The outputs that are cropped to those of the offline model, by name."""
        return {output.name: output for output in self.stated if output.needs_aligning or self.start_up}

    @property
    def fewest_calls(self) -> int:
        """The number of calls that exercise the states, past any stated delay and well past the start-up."""
        delay = max((ceil_div(output.delay, output.steps) for output in self.stated), default=0)
        # A border that fills half of the axis is taken to grow with it.
        return FEWEST_CALLS + delay + 2 * self.start_up

    @property
    def is_one_frame(self) -> bool:
        """Whether a chunk has no dimension for time."""
        return bool(self.inputs[0] and self.inputs[0].is_added)

    def calls(self, length: int) -> int:
        """Returns the number of whole chunks in a signal of this length."""
        return max(0, (length - self.chunk) // self.hop + 1)

    def length(self, calls: int) -> int:
        """Returns the length of the signal that this many calls consume."""
        return self.chunk + (calls - 1) * self.hop

    def with_long_chunk(self) -> "Chunking":
        assert self.long_chunk is not None
        return replace(self, chunk=self.long_chunk, hop=self.long_chunk, long_chunk=None, stands_for_any=True)


class OneCall(Foreign):
    """One call of a step function. It takes each input's chunk, in the layout of the whole stream, then the states."""

    def __init__(self, step: StepFunction, chunking: Chunking) -> None:
        super().__init__()
        self.step, self.chunking = step, chunking

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        arguments = list(tensors)
        for index, time in enumerate(self.chunking.inputs):
            if time and time.is_added:
                arguments[index] = tensors[index].squeeze(time.dim)
            elif index in self.chunking.lengths:
                arguments[index] = torch.full_like(tensors[index], self.chunking.chunk)
        results: tuple[Tensor, ...] = self.step.forward(*arguments)
        return results

    def first_states(self, signal: Tensor) -> list[Tensor]:
        """Returns the initial states: zeros, with the signal's batch size."""
        rows = 1 if self.chunking.batch_dim is None else signal.shape[self.chunking.batch_dim]
        return [state.zeros(rows) for state in self.step.states]

    def settled_states(self, chunks: Sequence[Tensor]) -> list[Tensor]:
        """Calls the step until its caches stop growing, or reach a limit, and returns the states at that point."""
        states = self.first_states(chunks[0])
        growing = [(index, state.shape.index(0)) for index, state in enumerate(self.step.states) if 0 in state.shape]
        last_accepted: list[Tensor] | None = None
        while growing:
            try:
                next_states = list(self.forward(*chunks, *states)[len(self.step.outputs) :])
            except Exception:
                if last_accepted and all(tensor.numel() for tensor in last_accepted):
                    return last_accepted  # A table of positions has run out.
                raise
            is_long = any(states[index].shape[dim] >= _LONGEST_CACHE for index, dim in growing)
            if is_long or all(new.shape == old.shape for new, old in zip(next_states, states)):
                break
            last_accepted, states = states, next_states
        return states


class Stepwise(Foreign):
    """Feeds a whole signal to a step function chunk by chunk, from zero states, and concatenates the outputs.

    Samples at the end that do not fill a chunk are dropped. An output that is aligned with the offline model's loses
    its delay and gets that model's length, for which zeros are fed after the signal.
    """

    def __init__(self, step: StepFunction, chunking: Chunking, output_dims: Mapping[str, TimeDim]) -> None:
        """`output_dims` names the outputs to return, each with its time dimension. A trace of the step finds them."""
        super().__init__()
        self.step, self.chunking, self.output_dims = step, chunking, dict(output_dims)

    def forward(self, **named: Tensor) -> dict[str, Tensor]:
        return self.over(list(named.values()))

    def over(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        chunking, call = self.chunking, OneCall(self.step, self.chunking)
        assert chunking.inputs[0] is not None
        length, aligned = tensors[0].shape[chunking.inputs[0].dim], chunking.aligned
        if not (calls := chunking.calls(length)):
            raise ValueError(f"it takes chunks of {chunking.chunk}")
        fed = chunking.length(max([calls, *(output.calls_for(length) for output in aligned.values())]))
        spans = spans_of([chunking.chunk], fed, chunking.chunk - chunking.hop)

        def step(chunks: list[Tensor], states: list[Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
            results = call.forward(*chunks, *states)
            return dict(zip(self.step.outputs, results)), list(results[len(self.step.outputs) :])

        time_dims = [time.dim if time else None for time in chunking.inputs]
        tensors = [tensor if dim is None else _padded(tensor, dim, fed) for tensor, dim in zip(tensors, time_dims)]
        pieces = list(fed_in_chunks(step, call.first_states(tensors[0]), tensors, time_dims, spans))

        def joined(name: str, time: TimeDim) -> Tensor:
            parts = [piece[name] for piece in pieces]
            if output := aligned.get(name):
                return torch.cat(parts, time.dim).narrow(time.dim, output.delay, output.length(length))
            return (torch.stack if time.is_added else torch.cat)(parts[:calls], time.dim)

        return {name: joined(name, time) for name, time in self.output_dims.items()}

    def tapped(self, tensors: list[Tensor], paths: list[str]) -> list[Tensor]:
        raise ValueError("a value inside a step cannot be tapped")

    def named_weights(self) -> Mapping[str, Tensor]:
        return self.step.named_weights()


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    """Appends zeros to a tensor that is shorter than `length`."""
    missing = [*tensor.shape[:dim], length - tensor.shape[dim], *tensor.shape[dim + 1 :]]
    return torch.cat([tensor, tensor.new_zeros(missing)], dim) if missing[dim] > 0 else tensor
