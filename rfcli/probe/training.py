"""Takes out of a run in training mode what moves every output without being a fault."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_NORM_SWITCHES = {F.batch_norm: "training", F.instance_norm: "use_input_stats"}


class _Steadied(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS:  # Where tokens are routed, a later one can shift the draws of an earlier one.
            return args[0]
        if func not in _NORM_SWITCHES:
            return func(*args, **(kwargs or {}))
        named = signature(func).bind(*args, **(kwargs or {})).arguments
        return func(**named | ({} if named.get("running_mean") is None else {_NORM_SWITCHES[func]: False}))


@contextmanager
def with_stored_statistics(model: nn.Module, written_out_norms: Collection[str]) -> Iterator[None]:
    """Has each norm use its running statistics, and turns dropout off."""
    for path in written_out_norms:
        model.get_submodule(path).training = False
    with _Steadied():
        yield
