"""The first witness: traces a scenario along time and across its rows, once for each path that differs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TypeVar

from rfcli.analysis import Analysis, Remark, SoftMask, Variant
from rfcli.analysis.length_corrections import retimed
from rfcli.analysis.segments import crossings
from rfcli.errors import Place
from rfcli.frontends.pytorch.trace import Settings, TaintTrace, Trace, trace_rows
from rfcli.frontends.pytorch.trace.flow.pending_layers import Fitting
from rfcli.gate.baseline import Baseline
from rfcli.gate.hook_points import has_layer
from rfcli.gate.lengths import FEWEST_STEPS, hop_of, shortest_with
from rfcli.gate.runs import LOG, Failure, attempted
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import HookPoint
from rfcli.network import INPUT, Layer, LengthFunction, Reach
from rfcli.probe.paths import Path
from rfcli.scenario import GIVEN, Padding, Scenario

LOUD = 100
_LONGEST_EXACT = 4200
"""The longest input for an exact trace, which lists what each output reads and so grows quadratically."""
MOST_PATHS = 32
"""The limit on paths through the branches that a padding mask or a random draw decides."""
TOO_MANY_PATHS = Failure("it branches too often on its padding mask or on random draws to try every way")

AnyTrace = TypeVar("AnyTrace", Trace, TaintTrace)


@dataclass(frozen=True)
class Traced:
    """What the traces of one path have shown."""

    analyses: tuple[Analysis, ...] = ()
    """One analysis for each combination of branches."""
    failure: Failure | None = None
    """Why some combination of branches has no analysis."""
    written_out_norms: frozenset[tuple[str, Place | None]] = frozenset()

    @property
    def unknown(self) -> tuple[Layer | None, str] | None:
        """The first layer that cannot be modelled, and why; None if all is known."""
        for analysis in self.analyses:
            for index in analysis.feeding_reported():
                for reason in filter(None, (field.unknown_because for field in analysis.fields[index])):
                    return analysis.network.layers[index], reason
        return (None, self.failure.reason) if self.failure else None

    def exceeds(self, lookahead: int | None) -> bool:
        """Whether any output reads further ahead than `lookahead`."""
        ends = ((analysis, end.layer) for analysis in self.analyses for end in analysis.reported)
        return lookahead is not None and any(analysis.is_causal(end, lookahead) is False for analysis, end in ends)

    def reads_further_than(self, other: Analysis) -> bool:
        return self.exceeds(min(other.worst_lookahead(end.layer) or 0 for end in other.reported))

    def crosses(self, segments: Sequence[int]) -> bool:
        """Whether any output reads across a border between these segments."""
        ends = ((analysis, end.layer) for analysis in self.analyses for end in analysis.reported)
        return bool(segments) and any(crossings(analysis, end, segments) for analysis, end in ends)


class TraceWitness:
    def __init__(self, baseline: Baseline, analysis: Analysis) -> None:
        self.variants: list[Variant] = []
        self.row_mixing: Remark | None = None
        self.norms_across_rows: frozenset[tuple[str, Place | None]] = frozenset()
        """The written-out norms that the traces across rows have met. Those also follow the separate signals."""
        self.training_statistics: dict[str, Layer] = {}
        self._baseline, self._analysis = baseline, analysis
        self._paths: list[tuple[bool, Path, Traced]] = []
        """For each traced scenario: whether it is in training mode, its path, and its traces."""
        self._soft_masks: dict[tuple[str, Place | None], SoftMask] = {}
        self._has_noted_the_given_masks = False
        self._by_call: dict[object, Traced] = {}
        self._rows_by_path: dict[object, Remark | None] = {}

    def on_the_path_of(self, loaded_model: LoadedModel, path: Path) -> Traced | None:
        """Returns the traces of an earlier scenario that ran the same operators, if there is one."""
        scenario = loaded_model.scenario
        earlier = ((taken, traced) for training, taken, traced in self._paths if training == scenario.training)
        return next((traced for taken, traced in earlier if is_on_the_path(scenario, path, taken)), None)

    def has_traced(self, loaded_model: LoadedModel) -> bool:
        return loaded_model.scenario in self._by_call

    def trace(
        self, loaded_model: LoadedModel, path: Path, why: str, confirmed: Callable[[Analysis], Analysis]
    ) -> Traced:
        """Traces this scenario along time. `confirmed` turns each leak that the tracer only assumed into unknown."""
        scenario = loaded_model.scenario
        if scenario not in self._by_call:
            traced = self._by_call[scenario] = self._traced(loaded_model, why, confirmed)
            self._paths.append((scenario.training, path, traced))
        return self._by_call[scenario]

    def _traced(self, loaded_model: LoadedModel, why: str, confirmed: Callable[[Analysis], Analysis]) -> Traced:
        baseline, scenario = self._baseline, loaded_model.scenario
        analyses, failure, norms = [], None, set[tuple[str, Place | None]]()
        traces = each_branch_path(partial(self._trace_with, loaded_model, why), self._settings_for(loaded_model, why))
        for trace in islice(traces, MOST_PATHS):
            if isinstance(trace, Failure):
                failure = failure or (None if trace.is_refusal else trace)
            elif trace is baseline.trace:
                analyses.append(self._analysis)
            elif has_layer(trace.network, baseline.layer):
                analysis = attempted(lambda: self._aligned(trace))  # noqa: B023 - it is called at once
                if isinstance(analysis, Failure):
                    failure = failure or analysis
                    continue
                analysis = (
                    analysis if trace.settings.answers else confirmed(analysis)
                )  # No real run takes a forced branch.
                branch = "on another branch" if trace.settings.answers else ""
                when = ", ".join(filter(None, (scenario.when, branch)))
                self.variants.append(Variant(analysis, when, scenario))
                self._note_soft_masks(trace, analysis)
                self.training_statistics |= {layer.name: layer for layer in trace.training_statistics}
                analyses.append(analysis)
                norms |= trace.written_out_norms
        if next(traces, None) is not None:
            failure = TOO_MANY_PATHS
        return Traced(tuple(analyses), failure, frozenset(norms))

    def _settings_for(self, loaded_model: LoadedModel, why: str) -> Settings:
        """Chooses the exact fitting if the usual one cannot find a pattern or has rounded one up."""
        baseline, usual = self._baseline, self._baseline.trace.settings
        exact = replace(usual, fitting=Fitting.exactly(self._analysis.network.axes))
        if loaded_model.length < min(shortest_with(self._analysis, FEWEST_STEPS), baseline.trace.loaded_model.length):
            return exact
        if loaded_model.scenario.length and loaded_model.length <= _LONGEST_EXACT and not _reads_all(baseline.analysis):
            # A last chunk of a step or two leaves the one before it reading nearly all of the axis.
            rough = baseline.runs.trace(loaded_model, usual, why, may_narrow=True)
            if isinstance(rough, Trace) and _reads_all(baseline.runs.analysis(rough.network)):
                closer = baseline.runs.trace(loaded_model, exact, "the same, without rounding", may_narrow=True)
                return (
                    exact
                    if isinstance(closer, Trace) and not _reads_all(baseline.runs.analysis(closer.network))
                    else usual
                )
        return usual

    def _trace_with(self, loaded_model: LoadedModel, why: str, settings: Settings) -> Trace | Failure:
        if loaded_model.scenario == GIVEN and not settings.answers:
            return self._baseline.trace
        why = "the other way of a branch" if settings.answers else why
        return self._baseline.runs.trace(loaded_model, settings, why, may_narrow=True)

    def _aligned(self, trace: Trace) -> Analysis:
        """Analyses another trace with the baseline's length functions, so that outputs are due at the same samples."""
        baseline, analysis = self._baseline, self._analysis
        given_network, time = analysis.network, analysis.network.time_axis or 0
        grows = {
            hook_point: output.grows for (hook_point, _), output in zip(baseline.trace.returned, given_network.outputs)
        }
        pairs = zip(trace.returned, trace.network.outputs)
        outputs = tuple(replace(output, grows=grows.get(hook_point)) for (hook_point, _), output in pairs)
        network = replace(trace.network, name=given_network.name, rate=given_network.rate, outputs=outputs)
        other = baseline.runs.analysis(network, baseline.layer, analysis.chunk)
        for end, other_end in (
            zip(analysis.reported, other.reported) if len(analysis.reported) == len(other.reported) else ()
        ):
            length_fn = analysis.fields[end.layer][time].length_fn
            if length_fn and other.fields[other_end.layer][time].length_fn:
                network = retimed(network, other_end.layer, length_fn_at(trace.loaded_model, baseline, length_fn))
        return other.of(network)

    def across_rows(self, loaded_model: LoadedModel, path: Path, row_dims: dict[HookPoint, int]) -> Remark | None:
        """Traces whether the rows of a batch mix, and sets `row_mixing`. Returns what cannot be modelled, if any."""
        scenario = loaded_model.scenario
        key = scenario.training, loaded_model.rows, frozenset(path.steps)
        if key not in self._rows_by_path:
            LOG.info("tracing %s on %s: across its rows", loaded_model.name, loaded_model.inputs[0])
            settings, unknown = self._baseline.trace.settings, None
            result = self._baseline.runs.traced(
                loaded_model, lambda: trace_rows(loaded_model.runnable, settings, row_dims)
            )
            if isinstance(result, Failure):
                unknown = Remark(None, result.reason, scenario)
            elif result.mixed_at:
                self.row_mixing = self.row_mixing or Remark(result.mixed_at, "", scenario)
            elif result.unknown and self._baseline.layer is None:
                unknown = Remark(*result.unknown, scenario)
            self.norms_across_rows |= frozenset() if isinstance(result, Failure) else result.written_out_norms
            self._rows_by_path[key] = unknown
        return self._rows_by_path[key]

    def soft_masks(self) -> tuple[SoftMask, ...]:
        """Lists the soft masks of all the traces so far, each with the largest score that it meets on loud input."""
        if not self._has_noted_the_given_masks:
            self._note_soft_masks(self._baseline.trace, self._analysis)
            self._has_noted_the_given_masks = True
        return tuple(self._soft_masks.values())

    def measure_soft_masks(self, loaded_model: LoadedModel) -> Failure | None:
        """Measures the soft masks on the path of a call that is not traced along time. Returns why it cannot."""
        baseline = self._baseline
        traces = each_branch_path(partial(self._trace_with, loaded_model, "a soft mask"), baseline.trace.settings)
        for trace in islice(traces, MOST_PATHS):
            if isinstance(trace, Failure):
                if not trace.is_refusal:
                    return trace
            elif has_layer(trace.network, baseline.layer):
                self._note_soft_masks(trace, baseline.runs.analysis(trace.network, baseline.layer))
        return None

    def _note_soft_masks(self, trace: Trace, analysis: Analysis) -> None:
        layers, judged = trace.network.layers, {INPUT, *analysis.feeding_reported()}
        scenario = trace.loaded_model.scenario

        def severity(mask: SoftMask | None) -> int:
            """A mask that fails in eval mode is worse than one that fails only in training."""
            return -1 if mask is None else 0 if mask.is_safe else 1 if mask.scenario.training else 2

        # The same layer may meet larger scores on another path, so a mask that has held so far is measured again.
        worst = 1 if scenario.training else 2
        to_measure = {
            key: (layer, *mask)
            for layer, mask in trace.soft_masks.items()
            if layer in judged
            and severity(self._soft_masks.get(key := (layers[layer].name, layers[layer].place))) < worst
        }
        if not to_measure:
            return
        settings = replace(trace.settings, scale=LOUD)
        loud = self._baseline.runs.retrace(trace.loaded_model, settings, "a soft mask, on loud input")
        louder = loud.soft_masks if loud else {}
        for key, (layer, fill, score) in to_measure.items():
            found = SoftMask(layers[layer], fill, max(score, louder.get(layer, (0, 0))[1]), scenario=scenario)
            if severity(found) > severity(self._soft_masks.get(key)):
                self._soft_masks[key] = found


