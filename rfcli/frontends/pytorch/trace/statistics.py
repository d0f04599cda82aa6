"""Tells a norm's statistics in training, which are only a note, from other ways to read the whole axis."""

from collections.abc import Collection
from typing import Any

from rfcli.frontends.pytorch.trace.flow.drafts import Operation
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.model.inputs import Input

_SWITCHES = {"batch_norm": "training", "instance_norm": "use_input_stats"}
MOMENTS = ("mean", "var", "std", "var_mean", "std_mean")


class TrainingStatistics:
    def __init__(self, main: Input, updated_buffers: Collection[str]) -> None:
        self.found: list[Operation] = []
        """The operations that take statistics along the axis."""
        self._main, self._tracking = main, {name.rpartition(".")[0] for name in updated_buffers}

    def without(self, name: str, named: dict[str, Any], shadow: Shadow, operation: Operation) -> dict[str, Any] | None:
        """Gives the arguments with which a call takes no such statistics; None if its whole result is one.

        `shadow` is that of its first argument.
        """
        if name in _SWITCHES and named[_SWITCHES[name]] and named["running_mean"] is not None:
            dims = [*range(2, shadow.rank), *([0] if name == "batch_norm" else [])]
            self.found += [operation] * any(map(shadow.varies_along, dims))
            return named | {_SWITCHES[name]: False}
        if name in MOMENTS and self._is_a_norms(named.get("dim") or (), shadow, operation):
            self.found.append(operation)
            return None
        return named

    def _is_a_norms(self, given: Collection[int], shadow: Shadow, operation: Operation) -> bool:
        """Whether a moment is a written-out norm's: it spans the axis, and is tracked or spans the batch."""
        dims, main = {dim % shadow.rank for dim in given}, self._main
        spans_batch = any(dim in dims and shadow.shape[dim] == main.batch for dim in (0, main.dim_of("batch") or 0))
        is_tracked = operation.caller.path in self._tracking
        return any(map(shadow.varies_along, dims or range(shadow.rank))) and (is_tracked or spans_batch)
