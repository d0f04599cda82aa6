"""The truth values that one run asks for, and the answers that it is given."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum

from rfcli.frontends.pytorch.harness.places import Site

Answers = Mapping[Site, bool]
COUNTS: Site = ()
"""Stands for every place at which the counts of routed rows go to Python. True spreads the rows evenly."""


class About(Enum):
    ANYTHING = "anything"
    EMPTINESS = "whether any row is routed somewhere"
    PADDING = "only a padding mask"


class EndlessLoop(BaseException):
    """A forced answer keeps a loop from ending. Not an `Exception`, so that the model does not catch it."""


@dataclass
class Question:
    about: About
    answers: set[bool] = field(default_factory=set)
    turns: int = 0


class Questions:
    def __init__(self, forced: Answers, distrusted: Collection[Site], most_turns: Mapping[Site, int]) -> None:
        self.asked: dict[Site, Question] = {}
        self.forced, self.distrusted, self._most_turns = forced, distrusted, most_turns
        self.last: tuple[Site, int] | None = None
        """The last site with a forced answer, and the operators that had run by then."""
        self.is_invented = False
        """The run has left the path that the real model takes on its input."""

    def afresh(self) -> "Questions":
        return Questions(self.forced, self.distrusted, self._most_turns)

    def answer(self, site: Site, about: About, natural: Callable[[], bool | None], operators: int) -> bool:
        """Answers as forced, or else as the values say. `natural` gives None where there are no values."""
        question = self.asked.setdefault(site, Question(about))
        question.about = about if about is question.about else About.ANYTHING
        question.turns += 1
        if question.turns > self._most_turns.get(site, question.turns):
            raise EndlessLoop
        found = self.forced[site] if site in self.forced else natural()
        if site in self.forced or found is None:
            self.last = site, operators
        self.is_invented |= found is None
        question.answers.add(bool(found))
        return bool(found)
