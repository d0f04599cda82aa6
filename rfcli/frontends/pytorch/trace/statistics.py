"""Tells a norm's statistics in training, which are only a note, from other ways to read the whole axis.

A statistic is a norm's if it flows into a buffer that eval mode reads.
"""

from functools import cached_property, partial
from typing import Any

from rfcli.errors import Place
from rfcli.frontends.pytorch.trace.branches.fingerprints import Fingerprints
from rfcli.frontends.pytorch.trace.flow.drafts import Operation
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.ops import Call
from rfcli.frontends.pytorch.trace.settings import Lessons
from rfcli.frontends.pytorch.trace.values.ledger import Ledger, Origin
from rfcli.model.operators import Invocation

_SWITCHES = {"batch_norm": "training", "instance_norm": "use_input_stats"}
_MOMENTS = ("sum", "mean", "var", "std", "var_mean", "std_mean")


class TrainingStatistics:
    def __init__(self, ledger: Ledger, prints: Fingerprints, lessons: Lessons) -> None:
        self.found: list[Operation] = []
        """The operations that take statistics along the axis."""
        self.written_out: set[tuple[str, Place | None]] = set()
        """The operators that do so for other norms than PyTorch's own, each with its line."""
        self.untracked: set[str] = set()
        """The moments that were taken for a norm's, and have reached no buffer."""
        self.has_met_moments = False
        self._ledger, self._prints, self._lessons = ledger, prints, lessons

    def without(self, invoked: Invocation, call: Call, shadow: Shadow) -> dict[str, Any] | None:
        """Gives the arguments with which a call takes no such statistics; None if its whole result is one.

        `shadow` is that of its first argument.
        """
        name, named, operation = invoked.name, invoked.named, call.operation
        if name in _SWITCHES and named[_SWITCHES[name]] and named["running_mean"] is not None:
            dims = [*range(2, shadow.rank), *([0] if name == "batch_norm" else [])]
            self.found += [operation] * any(map(shadow.varies_along, dims))
            return named | {_SWITCHES[name]: False}
        if name not in _MOMENTS or not any(map(shadow.varies_along, named.get("dim") or range(shadow.rank))):
            return named
        self.has_met_moments = True
        # The same moment may be taken twice: once for the output, and once for the buffer.
        label = f"moment {self._prints.of_call(invoked).strict}"
        inside = f"{operation.caller.path}.".lstrip(".")
        if label in self._lessons.plain_moments or not any(name.startswith(inside) for name in self._running_buffers):
            return named
        self.found.append(operation)
        self.written_out.add((name, operation.place))
        self.untracked.add(label)
        origin = Origin(free=True, rests_on=frozenset([label]))
        call.afterwards += [partial(self._ledger.mark, result, origin) for result in call.results]
        return None

    @cached_property
    def _running_buffers(self) -> list[str]:
        names = self._lessons.updated_buffers & self._lessons.read_in_eval
        return [name for name, buffer in self._ledger.buffers().items() if name in names and buffer.is_floating_point()]

    def note_tracked(self) -> None:
        """Looks, at the end of the run, which moments have reached a buffer."""
        buffers = self._ledger.buffers() if self.untracked else {}
        for buffer in (buffer for name, buffer in buffers.items() if name in self._running_buffers):
            self.untracked -= self._ledger.origin(buffer).rests_on
