"""Judges one scenario for a group of questions, with both witnesses."""

from collections.abc import Sequence
from dataclasses import replace

from rfcli.analysis import Answer, CrossCheck, End, ScenarioResult
from rfcli.analysis.questions import MaxLookahead, Padded, Question
from rfcli.errors import ModelRaised, Place
from rfcli.gate.baseline import Baseline
from rfcli.gate.judged_tensors import JudgedTensors
from rfcli.gate.padded import padded_answer, padding_taints
from rfcli.gate.pipeline import FEWEST_POSITIONS
from rfcli.gate.probe_witness import SCALES, THOROUGH_CUTS
from rfcli.gate.question_witnesses import Hearing, taint_for
from rfcli.gate.scenarios import is_cheap
from rfcli.gate.taint_witness import TaintTraces, TaintWitness
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint, Returned
from rfcli.model.stepwise import Stepwise
from rfcli.probe.growth import Shape, shapes_at
from rfcli.probe.padded_rows import PaddedCall
from rfcli.probe.paths import Path
from rfcli.probe.perturbation import Noise
from rfcli.probe.training import around_for
from rfcli.scenario import GIVEN

Judged = tuple[list[Answer], ScenarioResult]


class QuestionJudge:
    """The part that all groups of questions share."""

    def __init__(self, baseline: Baseline, tensors: JudgedTensors) -> None:
        self.witness = TaintWitness(baseline)
        self._baseline, self._tensors = baseline, tensors
        self._can_trace = not isinstance(baseline.trace.loaded_model.model, Stepwise)

    def judged(
        self, loaded_model: LoadedModel, path: Path, questions: Sequence[Question], *, is_traced: bool
    ) -> Judged:
        """Answers the questions in this scenario. With `is_traced`, it gets a trace of its own in any case."""
        raise NotImplementedError

    def _ended(
        self, loaded_model: LoadedModel, answers: list[Answer], traces: TaintTraces, checked: CrossCheck
    ) -> Judged:
        """Adds what the trace could not model. The running model decides alone in training, and on a step or two."""
        scenario, unknown = loaded_model.scenario, traces.unknown
        result = ScenarioResult(scenario, loaded_model.length, loaded_model.rows, End.HELD, not unknown, checked)
        may_decide = result.is_cross_checked and not traces.is_stopped
        if may_decide and 0 < loaded_model.length < FEWEST_POSITIONS and scenario != GIVEN:
            answers = [replace(answer, doubt=None) for answer in answers]
        elif unknown and may_decide and scenario.training:
            result = replace(result, reason=unknown.problem, unknown=unknown)
        elif unknown:
            answers = [replace(answer, doubt=unknown.problem, doubted=unknown.layer) for answer in answers]
        if any(answer.breach for answer in answers):
            return answers, replace(result, end=End.LEAK)
        doubt = next((answer.doubt for answer in answers if answer.doubt), None)
        return answers, replace(result, end=End.UNKNOWN, reason=doubt) if doubt else result


class ReadJudge(QuestionJudge):
    """Judges the questions of which positions an output reads."""

    def __init__(self, baseline: Baseline, tensors: JudgedTensors) -> None:
        super().__init__(baseline, tensors)
        self._choices: dict[object, int] = {}
        self._untainted: set[tuple[Question, HookPoint]] = set()
        """The tensors that a trace has shown not to read the input at all, and that so need no positions."""

    def judged(
        self, loaded_model: LoadedModel, path: Path, questions: Sequence[Question], *, is_traced: bool
    ) -> Judged:
        hearings = [
            Hearing(question, loaded_model, self._tensors.of(question, loaded_model, path)) for question in questions
        ]
        hook_points = list(dict.fromkeys(point for hearing in hearings for point in hearing.names))
        shapes = _shapes(loaded_model, path, hook_points)
        traces = None if is_traced else self.witness.on_the_path_of(loaded_model, path)
        if traces or not self._can_trace:
            for hearing in hearings:
                hearing.locate(shapes, self._tensors, self._choices)
            if all(map(self._is_watched, hearings)) or not self._can_trace:
                answers, result = self._tested(hearings, path, traces or TaintTraces())
                if result.end is not End.LEAK or not self._can_trace:
                    return answers, result
        taints = [taint_for(question, loaded_model) for question in questions]
        traces = self.witness.trace(loaded_model, path, taints, hook_points)
        for taint, hearing in enumerate(hearings):
            for trace in traces.traces:
                hearing.by_trace(trace, taint, self._tensors, self._choices)
                self._untainted |= {(hearing.question, at) for at, end in trace.ends.items() if taint not in end.reads}
                for missed in hearing.names.keys() & shapes.keys() - trace.ends.keys():
                    hearing.doubt = hearing.doubt or f"the trace does not reach {hearing.names[missed]}"
            hearing.locate(shapes, self._tensors, self._choices)
        return self._tested(hearings, path, traces)

    def _is_watched(self, hearing: Hearing) -> bool:
        return all(at in hearing.signals or (hearing.question, at) in self._untainted for at in hearing.names)

    def _tested(self, hearings: Sequence[Hearing], path: Path, traces: TaintTraces) -> Judged:
        loaded_model, answers, checked = hearings[0].loaded_model, [], CrossCheck(0)
        around, is_given = around_for(loaded_model, path, traces.written_out_norms), loaded_model.scenario == GIVEN
        cuts = (THOROUGH_CUTS if is_given else 2) if is_cheap(self._baseline) else 1 + is_given
        for hearing in hearings:
            answer, runs = hearing.by_running(cuts, SCALES if is_given else SCALES[:1], around)
            if is_given and answer.holds and isinstance(answer.question, MaxLookahead) and answer.question.is_exact:
                answer = replace(answer, doubt=hearing.unread_limit(around))
            answers.append(answer)
            checked = checked.joined(runs)
        return self._ended(loaded_model, answers, traces, checked)


