"""Finds the steps of a scan along flattened axes, as in Vision Mamba.

There, the rows that an element reads depend on its column too, so no single axis shows a pattern. Such a map is rounded
up to `past` or `global`. A mere window along flattened axes is not: rounded up, its widths would add up wrongly.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import compact, everywhere, varying
from rfcli.frontends.pytorch.trace.flow.positions import EVERYTHING, Codes
from rfcli.frontends.pytorch.trace.flow.terms import Term, absent_as_nothing
from rfcli.network import Global, Scan, Step


def has_a_scan(terms: Sequence[Term], labels: Codes, size: int, axis: int) -> bool:
    """Whether the axis is flattened with others, and an element at one of its ends reads the whole of them."""
    dims = _dims_by_axis(terms)
    flattened = [other for other, along in enumerate(dims) if along & dims[axis]]

    def reads_all(term: Term) -> bool:
        found = term.present & ((labels == 0) | (labels == size - 1))
        for other in flattened:
            found = found & (term.codes[other] == EVERYTHING)
        return bool(found.any())

    return len(flattened) > 1 and any(map(reads_all, terms))


def has_a_labelled_scan(terms: Sequence[Term]) -> bool:
    """Whether some term, such as a shortcut, labels the positions of a scan on every axis."""
    return any(
        has_a_scan(terms, absent_as_nothing(anchor, axis), book.length, axis)
        for anchor in terms
        if all(anchor.labels_axis)
        for axis, book in enumerate(anchor.books)
    )


def rounded_up(term: Term, labels: Codes, size: int, axis: int, *, is_time: bool) -> Step | None:
    """Returns a step that reads at least what the term does; None if that would misstate the lookahead."""
    book = term.books[axis]
    own, codes = np.broadcast_arrays(labels, absent_as_nothing(term, axis))
    distinct, inverse = np.unique(codes, return_inverse=True)
    newest = np.array([book.positions(code).last for code in distinct.tolist()])[inverse].reshape(codes.shape)
    if book.length == size and (newest <= own)[own >= 0].all():
        return Scan()
    if is_time and not (newest[own == 0] == book.length - 1).any():
        return None
    return Global(keeps_positions=book.length == size, learned=True)


def with_own_positions(terms: tuple[Term, ...], shape: tuple[int, ...]) -> tuple[Term, ...]:
    """Adds each element's own position in raster order to a scan that has no gate or shortcut to show it."""
    if any(all(term.labels_axis) for term in terms):
        return terms
    dims, source = set().union(*_dims_by_axis(terms)), max(terms, key=lambda term: term.layer)
    sizes, spread = [book.length for book in source.books], [n if dim in dims else 1 for dim, n in enumerate(shape)]
    if prod(sizes) != prod(spread):
        return terms
    codes = tuple(compact(indices.reshape(spread)) for indices in np.indices(sizes, np.int32))
    if not any(has_a_scan(terms, labels, size, axis) for axis, (labels, size) in enumerate(zip(codes, sizes))):
        return terms
    return (*terms, Term(source.layer, source.books, codes, everywhere(len(shape))))


def fills_the_grid(labels: Sequence[Codes], sizes: Sequence[int]) -> bool:
    """Whether every combination of the axes' labels occurs. One step of several scans may label each axis alone."""
    dims = [dim for codes in labels for dim in varying(codes)]
    if len(dims) == len(set(dims)):
        return True
    places = np.stack(np.broadcast_arrays(*labels)).reshape(len(labels), -1)
    return len(np.unique(np.ravel_multi_index(places[:, (places >= 0).all(0)], sizes))) == prod(sizes)


def _dims_by_axis(terms: Sequence[Term]) -> list[set[int]]:
    return [{dim for term in terms for dim in varying(term.codes[axis])} for axis in range(len(terms[0].codes))]
