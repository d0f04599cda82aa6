"""Searches the running model for paths around the layer of --from, which its trace may not show."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce

from rfcli.analysis import Analysis, analyse
from rfcli.analysis.start import network_after
from rfcli.frontends.pytorch.trace import Trace
from rfcli.gate.baseline import Baseline
from rfcli.gate.runs import Failure, attempted
from rfcli.model.inputs import Input
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.outputs import list_name
from rfcli.model.runner import HookPoint, Returned
from rfcli.model.swap import FrontInput
from rfcli.network import Bypass, Layer, Reach, Start
from rfcli.network.cuts import descendants
from rfcli.probe.bypasses import changes_with_the_length, inputs_that_bypass, moved_by_the_swap
from rfcli.probe.paths import Path
from rfcli.probe.perturbation import without_zero_weights
from rfcli.scenario import GIVEN, Scenario

UNTRACED = "what bypasses it is known from the running model only"
_INPUT = Layer("input", "input", (), ())


def with_measured_bypasses(baseline: Baseline, start: Start, scenarios: Iterable[Scenario]) -> Start:
    """Adds each signal that bypasses the start in one of these scenarios. Any other such input is only named."""
    loaded_model = baseline.trace.loaded_model
    if loaded_model.runnable.is_weightless or not _judged(baseline):
        if UNTRACED in start.left_out:
            return start.bypassed_by(Bypass(_INPUT, doubt="the trace loses the signal, and no run can show it"))
        return start.leaving_out("what bypasses it is known from one trace only")
    # The input with the index 1 is the model's first. The layer list has its paths, as far as it can tell.
    sources = {
        index: _INPUT if index == 1 else replace(_INPUT, name=given.name or f"input_{index}")
        for index, given in enumerate(loaded_model.inputs)
        if index and not (given.is_constant or given.is_padding_mask)
    }
    known = {bypass.source.name if bypass.reader is None else "input" for bypass in start.bypasses}
    indices = [index for index, source in sources.items() if source.name not in known]
    with without_zero_weights(loaded_model.runnable):
        for scenario in dict.fromkeys(scenarios):
            searched = attempted(partial(_searched, baseline, scenario, indices))
            if not isinstance(searched, Failure):
                found, unjudged = searched
                for index in found:
                    start = _with_input(start, loaded_model.inputs[index], sources[index], scenario)
                    indices.remove(index)
                start = reduce(Start.leaving_out, unjudged, start)
            elif indices and not searched.is_refusal:
                doubt = Bypass(sources[indices[0]], when=scenario.when, doubt=searched.reason)
                return start.bypassed_by(doubt)
    return start


def with_remainders(start: Start, baseline: Baseline, calls: Sequence[LoadedModel]) -> Start:
    """Adds the input's length, if it shifts the output, as a crop on the left or a resize to that length does.

    The scenarios change the input's length by whole hops only. The `calls` differ from the first within one hop.
    """
    usual, *others = (replace(call, step_lists=baseline.trace.loaded_model.step_lists).runnable for call in calls)
    lookahead = baseline.analysis.lookahead_in_eval  # Without a bound, any output may read where the signal ends.
    signals = [signal for signal in baseline.signals.values() if signal.has_steps]
    if lookahead is None or not (signals and others) or usual.is_weightless:
        return start
    path = baseline.runs.path(baseline.trace.loaded_model)
    draws = isinstance(path, Path) and bool(path.draws)
    before_the_end = max(Fraction(usual.length - lookahead - 1, usual.length), Fraction())
    with without_zero_weights(usual):
        for other in others:
            compare = partial(changes_with_the_length, usual, other, signals, before_the_end)
            changes = attempted(compare)
            if changes is True and draws and attempted(partial(compare, shares_draws=True)) is False:
                continue  # Only the noise differed. A run that fails with shared draws shows nothing.
            doubt = changes.reason if isinstance(changes, Failure) and not changes.is_refusal else None
            if changes is True and draws:
                doubt = "the output differs there, but so do the random numbers that the model draws"
            elif changes is True and any(bypass.reader for bypass in start.bypasses):
                doubt = "the output differs there, but another bypass may be the cause"
            if changes is True or doubt:
                when = f"at an input of {other.inputs[1]}"
                return start.bypassed_by(Bypass(replace(_INPUT, name="input.shape"), when=when, doubt=doubt))
    return start


def with_unswapped_paths(start: Start, trace: Trace, whole: Analysis, index: int, baseline: Baseline) -> Start:
    """Adds the paths that take the layer's tensor from elsewhere than the module's result, as from an attribute.

    The whole model's trace takes those to pass the layer, but the swap does not reach them.
    """
    network, part = whole.network, baseline.analysis
    after = set(descendants(network, index)) - {index}
    if baseline.layer:
        ends = {title: end for end, title in network.find_each(baseline.layer).items()}
        swapped_ends = {title: end for end, title in part.network.find_each(baseline.layer).items()}
    else:
        ends, swapped_ends = (_ends_by_name(each, baseline) for each in (trace, baseline.trace))
    # The search of the running model finds such a path too, unless the input is known to bypass the layer anyway.
    may_be_hidden = any(bypass.reader for bypass in start.bypasses)
    cut = analyse(network_after(whole, index, start)) if may_be_hidden else None
    for name, end in ((name, end) for name, end in ends.items() if end in after):
        if name in swapped_ends:
            if cut and _reads_more(cut, sorted(after).index(end) + 1, part, swapped_ends[name]):
                doubt = "in the whole model, the output may read more of that layer, as through an attribute"
                start = start.bypassed_by(Bypass(_INPUT, doubt=doubt))
        elif not network.layers[end].name.startswith(f"{start.name}."):  # An RNN's last state is the module's own work.
            start = start.bypassed_by(Bypass(replace(network.layers[end], name=network.title_of(end), edges=())))
    return start


def _ends_by_name(trace: Trace, baseline: Baseline) -> dict[str, int]:
    """Returns the layer of each output. The steps in a list go by the list's name."""
    lists = baseline.trace.loaded_model.step_lists
    names = (point.name for point, _ in trace.returned if isinstance(point, Returned))
    return {
        list_name(name) if list_name(name) in lists else name: output.layer
        for name, output in zip(names, trace.network.outputs)
    }


