"""Looks at a streaming model's state, to tell whether all its calls do the same work.

A model that keeps only the signal's past, in tensors of a fixed shape, treats each chunk like the one before. One that
keeps a position, a ring buffer's pointer or a growing list may go wrong at any one step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import nn

from rfcli.model.memory import has_own_values, worth_saving
from rfcli.model.operators import version_of
from rfcli.model.reachable import Reachable
from rfcli.stream.feeder import Feeder

_MOST_COUNTS = 16


@dataclass(frozen=True)
class _Tensor:
    original: torch.Tensor
    version: int
    values: torch.Tensor


@dataclass(frozen=True)
class _State:
    """Everything that a model holds after one call, except its weights."""

    structure: list[object]
    """The plain values, the types of the other objects, and the shapes of the tensors."""
    tensors: list[_Tensor]


def keeps_only_the_signal(feeder: Feeder, signals: Sequence[Sequence[torch.Tensor]], size: int) -> bool:
    """Whether two calls of different sizes, on each of two signals, change only values that come from the signal."""
    hop = size - feeder.streamer.overlap
    spans, states = [range(size), range(hop, size + 2 * hop)], list[_State]()

    def record(handed_back: tuple[Any, ...]) -> None:
        states.append(_state_of(feeder.streamer.model, (handed_back, feeder.streamer.call_args)))

    if any(feeder.run(signal, spans, on_state=record).raised for signal in signals):
        return False
    if any(state.structure != states[0].structure for state in states[1:]):
        return False
    return all(_follows_the_signal(*tensors) for tensors in zip(*(state.tensors for state in states)))


def _follows_the_signal(before: _Tensor, after: _Tensor, other_before: _Tensor, other_after: _Tensor) -> bool:
    """Whether the tensor is constant, or changes with the signal.

    A cache that is written but stays the same holds rare events, and a few chunks would not test it.
    """
    differs = (before.values != other_before.values) | (after.values != other_after.values)
    has_counter = ((before.values != after.values) & ~differs).any()
    is_written = after.original is not before.original or after.version != before.version
    return not has_counter and (bool(differs.any()) or not is_written)


def _state_of(model: nn.Module, others: Sequence[object]) -> _State:
    reachable = Reachable(list(model.modules()), others)
    held = [tensor for tensor in reachable.tensors if not isinstance(tensor, nn.Parameter) and has_own_values(tensor)]
    # An array is the same object after a write, so its values alone show a change.
    arrays = [array.tobytes() for array in worth_saving(reachable.arrays, reachable.near)]
    structure = [*map(_plain, reachable.values()), *(tensor.shape for tensor in held), *arrays]
    # A small parameter may be a count, and no weight.
    weights = (tensor for tensor in reachable.tensors if isinstance(tensor, nn.Parameter) and has_own_values(tensor))
    structure += [weight.tolist() for weight in weights if weight.numel() <= _MOST_COUNTS]
    return _State(structure, [_Tensor(tensor, version_of(tensor), tensor.clone()) for tensor in held if tensor.numel()])


def _plain(value: object) -> object:
    """Returns a number or a text as it is, and the type of any other object."""
    if isinstance(value, Iterator):
        return object()  # It may count out of sight, so it is never the same.
    return value if isinstance(value, Number | str | bytes) else type(value)
