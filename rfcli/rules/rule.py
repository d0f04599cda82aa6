"""What a rule is, what it is asked, and what it finds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from rfcli.analysis import Analysis
from rfcli.errors import Place

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Gate:
    """What is asked of a network."""

    causal: bool = False
    target: int | None = None
    no_holes: bool = False
    enforced: bool = True
    """False when only inspecting: nothing fails, so every error is a warning."""


@dataclass(frozen=True)
class Fault:
    layer: int
    message: str
    help: str


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Callable[[Gate], Severity | None]
    """None where the gate does not ask for this rule."""
    find: Callable[[Analysis, Gate], Iterable[Fault]]


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    layer: str
    message: str
    help: str
    place: Place | None
