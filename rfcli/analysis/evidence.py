"""The results of further traces and of runs of the real model, beyond what its layer list shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import reduce
from typing import TYPE_CHECKING, Any

from rfcli.analysis.answers import Answer, SignalFigures
from rfcli.analysis.questions import MaxLookahead
from rfcli.errors import Place
from rfcli.network import Layer
from rfcli.scenario import GIVEN, Scenario

if TYPE_CHECKING:
    from rfcli.analysis.run import Analysis

_SAFE_SCORE_RATIO = 0.01
"""The largest safe ratio of score to mask fill. Below it, untrained scores can grow a hundredfold in training."""


@dataclass(frozen=True)
class Variant:
    """The analysis of the same model, traced in another scenario."""

    analysis: "Analysis"
    when: str
    """The scenario as a phrase, such as "at a length of 65"."""
    scenario: Scenario

    @property
    def training(self) -> bool:
        return self.scenario.training


@dataclass(frozen=True)
class Remark:
    """A problem found in one scenario, at a layer that the main layer list may not contain."""

    layer: Layer | None
    text: str
    scenario: Scenario
    place: Place | None = None
    """The source location, for a remark without a layer."""

    @property
    def problem(self) -> str:
        return f"rfcli cannot model {self.layer.name}: {self.text}" if self.layer else self.text


@dataclass(frozen=True)
class SoftMask:
    """A mask whose finite fill value is small enough that large scores could overcome it."""

    layer: Layer
    fill: float
    score: float
    """The largest score that was seen, at any scale of the input."""
    is_accepted: bool = False
    """Whether the user ignores its finding. The figures are then those of input on which it holds."""
    scenario: Scenario = GIVEN

    @property
    def is_safe(self) -> bool:
        return self.score < _SAFE_SCORE_RATIO * abs(self.fill)

    @property
    def holds(self) -> bool:
        """Whether it counts as a mask. If so, it explains no counterexample."""
        return self.is_safe or self.is_accepted


@dataclass(frozen=True)
class Counterexample:
    """An output of the running model that changed when an input that it must not depend on was perturbed."""

    layer: int
    output: int | None
    """The output's position in time; None if the counterexample is not about time."""
    input: int | None
    """The furthest input position that affects the output; None if another row was perturbed, or `axis` is set."""
    change: float
    shape: tuple[int, ...]
    scale: float
    scenario: Scenario = GIVEN
    name: str | None = None
    """The output's name, for when the layer list does not contain it."""
    axis: int | None = None
    """Set if the output reads two places along this axis that lie further apart than its window."""
    crosses_segments: bool = False

    @property
    def is_across_rows(self) -> bool:
        return self.input is None and self.axis is None

    def is_due_to(self, masks: Sequence[SoftMask]) -> bool:
        """Whether a soft mask that fails on large inputs explains the counterexample."""
        return self.input is not None and not self.crosses_segments and not all(mask.holds for mask in masks)

    def may_be_accepted(self, masks: Sequence[SoftMask]) -> bool:
        """Whether the counterexample falls under a rule that can be ignored."""
        return self.is_across_rows or self.scenario.training or self.is_due_to(masks)


@dataclass(frozen=True)
class CrossCheck:
    """The result of perturbing the inputs of the running model and watching its outputs."""

    runs: int
    counterexample: Counterexample | None = None
    obstacle: str | None = None
    """Why the cross-check was inconclusive, if it was."""

    def joined(self, later: "CrossCheck") -> "CrossCheck":
        counterexample = later.counterexample or self.counterexample
        return CrossCheck(
            self.runs + later.runs, counterexample, None if counterexample else self.obstacle or later.obstacle
        )


