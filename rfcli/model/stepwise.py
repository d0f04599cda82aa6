"""A model that takes one chunk at a time and hands its states on, run over a whole signal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rfcli.model.foreign import Foreign

FEWEST_CALLS = 3
"""One from states of zeros, one that is handed a state, and one that is handed a state which was handed on."""
_LONGEST_CACHE = 1024
"""A state that is still growing at this length is taken to keep all the past."""


@dataclass(frozen=True)
class State:
    input: str
    output: str
    shape: tuple[int, ...]
    """At the start of a stream of one row. A dimension that grows is empty."""
    batch_dims: tuple[int, ...]
    dtype: torch.dtype
    time_dim: int | None = None
    """For a cache that is put right before new steps, the dimension along which that is done."""
    is_counter: bool = False
    """No signal goes into it."""

    def zeros(self, rows: int = 1) -> Tensor:
        shape = [rows if dim in self.batch_dims else size for dim, size in enumerate(self.shape)]
        return torch.zeros(shape, dtype=self.dtype)


class StepFunction(Foreign):
    """Is called as `forward(*chunks, *states)`, and returns `(*outputs, *states)`."""

    states: list[State]
    outputs: list[str]


@dataclass(frozen=True)
class TimeDim:
    """Where time lies in one input or output of a stream."""

    dim: int
    is_added: bool = False
    """A single call has no such dimension."""


@dataclass(frozen=True)
class Chunking:
    """How a signal is fed. Call n gets `chunk` samples, from sample `n * hop` on."""

    chunk: int
    hop: int
    inputs: tuple[TimeDim | None, ...]
    """None for an input that every call gets whole."""
    batch_dim: int | None
    lengths: tuple[int, ...] = ()
    """The inputs that tell how long the chunk is."""
    wait: int = 0
    """The samples that a caller must gather before the first call; 0 if it may choose."""
    long_chunk: int | None = None
    """A longer chunk that the step also takes, and makes more outputs of."""
    stands_for_any: bool = False
    """It is that longer chunk. What reads all of it would read all of any other."""

    @property
    def is_one_frame(self) -> bool:
        """Whether a chunk has no dimension for time."""
        return bool(self.inputs[0] and self.inputs[0].is_added)

    def calls(self, length: int) -> int:
        return max(0, (length - self.chunk) // self.hop + 1)

    def length(self, calls: int) -> int:
        return self.chunk + (calls - 1) * self.hop

    def with_long_chunk(self) -> "Chunking":
        assert self.long_chunk is not None
        return replace(self, chunk=self.long_chunk, hop=self.long_chunk, long_chunk=None, stands_for_any=True)


class OneCall(Foreign):
    """Takes one chunk of each input as a stream has it, and then the states."""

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
        rows = 1 if self.chunking.batch_dim is None else signal.shape[self.chunking.batch_dim]
        return [state.zeros(rows) for state in self.step.states]

    def settled_states(self, chunks: Sequence[Tensor]) -> list[Tensor]:
        """Gives the states with the shapes that they have once the stream is under way."""
        states = self.first_states(chunks[0])
        growing = [(index, state.shape.index(0)) for index, state in enumerate(self.step.states) if 0 in state.shape]
        taken: list[Tensor] | None = None
        while growing:
            try:
                later = list(self.forward(*chunks, *states)[len(self.step.outputs) :])
            except Exception:
                if taken and all(tensor.numel() for tensor in taken):
                    return taken  # A table of positions has run out.
                raise
            is_long = any(states[index].shape[dim] >= _LONGEST_CACHE for index, dim in growing)
            if is_long or all(new.shape == old.shape for new, old in zip(later, states)):
                break
            taken, states = states, later
        return states


class Stepwise(Foreign):
    """Takes a whole signal, feeds it chunk by chunk from states of zeros, and joins the outputs.

    Samples that fill no further chunk are left over.
    """

    def __init__(self, step: StepFunction, chunking: Chunking, output_dims: Mapping[str, TimeDim]) -> None:
        """`output_dims` has the outputs that are returned. A trace of the step finds them."""
        super().__init__()
        self.step, self.chunking, self.output_dims = step, chunking, dict(output_dims)

    def forward(self, **named: Tensor) -> dict[str, Tensor]:
        tensors, chunking, call = list(named.values()), self.chunking, OneCall(self.step, self.chunking)
        assert chunking.inputs[0] is not None
        calls = chunking.calls(tensors[0].shape[chunking.inputs[0].dim])
        if not calls:
            raise ValueError(f"it takes chunks of {chunking.chunk}")
        states, pieces = call.first_states(tensors[0]), []
        for start in range(0, calls * chunking.hop, chunking.hop):
            chunks = (
                tensor.narrow(time.dim, start, chunking.chunk) if time else tensor
                for tensor, time in zip(tensors, chunking.inputs)
            )
            results = call.forward(*chunks, *states)
            pieces.append(dict(zip(self.step.outputs, results)))
            states = list(results[len(self.step.outputs) :])
        return {
            name: (torch.stack if time.is_added else torch.cat)([piece[name] for piece in pieces], time.dim)
            for name, time in self.output_dims.items()
        }

    def tapped(self, tensors: list[Tensor], paths: list[str]) -> list[Tensor]:
        raise ValueError("a value inside a step cannot be tapped")

    def named_weights(self) -> Mapping[str, Tensor]:
        return self.step.named_weights()
