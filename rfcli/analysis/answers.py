"""The answers to the questions, and the figures of each of several signals."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rfcli.analysis.questions import MaxLookahead, Question
from rfcli.network import Layer, NetworkInput
from rfcli.scenario import GIVEN, Scenario

if TYPE_CHECKING:
    from rfcli.analysis.run import Analysis


@dataclass(frozen=True)
class Breach:
    """An output that breaks a question's rule."""

    output: str
    """The name of its tensor."""
    own: int | None
    """Its own position; None where it has none."""
    read: int | None
    """The position that it reads, or for an exact lookahead its newest; None if it reads none."""
    limit: int | None = None
    grid: tuple[int, ...] = ()
    """The sizes of the axes that the positions run over."""
    layer: Layer | None = None
    """The layer at fault; None if only the running model shows the breach."""
    change: float | None = None
    """How far the output has moved in the running model."""
    undoes_a_shift: bool = False
    """Whether the layer at fault gets tensors that keep the rule. If not, no layer has moved the input away."""
    grows: bool = False
    """Whether the fault is that the lookahead grows with the input."""

    @property
    def falls_short(self) -> bool:
        """Whether the output does not read as far as an exact lookahead demands."""
        return self.limit is not None and not self.grows and (self.read is None or self.read < self.limit)


@dataclass(frozen=True)
class Answer:
    """What has been found out about one question. Without a breach or a doubt, its rule holds."""

    question: Question
    scenario: Scenario = GIVEN
    """Where the breach or the doubt has shown."""
    breach: Breach | None = None
    doubt: str | None = None
    """Why the answer is unknown."""
    doubted: Layer | None = None
    ahead: int | None = None
    """For a lookahead, the most that any output reads past its own position, in steps of the input."""
    wait: int | None = None
    """For a lookahead in time, the latency that the input causes, in steps of the first input."""
    has_no_bound: bool = False
    is_open: bool = False
    """Whether the question was dropped, since another that includes it does not hold."""

    @property
    def holds(self) -> bool | None:
        return False if self.breach else None if self.doubt or self.is_open else True

    @property
    def is_causal(self) -> bool | None:
        """For a lookahead, whether no output reads past its own position."""
        if self.has_no_bound or ((self.ahead or 0) > 0 and not self.doubt):
            return False
        is_strict = isinstance(self.question, MaxLookahead) and self.question.is_strict
        if self.breach and not (is_strict or self.breach.falls_short):
            return False
        return True if self.holds else None  # A question is dropped at its first breach, so the rest is not known.


@dataclass(frozen=True)
class SignalFigures:
    """One of several signals, with the analysis of a trace that follows it alone."""

    index: int
    input: NetworkInput
    analysis: "Analysis | None"
    """None if no output reads the signal, or if that trace has failed."""
    problem: str | None = None