def _shapes(loaded_model: LoadedModel, path: Path, hook_points: Sequence[HookPoint]) -> dict[HookPoint, Shape]:
    """Returns the shape at each hook point that this run reaches."""
    shapes: dict[HookPoint, Shape] = {Returned(name): shape for name, shape in path.shapes.items()}
    for inner in (point for point in hook_points if not isinstance(point, Returned)):
        shapes.update(zip([inner], shapes_at(loaded_model.runnable, [inner]) or ()))
    return shapes


class PaddedJudge(QuestionJudge):
    """Judges whether padding changes the outputs at the real steps."""

    def __init__(self, baseline: Baseline, tensors: JudgedTensors) -> None:
        super().__init__(baseline, tensors)
        self.uncompared: dict[tuple[HookPoint, bool], str | None] = {}
        """The name of each output, until it has been compared with that of a row alone: for one row, and for more."""

    def judged(
        self, loaded_model: LoadedModel, path: Path, questions: Sequence[Question], *, is_traced: bool
    ) -> Judged:
        names, scenario = self._tensors.of(questions[0], loaded_model, path), loaded_model.scenario
        refused = ScenarioResult(scenario, loaded_model.length, loaded_model.rows, End.REFUSED)
        traces = self.witness.on_the_path_of(loaded_model, path)
        norms = traces.written_out_norms if traces else frozenset()
        try:
            call = self._call(loaded_model, path, list(names), norms)
        except ModelRaised as error:
            return [], replace(refused, reason=f"without its padding, {error.message}")
        if not call.has_padding:
            return [], replace(refused, reason="it is too short to pad")
        own_traces = TaintTraces()
        if self._can_trace and (is_traced or not traces) and (taints := padding_taints(call, loaded_model)):
            traces = own_traces = self.witness.trace(call.with_constant_masks(), path, taints, list(names))
            if own_traces.written_out_norms != norms:
                call = self._call(loaded_model, path, list(names), own_traces.written_out_norms)
        answers = [
            padded_answer(question, call, loaded_model, names, own_traces.traces)
            for question in questions
            if isinstance(question, Padded)
        ]
        answers = answers[:1] if answers[0].breach else answers  # The first breach says all.
        is_a_batch = (loaded_model.rows or 1) > 1
        for hook_point, name in () if scenario.training else names.items():
            self.uncompared.setdefault((hook_point, is_a_batch), name)
        self.uncompared |= {(hook_point, is_a_batch): None for hook_point in call.compared}
        unknown = replace(traces.unknown, scenario=scenario) if traces and traces.unknown else None
        return self._ended(loaded_model, answers, replace(traces or own_traces, unknown=unknown), CrossCheck(call.runs))

    def _call(
        self,
        loaded_model: LoadedModel,
        path: Path,
        hook_points: list[HookPoint],
        norms: frozenset[tuple[str, Place | None]],
    ) -> PaddedCall:
        """Runs on noise, or on positive noise if the model gives nothing finite on that."""
        around = around_for(loaded_model, path, norms)
        call = PaddedCall(loaded_model.runnable, hook_points, around, Noise())
        return (
            call if call.is_finite else PaddedCall(loaded_model.runnable, hook_points, around, Noise(is_positive=True))
        )
