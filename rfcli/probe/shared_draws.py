"""Gives runs on inputs of different lengths the same noise, as far as its shapes overlap."""

from contextlib import AbstractContextManager
from itertools import count
from typing import Any

import torch

from rfcli.model.operators import Invocation, OperatorHook
from rfcli.probe.comparison import common_part

_SAME_FOR_EACH_ELEMENT = {"rand", "randn", "rand_like", "randn_like", "normal", "uniform"}
"""Operators that draw each element by itself, and from one distribution unless a tensor sets it."""


class SharedDraws:
    """Repeats the first run's draws in later runs. A seed does not: a longer draw shifts all that follow it.

    An element is copied only from a draw of the same distribution, so each run is one that the model can make.
    """

    def __init__(self) -> None:
        self._first: dict[object, torch.Tensor] = {}

    def around(self) -> AbstractContextManager[object]:
        turns = count()

        def at_operator(invoked: Invocation) -> Any:
            result = invoked.run()
            if (distribution := _distribution(invoked)) is not None:
                first = self._first.setdefault((next(turns), distribution, result.dim(), result.dtype), result.clone())
                common = common_part(first, result)
                result[common] = first[common]
            return result

        return OperatorHook(at_operator)


def _distribution(invoked: Invocation) -> object:
    """Identifies what an operator draws from; None if it draws nothing, or that depends on a tensor's values."""
    if invoked.name not in _SAME_FOR_EACH_ELEMENT:
        return None
    parameters = tuple(invoked.named.get(name) for name in ("mean", "std", "from", "to"))
    return None if any(map(torch.is_tensor, parameters)) else (invoked.name, parameters)
