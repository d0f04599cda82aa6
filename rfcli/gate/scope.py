"""Settles what a model's further inputs are, and names all that a check leaves out."""

from collections.abc import Iterator, Sequence

from rfcli.analysis import End, ScenarioResult
from rfcli.errors import RfcliError, listing
from rfcli.gate.baseline import Baseline
from rfcli.gate.ladder import Ladder
from rfcli.model.devices import asks_in_a_script
from rfcli.model.inputs import Input
from rfcli.model.subject import Subject
from rfcli.probe.input_roles import dim_along_time, with_padding_masks
from rfcli.scenario import Padding
from rfcli.units import counted


def with_input_roles(baseline: Baseline) -> Subject:
    """Finds the padding masks. Refuses an input that was taken for no signal, and behaves as one."""
    subject, signals = baseline.trace.subject, list(baseline.signals.values())
    timed = next((signal for signal in signals if signal.has_steps), None)
    for index, given in _guessed_to_be_no_signal(subject) if timed and not subject.runnable.is_weightless else ():
        assert timed is not None
        if (dim := dim_along_time(subject.runnable, index, timed)) is not None:
            raise RfcliError(
                f"{subject.name}: {_name(index, given)} was taken for no part of the signal, but its dimension {dim} "
                f"runs along time, at another rate. rfcli cannot judge such an input. To leave it out of the check, "
                f"give each input its --layout, and this one {given.layout}"
            )
    return with_padding_masks(subject, [signal.outlet for signal in signals]) if signals else subject


def _guessed_to_be_no_signal(subject: Subject) -> list[tuple[int, Input]]:
    inputs = enumerate(subject.inputs)
    return [(index, given) for index, given in inputs if given.role_is_guessed and not (given.axes or given.is_fixed)]


def _name(index: int, given: Input) -> str:
    return f"`{given.name}`" if given.name else f"input {index + 1}"


def left_out(baseline: Baseline, ladder: Ladder | None, results: Sequence[ScenarioResult]) -> Iterator[str]:
    """Words each input, output, branch and mode that the verdict does not cover."""
    yield from baseline.trace.subject.left_out
    if values := baseline.trace.subject.guessed_frame:
        yield f"the {values} values of a call taken for one step (--layout)"
    if baseline.trace.subject.narrowed is not None:
        yield "run as a narrowed copy"
    if inputs := [_name(*pair) for pair in _guessed_to_be_no_signal(baseline.trace.subject)]:
        yield f"{listing(inputs)} taken for no signal"
    if baseline.trace.caches:
        yield f"the cache {listing(f'`{name}`' for name in baseline.trace.caches)} not judged"
    longest = max((result.length for result in results), default=0)
    is_longer_refused = any(result.end is End.REFUSED and result.length == longest for result in results)
    if ladder and ladder.unreached and not is_longer_refused:
        yield f"short of three times its {listing(ladder.unreached)} (--max-length)"
    if asks_in_a_script(baseline.trace.subject.model):
        yield "its scripted branch for another device is not run"
    in_eval = [result for result in results if not result.scenario.training]
    for kind, alike in {
        "two rows": [result for result in in_eval if result.rows == 2],
        "padding": [result for result in in_eval if result.scenario.padding in (Padding.LEFT, Padding.RIGHT)],
    }.items():
        if alike and all(result.end is End.REFUSED for result in alike):
            yield f"it refuses {kind}"
    plain = (result for result in in_eval if not (result.scenario.earlier_length or result.scenario.device))
    unwatched = [
        result for result in plain if result.end is End.HELD and result.cross_check and result.cross_check.obstacle
    ]
    if _is_cross_checked(results[:1]) and (count := sum(result.length >= results[0].length for result in unwatched)):
        yield f"{counted(count, 'scenario')} only traced (-v)"
    kinds = {
        "training mode": [result for result in results if result.scenario.training],
        "a second call": [result for result in results if result.scenario.earlier_length],
        "a GPU": [result for result in results if result.scenario.device == "cuda"],
        "a CPU": [result for result in results if result.scenario.device == "cpu"],
    }
    for kind, alike in kinds.items():
        if alike and all(result.end is End.REFUSED for result in alike):
            yield f"its branch for {kind} cannot run here" if alike[0].scenario.device else f"it refuses {kind}"
        elif any(result.end is End.HELD and result.unknown for result in alike):
            yield f"{kind} only cross-checked"
        elif alike and _is_cross_checked(results[:1]) and not _is_cross_checked(alike):
            yield f"{kind} only traced"


def _is_cross_checked(results: Sequence[ScenarioResult]) -> bool:
    return any(result.is_cross_checked for result in results)
