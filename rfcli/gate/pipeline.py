"""The steps of a check after the first trace: list the scenarios, run and trace each one, and judge it.

A leak is never cleared by a later run, and any failure leaves its scenario unknown.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rfcli.analysis import Analysis, CrossCheck, End, Evidence, Remark, ScenarioResult
from rfcli.analysis.evidence import SoftMask
from rfcli.errors import RfcliError
from rfcli.gate.baseline import Baseline
from rfcli.gate.confirmation import contradicted, without_unconfirmed_leaks
from rfcli.gate.first_trace import baseline_of
from rfcli.gate.ladder import ladder_of
from rfcli.gate.lengths import shortest_with
from rfcli.gate.probe_witness import ProbeWitness
from rfcli.gate.runs import LOG, Failure, attempted
from rfcli.gate.scenarios import Planned, brief_length_of, is_cheap, scenarios_of
from rfcli.gate.scope import left_out, with_input_roles
from rfcli.gate.step_graphs import in_few_calls, with_room_for_windows
from rfcli.gate.trace_witness import LOUD, Traced, TraceWitness
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.sandbox import quietly
from rfcli.model.stepwise import Stepwise
from rfcli.network import Layer
from rfcli.probe.paths import Path
from rfcli.probe.perturbation import without_zero_weights
from rfcli.probe.searches import Signal
from rfcli.scenario import GIVEN, Scenario

FEWEST_POSITIONS = 3
"""With fewer positions in a layer, a trace cannot tell one step, or a slice of the axis, from global pooling."""


@dataclass(frozen=True)
class Asked:
    """The claims that need evidence, and the range of input lengths for which they must hold."""

    lookahead: int | None
    """The lookahead budget, if the first trace alone would pass as causal or within that budget."""
    windows: bool = False
    """Whether the verdict relies on the width of the receptive field."""
    min_length: int = 1
    max_length: int | None = None
    chunk: int = 1
    accepts_soft_mask: Callable[[Layer], bool] = lambda layer: False


def with_evidence(baseline: Baseline, analysis: Analysis, asked: Asked) -> Analysis:
    """Tests the analysis against further traces and the running model, and returns it with the evidence."""
    loaded_model = baseline.trace.loaded_model
    has_scenarios = baseline.growth is not None and (asked.lookahead is not None or bool(loaded_model.segments))
    if baseline.growth and asked.lookahead is None:
        analysis = without_unconfirmed_leaks(loaded_model, baseline.signals.values(), analysis, baseline.layer)
    if not (has_scenarios or asked.windows):
        return analysis

    with without_zero_weights(loaded_model.runnable):
        evidence = _in_every_scenario(baseline, analysis, asked) if has_scenarios else _failed_traces(baseline)
        if asked.windows and not evidence.contradiction:
            evidence = evidence.with_cross_check(ProbeWitness(with_room_for_windows(baseline), analysis).windows())

    if baseline.trace.relied_on & baseline.trace.settings.lessons.updated_buffers and not evidence.contradiction:
        return _with_updated_buffers_variable(baseline, analysis, asked)
    untraced = {result.scenario for result in evidence.scenarios if not result.is_traced}
    if (contradiction := evidence.contradiction) and contradiction.scenario not in untraced:
        analysis = contradicted(analysis, contradiction.layer)
    return replace(analysis, evidence=evidence)


def _failed_traces(baseline: Baseline) -> Evidence:
    """Returns an unknown result for each further trace that the figures needed and that failed."""
    failed = baseline.runs.failures
    return Evidence(
        tuple(_unknown_result(baseline, Scenario(call.length or None), failure) for call, failure in failed)
    )


def _unknown_result(baseline: Baseline, scenario: Scenario, failure: Failure) -> ScenarioResult:
    loaded_model, analysis = baseline.trace.loaded_model.under(scenario), baseline.analysis
    remark = Remark(
        None, failure.reason, scenario, failure.place or analysis.network.layers[analysis.reported[0].layer].place
    )
    return ScenarioResult(
        scenario, loaded_model.length, loaded_model.rows, End.UNKNOWN, reason=remark.text, unknown=remark
    )


def _in_every_scenario(baseline: Baseline, analysis: Analysis, asked: Asked) -> Evidence:
    is_stepwise = isinstance(baseline.trace.loaded_model.model, Stepwise)
    if is_stepwise:  # No call reads a later chunk, and every call does the same. So no length is special.
        baseline, asked = in_few_calls(baseline), replace(asked, min_length=1)
    loaded_model, chunk = with_input_roles(baseline), analysis.chunk
    if asked.min_length > baseline.given_length:
        problem = f"--min-length {asked.min_length} is longer than the input, which has {baseline.given_length} steps"
        raise RfcliError(f"{loaded_model.name}: {problem}. Give a --shape that the model does get")
    loaded_model = replace(loaded_model, keeps_graph=is_cheap(baseline))
    judge, results = _Judge(loaded_model, baseline, analysis, asked), []
    has_ladder = not (loaded_model.segments or is_stepwise)
    ladder = ladder_of(baseline, loaded_model, chunk, judge.shortest, asked.max_length) if has_ladder else None
    for planned in scenarios_of(loaded_model, baseline, ladder, chunk, judge.shortest):
        result = attempted(partial(judge.result_of, planned))
        results.append(_unknown_result(baseline, planned.scenario, result) if isinstance(result, Failure) else result)
        LOG.info("%s, %s: %s", loaded_model.name, planned.scenario.when or "as given", results[-1])
        if judge.has_failed_for_good(results[-1]):
            break
    has_accepted = any(mask.is_accepted and not mask.is_safe for mask in judge.soft_masks)
    return Evidence.of(
        [*results, *_failed_traces(baseline).scenarios],
        variants=tuple(judge.traces.variants),
        row_mixing=judge.traces.row_mixing,
        training_statistics=tuple(judge.traces.training_statistics.values()),
        soft_masks=judge.soft_masks,
        left_out=(*left_out(baseline, ladder, results), *["a soft mask taken to hold"] * has_accepted),
    )


class _Judge:
    """Judges one scenario at a time, with both the trace and the cross-check."""

    def __init__(self, loaded_model: LoadedModel, baseline: Baseline, analysis: Analysis, asked: Asked) -> None:
        self.traces = TraceWitness(baseline, analysis)
        self._loaded_model, self._runs, self._analysis, self._asked = loaded_model, baseline.runs, analysis, asked
        self._baseline, self._layer = baseline, baseline.layer
        unsafe = [mask for mask in self.soft_masks if not mask.is_safe]
        loud = 1 if unsafe and all(mask.is_accepted for mask in unsafe) else LOUD
        self._least_traceable = min(shortest_with(analysis, FEWEST_POSITIONS), loaded_model.length)
        # Without weights, no witness is left for an input that is too short to trace.
        self.shortest = max(asked.min_length, self._least_traceable if loaded_model.runnable.is_weightless else 1)
        brief = brief_length_of(baseline, analysis.chunk, self.shortest)
        self._probes = ProbeWitness(
            baseline,
            analysis,
            judges_time=asked.lookahead is not None,
            brief_length=brief,
            loud=loud,
        )
        # An input that is no longer than the lookahead cannot show a larger one. Its trace would only read as global.
        self._longest_within_lookahead = 1 + min(asked.lookahead or 0, analysis.lookahead_in_eval or 0)

    @property
    def soft_masks(self) -> tuple[SoftMask, ...]:
        accepts = self._asked.accepts_soft_mask
        return tuple(replace(mask, is_accepted=accepts(mask.layer)) for mask in self.traces.soft_masks())

    def result_of(self, planned: Planned) -> ScenarioResult:
        scenario, loaded_model = planned.scenario, self._loaded_model.under(planned.scenario)
        held = ScenarioResult(scenario, loaded_model.length, loaded_model.rows, End.HELD)

        # Run the scenario, and record its path.
        path = self._path_of(planned, loaded_model)
        if isinstance(path, Failure):
            # A kernel for another device cannot run here, whether it raises or has to be stopped.
            is_refused = scenario != GIVEN and (path.is_refusal or (path.is_stop and scenario.device is not None))
            return (
                replace(held, end=End.REFUSED, reason=path.reason)
                if is_refused
                else _unknown_result(self._baseline, scenario, path)
            )
        if loaded_model.length == 1:
            return replace(held, reason="there is no future to read")
        signals = self._probes.signals(loaded_model, path)
        cross_check = partial(self._probes.test, loaded_model, path, signals, self.traces)
        is_within_lookahead = loaded_model.length <= self._longest_within_lookahead and not scenario.training
        if loaded_model.length < self._least_traceable or (is_within_lookahead and scenario.length):
            checked = cross_check(Traced())
            end = End.LEAK if checked.counterexample else End.HELD
            return replace(held, end=end, cross_check=checked, reason="it is too short to trace")

        # Trace the scenario, unless an earlier one took the same path.
        why = planned.why_traced or (None if any(signal.has_steps for signal in signals) else "it cannot be watched")
        traced = None if why else self.traces.on_the_path_of(loaded_model, path)
        trace = partial(
            self.traces.trace, loaded_model, path, confirmed=partial(self._confirmed, loaded_model, signals)
        )
        traced = traced or trace(why or "a new path")
        unknown_rows = None
        if (loaded_model.rows or 1) > 1 and self._asked.lookahead is not None:
            unknown_rows = self.traces.across_rows(
                loaded_model, path, self._probes.row_dims(loaded_model, path, signals)
            )
            traced = replace(traced, written_out_norms=traced.written_out_norms | self.traces.norms_across_rows)

        # Test the running model against what the trace claims.
        checked = cross_check(traced)
        counterexample = checked.counterexample
        if counterexample and not counterexample.is_across_rows and not self.traces.has_traced(loaded_model):
            # This scenario's own trace may name the faulty layer. Then test the model against that trace instead.
            traced = trace("a counterexample")
            if traced.reads_further_than(self._analysis) or traced.crosses(loaded_model.segments):
                checked = CrossCheck(checked.runs).joined(cross_check(traced))
        return self._ended(replace(held, is_traced=True, cross_check=checked), traced, unknown_rows)

    def _path_of(self, planned: Planned, loaded_model: LoadedModel) -> Path | Failure:
        """Returns the scenario's path, or a placeholder if a model without weights runs only under the tracer."""
        path, scenario = self._runs.path(loaded_model), planned.scenario
        never_runs = loaded_model.runnable.is_weightless and isinstance(self._runs.path(self._loaded_model), Failure)
        is_traced_anyway = never_runs and (planned.why_traced or not scenario.length)
        return Path(steps={scenario}, digest=hash(scenario)) if is_traced_anyway else path

    def _confirmed(self, loaded_model: LoadedModel, signals: list[Signal], other: Analysis) -> Analysis:
        """Turns leaks into unknown if only a trace at another length shows them, since it may round a pattern up."""
        given_ends, other_ends = ([end.layer for end in analysis.reported] for analysis in (self._analysis, other))
        if loaded_model.scenario.training or not loaded_model.scenario.length or len(given_ends) != len(other_ends):
            return other
        renumbered = (replace(signal, layer=other_ends[given_ends.index(signal.layer)]) for signal in signals)
        leaks_here, leaks_as_given = (
            Traced((analysis,)).exceeds(self._asked.lookahead) for analysis in (other, self._analysis)
        )
        if leaks_as_given or not leaks_here:
            return other
        return without_unconfirmed_leaks(loaded_model, renumbered, other, self._layer)

    def _ended(self, held: ScenarioResult, traced: Traced, unknown_rows: Remark | None) -> ScenarioResult:
        scenario, checked, mixing = held.scenario, held.cross_check, self.traces.row_mixing
        assert checked is not None
        unknown = Remark(*traced.unknown, scenario) if traced.unknown else unknown_rows
        is_stopped = traced.failure is not None and traced.failure.is_stop
        # Only in training may the cross-check decide alone.
        is_decided = scenario.training and held.is_cross_checked and not is_stopped
        segments = () if scenario.has_free_borders else self._loaded_model.segments
        leaks = traced.exceeds(self._asked.lookahead) or traced.crosses(segments)
        if leaks or checked.counterexample or (mixing and mixing.scenario == scenario):
            return replace(held, end=End.LEAK, is_traced=not unknown, unknown=None if is_decided else unknown)
        if unknown:
            end = End.HELD if is_decided else End.UNKNOWN
            return replace(held, end=end, is_traced=False, reason=unknown.problem, unknown=unknown)
        if not traced.analyses:
            return replace(held, end=End.REFUSED, is_traced=False, reason="it gives no output to judge")
        return held

    def has_failed_for_good(self, result: ScenarioResult) -> bool:
        """Whether the running model has shown a leak that no ignore can accept."""
        counterexample = result.cross_check and result.cross_check.counterexample
        return bool(counterexample and not counterexample.may_be_accepted(self.soft_masks))


def _with_updated_buffers_variable(baseline: Baseline, analysis: Analysis, asked: Asked) -> Analysis:
    """Restarts the check, since a scenario has changed a buffer that the first trace treated as constant."""
    with quietly():
        again = baseline_of(
            baseline.trace.loaded_model,
            baseline.layer,
            baseline.trace.settings,
            max_length=asked.max_length,
            has_roles=True,
        )
    network = replace(again.trace.network, name=analysis.network.name, rate=analysis.network.rate)
    again = replace(again, trace=replace(again.trace, relied_on=frozenset()))
    return with_evidence(again, replace(again.analysis, network=network, chunk=analysis.chunk), asked)
