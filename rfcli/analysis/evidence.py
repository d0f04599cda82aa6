"""What further traces of a model, and runs of the model itself, have shown beyond its layer list."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from rfcli.errors import Place
from rfcli.network import Layer
from rfcli.scenario import GIVEN, Scenario

if TYPE_CHECKING:
    from rfcli.analysis.run import Analysis

_SAFE_SHARE = 0.01
"""Of a soft fill. Scores of fresh weights below it leave room to grow a hundredfold in training."""


@dataclass(frozen=True)
class Variant:
    """The same model, traced another way."""

    analysis: "Analysis"
    when: str
    """Such as "at a length of 65"."""
    scenario: Scenario

    @property
    def training(self) -> bool:
        return self.scenario.training


@dataclass(frozen=True)
class Remark:
    """Something to say of a layer that the layer list may not have."""

    layer: Layer | None
    text: str
    scenario: Scenario
    place: Place | None = None
    """For one about no layer."""

    @property
    def problem(self) -> str:
        return f"rfcli cannot model {self.layer.name}: {self.text}" if self.layer else self.text


@dataclass(frozen=True)
class SoftMask:
    layer: int
    fill: float
    score: float
    """The largest that was seen, at any scale of the input."""

    @property
    def is_safe(self) -> bool:
        return self.score < _SAFE_SHARE * abs(self.fill)


@dataclass(frozen=True)
class Counterexample:
    """An output of the running model that moved, though it should not have."""

    layer: int
    output: int | None
    """Its position in time; None where that is not the point."""
    input: int | None
    """The furthest position that moves it; None if the change was to another row of the batch."""
    change: float
    shape: tuple[int, ...]
    scale: float
    scenario: Scenario = GIVEN
    name: str | None = None
    """Of the output, if the layer list does not have it."""
    axis: int | None = None
    """Set if the output reads two places along this axis that lie further apart than its window."""
    crosses_segments: bool = False

    @property
    def is_across_rows(self) -> bool:
        return self.input is None and self.axis is None

    def is_due_to(self, masks: Sequence[SoftMask]) -> bool:
        """Whether a soft mask that gives way on loud input explains it."""
        return self.input is not None and not self.crosses_segments and not all(mask.is_safe for mask in masks)

    def may_be_accepted(self, masks: Sequence[SoftMask]) -> bool:
        """Whether it comes under a rule that an ignore can name."""
        return self.is_across_rows or self.scenario.training or self.is_due_to(masks)


@dataclass(frozen=True)
class CrossCheck:
    runs: int
    counterexample: Counterexample | None = None
    obstacle: str | None = None
    """Why it proved nothing."""

    def joined(self, later: "CrossCheck") -> "CrossCheck":
        found = later.counterexample or self.counterexample
        return CrossCheck(self.runs + later.runs, found, None if found else self.obstacle or later.obstacle)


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
    """A trace of its path knows every layer."""
    cross_check: CrossCheck | None = None
    reason: str | None = None
    """Why it is refused, unknown, or not traced."""
    unknown: Remark | None = None

    @property
    def is_cross_checked(self) -> bool:
        return self.cross_check is not None and self.cross_check.runs > 0 and not self.cross_check.obstacle

    def __str__(self) -> str:
        witnesses = ["traced"] * self.is_traced + ["cross-checked"] * self.is_cross_checked
        return ", ".join([self.end, *witnesses]) + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True)
class Mismatch:
    """Where a streaming model first parts from the offline one."""

    chunk: int
    """Counted from 0."""
    samples: range
    """That chunk's."""
    output: int
    """The offline model's."""
    size: float
    """Of the largest difference."""
    scale: float
    """Of the largest offline output."""
    dies_out: int | None = None
    """The output from which on the two agree again."""
    module: str | None = None
    """The first of the same name whose output differs."""
    agreeing: tuple[str, ...] = ()
    """The modules that do not differ."""
    problem: str | None = None
    """What happened in place of a difference in values."""


