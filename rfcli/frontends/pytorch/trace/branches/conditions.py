"""The branch conditions that one run evaluates, and the outcomes that are forced on them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum

from rfcli.model.places import Site

Answers = Mapping[Site, bool]
COUNTS: Site = ()
"""One site for all the places where Python reads counts of routed rows. The outcome True spreads the rows evenly."""


class About(Enum):
    """What a branch condition depends on."""

    ANYTHING = "anything"
    EMPTINESS = "whether any row is routed somewhere"
    INCIDENTAL = "only a padding mask or a random draw"


class EndlessLoop(BaseException):
    """A forced outcome keeps a loop from ending. Not an `Exception`, so that the model does not catch it."""


@dataclass(frozen=True)
class Forcing:
    """The branch outcomes and selections that are forced on a run, whatever its values are."""

    answers: Answers = field(default_factory=dict)
    most_turns: Mapping[Site, int] = field(default_factory=dict)
    """How often each site may be evaluated before its loop counts as endless."""
    flipped: tuple[Site, int] | None = None
    """A site whose outcome is inverted in its even iterations (0) or its odd ones (1)."""
    few: int | None = None
    """The even selections (0) or the odd ones (1) pick a single row. If all did, little would be left to trace."""


@dataclass
class BranchCondition:
    """One site's condition in one run: what it depends on, its outcomes, and how often it was evaluated."""

    about: About
    answers: set[bool] = field(default_factory=set)
    turns: int = 0


class BranchConditions:
    """Decides and records the outcome of each branch condition in one run."""

    def __init__(self, forcing: Forcing, distrusted: Collection[Site]) -> None:
        self.asked: dict[Site, BranchCondition] = {}
        self.forcing, self.distrusted = forcing, distrusted
        self.last: tuple[Site, int] | None = None
        """The last site whose outcome was forced or had no value, and how many operators had run by then."""
        self.is_invented = False
        """The run has left the path that the real model takes on its input."""
        self.last_forced: Site | None = None
        """The last site whose outcome differed from the one that its values give."""

    @property
    def is_forced(self) -> bool:
        return self.last_forced is not None

    @property
    def incidental_answers(self) -> Answers:
        """The outcome of each condition that only a padding mask or a random draw decides."""
        return {site: max(asked.answers) for site, asked in self.asked.items() if asked.about is About.INCIDENTAL}

    def answer(self, site: Site, about: About, natural: Callable[[], bool | None], operators: int) -> bool:
        """Returns the forced outcome, or else the natural one. `natural` returns None where there are no values."""
        condition = self.asked.setdefault(site, BranchCondition(about))
        condition.about = about if about is condition.about else About.ANYTHING
        condition.turns += 1
        forcing = self.forcing
        if condition.turns > forcing.most_turns.get(site, condition.turns):
            raise EndlessLoop
        natural_outcome = natural()
        outcome = forcing.answers.get(site, natural_outcome)
        if forcing.flipped == (site, condition.turns % 2):
            outcome = not outcome
        if site in forcing.answers or outcome is None:
            self.last = site, operators
        self.is_invented |= outcome is None
        if bool(outcome) is not natural_outcome:
            self.last_forced = site
        condition.answers.add(bool(outcome))
        return bool(outcome)
