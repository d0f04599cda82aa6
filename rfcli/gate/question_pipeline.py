"""Answers the questions in every scenario, with the taint trace and the running model as the two witnesses.

A question is put until it first fails or is unknown. Any failure of a run or a trace leaves it unknown.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from rfcli.analysis import Analysis, Answer, Breach, CrossCheck, End, Evidence, ScenarioResult
from rfcli.analysis.layer_taints import answer_from_layers
from rfcli.analysis.positions import has_room_for_sets, require_room_for_sets
from rfcli.analysis.questions import Horizon, MaxLookahead, Padded, Question, Segments
from rfcli.analysis.run import grows_with_length
from rfcli.errors import RfcliError
from rfcli.gate.baseline import Baseline
from rfcli.gate.first_trace import at_the_given_length, baseline_of, measured
from rfcli.gate.judged_tensors import JudgedTensors
from rfcli.gate.ladder import Ladder, ladder_of
from rfcli.gate.padded import padded_scenarios
from rfcli.gate.pipeline import Asked
from rfcli.gate.probe_witness import ProbeWitness
from rfcli.gate.question_judges import Judged, PaddedJudge, QuestionJudge, ReadJudge
from rfcli.gate.question_witnesses import larger
from rfcli.gate.runs import LOG, Failure, attempted
from rfcli.gate.scenarios import Planned, other_sizes, scenarios_of
from rfcli.gate.scope import left_out, with_input_roles
from rfcli.gate.signal_figures import baselines_by_signal, figures_of
from rfcli.gate.signals import encoder_sides
from rfcli.gate.step_graphs import in_few_calls
from rfcli.gate.taint_witness import TaintTraces
from rfcli.gate.trace_witness import Traced, TraceWitness
from rfcli.model.inputs import other_layout
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.stepwise import Stepwise
from rfcli.network import TIME, Layer, Reach
from rfcli.probe.paths import Path
from rfcli.probe.perturbation import without_zero_weights
from rfcli.probe.searches import Search, Signal
from rfcli.scenario import GIVEN


def with_answers(baseline: Baseline, analysis: Analysis, questions: Sequence[Question], asked: Asked) -> Analysis:
    """Returns the analysis with the figures of each signal, the answers, and the scenarios that gave them."""
    for question in questions:
        grid = tuple(baseline.trace.loaded_model.inputs[0].axes.values())
        require_room_for_sets(question, grid, analysis.network.name, "--shape")
    if horizons := [question for question in questions if isinstance(question, Horizon)]:
        _require_a_sure_time_axis(baseline, horizons[0])
    by_signal = baselines_by_signal(baseline)
    if not (by_signal or questions):
        return analysis
    evidence = replace(analysis.evidence, signals=figures_of(baseline, by_signal))
    if questions:
        traced = {index: alone for index, alone in by_signal.items() if isinstance(alone, Baseline)}
        with without_zero_weights(baseline.trace.loaded_model.runnable):
            judged = at_the_given_length(baseline) if horizons else baseline
            answered = _Inquiry(judged, traced, questions, asked).evidence()
            evidence = evidence.with_answers(_with_the_encoders_padding(answered, baseline, asked))
    return replace(analysis, evidence=evidence)


def _require_a_sure_time_axis(baseline: Baseline, horizon: Horizon) -> None:
    """Raises if time is a guess, and the horizon would fit the channels as well. A dense layer does not tell."""
    loaded_model = baseline.trace.loaded_model
    first = loaded_model.at(baseline.given_length).inputs[0]
    channels = (size for size, letter in zip(first.shape, first.layout) if letter == "C")
    if loaded_model.layout_is_guessed and max(channels, default=0) > horizon.steps:
        raise RfcliError(
            f"{loaded_model.name}: --horizon must know which dimension is time. Without --layout, the input was taken "
            f"as {first}. {other_layout(first)} If the guess is right, add --layout {first.layout}"
        )


def _with_the_encoders_padding(evidence: Evidence, baseline: Baseline, asked: Asked) -> Evidence:
    """Also pads each input that the decoder may read in full, if a mask or the lengths mark its padding."""
    answers = {answer.question: answer for answer in evidence.answers}
    padded = [question for question in answers if isinstance(question, Padded)]
    if not (padded and baseline.as_given and answers[padded[0]].holds):
        return evidence
    for name, side in encoder_sides(baseline.as_given, baseline.trace.loaded_model):
        if not any(given.is_length or given.is_padding_mask for given in side.inputs):
            evidence = replace(evidence, left_out=(*evidence.left_out, f"{name} not padded, since it has no mask"))
            continue
        named = [replace(question, name=name) for question in padded]
        found = attempted(partial(_evidence_along, side, baseline.layer, named, asked))
        if isinstance(found, Failure):
            found = Evidence(answers=(Answer(named[0], doubt=found.reason),))
        unsaid = (f"along {name}, {phrase}" for phrase in found.left_out if phrase not in evidence.left_out)
        evidence = replace(evidence, left_out=(*evidence.left_out, *unsaid))
        for question, answer in zip(padded, found.answers):
            answers[question] = answer if answers[question].holds and not answer.holds else answers[question]
    return replace(evidence, answers=tuple(answers.values()))


def _evidence_along(
    loaded_model: LoadedModel, layer: str | None, questions: Sequence[Question], asked: Asked
) -> Evidence:
    return _Inquiry(baseline_of(loaded_model, layer, has_roles=True), {}, questions, asked).evidence()


class _Inquiry:
    def __init__(
        self, baseline: Baseline, by_signal: Mapping[int, Baseline], questions: Sequence[Question], asked: Asked
    ) -> None:
        self._tensors = JudgedTensors(baseline, by_signal.values())
        self._answers = {question: Answer(question) for question in questions}
        self._is_stepwise = isinstance(baseline.trace.loaded_model.model, Stepwise)
        if self._is_stepwise:  # Its layer list is an exact table already.
            reading = (question for question in questions if not isinstance(question, Padded))
            self._answers |= {question: answer_from_layers(baseline.analysis, question) for question in reading}
            baseline = in_few_calls(baseline)
        elif baseline.growth is None and baseline.analysis.timing:
            baseline = replace(measured(baseline), given_length=baseline.given_length)
        self._baseline, self._by_signal, self._asked = baseline, by_signal, asked
        self._loaded_model = with_input_roles(baseline)
        self._rows = TraceWitness(baseline, baseline.analysis)
        self._aheads: dict[Question, list[tuple[int, int]]] = {question: [] for question in questions}
        self._results: list[ScenarioResult] = []
        self._statistics: dict[str, Layer] = {}
        self._measured: list[TaintTraces] = []
        self._left_out: dict[str, None] = {}
        self._ladder: Ladder | None = None

    def evidence(self) -> Evidence:
        questions, shortest = list(self._answers), self._asked.min_length
        horizons = [question for question in questions if isinstance(question, Horizon)]
        padded = [question for question in questions if isinstance(question, Padded)]
        self._ask_reading([question for question in questions if question not in (*horizons, *padded)], shortest)
        # On a shorter input than its own, a forecaster would have to find its history in the horizon.
        self._ask_reading(horizons, self._baseline.given_length if shortest == 1 else shortest)
        if padded:
            self._ask_padded(padded)
        for name in self._tensors.unwatched:
            self._doubt(
                [q for q in questions if q.needs_own_position or self._baseline.layer], f"{name} cannot be watched"
            )
        return Evidence.of(
            self._results,
            answers=tuple(map(self._with_bound, self._answers.values())),
            row_mixing=self._rows.row_mixing,
            training_statistics=tuple(self._statistics.values()),
            soft_masks=self._rows.soft_masks() if self._asked.lookahead is None else (),
            left_out=(*left_out(self._baseline, self._ladder, self._results), *self._left_out),
        )

    def _scenarios(self, shortest: int) -> list[Planned]:
        baseline, loaded_model, asked = self._baseline, self._loaded_model, self._asked
        chunk = asked.chunk if loaded_model.length else 1
        if baseline.growth and not (loaded_model.segments or self._is_stepwise):
            self._ladder = ladder_of(baseline, loaded_model, chunk, shortest, asked.max_length)
        return scenarios_of(loaded_model, baseline, self._ladder, chunk, 1 if self._is_stepwise else shortest)

    def _ask_reading(self, questions: Sequence[Question], shortest: int) -> None:
        if not questions:
            return
        # An input that a rule is about must be free to change, even if it acts like a mask.
        asked_about = {question.input for question in questions}
        inputs = enumerate(self._loaded_model.inputs)
        inputs_to_vary = (replace(given, real_flag=None) if n in asked_about else given for n, given in inputs)
        loaded_model = replace(self._loaded_model, inputs=tuple(inputs_to_vary))
        on_grid = [question for question in questions if question.is_on_grid]
        judge = ReadJudge(self._baseline, self._tensors)
        for planned in self._scenarios(shortest):
            self._ask(judge, loaded_model, planned, questions)
        for planned in other_sizes(self._baseline) if on_grid else ():
            # A budget of several positions means another thing in rows of another width.
            has_same_rows = (planned.scenario.size or ())[1:] == tuple(loaded_model.inputs[0].axes.values())[1:]
            self._ask(
                judge, loaded_model, planned, [each for each in on_grid if has_same_rows or not _counts_positions(each)]
            )
        self._statistics |= judge.witness.training_statistics

    def _ask_padded(self, questions: Sequence[Padded]) -> None:
        loaded_model, earlier = self._loaded_model, len(self._results)
        if loaded_model.runnable.is_weightless:
            self._doubt(questions, "--padded compares values, and the model has no weights to run with")
            return
        judge = PaddedJudge(self._baseline, self._tensors)
        unpadded, declared = self._scenarios(self._asked.min_length), self._baseline.runs.numbers.padding_tokens
        for planned in padded_scenarios(loaded_model, unpadded, questions[0], declared):
            path = self._baseline.runs.path(loaded_model.under(planned.scenario)) if planned.scenario.training else None
            if isinstance(path, Path) and path.draws:  # A row alone would get other random numbers.
                self._left_out["padding not judged in training mode, which draws random numbers"] = None
                continue
            self._ask(judge, loaded_model, planned, questions if self._answers[questions[0]].holds else ())
        if all(result.end is End.REFUSED for result in self._results[earlier:]):
            reason = self._results[earlier].reason
            raise RfcliError(f"{loaded_model.name}: --padded has checked nothing, since {reason}")
        if self._left_out:  # The few training scenarios that are left would read as a refusal of the mode.
            self._results[earlier:] = [
                result
                for result in self._results[earlier:]
                if not result.scenario.training or result.end is not End.REFUSED
            ]
        if not self._answers[questions[0]].holds:
            self._answers |= {question: Answer(question, is_open=True) for question in questions[1:]}
        for name in filter(None, judge.uncompared.values()):
            self._doubt(questions[:1], f"{name} cannot be compared with that of a row alone; --pick leaves it out")

    def _ask(
        self, judge: QuestionJudge, loaded_model: LoadedModel, planned: Planned, questions: Sequence[Question]
    ) -> None:
        loaded_model = loaded_model.under(planned.scenario)
        questions = [
            question for question in questions if self._answers[question].holds and _fits(question, loaded_model)
        ]
        if not questions:
            return
        judged = attempted(partial(self._judged, judge, loaded_model, planned, questions))
        if isinstance(judged, Failure):
            unknown = ScenarioResult(planned.scenario, loaded_model.length, loaded_model.rows, End.UNKNOWN)
            answers = [Answer(question, planned.scenario, doubt=judged.reason) for question in questions]
            judged = answers, replace(unknown, reason=judged.reason)
        self._results.append(judged[1])
        LOG.info("%s, %s: %s", loaded_model.name, planned.scenario.when or "as given", judged[1])
        for answer in judged[0]:
            earlier = self._answers[answer.question]
            if answer.ahead is not None and not planned.scenario.training:
                self._aheads[answer.question].append((loaded_model.length, answer.ahead))
            wait = earlier.wait if planned.scenario.training else larger(earlier.wait, answer.wait)
            kept = earlier if answer.holds else answer
            self._answers[answer.question] = replace(kept, ahead=larger(earlier.ahead, answer.ahead), wait=wait)

    def _judged(
        self, judge: QuestionJudge, loaded_model: LoadedModel, planned: Planned, questions: Sequence[Question]
    ) -> Judged | Failure:
        scenario, path = planned.scenario, self._baseline.runs.path(loaded_model)
        if isinstance(path, Failure):
            if scenario == GIVEN or not (path.is_refusal or (path.is_stop and scenario.device is not None)):
                return path
            return [], ScenarioResult(scenario, loaded_model.length, loaded_model.rows, End.REFUSED, reason=path.reason)
        answers, result = judge.judged(loaded_model, path, questions, is_traced=bool(planned.why_traced))
        if not isinstance(judge, ReadJudge) or self._asked.lookahead is not None:  # The check along time does the rest.
            return answers, result
        if failure := self._measure_soft_masks(judge.witness.on_the_path_of(loaded_model, path), loaded_model):
            return failure
        if (loaded_model.rows or 1) > 1:
            return self._across_rows(judge, loaded_model, path, answers, result)
        return answers, result

    def _measure_soft_masks(self, traces: TaintTraces | None, loaded_model: LoadedModel) -> Failure | None:
        """Measures the masks once on each path, since the same line may meet larger scores there."""
        if traces is None or any(traces is measured for measured in self._measured):
            return None
        self._measured.append(traces)
        return self._rows.measure_soft_masks(loaded_model) if any(each.soft_masks for each in traces.traces) else None

    def _across_rows(
        self, judge: ReadJudge, loaded_model: LoadedModel, path: Path, answers: list[Answer], result: ScenarioResult
    ) -> Judged:
        """Also tests that the rows stay apart, since another row may hold the very positions that a rule forbids."""
        probes, layer = ProbeWitness(self._baseline, self._baseline.analysis), self._baseline.analysis.reported[0].layer
        row_dims = probes.row_dims(loaded_model, path, list(self._baseline.signals.values()))
        if self._rows.row_mixing or not row_dims:
            return answers, result
        unknown = None if self._is_stepwise else self._rows.across_rows(loaded_model, path, row_dims)
        if self._rows.row_mixing:
            return answers, replace(result, end=End.LEAK)
        signals = [Signal(layer, hook_point, row_dim=dim) for hook_point, dim in row_dims.items()]
        norms = judge.witness.on_the_path_of(loaded_model, path)
        traces = Traced(written_out_norms=norms.written_out_norms if norms else frozenset())
        checked = probes.check(loaded_model, path, signals, [Search.across_rows], traces)
        result = replace(result, cross_check=(result.cross_check or CrossCheck(0)).joined(checked))
        if checked.counterexample:
            return answers, replace(result, end=End.LEAK)
        if unknown and result.end is End.HELD and not loaded_model.scenario.training:
            doubted = [replace(answer, doubt=unknown.problem, doubted=unknown.layer) for answer in answers]
            return doubted, replace(result, end=End.UNKNOWN, reason=unknown.problem)
        return answers, result

    def _doubt(self, questions: Sequence[Question], reason: str) -> None:
        self._answers |= {
            question: Answer(question, doubt=reason) for question in questions if self._answers[question].holds
        }

    def _with_bound(self, answer: Answer) -> Answer:
        """Fails a lookahead that grows with the input, since no budget holds for that at every length."""
        alone = self._by_signal.get(answer.question.input, self._baseline).analysis
        if not (isinstance(answer.question, MaxLookahead) and (answer.ahead or 0) > 0):
            return answer
        axes = range(len(alone.network.axes))[:1] if answer.question.is_on_grid else alone.judged_axes
        fields = (alone.fields[end.layer][axis] for end in alone.reported for axis in axes)
        cause = next((field.reach_from for field in fields if field.reach == Reach.GLOBAL), None)
        if cause is None and (answer.question.is_on_grid or not grows_with_length(self._aheads[answer.question])):
            return answer
        layer = None if cause is None else alone.network.layers[cause]
        breach = Breach("the output", None, None, layer=layer, grows=True)
        return replace(answer, has_no_bound=True, breach=breach if answer.holds else answer.breach)


def _counts_positions(question: Question) -> bool:
    return isinstance(question, MaxLookahead) and (
        question.budget + question.shared_budget not in (0, -1) or question.chunk > 1
    )


def _fits(question: Question, loaded_model: LoadedModel) -> bool:
    """Whether the question can be put in this scenario."""
    if isinstance(question, Segments):
        return not loaded_model.scenario.has_free_borders
    if isinstance(question, Horizon):
        return question.steps < loaded_model.inputs[question.input].axes[TIME]
    return has_room_for_sets(question, tuple(loaded_model.inputs[0].axes.values()))
