"""Turns off what changes every output in training mode without being a leak: batch statistics and dropout."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from rfcli.errors import Place
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.operators import Invocation, OperatorHook, call_by_name, constructing_bias_objects, map_only
from rfcli.model.places import current_place
from rfcli.model.runner import Around
from rfcli.probe.paths import Path, has_an_eval_form

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_SWITCHES = ("training", "use_input_stats")
_MOMENT = 0.5
"""The constant that replaces a batch statistic. It is valid as a mean, as a variance, and in E[x²] − E[x]²."""


class _WithoutDropout(TorchFunctionMode):
    """Turns dropout off. Where tokens are routed, a later token can shift the random draws of an earlier one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in _DROPOUTS else func(*args, **(kwargs or {}))


@contextmanager
def without_random_masks() -> Iterator[None]:
    """Keeps every element in the dropout inside attention and RNNs, whose draws would differ with the shape."""

    def at_operator(invoked: Invocation) -> Any:
        if invoked.name == "native_dropout":
            return call_by_name(invoked.func, invoked.named | {"train": False})
        result = invoked.run()
        return result.fill_(1) if invoked.name.rstrip("_") == "bernoulli" else result

    with OperatorHook(at_operator):
        yield


def around_for(loaded_model: LoadedModel, path: Path, moments: Collection[tuple[str, Place | None]]) -> Around:
    """Returns `without_statistics` for a call in training mode, unless it has nothing for those slow hooks to do."""
    is_needed = loaded_model.scenario.training and (moments or path.has_norms_or_dropout)
    return partial(without_statistics, moments) if is_needed else nullcontext


@contextmanager
def without_statistics(moments: Collection[tuple[str, Place | None]]) -> Iterator[None]:
    """Makes PyTorch's norms use their running statistics, and turns dropout and random slopes off.

    `moments` are the operators, with their lines, that compute hand-written norms' statistics. These become constant.
    """
    names = {name for name, _ in moments}

    def at_operator(invoked: Invocation) -> Any:
        if has_an_eval_form(invoked):
            return call_by_name(invoked.func, invoked.named | dict.fromkeys(_SWITCHES, False))
        if invoked.name in names and (invoked.name, current_place()) in moments:
            return map_only(torch.Tensor, lambda moment: torch.full_like(moment, _MOMENT), invoked.run())
        return invoked.run()

    with _WithoutDropout(), OperatorHook(at_operator), constructing_bias_objects():
        yield
