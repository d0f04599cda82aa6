"""Stretches of steps along time: where they lie in a tensor, and which of them an operator reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from rfcli.network import ceil_div

if TYPE_CHECKING:
    from rfcli.stream.live.nodes import Node


class Span(NamedTuple):
    """The positions from `start` up to `stop`, which is left out."""

    start: int
    stop: int
    grows_with: "Node | None" = None
    """In a compiled step, set for a span whose start stays while its stop moves on: a node that keeps all of it."""

    @property
    def size(self) -> int:
        """The number of positions; -1 if it grows."""
        return -1 if self.grows_with else self.stop - self.start


Spans = tuple[Span, ...]


@dataclass(frozen=True)
class Time:
    """A dimension that runs along time. On an input of `n` periods, it has `rate * n + offset` steps offline."""

    dim: int
    rate: int
    offset: int
    outer: int = 1
    """The number of sequences that lie one after the other in the dimension, as when time is folded into the batch."""

    def length(self, periods: int) -> int:
        return max(0, self.rate * periods + self.offset)


@dataclass(frozen=True)
class TensorType:
    """The shape and the element type of a node. The sizes of its time dimensions mean nothing."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    times: tuple[Time, ...] = ()

    @cached_property
    def time(self) -> Time:
        (time,) = self.times
        return time

    def with_time(self, **changes: int) -> "TensorType":
        return replace(self, times=(replace(self.time, **changes),))

    def sized(self, *steps: int) -> list[int]:
        """Returns the shape for these numbers of steps. A span that grows gets the size 1, which broadcasts."""
        sizes = {time.dim: 1 if count < 0 else count * time.outer for time, count in zip(self.times, steps)}
        return [sizes.get(dim, size) for dim, size in enumerate(self.shape)]

    def full(self, steps: int, value: complex = 0) -> Tensor:
        return torch.full(self.sized(steps), value, dtype=self.dtype, device=self.device)

    def steps_in(self, tensor: Tensor) -> int:
        return tensor.shape[self.time.dim] // self.time.outer

    def cut(self, tensor: Tensor, start: int, stop: int, time: Time | None = None) -> Tensor:
        """Returns the steps from `start` up to `stop`."""
        time = time or self.time
        if (stop - start) * time.outer == tensor.shape[time.dim] and not start:
            return tensor
        if time.outer == 1:
            return tensor.narrow(time.dim, start, stop - start)
        unfolded = torch.unflatten(tensor, time.dim, (time.outer, tensor.shape[time.dim] // time.outer))
        return unfolded.narrow(time.dim + 1, start, stop - start).flatten(time.dim, time.dim + 1)

    def joined(self, pieces: Sequence[Tensor]) -> Tensor:
        """Concatenates pieces along time."""
        dim, outer = self.time.dim, self.time.outer
        if len(pieces) == 1:
            return pieces[0]
        if outer == 1:
            return torch.cat(list(pieces), dim)
        unfolded = [piece.unflatten(dim, (outer, piece.shape[dim] // outer)) for piece in pieces]
        return torch.cat(unfolded, dim + 1).flatten(dim, dim + 1)

    def along_time(self, per_step: Tensor) -> Tensor:
        """Shapes a vector with one entry for each step so that it broadcasts against the node."""
        repeated = per_step if self.time.outer == 1 else per_step.repeat(self.time.outer)
        return repeated.reshape(-1, *[1] * (len(self.shape) - self.time.dim - 1))


@dataclass(frozen=True)
class Blocks:
    """A pattern of reading: each block of `outputs` steps reads `width` steps, `inputs` later than the block before.

    >>> list(Blocks(inputs=2, width=3).sources(5)), list(Blocks(outputs=4, before=1).sources(5))
    ([10, 11, 12], [0])
    """

    outputs: int = 1
    inputs: int = 1
    width: int = 1
    before: int = 0

    @property
    def cycle(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    def sources(self, n: int) -> range:
        first = n // self.outputs * self.inputs - self.before
        return range(first, first + self.width)

    def read_by(self, span: Span) -> Span:
        return Span(self.sources(span.start).start, self.sources(span.stop - 1).stop, span.grows_with)

    def whole(self, span: Span) -> Span:
        """Widens a span of outputs to whole blocks."""
        size = self.outputs
        return Span(span.start // size * size, ceil_div(span.stop, size) * size, span.grows_with)
