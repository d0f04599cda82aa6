"""All that a check does with a model after its first trace: list the scenarios, run and trace each, and judge.

Nothing that runs later clears a leak, and whatever goes wrong leaves its scenario unknown.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from rfcli.analysis import NO_EVIDENCE, Analysis, CrossCheck, End, Evidence, Remark, ScenarioResult
from rfcli.analysis.segments import crossings
from rfcli.gate.baseline import Baseline
from rfcli.gate.confirmation import contradicted, without_unconfirmed_leaks
from rfcli.gate.first_trace import baseline_of
from rfcli.gate.ladder import ladder_of
from rfcli.gate.lengths import least_traceable
from rfcli.gate.probe_witness import ProbeWitness
from rfcli.gate.runs import LOG, Failure, attempted
from rfcli.gate.scenarios import Planned, scenarios_of
from rfcli.gate.scope import left_out, with_input_roles
from rfcli.gate.trace_witness import Traced, TraceWitness
from rfcli.model.sandbox import quietly
from rfcli.model.subject import Subject
from rfcli.probe.paths import Path
from rfcli.probe.perturbation import without_zero_weights
from rfcli.probe.searches import Claim, Search, Signal
from rfcli.scenario import GIVEN, Scenario


@dataclass(frozen=True)
class Asked:
    """What the verdict rests on."""

    lookahead: int | None
    """The budget, if the first trace alone would pass as causal or within it."""
    windows: bool = False
    """The width of the field."""
    min_length: int = 1
    max_length: int | None = None


def with_evidence(baseline: Baseline, analysis: Analysis, asked: Asked) -> Analysis:
    """Puts the analysis to the test before a verdict rests on it."""
    subject = baseline.trace.subject
    has_scenarios = baseline.growth is not None and (asked.lookahead is not None or bool(subject.segments))
    if baseline.growth and asked.lookahead is None:
        analysis = without_unconfirmed_leaks(baseline, analysis)
    if not (has_scenarios or asked.windows):
        return analysis

    with without_zero_weights(subject.runnable):
        evidence = _in_every_scenario(baseline, analysis, asked) if has_scenarios else NO_EVIDENCE
        if asked.windows and not evidence.counterexample:
            evidence = evidence.with_cross_check(ProbeWitness(baseline, analysis).windows())

    if baseline.trace.relied_on & baseline.trace.settings.lessons.updated_buffers and not evidence.counterexample:
        return _with_updated_buffers_free(baseline, analysis, asked)
    if (found := evidence.counterexample) and not found.is_across_rows:
        analysis = contradicted(analysis, found.layer)
    return replace(analysis, evidence=evidence)


def _in_every_scenario(baseline: Baseline, analysis: Analysis, asked: Asked) -> Evidence:
    subject, runs = with_input_roles(baseline), baseline.runs
    ladder = (
        None
        if subject.segments
        else ladder_of(subject, analysis, runs, asked.max_length, analysis.chunk, asked.min_length)
    )
    judge = _Judge(subject, baseline, analysis, asked)
    results = []
    for planned in scenarios_of(subject, baseline, ladder, analysis.chunk):
        if planned.scenario.length and planned.scenario.length < judge.shortest:
            continue
        found = attempted(partial(judge.result_of, planned))
        results.append(judge.unknown(planned.scenario, found) if isinstance(found, Failure) else found)
        LOG.info("%s, %s: %s", subject.name, planned.scenario.when or "as given", results[-1])
        if results[-1].cross_check and _ends_the_check(results[-1].cross_check, judge):
            break
    results += (judge.unknown(Scenario(failed.length), failure) for failed, failure in runs.failures)
    return Evidence.of(
        results,
        variants=tuple(judge.traces.variants),
        row_mixing=judge.traces.row_mixing,
        training_statistics=tuple(judge.traces.training_statistics.values()),
        soft_masks=judge.soft_masks,
        left_out=tuple(left_out(baseline, ladder, results)),
    )


def _ends_the_check(checked: CrossCheck, judge: "_Judge") -> bool:
    """Whether the running model has shown a leak that no ignore can accept."""
    found = checked.counterexample
    may_be_accepted = found and (found.is_across_rows or found.scenario.training or found.is_due_to(judge.soft_masks))
    return found is not None and not may_be_accepted


class _Judge:
    def __init__(self, subject: Subject, baseline: Baseline, analysis: Analysis, asked: Asked) -> None:
        self.traces = TraceWitness(baseline, analysis)
        self.soft_masks = self.traces.soft_masks()
        self._probes = ProbeWitness(baseline, analysis)
        self._subject, self._baseline, self._analysis, self._asked = subject, baseline, analysis, asked
        self._least_traceable = min(least_traceable(analysis), subject.length)
        self.shortest = max(asked.min_length, self._least_traceable if subject.runnable.is_weightless else 1)

    def result_of(self, planned: Planned) -> ScenarioResult:
        scenario, subject = planned.scenario, self._subject.under(planned.scenario)
        result = ScenarioResult(scenario, subject.length, subject.rows, End.HELD)

        # Run it. A model without weights may run only under the tracer, which pretends the values that it lacks.
        path = self._baseline.runs.path(subject)
        if isinstance(path, Failure) and subject.runnable.is_weightless and not self._runs_untraced():
            path = Path(steps={scenario}, digest=hash(scenario)) if planned.why_traced or not scenario.length else path
        if isinstance(path, Failure):
            # A kernel for another device cannot run here, whether it raises or has to be stopped.
            is_refused = scenario != GIVEN and (path.is_refusal or (path.is_stop and scenario.device is not None))
            return replace(result, end=End.REFUSED, reason=path.reason) if is_refused else self.unknown(scenario, path)
        if subject.length == 1:
            return result  # There is no future to read.

        # Trace it, unless an earlier scenario took the same path. Hold the running model to what the trace claims.
        signals = self._probes.signals(subject, path)
        if subject.length < self._least_traceable:
            checked = self._cross_check(subject, path, signals, Traced())
            end = End.LEAK if checked.counterexample else End.HELD
            return replace(result, end=end, cross_check=checked, reason="a layer has only one position")
        why = planned.why_traced or (None if any(own.has_steps for own in signals) else "no output can be watched")
        traced = None if why else self.traces.on_the_path_of(subject, path)
        traced = traced or self.traces.trace(subject, path, why or "a new path")
        unknown_rows = self._trace_rows(subject, path, signals)
        checked = self._cross_check(subject, path, signals, traced)

        # Its own trace may name the layer behind what the running model has shown.
        found = checked.counterexample
        if found and not found.is_across_rows and not self.traces.has_traced(subject):
            traced = self.traces.trace(subject, path, "a counterexample")
            if self._finds_a_leak(
                traced, at_most=max(self._claims(signals, None), default=0, key=lambda own: own or 0) or 0
            ):
                checked = CrossCheck(checked.runs).joined(self._cross_check(subject, path, signals, traced))
        return self._judged(replace(result, is_traced=True, cross_check=checked), traced, unknown_rows)

    def _judged(self, result: ScenarioResult, traced: Traced, unknown_rows: Remark | None) -> ScenarioResult:
        scenario, checked, mixing = result.scenario, result.cross_check, self.traces.row_mixing
        assert checked is not None
        unknown = Remark(*traced.unknown, scenario) if traced.unknown else unknown_rows
        if (
            checked.counterexample
            or self._finds_a_leak(traced, self._asked.lookahead)
            or (mixing and mixing.scenario == scenario)
        ):
            return replace(result, end=End.LEAK, unknown=unknown if not scenario.training or checked.obstacle else None)
        if unknown is None and not traced.analyses:
            return replace(result, end=End.REFUSED, reason="it gives no output to judge", is_traced=False)
        if unknown is None:
            return result
        is_stopped = traced.failure is not None and traced.failure.is_stop
        if scenario.training and checked.runs and not checked.obstacle and not is_stopped:
            return replace(result, is_traced=False, reason=unknown.problem, unknown=unknown)  # The cross-check decides.
        return replace(result, end=End.UNKNOWN, is_traced=False, reason=unknown.problem, unknown=unknown)

    def unknown(self, scenario: Scenario, failure: Failure) -> ScenarioResult:
        subject, end = self._subject.under(scenario), self._analysis.network.layers[self._analysis.reported[0].layer]
        remark = Remark(None, failure.reason, scenario, failure.place or end.place)
        return ScenarioResult(
            scenario, subject.length, subject.rows, End.UNKNOWN, reason=failure.reason, unknown=remark
        )

    def _runs_untraced(self) -> bool:
        return isinstance(self._baseline.runs.path(self._subject), Path)

    def _finds_a_leak(self, traced: Traced, at_most: int | None) -> bool:
        """Whether a trace has an output that reads further ahead than this, or that reads another segment."""
        return any(
            (at_most is not None and analysis.is_causal(end.layer, at_most) is False) or self._crosses(analysis)
            for analysis in traced.analyses
            for end in analysis.reported
        )

    def _crosses(self, analysis: Analysis) -> bool:
        segments = self._subject.segments
        return bool(segments) and any(crossings(analysis, end.layer, segments) for end in analysis.reported)

    def _trace_rows(self, subject: Subject, path: Path, signals: list[Signal]) -> Remark | None:
        if (subject.rows or 1) == 1 or self._asked.lookahead is None:
            return None
        return self.traces.across_rows(subject, path, self._probes.row_dims(subject, path, signals))

    def _claims(self, signals: list[Signal], traced: Traced | None) -> Iterator[int | None]:
        """Gives each signal's lookahead: the largest in the first trace and in those of this scenario's path."""
        reported = [end.layer for end in self._analysis.reported]
        for signal in signals:
            aheads = [self._analysis.worst_lookahead(signal.layer)]
            for other in traced.analyses if traced else ():
                ends = (
                    [other.reported[reported.index(signal.layer)]]
                    if len(other.reported) == len(reported)
                    else other.reported
                )
                # Where the trace knows nothing, the running model is held to the budget.
                aheads += (
                    self._asked.lookahead if other.is_causal(end.layer) is None else other.worst_lookahead(end.layer)
                    for end in ends
                )
            aheads += [self._asked.lookahead] if traced and traced.failure else []
            yield None if None in aheads or self._asked.lookahead is None else max(ahead or 0 for ahead in aheads)

    def _cross_check(self, subject: Subject, path: Path, signals: list[Signal], traced: Traced) -> CrossCheck:
        watched = [replace(signal, ahead=ahead) for signal, ahead in zip(signals, self._claims(signals, traced))]
        if traced.unknown and self._asked.lookahead is not None and self._baseline.layer is None:
            watched += self._probes.other_outputs(subject, path, self._asked.lookahead)
        timed = [signal for signal in watched if signal.has_steps]
        claims: list[Claim] = []
        if any(signal.ahead is not None for signal in timed):
            claims.append(Search.along_time)
        if subject.segments and timed and not any(map(self._crosses, traced.analyses)):
            claims.append(Search.across_segments)
        has_rows = any(signal.row_dim is not None for signal in watched) and self._asked.lookahead is not None
        if has_rows and not self.traces.row_mixing:
            claims.append(Search.across_rows)
        checked = self._probes.check(subject, watched, claims, traced) if claims else CrossCheck(0)
        return checked if checked.obstacle else replace(checked, obstacle=self._unwatched(timed, subject.scenario))

    def _unwatched(self, timed: list[Signal], scenario: Scenario) -> str | None:
        """Says why the cross-check leaves a reported layer out."""
        if timed and (self._asked.lookahead is None or scenario != GIVEN):
            return None
        for end in self._analysis.reported:
            name = self._analysis.network.layers[end.layer].name
            if self._analysis.worst_lookahead(end.layer) is None:
                return f"{name} may read any distance ahead"
            if not any(signal.layer == end.layer for signal in timed):
                return f"{name} cannot be watched without tracing"
        return None


def _with_updated_buffers_free(baseline: Baseline, analysis: Analysis, asked: Asked) -> Analysis:
    """Starts again, since a scenario has changed a buffer that the first trace took as fixed."""
    with quietly():
        again = baseline_of(baseline.trace.subject, baseline.layer, baseline.trace.settings)
    network = replace(again.trace.network, name=analysis.network.name, rate=analysis.network.rate)
    again = replace(again, trace=replace(again.trace, relied_on=frozenset()))
    return with_evidence(again, replace(again.analysis, network=network, chunk=analysis.chunk), asked)
