"""Judges the tensors whose values a model takes into Python. A record shows only what it did with these values.

The gate has followed those that depend on the signal. This file deals with the further inputs, and with the length.
"""

from bisect import bisect_left
from collections.abc import Sequence

import torch

from rfcli.stream.live.extrapolation import Unknown, extrapolated
from rfcli.stream.live.model_record import Record
from rfcli.stream.live.operation import refusal
from rfcli.stream.live.record import Value, instances

_MOST_ELEMENTS = 1 << 20
"""A condition is followed to the length at which one of its tensors has this many elements."""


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
        return bool(extrapolated(first, second, times, _MOST_ELEMENTS)) != bool(first.tensor)

    times = 1
    try:
        while not has_changed(times) and times < _MOST_ELEMENTS:
            times *= 2
        return bisect_left(range(times), True, key=has_changed) if has_changed(times) else None
    except (Unknown, RuntimeError, IndexError):
        return None