@dataclass(frozen=True)
class StreamRun:
    """One way of cutting the signal into chunks, and how the streaming model did on it."""

    sizes: tuple[int, ...]
    """Of the chunks, in turn."""
    chunks: int = 0
    delay: int = 0
    """The outputs by which it is late."""
    warm_up: int = 0
    """The outputs at the start that differ, after the delay."""
    difference: float = 0
    """The largest after those."""
    mismatch: Mismatch | None = None
    refusal: str | None = None
    """What it raised on the first chunk."""
    rows: int | None = None
    """Of the batch, if not as given."""
    behind: int = 0
    """The most samples that it has been given, after a chunk, without giving their outputs."""


@dataclass(frozen=True)
class StreamCheck:
    name: str
    """Of the streaming model."""
    length: int
    runs: tuple[StreamRun, ...]
    notes: tuple[str, ...] = ()
    wait: int = 0
    """The samples that an output may wait for because the stream is late, or takes only long chunks."""

    @property
    def failed(self) -> StreamRun | None:
        return next((run for run in self.runs if run.mismatch), None)


@dataclass(frozen=True)
class Evidence:
    scenarios: tuple[ScenarioResult, ...] = ()
    variants: tuple[Variant, ...] = ()
    row_mixing: Remark | None = None
    training_statistics: tuple[Layer, ...] = ()
    soft_masks: tuple[SoftMask, ...] = ()
    cross_check: CrossCheck | None = None
    """Of all the scenarios together. Its counterexample is one in eval mode."""
    left_out: tuple[str, ...] = ()
    """Words for each input, output, branch or mode that the verdict does not cover."""
    stream: StreamCheck | None = None

    @classmethod
    def of(cls, scenarios: Sequence[ScenarioResult], **parts: Any) -> "Evidence":
        """The first scenario is the given call. The last counterexample is the one that ended the check, if one did."""
        checks = [result.cross_check for result in scenarios if result.cross_check]
        found = [
            check.counterexample
            for check in checks
            if check.counterexample and not check.counterexample.scenario.training
        ]
        obstacle = checks[0].obstacle if checks and not found else None
        together = CrossCheck(sum(check.runs for check in checks), found[-1] if found else None, obstacle)
        return cls(tuple(scenarios), cross_check=together if checks else None, **parts)

    def with_cross_check(self, later: CrossCheck) -> "Evidence":
        """Adds the runs on another claim. That this claim could not be tested does not undo the earlier ones."""
        if self.cross_check is None:
            return replace(self, cross_check=later)
        return replace(self, cross_check=self.cross_check.joined(replace(later, obstacle=None)))

    @property
    def counterexample(self) -> Counterexample | None:
        return self.cross_check.counterexample if self.cross_check else None

    @property
    def contradiction(self) -> Counterexample | None:
        """The counterexample that no ignore can accept. With any other, every check must still be made."""
        return next((found for found in self.counterexamples if not found.may_be_accepted(self.soft_masks)), None)

    @property
    def counterexamples(self) -> list[Counterexample]:
        """Of every scenario, those in training included."""
        found = (result.cross_check.counterexample for result in self.scenarios if result.cross_check)
        return list(dict.fromkeys(filter(None, (self.counterexample, *found))))

    @property
    def unknown(self) -> list[Remark]:
        """What could not be modelled or run, and keeps a scenario from holding."""
        return [result.unknown for result in self.scenarios if result.unknown and result.end is not End.HELD]

    def has_unbounded_leak(self, layer: int, *, in_training: bool = True, across_rows: bool = True) -> bool:
        """Whether it shows a leak at this reported layer that no budget covers."""
        runs_ahead = any(
            found.layer == layer and found.axis is None
            for found in self.counterexamples
            if (in_training or not found.scenario.training) and (across_rows or not found.is_across_rows)
        )
        return (
            runs_ahead
            or (across_rows and self.row_mixing is not None)
            or not all(mask.is_safe for mask in self.soft_masks)
        )


NO_EVIDENCE = Evidence()
