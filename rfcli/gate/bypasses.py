"""Searches the running model for paths around the layer of --from, which its trace may not show."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from rfcli.gate.baseline import Baseline
from rfcli.gate.runs import Failure, attempted
from rfcli.model.inputs import Input
from rfcli.model.runner import HookPoint, Returned
from rfcli.model.swap import FrontInput
from rfcli.network import Bypass, Layer, Start
from rfcli.probe.bypasses import inputs_that_bypass
from rfcli.probe.paths import Path
from rfcli.probe.perturbation import without_zero_weights
from rfcli.scenario import GIVEN, Scenario


def with_measured_bypasses(baseline: Baseline, start: Start, scenarios: Iterable[Scenario]) -> Start:
    """Adds each signal that bypasses the start in one of these scenarios. Any other such input is only named."""
    loaded_model = baseline.trace.loaded_model
    if loaded_model.runnable.is_weightless or not _judged(baseline):
        return start.leaving_out("what bypasses it is known from one trace only")
    # The input with the index 1 is the model's first. The layer list has its paths, as far as it can tell.
    sources = {
        index: Layer("input" if index == 1 else given.name or f"input_{index}", "input", (), ())
        for index, given in enumerate(loaded_model.inputs)
        if index and not (given.is_constant or given.is_padding_mask)
    }
    known = {bypass.source.name if bypass.reader is None else "input" for bypass in start.bypasses}
    indices = [index for index, source in sources.items() if source.name not in known]
    with without_zero_weights(loaded_model.runnable):
        for scenario in dict.fromkeys(scenarios):
            found = attempted(partial(_bypassing, baseline, scenario, indices)) if indices else []
            if isinstance(found, Failure) and not found.is_refusal:
                doubt = Bypass(sources[indices[0]], when=scenario.when, doubt=found.reason)
                return replace(start, bypasses=(*start.bypasses, doubt))
            for index in () if isinstance(found, Failure) else found:
                start = _with_input(start, loaded_model.inputs[index], sources[index], scenario)
                indices.remove(index)
    return start


def _with_input(start: Start, given: Input, source: Layer, scenario: Scenario) -> Start:
    if isinstance(given, FrontInput):
        return replace(start, bypasses=(*start.bypasses, Bypass(source, when=scenario.when)))
    return start.leaving_out(f"`{source.name}` bypasses it, but is no signal")


def _judged(baseline: Baseline) -> list[HookPoint]:
    if baseline.layer:
        return [signal.hook_point for signal in baseline.signals.values()]
    return [hook_point for hook_point, _ in baseline.trace.returned]


def _bypassing(baseline: Baseline, scenario: Scenario, indices: list[int]) -> list[int] | Failure:
    given = baseline.trace.loaded_model
    path, usual = (baseline.runs.path(given.under(each)) for each in (scenario, GIVEN))
    if isinstance(path, Failure):  # The scenario's own result says so.
        return replace(path, is_refusal=True)
    judged = [point for point in _judged(baseline) if not isinstance(point, Returned) or point.name in path.shapes]
    # Training may return more. A loss reads its target as well as the output, and is no signal.
    further = (name for name, shape in path.shapes.items() if isinstance(usual, Path) and name not in usual.shapes)
    others = [Returned(name) for name in further if path.shapes[name][1:] and not baseline.layer]
    if not (judged or others):
        return []
    tokens = baseline.runs.numbers.padding_tokens
    return list(inputs_that_bypass(given.under(scenario).runnable, indices, judged, others, tokens))
