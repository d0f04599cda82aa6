"""The exceptions for bad input, the source locations that they point to, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple


class Place(NamedTuple):
    """A source location: a file, and a line if it is known."""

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
    """The model's own code raised an exception."""


class KernelMissing(RfcliError):
    """A GPU kernel cannot run, and no stand-in serves the call. That does not show that the model rejects its input."""


class CannotStream(RfcliError):
    """A model has no streaming version, or none that equals it."""


def suggest(typed: str, known: Iterable[str], most: int = 3) -> str:
    """Returns " Did you mean ...?" with the closest known names, or an empty string if none is close."""
    spellings = {name.lower(): name for name in known}
    nearest = [repr(spellings[name]) for name in get_close_matches(typed.lower(), spellings, most)]
    return f" Did you mean {listing(nearest, 'or')}?" if nearest else ""


def listing(words: Iterable[object], conjunction: str = "and") -> str:
    """Joins one or more words as in "a, b and c"."""
    *others, last = map(str, words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last
