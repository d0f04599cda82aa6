"""The scope of a check: the roles of a model's other inputs, what is left out, and checks that cover nothing."""

from collections.abc import Iterator, Sequence

from rfcli.analysis import Analysis, End, ScenarioResult
from rfcli.errors import RfcliError, listing
from rfcli.gate.baseline import Baseline
from rfcli.gate.ladder import Ladder
from rfcli.model.devices import asks_for_its_device, asks_in_a_script
from rfcli.model.inputs import Input, other_layout
from rfcli.model.loaded_model import LoadedModel
from rfcli.network import SAME
from rfcli.probe.input_roles import dim_along_time, with_padding_masks
from rfcli.scenario import Padding
from rfcli.units import counted


def with_input_roles(baseline: Baseline) -> LoadedModel:
    """Marks the padding masks. Raises if an input that was guessed not to be a signal does run along time."""
    loaded_model, signals = baseline.trace.loaded_model, list(baseline.signals.values())
    timed = next((signal for signal in signals if signal.has_steps), None)
    for index, given in (
        _guessed_to_be_no_signal(loaded_model) if timed and not loaded_model.runnable.is_weightless else ()
    ):
        assert timed is not None
        if (dim := dim_along_time(loaded_model.runnable, index, timed)) is not None:
            along_time = f"{given.layout[:dim]}T{given.layout[dim + 1 :]}"
            raise RfcliError(
                f"{loaded_model.name}: {given.title(index + 1)} was taken for no part of the signal, but its "
                f"dimension {dim} runs along time. To judge it as a signal of its own, add --layout "
                + (f"{given.name}={along_time}" if given.name else f"for each input, and {along_time} for this one")
            )
    return with_padding_masks(loaded_model, [signal.hook_point for signal in signals]) if signals else loaded_model


def _guessed_to_be_no_signal(loaded_model: LoadedModel) -> list[tuple[int, Input]]:
    inputs = enumerate(loaded_model.inputs)
    return [
        (index, given) for index, given in inputs if given.role_is_guessed and not (given.axes or given.is_constant)
    ]


def left_out(baseline: Baseline, ladder: Ladder | None, results: Sequence[ScenarioResult]) -> Iterator[str]:
    """Yields a phrase for each input, output, branch and mode that the verdict does not cover."""
    yield from baseline.trace.loaded_model.left_out
    yield from baseline.trace.loaded_model.gpu.left_out()
    if values := baseline.trace.loaded_model.guessed_frame:
        yield f"the {values} values of a call taken for one step (--layout)"
    if baseline.trace.loaded_model.narrowed is not None:
        yield "run as a narrowed copy"
    if inputs := [given.title(index + 1) for index, given in _guessed_to_be_no_signal(baseline.trace.loaded_model)]:
        yield f"{listing(inputs)} taken for no signal"
    if baseline.trace.caches:
        yield f"the cache {listing(f'`{name}`' for name in baseline.trace.caches)} not judged"
    longest = max((result.length for result in results), default=0)
    is_longer_refused = any(result.end is End.REFUSED and result.length == longest for result in results)
    if ladder and ladder.unreached and not is_longer_refused:
        yield f"short of three times its {listing(ladder.unreached)} (--max-length)"
    functions = baseline.runs.scripted_functions
    if asks_in_a_script(baseline.trace.loaded_model.model) or any(map(asks_for_its_device, functions)):
        yield "its scripted branch for another device is not run"
    in_eval = [result for result in results if not result.scenario.training]
    for kind, of_kind in {
        "two rows": [result for result in in_eval if result.rows == 2],
        "padding": [result for result in in_eval if result.scenario.padding in (Padding.LEFT, Padding.RIGHT)],
    }.items():
        if of_kind and all(result.end is End.REFUSED for result in of_kind):
            yield f"it refuses {kind}"
    plain = (result for result in in_eval if not (result.scenario.earlier_length or result.scenario.device))
    unwatched = [
        result for result in plain if result.end is End.HELD and result.cross_check and result.cross_check.obstacle
    ]
    if _is_cross_checked(results[:1]) and (count := sum(result.length >= results[0].length for result in unwatched)):
        yield f"{counted(count, 'scenario')} only traced (-v)"
    on_a_gpu = [result for result in results if result.scenario.device == "cuda"]
    kinds = {
        "training mode": [result for result in results if result.scenario.training],
        "a second call": [result for result in results if result.scenario.earlier_length],
        "a GPU": [result for result in on_a_gpu if not result.scenario.has_autocast],
        "autocast": [result for result in on_a_gpu if result.scenario.has_autocast],
        "a CPU": [result for result in results if result.scenario.device == "cpu"],
    }
    for kind, of_kind in kinds.items():
        refused = [result.scenario for result in of_kind if result.end is End.REFUSED]
        is_a_device = all(result.scenario.device for result in of_kind)
        # A branch for a device may exist at some lengths only.
        if refused and (len(refused) == len(of_kind) or (is_a_device and not refused[0].training)):
            yield f"its branch for {kind} cannot run here" if is_a_device else f"it refuses {kind}"
        elif any(result.end is End.HELD and result.unknown for result in of_kind):
            yield f"{kind} only cross-checked"
        elif of_kind and _is_cross_checked(results[:1]) and not _is_cross_checked(of_kind):
            yield f"{kind} only traced"


def _is_cross_checked(results: Sequence[ScenarioResult]) -> bool:
    return any(result.is_cross_checked for result in results)


def require_time_axis_is_sure(baseline: Baseline, analysis: Analysis, *, causal: bool) -> None:
    """Raises if a PASS would mean nothing: the input has one step, or the guessed time axis looks wrong."""
    loaded_model, network = baseline.trace.loaded_model, analysis.network
    main, time = loaded_model.at(baseline.given_length).inputs[0], network.time_axis
    if causal and loaded_model.length == 1:
        problem = "its input has one step in time, and it takes no longer one, so there is no future to read"
        raise RfcliError(f"{network.name}: {problem}. Check the model that runs on a whole sequence")
    if not loaded_model.layout_is_guessed:
        return
    guess = f"{network.name}: nothing was checked. Without --layout, the input was taken as {main}"
    is_short = time is not None and baseline.given_length < max(main.shape)
    if is_short and all(edge.steps[time or 0] == SAME for layer in network.layers for edge in layer.edges):
        advice = f"{other_layout(main)} If the guess is right, add --layout {main.layout}".lstrip()
        raise RfcliError(f"{guess}, but that time axis is short and no layer acts along it. {advice}")


def require_known_frame(baseline: Baseline) -> None:
    """Raises if it is unclear whether a step graph's chunk is one frame of N values, or N samples."""
    loaded_model = baseline.trace.loaded_model
    if values := loaded_model.guessed_frame:
        raise RfcliError(
            f"{loaded_model.name}: the graph does not show whether a call takes {values} samples, or one frame of "
            f"{values} values, and every duration depends on that. Give --layout, with a T on the samples or a C on "
            "the values, as in NT or NC"
        )
