"""Chooses the lengths at which a model is recorded, and generates its graph from those records."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import lcm

from rfcli.errors import CannotStream, ModelRaised, RfcliError
from rfcli.gate import Baseline
from rfcli.gate.lengths import hop_of
from rfcli.model.runner import Returned
from rfcli.network import LengthFunction, aligned
from rfcli.probe.paths import Path
from rfcli.stream.live.engine import Generated
from rfcli.stream.live.limits import longest_input
from rfcli.stream.live.nodes import Graph
from rfcli.stream.live.offline import Offline
from rfcli.stream.live.operation import UnevenLengths, refusal

FEWEST_PERIODS = 8
"""No record is shorter. A stream that ends sooner gets its last outputs from the model itself."""
_RECORDS = (0, 1, 3)
"""The lengths of the records, in cycles more than the shortest. Two fix a line, and the third tests it."""
_CYCLES = (1, 2, 4, 3, 8)
"""The multiples of the period that are tried for the cycle. A model may pad to one, and crop that off unseen."""
_MOST_UNITS = 10


def longest_record(generated: Generated) -> int:
    return generated.recorded + _RECORDS[-1] * generated.cycle


@dataclass(frozen=True)
class Generation:
    baseline: Baseline
    offline: Offline
    chunk: int | None
    """The samples that a step is to take."""
    max_length: int | None
    ladder: tuple[int, ...]
    """The lengths at which the gate judges the model."""

    def path(self, length: int) -> Path | None:
        """Returns the gate's note of the operators that the model runs at a length; None if it does not run."""
        path = self.baseline.runs.path(self.offline.loaded_model.at(length))
        return path if isinstance(path, Path) else None

    def generated(self, shortest: int) -> Generated:
        """Returns the graph from records of this length or a little more, with the limit on its input."""
        errors: list[CannotStream] = []
        # The records may lie on both sides of a length at which the model changes its ways.
        for length in sorted({shortest, 2 * shortest, max(2 * shortest, self.baseline.given_length)}):
            if generated := self._in_any_units(length, errors):
                return self._limited(generated)
        raise next((error for error in errors if not isinstance(error.__cause__, ModelRaised)), errors[0])

    def _in_any_units(self, shortest: int, errors: list[CannotStream]) -> Generated | None:
        """Tries longer periods and cycles for as long as the lengths are at fault. Adds each failure to `errors`."""
        units, tried = self._units(_CYCLES), set[tuple[int, int]]()
        while (units := [pair for pair in units if pair not in tried]) and len(tried) < _MOST_UNITS:
            period, cycle = units[0]
            length = max(shortest, 2 * FEWEST_PERIODS * period) if tried else shortest
            tried.add(units[0])
            try:
                return self._recorded(length, period, cycle)
            except UnevenLengths as error:
                errors.append(error)
                units[:0] = self._units([error.periods * period // self.offline.period] if error.periods else [])
            except CannotStream as error:
                errors.append(error)
                if period == cycle or len(tried) == 1:
                    break
        return None

    def _units(self, multiples: Sequence[int]) -> list[tuple[int, int]]:
        """Returns the periods and cycles to try. The period stays the plan's if the lengths allow it."""
        least, hop = self.offline.period, hop_of(self.baseline.analysis)
        cycles = (lcm(multiple * least, hop) for multiple in multiples)
        return list(dict.fromkeys((period, cycle) for cycle in cycles for period in (least, cycle)))

    def _limited(self, generated: Generated) -> Generated:
        limit = longest_input(generated, self.max_length, self.ladder[-1], lambda n: self.path(n) is not None)
        return replace(generated, max_length=limit)

    def _recorded(self, shortest: int, period: int, cycle: int) -> Generated:
        offline, length = replace(self.offline, period=period), aligned(shortest, 0, cycle)
        if self.chunk and self.chunk % period:
            raise RfcliError(f"a chunk of {self.chunk} is no multiple of the hop, which is {period}")
        if self.path(length) is None:
            length = aligned(shortest, self.offline.loaded_model.length, cycle)
        try:
            graph = offline.graph([length + more * cycle for more in _RECORDS])
        except ModelRaised as error:
            problem = f"a stream needs a model that takes any length, but on one of about {length:,}"
            raise CannotStream(f"{problem}, {error.message}", error.place) from error
        return Generated(offline, graph, length, cycle, self.chunk or period, self._length_fns(graph))

    def _length_fns(self, graph: Graph) -> tuple[LengthFunction, ...]:
        trace, timing = self.baseline.trace, self.baseline.analysis.timing
        assert timing is not None
        layers = {hook_point: output.layer for (hook_point, _), output in zip(trace.returned, trace.network.outputs)}
        length_fns = []
        for name, node in graph.outputs.items():
            length_fn = timing.fields[layers[Returned(name)]].length_fn if Returned(name) in layers else None
            if length_fn is None:
                raise refusal(node.origin, f"makes {name}, which does not follow from the signal. --pick leaves it out")
            length_fns.append(length_fn)
        return tuple(length_fns)