def _reads_more(ours: Analysis, our_end: int, theirs: Analysis, their_end: int) -> bool:
    """Whether one layer reads further ahead than another, or beyond the other's local window."""
    our_lookahead, their_lookahead = ours.lookahead(our_end), theirs.lookahead(their_end)
    if ours.timing and their_lookahead is not None and (our_lookahead is None or our_lookahead > their_lookahead):
        return True
    their_fields = dict(zip(theirs.network.axes, theirs.fields[their_end]))
    pairs = ((field, their_fields.get(axis)) for axis, field in zip(ours.network.axes, ours.fields[our_end]))
    return any(
        other and other.reach == Reach.LOCAL and (field.reach != Reach.LOCAL or (field.rf or 0) > (other.rf or 0))
        for field, other in pairs
    )


def _with_input(start: Start, given: Input, source: Layer, scenario: Scenario) -> Start:
    if isinstance(given, FrontInput):
        return start.bypassed_by(Bypass(source, when=scenario.when))
    return start.leaving_out(f"`{source.name}` bypasses it, but is no signal")


def _judged(baseline: Baseline) -> list[HookPoint]:
    if baseline.layer:
        return [signal.hook_point for signal in baseline.signals.values()]
    return [hook_point for hook_point, _ in baseline.trace.returned]


def _searched(baseline: Baseline, scenario: Scenario, indices: list[int]) -> tuple[list[int], list[str]] | Failure:
    """Returns those of the inputs that bypass the start, and a phrase for each output that does not come after it."""
    given = baseline.trace.loaded_model
    path, usual = (baseline.runs.path(given.under(each)) for each in (scenario, GIVEN))
    if isinstance(path, Failure):  # The scenario's own result says so.
        return replace(path, is_refusal=True)
    runnable, usual_names = given.under(scenario).runnable, (usual if isinstance(usual, Path) else path).shapes
    judged = [point for point in _judged(baseline) if not isinstance(point, Returned) or point.name in path.shapes]
    # Training may return more. A loss reads its target as well as the output, and is no signal.
    others = [name for name, shape in path.shapes.items() if not baseline.layer and (name in usual_names or shape[1:])]
    if further := [Returned(name) for name in others if name not in usual_names]:
        judged += moved_by_the_swap(runnable, further)
    # The levels that an output joins are traced as its parts.
    traced = {point.name for point in (*judged, *_judged(baseline)) if isinstance(point, Returned)}
    unjudged = [
        f"`{name}` does not come after it" + " in training mode" * (scenario.training and name not in usual_names)
        for name in others
        if not any(each == name or each.startswith(f"{name}[") for each in traced)
    ]
    tokens = baseline.runs.numbers.padding_tokens
    return list(inputs_that_bypass(runnable, indices, judged, tokens)) if judged and indices else [], unjudged
