"""Judges the tensors whose values a model takes into Python. A record shows only what it did with these values.

The gate has followed those that depend on the signal. This file deals with the further inputs, and with the length.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rfcli.model.operators import call_by_name, tensors_in
from rfcli.stream.live.model_record import Record
from rfcli.stream.live.operation import refusal
from rfcli.stream.live.record import Value, instances

_MOST_ELEMENTS = 1 << 20
"""A condition is followed to the length at which one of its tensors has this many elements."""


class _Unknown(Exception):
    """A condition cannot be worked out at another length."""


def require_no_further_input_is_read(record: Record, further: Sequence[Value]) -> None:
    """A stream takes such an input anew in each call, but would go on as for the recorded value."""
    if not further:
        return
    of_signals, of_further = set(record.inputs) - set(further), set(further)
    for call in record.calls:
        for reached in (of_signals, of_further):
            if not reached.isdisjoint(instances(call.args, Value)):
                reached.update(result for result in call.results if result.is_variable)
    for value, origin in record.readouts:
        if value in of_further and value not in of_signals:
            problem = "takes the value of a further input into Python, where a stream cannot follow it"
            raise refusal(origin, f"{problem}. Make it a plain argument, or a buffer")


def longest_with_the_same_conditions(records: Sequence[Record], lengths: Sequence[int]) -> int | None:
    """Returns the input length beyond which an `if` on positions goes the other way; None if none is found to.

    Dynamic rotary embeddings have such a condition, usually at a length that is too costly to run.
    """
    limits = []
    for (first, _), (second, _) in zip(records[0].readouts, records[1].readouts):
        if first.tensor.dtype == torch.bool and first.tensor.numel() == 1 and not first.is_variable:
            cycles = _first_change(first, second)
            limits += [] if cycles is None else [lengths[0] + (cycles - 1) * (lengths[1] - lengths[0])]
    return min(limits, default=None)


def _first_change(first: Value, second: Value) -> int | None:
    """Returns by how many times the records' difference the input must grow for a condition to change."""

    def has_changed(times: int) -> bool:
        return bool(_extrapolated(first, second, times)) != bool(first.tensor)

    times = 1
    try:
        while not has_changed(times) and times < _MOST_ELEMENTS:
            times *= 2
        return bisect_left(range(times), True, key=has_changed) if has_changed(times) else None
    except (_Unknown, RuntimeError, IndexError):
        return None


def _extrapolated(first: Value, second: Value, times: int) -> Tensor:
    """Works a tensor out as a longer record would have it, with each number continued along a line."""

    @cache
    def tensor(first: Value, second: Value) -> Tensor:
        sizes = (size + times * (longer - size) for size, longer in zip(first.shape, second.shape))
        if torch.Size(sizes).numel() > _MOST_ELEMENTS:
            raise _Unknown
        if first.call and second.call and first.call.func == second.call.func:
            args = {name: argument(value, second.call.args[name]) for name, value in first.call.args.items()}
            return tensors_in([call_by_name(first.call.func, args)])[first.index]
        if first.shape != second.shape:
            raise _Unknown
        is_same = first.tensor is second.tensor or first.tensor.equal(second.tensor)
        return first.tensor if is_same else first.tensor + times * (second.tensor - first.tensor)

    def argument(first: Any, second: Any) -> Any:
        if isinstance(first, Value) and isinstance(second, Value):
            return tensor(first, second)
        if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
            return list(map(argument, first, second))
        if first == second:
            return first
        if not all(isinstance(number, int | float) for number in (first, second)):
            raise _Unknown
        return first + times * (second - first)

    return tensor(first, second)
