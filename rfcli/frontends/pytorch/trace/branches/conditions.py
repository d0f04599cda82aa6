"""The branch conditions that one run evaluates, and the answers that it is given."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum

from rfcli.model.places import Site

Answers = Mapping[Site, bool]
COUNTS: Site = ()
"""Stands for every place at which the counts of routed rows go to Python. True spreads the rows evenly."""


class About(Enum):
    ANYTHING = "anything"
    EMPTINESS = "whether any row is routed somewhere"
    INCIDENTAL = "only a padding mask or a random draw"


class EndlessLoop(BaseException):
    """A forced answer keeps a loop from ending. Not an `Exception`, so that the model does not catch it."""


@dataclass(frozen=True)
class Forcing:
    """How a run is to differ from what its values say."""

    answers: Answers = field(default_factory=dict)
    most_turns: Mapping[Site, int] = field(default_factory=dict)
    flipped: tuple[Site, int] | None = None
    """A site that gets the other answer in its even turns (0) or its odd ones (1)."""
    few: int | None = None
    """The even selections (0) or the odd ones (1) pick a single row. Were all to, little would be left to trace."""


@dataclass
class BranchCondition:
    about: About
    answers: set[bool] = field(default_factory=set)
    turns: int = 0


class BranchConditions:
    def __init__(self, forcing: Forcing, distrusted: Collection[Site]) -> None:
        self.asked: dict[Site, BranchCondition] = {}
        self.forcing, self.distrusted = forcing, distrusted
        self.last: tuple[Site, int] | None = None
        """The last site with a forced answer, and the operators that had run by then."""
        self.is_invented = False
        """The run has left the path that the real model takes on its input."""
        self.last_forced: Site | None = None
        """The last site whose answer was not the one that the values give."""

    @property
    def is_forced(self) -> bool:
        return self.last_forced is not None

    def afresh(self) -> "BranchConditions":
        return BranchConditions(self.forcing, self.distrusted)

    def answer(self, site: Site, about: About, natural: Callable[[], bool | None], operators: int) -> bool:
        """Answers as forced, or else as the values say. `natural` gives None where there are no values."""
        condition = self.asked.setdefault(site, BranchCondition(about))
        condition.about = about if about is condition.about else About.ANYTHING
        condition.turns += 1
        forcing = self.forcing
        if condition.turns > forcing.most_turns.get(site, condition.turns):
            raise EndlessLoop
        true = natural()
        found = forcing.answers.get(site, true)
        if forcing.flipped == (site, condition.turns % 2):
            found = not found
        if site in forcing.answers or found is None:
            self.last = site, operators
        self.is_invented |= found is None
        if bool(found) is not true:
            self.last_forced = site
        condition.answers.add(bool(found))
        return bool(found)
