"""The exception that bad input raises, and the places that it points to."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple


class Place(NamedTuple):
    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class RfcliError(Exception):
    """A target or an option that cannot be analysed. The text is written for the user."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(f"{place}: {message}" if place else message)
        self.message, self.place = message, place


class ModelRaised(RfcliError):
    """The model's own code raised."""


def suggest(typed: str, known: Iterable[str], most: int = 3) -> str:
    """Gives a sentence, with a leading space, that offers the nearest known names; empty if none is near."""
    spellings = {name.lower(): name for name in known}
    nearest = [repr(spellings[name]) for name in get_close_matches(typed.lower(), spellings, most)]
    return f" Did you mean {listing(nearest, 'or')}?" if nearest else ""


def listing(words: Iterable[object], conjunction: str = "and") -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
