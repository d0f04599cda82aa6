"""Works out a tensor that depends on no input, at a length that was not recorded."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rfcli.model.operators import call_by_name, tensors_in
from rfcli.stream.live.record import Value


class Unknown(Exception):
    """The records do not show how a tensor goes on."""


def extrapolated(first: Value, second: Value, times: int, most_elements: int) -> Tensor:
    """Makes the tensor for an input that is longer than the first record's by `times` the difference to the second.

    Each number among the operators' arguments is continued along a line.
    """

    @cache
    def tensor(first: Value, second: Value) -> Tensor:
        sizes = (size + times * (longer - size) for size, longer in zip(first.shape, second.shape))
        if torch.Size(sizes).numel() > most_elements:
            raise Unknown
        if first.call and second.call and first.call.func == second.call.func:
            args = {name: argument(value, second.call.args[name]) for name, value in first.call.args.items()}
            return tensors_in([call_by_name(first.call.func, args)])[first.index]
        if first.shape != second.shape:
            raise Unknown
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
            raise Unknown
        return first + times * (second - first)

    return tensor(first, second)
