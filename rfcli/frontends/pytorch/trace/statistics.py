"""Tells a norm's statistics in training, which are only a note, from other ways to read the whole axis.

A statistic is a norm's if it flows into a buffer that eval mode reads.
"""

from functools import cached_property, partial
from typing import Any

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprints
from rfcli.frontends.pytorch.trace.constants.propagation import ConstantPropagation, Origin
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation
from rfcli.frontends.pytorch.trace.ops import OperatorCall
from rfcli.frontends.pytorch.trace.settings import Lessons
from rfcli.model.operators import Invocation

_SWITCHES = {"batch_norm": "training", "instance_norm": "use_input_stats"}
_MOMENTS = ("sum", "mean", "var", "std", "var_mean", "std_mean")


class TrainingStatistics:
    def __init__(self, constants: ConstantPropagation, fingerprints: Fingerprints, lessons: Lessons) -> None:
        self.found: list[Operation] = []
        """The operations that take statistics along the axis."""
        self.written_out: set[tuple[str, Place | None]] = set()
        """The operators that take statistics for other norms than PyTorch's own, each with its line."""
        self.untracked: set[str] = set()
        """The moments that were taken for a norm's, and have reached no buffer."""
        self.has_met_moments = False
        self._constants, self._fingerprints, self._lessons = constants, fingerprints, lessons

    def without(self, invoked: Invocation, call: OperatorCall, dep_map: DependencyMap) -> dict[str, Any] | None:
        """Returns the arguments with the norm's statistics switched off; None if the whole result is a statistic.

        `dep_map` is that of the call's first argument.
        """
        name, named, operation = invoked.name, invoked.named, call.operation
        if name in _SWITCHES and named[_SWITCHES[name]] and named["running_mean"] is not None:
            dims = [*range(2, dep_map.rank), *([0] if name == "batch_norm" else [])]
            self.found += [operation] * any(map(dep_map.varies_along, dims))
            return named | {_SWITCHES[name]: False}
        if name not in _MOMENTS or not any(map(dep_map.varies_along, named.get("dim") or range(dep_map.rank))):
            return named
        self.has_met_moments = True
        # The same moment may be taken twice: once for the output, and once for the buffer.
        label = f"moment {self._fingerprints.of_call(invoked).strict}"
        inside = f"{operation.caller.path}.".lstrip(".")
        if label in self._lessons.plain_moments or not any(name.startswith(inside) for name in self._running_buffers):
            return named
        self.found.append(operation)
        self.written_out.add((name, operation.place))
        self.untracked.add(label)
        origin = Origin(variable=True, rests_on=frozenset([label]))
        call.afterwards += [partial(self._constants.mark, result, origin) for result in call.results]
        return None

    @cached_property
    def _running_buffers(self) -> list[str]:
        names = self._lessons.updated_buffers & self._lessons.read_in_eval
        return [
            name for name, buffer in self._constants.buffers().items() if name in names and buffer.is_floating_point()
        ]

    def note_tracked(self) -> None:
        """Looks, at the end of the run, which moments have reached a buffer."""
        buffers = self._constants.buffers() if self.untracked else {}
        for buffer in (buffer for name, buffer in buffers.items() if name in self._running_buffers):
            self.untracked -= self._constants.origin(buffer).rests_on
