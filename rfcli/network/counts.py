"""Arithmetic on counts and lengths. None is a count that is not known."""

from math import prod


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def aligned(least: int, like: int, hop: int) -> int:
    """Returns the shortest length from `least` up that leaves the same remainder of `hop` as the length `like`.

    A model that takes one length is likely to take such another, and to have the same field there.

    >>> aligned(100, like=33, hop=16)
    113
    """
    return least + (like - least) % hop


def product(*factors: int | None) -> int | None:
    if 0 in factors:
        return 0
    return None if None in factors else prod(factor or 0 for factor in factors)


def total(*terms: int | None) -> int | None:
    return None if None in terms else sum(term or 0 for term in terms)
