"""What a rule is, what it is asked, and what it finds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rfcli.analysis import Analysis
from rfcli.errors import Place
from rfcli.expectations import Ignore
from rfcli.network import Change, Layer

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Gate:
    """What is asked of a network, in input positions."""

    causal: bool = False
    max_lookahead: int = 0
    target: int | None = None
    max_rf: int | None = None
    no_holes: bool = False
    ignore: tuple[Ignore, ...] = ()
    enforced: bool = True
    """False when only inspecting: nothing fails, so every error is a warning."""
    object_size: int | None = None
    """Of an object that should be seen. The report says whether it is, and nothing fails."""
    segments: tuple[int, ...] = ()
    """The lengths of the documents or clips that the input packs."""
    max_latency: int | None = None
    has_lookahead_budget: bool = True
    """False if `max_lookahead` only follows from `max_latency`."""
    states_lookahead: bool = False
    """The user has given `max_lookahead`, so nothing lifts it."""
    streams: bool = False
    """A streaming version must equal it."""

    @property
    def asks_nothing(self) -> bool:
        return not (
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
    help: str
    changes: tuple[Change, ...] = ()
    keys: Mapping[str, str] = field(default_factory=dict)
    """For `--fix`: the new values of the keys in the layer's entry of a spec."""


@dataclass(frozen=True)
class Fault:
    layer: int
    message: str
    fix: Fix
    severity: Severity | None = None
    """In place of the rule's own."""
    elsewhere: Layer | None = None
    """The layer at fault, if it is one of another trace. Then `layer` only sets the order."""


@dataclass(frozen=True)
class Example:
    failing: str
    fixed: str
    options: str = ""
    language: Literal["yaml", "python"] = "yaml"
    """A Python example defines `Net`."""


@dataclass(frozen=True)
class Rule:
    """One record feeds the check, `rfcli explain`, SARIF and docs/rules.md."""

    name: str
    severity: Severity
    when: str
    what: str
    why: str
    example: Example
    applies: Callable[[Gate], object]
    find: Callable[[Analysis, Gate], Iterable[Fault]]
    is_budget: bool = False
    """It holds a figure against a bound that the user has stated, so no ignore accepts its errors."""
    once: bool = False
    """The same remedy serves every layer, so only the first is named."""


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    layer: str | None
    message: str
    help: str
    place: Place | None
    fix: Fix | None = field(default=None, repr=False, compare=False)
