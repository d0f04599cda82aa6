"""The types of the rules: a rule, the requirements that it checks, and its findings."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rfcli.analysis import Analysis
from rfcli.analysis.questions import MaxLookahead, Padded, Question
from rfcli.errors import Place
from rfcli.expectations import Ignore
from rfcli.network import Change, Layer

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Gate:
    """The requirements on a network, with lengths in input positions."""

    causal: bool = False
    max_lookahead: int = 0
    target: int | None = None
    max_rf: int | None = None
    no_holes: bool = False
    ignore: tuple[Ignore, ...] = ()
    enforced: bool = True
    """False when only inspecting: nothing fails, so every error is a warning."""
    object_size: int | None = None
    """The size of an object that should be seen. The report says whether it is; nothing fails on it."""
    segments: tuple[int, ...] = ()
    """The lengths of the documents or clips that the input packs."""
    max_latency: int | None = None
    has_lookahead_budget: bool = True
    """False if `max_lookahead` is only derived from `max_latency`."""
    states_lookahead: bool = False
    """Whether the user gave `max_lookahead` explicitly, so that no ignore overrides it."""
    streams: bool = False
    """Whether a streaming version must match the network."""
    notes_lookahead: bool = True
    """If False, lookahead within the budget gets no notes. Finding its causes and their fixes takes long."""

    questions: tuple[Question, ...] = ()
    free: tuple[str, ...] = ()
    """The inputs that may be read in full."""

    @property
    def asks_nothing(self) -> bool:
        return not (self.rests_on_layers or self.questions)

    @property
    def forbids_reading(self) -> bool:
        """Whether some positions may not be read, so that the rows must stay apart, and the masks must hold."""
        return self.causal or any(not isinstance(question, Padded) for question in self.questions)

    @property
    def is_stricter_than_causal(self) -> bool:
        """Whether the questions about time forbid all that the causal check does."""
        strict = {q.input for q in self.questions if isinstance(q, MaxLookahead) and (q.is_strict or q.is_exact)}
        return self.causal and 0 in strict and not (self.states_lookahead or self.max_latency)

    @property
    def rests_on_layers(self) -> bool:
        """Whether anything is asked of the layer list."""
        return bool(
            self.causal
            or self.states_lookahead
            or self.target
            or self.max_rf
            or self.no_holes
            or self.segments
            or self.max_latency
            or self.streams
        )


@dataclass(frozen=True)
class Fix:
    """Advice on a fault, with the changes to the layer list that carry it out, where those are known."""

    help: str
    changes: tuple[Change, ...] = ()
    keys: Mapping[str, str] = field(default_factory=dict)
    """For `--fix`: the new values of the keys in the layer's entry of a spec."""


@dataclass(frozen=True)
class Fault:
    """A problem as a rule yields it, before ignores are applied and it becomes a `Finding`."""

    layer: int
    message: str
    fix: Fix
    severity: Severity | None = None
    """Overrides the rule's severity."""
    elsewhere: Layer | None = None
    """The layer at fault, if it may belong to another trace. `layer` then only sets the order of the findings."""
    input: int = 0
    """The input that it is about. A layer may be at fault for each of several."""


@dataclass(frozen=True)
class Example:
    """A network that breaks a rule and its fixed version, with the command line options to check them."""

    failing: str
    fixed: str
    options: str = ""
    language: Literal["yaml", "python"] = "yaml"
    """A Python example defines `Net`."""


@dataclass(frozen=True)
class Rule:
    """A rule's texts, example and check. The gate, `rfcli explain`, SARIF and docs/rules.md all use this record."""

    name: str
    severity: Severity
    when: str
    what: str
    why: str
    example: Example
    applies: Callable[[Gate], object]
    find: Callable[[Analysis, Gate], Iterable[Fault]]
    is_budget: bool = False
    """Whether the rule compares a figure with a bound that the user gave, so that its errors cannot be ignored."""
    once: bool = False
    """Whether only the first layer is named, since the same fix applies to all of them."""


@dataclass(frozen=True)
class Finding:
    """A problem that a rule has found, as it is reported to the user."""

    rule: str
    severity: Severity
    layer: str | None
    message: str
    help: str
    place: Place | None
    fix: Fix | None = field(default=None, repr=False, compare=False)
