"""Arithmetic on counts, where None is a count that is not known."""

from math import prod


def product(*factors: int | None) -> int | None:
    if 0 in factors:
        return 0
    return None if None in factors else prod(factor or 0 for factor in factors)


def total(*terms: int | None) -> int | None:
    return None if None in terms else sum(term or 0 for term in terms)
