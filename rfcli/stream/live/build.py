"""Generates a stream from a model that has passed the gate, and holds it against that model."""

from collections.abc import Iterator

from rfcli.errors import CannotStream, ModelRaised
from rfcli.gate import Baseline
from rfcli.gate.ladder import ladder_of
from rfcli.gate.lengths import with_room
from rfcli.gate.runs import LOG
from rfcli.gate.scope import with_input_roles
from rfcli.model.operators import without_autograd
from rfcli.stream.live.engine import Engine, Generated
from rfcli.stream.live.generation import FEWEST_PERIODS, Generation, longest_record
from rfcli.stream.live.offline import Offline
from rfcli.stream.live.operation import refusal
from rfcli.stream.live.validation import Difference, Validation

_MOST_ATTEMPTS = 4
_MOST_OPERATORS = 50_000
"""The most operator calls in a run that goes past one of a loop's constants."""


def generated_from(
    baseline: Baseline, period: int, chunk: int | None, min_length: int, max_length: int | None
) -> Generated:
    """Raises `CannotStream` if there is no stream that equals the model. Call it only inside `isolation`.

    `period` is the least hop of the plan, and `chunk` the multiple of it that a step takes.
    """
    loaded_model = with_input_roles(baseline)
    ladder = ladder_of(baseline, loaded_model, 1, min_length, max_length).lengths
    generation = Generation(baseline, Offline.of(loaded_model, period), chunk, max_length, ladder)
    length = max(FEWEST_PERIODS * period, with_room(baseline.analysis), min_length)
    generated = generation.generated(length)
    # A model may work in another way once its input is longer than a window. Then a longer record shows that way.
    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        outcome = _validated(generation, generated, heeds_paths=attempts_left > 0)
        if outcome is None:
            return generated
        length = outcome.length if isinstance(outcome, Difference) else outcome
        if not attempts_left or length <= longest_record(generated):
            break
        LOG.info("%s is recorded again, at a length of %d", baseline.trace.loaded_model.name, length)
        try:
            generated = generation.generated(length)
        except CannotStream:  # The other operators may give the same results, as at the very end of a table.
            if (outcome := _validated(generation, generated, heeds_paths=False)) is None:
                return generated
            break
    assert isinstance(outcome, Difference)
    raise _explained(generated, outcome)


def _validated(generation: Generation, generated: Generated, *, heeds_paths: bool) -> Difference | int | None:
    """Returns the first mismatch, or a length at which the model runs other operators than those recorded."""
    with without_autograd():
        engine = Engine(generated)
        step = engine.step.function
    validation, recorded = Validation(engine), generation.path(generated.recorded)
    lengths = _lengths(generation, generated, validation.length)
    for length in lengths:
        is_beyond = length > longest_record(generated) and length == generated.like_a_record(length)
        path = generation.path(length) if heeds_paths and is_beyond else None
        if path and recorded and path.steps != recorded.steps:
            return length
        if mismatch := validation.at_length(length):
            return mismatch
    if (longer := _past_a_constant(generation, generated, lengths[-1])) and (mismatch := validation.at_length(longer)):
        return mismatch
    return validation.in_uneven_chunks() or validation.step_by_step(step, "step by step")


def _lengths(generation: Generation, generated: Generated, settled: int) -> list[int]:
    """Returns the gate's lengths, and longer ones up to where the caches are full, or one that grows ends.

    Each remainder needs records of its own, so only a few are tried, and the other lengths are rounded up.
    """
    cycle, recorded, end = generated.cycle, generated.recorded, generated.max_length
    top = end if end and generated.graph.attending_to_all else settled
    lengths = {length if length < recorded else generated.like_a_record(length) for length in generation.ladder}
    lengths |= {recorded + cycle + remainder for remainder in (1, cycle // 2, cycle - 1)}
    lengths |= {*map(generated.like_a_record, _doubling(max(lengths), top)), top}
    return sorted({min(length, end or length) for length in lengths})


def _past_a_constant(generation: Generation, generated: Generated, tested: int) -> int | None:
    """For a loop, which may count its turns, returns a length past the largest constant that is cheap to reach."""
    short, long = generation.path(generated.recorded), generation.path(longest_record(generated))
    if not (short and long and long.operators > short.operators):
        return None
    most = _MOST_OPERATORS * longest_record(generated) // long.operators
    numbers, period = generation.baseline.runs.numbers.others, generated.offline.period
    lengths = (generated.like_a_record(2 * number * period) for number in numbers)
    return max(
        (length for length in lengths if tested < length <= min(most, generated.max_length or most)), default=None
    )


def _explained(generated: Generated, mismatch: Difference) -> CannotStream:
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
