"""Whether a field is wide enough for an object."""

from fractions import Fraction
from typing import Literal

EFFECTIVE_SHARE = Fraction(471, 1000)
"""A rule of thumb for the part of the window that carries most of the influence."""

Verdict = Literal["fully seen", "partly seen", "not covered"]


def coverage(size: int, rf: int) -> Verdict:
    if size <= EFFECTIVE_SHARE * rf:
        return "fully seen"
    return "partly seen" if size <= rf else "not covered"
