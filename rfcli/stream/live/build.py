"""Generates a stream from a model that has passed the gate, and holds it against that model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import lcm

from rfcli.errors import CannotStream, ModelRaised, RfcliError
from rfcli.gate import Baseline
from rfcli.gate.ladder import ladder_of
from rfcli.gate.lengths import hop_of, with_room
from rfcli.gate.runs import LOG
from rfcli.gate.scope import with_input_roles
from rfcli.model.operators import without_autograd
from rfcli.model.runner import Returned
from rfcli.network import LengthFunction, aligned
from rfcli.probe.paths import Path
from rfcli.stream.live.engine import Engine, Generated
from rfcli.stream.live.limits import is_growing, longest_input
from rfcli.stream.live.nodes import Graph
from rfcli.stream.live.offline import Offline
from rfcli.stream.live.operation import UnevenLengths, refusal
from rfcli.stream.live.validation import Mismatch, Validation

FEWEST_PERIODS = 8
"""No record is shorter. A stream that ends sooner gets its last outputs from the model itself."""
_RECORDS = (0, 1, 3)
"""The lengths of the records, in cycles more than the shortest. Two fix a line, and the third tests it."""
_CYCLES = (1, 2, 4, 3, 8)
"""The multiples of the period that are tried for the cycle. A model may pad to one, and crop that off unseen."""
_MOST_UNITS = 10
_MOST_ATTEMPTS = 4
_MOST_OPERATORS = 50_000


def generated_from(
    baseline: Baseline, period: int, chunk: int | None, min_length: int, max_length: int | None
) -> Generated:
    """Raises `CannotStream` if there is no stream that equals the model. Call it only inside `isolation`.

    `period` is the least hop of the plan, and `chunk` the multiple of it that a step takes.
    """
    builder = _Builder(baseline, period, chunk, min_length, max_length)
    length = max(FEWEST_PERIODS * period, with_room(baseline.analysis), min_length)
    generated = builder.generated(length)
    # A model may work in another way once its input is longer than a window. Then a longer record shows that way.
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        outcome = builder.validated(generated, heeds_paths=attempts_left > 0)
        if outcome is None:
            return generated
        length = outcome.length if isinstance(outcome, Mismatch) else outcome
        if not attempts_left or length <= _longest_record(generated):
            break
        LOG.info("%s is recorded again, at a length of %d", baseline.trace.loaded_model.name, length)
        try:
            generated = builder.generated(length)
        except CannotStream:  # The other operators may give the same results, as at the very end of a table.
            if (outcome := builder.validated(generated, heeds_paths=False)) is None:
                return generated
            break
    assert isinstance(outcome, Mismatch)
    raise _explained(generated, outcome)


class _Builder:
    def __init__(
        self, baseline: Baseline, period: int, chunk: int | None, min_length: int, max_length: int | None
    ) -> None:
        self._baseline, self._chunk, self._max_length = baseline, chunk, max_length
        loaded_model = with_input_roles(baseline)
        self._offline = Offline.of(loaded_model, period)
        self._ladder = ladder_of(baseline, loaded_model, 1, min_length, max_length).lengths

    def _path(self, length: int) -> set[object] | None:
        """Returns the operators that the model runs at a length, as the gate notes them; None if it refuses that."""
        path = self._baseline.runs.path(self._offline.loaded_model.at(length))
        return path.steps if isinstance(path, Path) else None

    def generated(self, shortest: int) -> Generated:
        """Returns the graph from records of this length or a little more, with the limit on its input."""
        errors: list[CannotStream] = []
        # The records may lie on both sides of a length at which the model changes its ways.
        for length in sorted({shortest, 2 * shortest, max(2 * shortest, self._baseline.given_length)}):
            if generated := self._in_any_units(length, errors):
                return self._limited(generated)
        raise next((error for error in errors if not isinstance(error.__cause__, ModelRaised)), errors[0])

    def _in_any_units(self, shortest: int, errors: list[CannotStream]) -> Generated | None:
        """Tries longer periods and cycles for as long as the lengths are at fault. Adds each failure to `errors`."""
        units, tried = self._units(_CYCLES), set[tuple[int, int]]()
        while (units := [pair for pair in units if pair not in tried]) and len(tried) < _MOST_UNITS:
            tried.add(units[0])
            period, cycle = units[0]
            try:
                return self._recorded(max(shortest, 2 * FEWEST_PERIODS * period * (len(tried) > 1)), period, cycle)
            except UnevenLengths as error:
                errors.append(error)
                units[:0] = self._units([error.periods * period // self._offline.period] if error.periods else [])
            except CannotStream as error:
                errors.append(error)
                if period == cycle or len(tried) == 1:
                    break
        return None

    def _units(self, multiples: Sequence[int]) -> list[tuple[int, int]]:
        """Returns the periods and cycles to try. The period stays the plan's if the lengths allow it."""
        least, hop = self._offline.period, hop_of(self._baseline.analysis)
        cycles = (lcm(multiple * least, hop) for multiple in multiples)
        return list(dict.fromkeys((period, cycle) for cycle in cycles for period in (least, cycle)))

    def _limited(self, generated: Generated) -> Generated:
        limit = longest_input(generated, self._max_length, self._ladder[-1], lambda n: self._path(n) is not None)
        return replace(generated, max_length=limit)

    def _recorded(self, shortest: int, period: int, cycle: int) -> Generated:
        offline, length = replace(self._offline, period=period), aligned(shortest, 0, cycle)
        if self._chunk and self._chunk % period:
            raise RfcliError(f"a chunk of {self._chunk} is no multiple of the hop, which is {period}")
        if self._path(length) is None:
            length = aligned(shortest, self._offline.loaded_model.length, cycle)
        try:
            graph = offline.graph([length + more * cycle for more in _RECORDS])
        except ModelRaised as error:
            problem = f"a stream needs a model that takes any length, but on one of about {length:,}"
            raise CannotStream(f"{problem}, {error.message}", error.place) from error
        return Generated(offline, graph, length, cycle, self._chunk or period, self._length_fns(graph))

    def _length_fns(self, graph: Graph) -> tuple[LengthFunction, ...]:
        trace, timing = self._baseline.trace, self._baseline.analysis.timing
        assert timing is not None
        layers = {hook_point: output.layer for (hook_point, _), output in zip(trace.returned, trace.network.outputs)}
        length_fns = {
            name: timing.fields[layers[Returned(name)]].length_fn if Returned(name) in layers else None
            for name in graph.outputs
        }
        for name in (name for name, length_fn in length_fns.items() if length_fn is None):
            raise refusal(
                graph.outputs[name].origin, f"makes {name}, which does not follow from the signal. --pick leaves it out"
            )
        return tuple(filter(None, length_fns.values()))

    def validated(self, generated: Generated, *, heeds_paths: bool) -> Mismatch | int | None:
        """Returns the first mismatch, or a length at which the model runs other operators than those recorded."""
        with without_autograd():
            engine = Engine(generated)
            step = engine.step.function
        validation, recorded = Validation(engine), self._path(generated.recorded)
        for length in self._lengths(generated, validation.length):
            is_beyond = length > _longest_record(generated) and length == generated.like_a_record(length)
            is_beyond &= length <= max(self._ladder[-1], validation.length, generated.max_length or 0)
            if heeds_paths and is_beyond and self._path(length) not in (recorded, None):
                return length
            if mismatch := validation.at_length(length):
                return mismatch
        return validation.in_uneven_chunks() or validation.step_by_step(step, "step by step")

    def _lengths(self, generated: Generated, settled: int) -> list[int]:
        """Returns the gate's lengths, and longer ones up to where the stream ends or its caches are full.

        Each remainder needs records of its own, so only a few are tried, and the other lengths are rounded up.
        """
        cycle, top = generated.cycle, generated.max_length
        if top and top > max(settled, self._ladder[-1]) and not is_growing(generated.graph):
            top = None  # It ends far off, and nothing changes on the way there.
        lengths = {
            length if length < generated.recorded else generated.like_a_record(length) for length in self._ladder
        }
        lengths |= {generated.recorded + cycle + rest for rest in (1, cycle // 2, cycle - 1)}
        lengths |= set(map(generated.like_a_record, _doubling(max(lengths), top or settled)))
        lengths |= set(self._past_a_number(generated, max(lengths)))
        top, end = generated.max_length, top
        return sorted({min(length, top or length) for length in lengths} | ({end} if end else set()))

    def _past_a_number(self, generated: Generated, tested: int) -> list[int]:
        """Returns a length past the model's largest constant that is cheap to reach. A loop may count its turns."""
        recorded = self._baseline.runs.path(self._offline.loaded_model.at(generated.recorded))
        longer = self._baseline.runs.path(self._offline.loaded_model.at(_longest_record(generated)))
        if not (isinstance(recorded, Path) and isinstance(longer, Path) and longer.operators > recorded.operators):
            return []
        most = _MOST_OPERATORS * _longest_record(generated) // longer.operators
        lengths = (2 * number * generated.offline.period for number in self._baseline.runs.numbers.others)
        return sorted(generated.like_a_record(length) for length in lengths if tested < length <= most)[-1:]


def _longest_record(generated: Generated) -> int:
    return generated.recorded + _RECORDS[-1] * generated.cycle


def _explained(generated: Generated, mismatch: Mismatch) -> CannotStream:
    """Names the operator that differs between the failing length and the records, or else the output."""
    failing = generated.like_a_record(max(mismatch.length, FEWEST_PERIODS * generated.offline.period))
    lengths = [generated.recorded, generated.recorded + generated.cycle, failing]
    if lengths[-1] not in lengths[:-1]:
        try:
            generated.offline.graph(lengths)
        except CannotStream as error:
            return error
        except ModelRaised:
            pass
    return refusal(generated.graph.outputs[mismatch.output].origin, f"does not stream: its stream {mismatch.text}")


def _doubling(start: int, stop: int) -> Iterator[int]:
    while (start := 2 * start) < stop:
        yield start