class End(StrEnum):
    """How a scenario ends. Only the first two allow a PASS."""

    HELD = "held"
    REFUSED = "refused"
    """The untraced model raises too."""
    LEAK = "leak"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class ScenarioResult:
    scenario: Scenario
    length: int
    rows: int | None
    end: End
    is_traced: bool = False
    """Whether the scenario's path was traced without an unknown layer."""
    cross_check: CrossCheck | None = None
    reason: str | None = None
    """Why the scenario is refused, unknown, or not traced."""
    unknown: Remark | None = None

    @property
    def is_cross_checked(self) -> bool:
        return self.cross_check is not None and self.cross_check.runs > 0 and not self.cross_check.obstacle

    def joined(self, later: "ScenarioResult") -> "ScenarioResult":
        """Combines the results of two questions in one scenario. The worse end counts."""
        order = (End.REFUSED, End.HELD, End.UNKNOWN, End.LEAK)
        worse = max(self, later, key=lambda result: order.index(result.end))
        checks = [check for check in (self.cross_check, later.cross_check) if check]
        unknown = worse.unknown or (self.unknown if self.end is not End.HELD or worse.end is End.HELD else None)
        return replace(worse, cross_check=reduce(CrossCheck.joined, checks) if checks else None, unknown=unknown)

    def __str__(self) -> str:
        witnesses = ["traced"] * self.is_traced + ["cross-checked"] * self.is_cross_checked
        return ", ".join([self.end, *witnesses]) + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True)
class Mismatch:
    """The first difference between a streaming model and the offline one."""

    chunk: int
    """The index of the chunk, from 0."""
    samples: range
    """The input samples in that chunk."""
    output: int
    """The position of the first output that differs, in the offline model's output."""
    size: float
    """The magnitude of the largest difference."""
    scale: float
    """The magnitude of the largest offline output."""
    dies_out: int | None = None
    """The output position from which the two models agree again."""
    module: str | None = None
    """The first module whose output differs, among those that have the same name in both models."""
    agreeing: tuple[str, ...] = ()
    """The modules whose outputs agree."""
    problem: str | None = None
    """What went wrong, if it is something other than a difference in values."""
    raises: bool = False


@dataclass(frozen=True)
class StreamRun:
    """One way of cutting the signal into chunks, and how the streaming model did on it."""

    sizes: tuple[int, ...]
    """The chunk sizes, used in rotation."""
    chunks: int = 0
    delay: int = 0
    """The number of outputs by which the streaming model lags."""
    warm_up: int = 0
    """The number of outputs at the start that differ, not counting the delay."""
    difference: float = 0
    """The largest difference after the warm-up."""
    mismatch: Mismatch | None = None
    refusal: str | None = None
    """The exception that the streaming model raised on the first chunk, as text."""
    rows: int | None = None
    """The batch size, if it differs from the given one."""
    behind: int = 0
    """The most samples that the streaming model has received, after any chunk, without producing their outputs."""
    prompt: int = 0
    """The length of a first chunk that comes before those of `sizes`; 0 if there is none."""
    longest: int = 0
    """The longest of the chunks that were merged to save calls; 0 if none were."""
    warm_ups: tuple[int, ...] = ()
    """The warm-up of each output."""
    is_tolerated: bool = False
    """Whether the mismatch lies in chunks that the model need not take, and so is reported but does not fail."""

    @property
    def agrees(self) -> bool:
        return not (self.mismatch or self.refusal)


@dataclass(frozen=True)
class StreamCheck:
    """The comparison of a streaming model with the offline one, over several ways of chunking the signal."""

    name: str
    """The name of the streaming model."""
    length: int
    runs: tuple[StreamRun, ...]
    notes: tuple[str, ...] = ()
    wait: int = 0
    """The number of samples that an output may wait because the stream lags, or takes only long chunks."""
    tolerated: tuple[StreamRun, ...] = ()
    """Further runs, which went wrong in chunks that the model need not take."""

    @property
    def failed(self) -> StreamRun | None:
        return next((run for run in self.runs if run.mismatch), None)