def is_on_the_path(scenario: Scenario, path: Path, taken: Path) -> bool:
    """Whether a trace of the path that was `taken` covers this scenario's path too."""
    is_same_size = not (scenario.length or scenario.rows or scenario.size) and scenario.padding is Padding.NONE
    # Fewer iterations of a loop add no step to a path, whereas skipping an operator does.
    return path.digest == taken.digest if is_same_size else path.steps <= taken.steps


def each_branch_path(
    traced: Callable[[Settings], AnyTrace | Failure], settings: Settings
) -> Iterator[AnyTrace | Failure]:
    """Traces the call, and then every other combination of the branches that do not depend on the signal."""
    trace = traced(settings)
    yield trace
    answers = dict(settings.answers)
    for site, answer in () if isinstance(trace, Failure) else trace.incidental_answers.items():
        if site not in settings.answers:
            yield from each_branch_path(traced, replace(settings, answers=answers | {site: not answer}))
            answers[site] = answer


def _reads_all(analysis: Analysis) -> bool:
    """Whether a reported layer may read the whole time axis."""
    time = analysis.network.time_axis or 0
    return any(analysis.fields[end.layer][time].reach > Reach.PAST for end in analysis.reported)


def length_fn_at(loaded_model: LoadedModel, baseline: Baseline, length_fn: LengthFunction) -> LengthFunction:
    """Returns the length function for a scenario. At another length, an output is due at the sample it stands for."""
    length, scenario = baseline.trace.loaded_model.length, loaded_model.scenario
    is_alike = loaded_model.length == length or (
        scenario.training and (loaded_model.length - length) % hop_of(baseline.analysis) == 0
    )
    return length_fn if is_alike else LengthFunction.steady(length_fn.jump, length_fn.eaten)