@dataclass(frozen=True)
class Evidence:
    """Everything that the gate has learned about a model beyond its first trace."""

    scenarios: tuple[ScenarioResult, ...] = ()
    variants: tuple[Variant, ...] = ()
    row_mixing: Remark | None = None
    training_statistics: tuple[Layer, ...] = ()
    soft_masks: tuple[SoftMask, ...] = ()
    cross_check: CrossCheck | None = None
    """The combined cross-check of all scenarios. Its counterexample, if any, is from eval mode."""
    left_out: tuple[str, ...] = ()
    """A phrase for each input, output, branch or mode that the verdict does not cover."""
    stream: StreamCheck | None = None
    answers: tuple[Answer, ...] = ()
    signals: tuple[SignalFigures, ...] = ()
    """The figures of each signal, if there are several."""

    @classmethod
    def of(cls, scenarios: Sequence[ScenarioResult], **parts: Any) -> "Evidence":
        """Combines the scenarios' results, of which the first is that of the given call.

        The last counterexample in eval mode is kept, since it is the one that ended the check, if any did.
        """
        checks = [result.cross_check for result in scenarios if result.cross_check]
        in_eval = [
            check.counterexample
            for check in checks
            if check.counterexample and not check.counterexample.scenario.training
        ]
        obstacle = checks[0].obstacle if checks and not in_eval else None
        combined = CrossCheck(sum(check.runs for check in checks), in_eval[-1] if in_eval else None, obstacle)
        return cls(tuple(scenarios), cross_check=combined if checks else None, **parts)

    def with_cross_check(self, later: CrossCheck) -> "Evidence":
        """Adds the cross-check of another claim. If that one was inconclusive, the earlier results still stand."""
        if self.cross_check is None:
            return replace(self, cross_check=later)
        return replace(self, cross_check=self.cross_check.joined(replace(later, obstacle=None)))

    def with_answers(self, later: "Evidence") -> "Evidence":
        """Adds the answers to the questions, and the scenarios in which they were put."""
        results = {result.scenario: result for result in self.scenarios}
        for result in later.scenarios:
            results[result.scenario] = results[result.scenario].joined(result) if result.scenario in results else result
        checks = [check for check in (self.cross_check, later.cross_check) if check]
        return replace(
            self,
            scenarios=tuple(results.values()),
            answers=later.answers,
            row_mixing=self.row_mixing or later.row_mixing,
            training_statistics=self.training_statistics or later.training_statistics,
            soft_masks=self.soft_masks or later.soft_masks,
            cross_check=reduce(CrossCheck.joined, checks) if checks else None,
            left_out=tuple(dict.fromkeys((*self.left_out, *later.left_out))),
        )

    @property
    def separate_lookaheads(self) -> list[Answer]:
        """The answers on how far the outputs read ahead in time, in each signal that the layer list does not follow."""
        separate = {figures.index for figures in self.signals if figures.input.is_separate}
        return [
            answer
            for answer in self.answers
            if answer.question.input in separate
            and isinstance(answer.question, MaxLookahead)
            and not answer.question.is_raster
        ]

    @property
    def counterexample(self) -> Counterexample | None:
        return self.cross_check.counterexample if self.cross_check else None

    @property
    def contradiction(self) -> Counterexample | None:
        """The first counterexample that cannot be ignored. After any other, all remaining checks must still run."""
        return next((example for example in self.counterexamples if not example.may_be_accepted(self.soft_masks)), None)

    @property
    def counterexamples(self) -> list[Counterexample]:
        """The distinct counterexamples of all scenarios, those in training mode included."""
        per_scenario = (result.cross_check.counterexample for result in self.scenarios if result.cross_check)
        return list(dict.fromkeys(filter(None, (self.counterexample, *per_scenario))))

    @property
    def unknown(self) -> list[Remark]:
        """The remarks on what could not be modelled or run, in the scenarios that did not hold."""
        return [result.unknown for result in self.scenarios if result.unknown and result.end is not End.HELD]

    def has_unbounded_leak(self, layer: int, *, in_training: bool = True, across_rows: bool = True) -> bool:
        """Whether the evidence shows a leak at this reported layer that no budget covers."""
        has_counterexample = any(
            example.layer == layer and example.axis is None
            for example in self.counterexamples
            if (in_training or not example.scenario.training) and (across_rows or not example.is_across_rows)
        )
        return (
            has_counterexample
            or (across_rows and self.row_mixing is not None)
            or not all(mask.holds for mask in self.soft_masks if in_training or not mask.scenario.training)
        )


NO_EVIDENCE = Evidence()
