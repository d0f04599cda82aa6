"""Joins the terms of one layer, where that keeps them small."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import compact, varying
from rfcli.frontends.pytorch.trace.flow.stencils import IRREGULAR, stencil_of_union
from rfcli.frontends.pytorch.trace.flow.terms import Term, absent_as_nothing, irregular, remembered, same_codes, tidied


def merged(terms: Iterable[Term | None]) -> tuple[Term, ...]:
    """Joins what can be joined, so that loops do not pile terms up."""
    given = tuple(filter(None, terms))
    if len(given) < 2:
        return given
    by_layer: dict[int, list[Term]] = {}
    for term in given:
        kept = by_layer.setdefault(term.layer, [])
        for index, other in enumerate(kept):
            if joined := _joined(other, term):
                kept[index] = joined
                break
        else:
            kept.append(term)
    return tuple(term for kept in by_layer.values() for term in kept)


def _joined(first: Term, second: Term) -> Term | None:
    if first.is_uniform and second.is_uniform and all(first.labels_axis) == all(second.labels_axis):
        return _union(first, second)
    return remembered("join", _joined_anew, first, second)


def _joined_anew(first: Term, second: Term) -> Term | None:
    axes = range(len(first.books))
    if first.stencil != second.stencil:
        first, second = irregular(first), irregular(second)
    present = first.present if first.present is second.present else np.asarray(first.present | second.present)
    if all(same_codes(first, second, axis) for axis in axes):
        return first if present is first.present else replace(first, present=compact(present))
    if present is not first.present and not (first.present & second.present).any():
        codes = tuple(np.where(first.present, a, b) for a, b in zip(first.codes, second.codes))
        return tidied(replace(first, codes=codes, present=present))
    for whole, part in ((first, second), (second, first)):
        if _is_piece_of(whole, part):
            return whole
    # The rows and the columns of an attention matrix stay apart, and so does a term that names the positions.
    same_dims = all(a.shape == b.shape for a, b in zip(first.codes, second.codes))
    if not same_dims or all(first.labels_axis) != all(second.labels_axis):
        return None
    return _union(first, second)


def coalesced(terms: Iterable[Term], axis: int) -> tuple[Term, ...]:
    """Joins the terms of one layer that differ only on this axis, and there along one dimension."""
    kept: list[Term] = []
    for term in terms:
        for index, other in enumerate(kept):
            alike = all(same_codes(term, other, other_axis) for other_axis in range(len(term.codes)) if other_axis != axis)
            dims = {
                dim
                for either in (term, other)
                for array in (either.codes[axis], either.present)
                for dim in varying(array)
            }
            if term.layer == other.layer and alike and len(dims) <= 1:
                kept[index] = _union(other, term) or other
                break
        else:
            kept.append(term)
    return tuple(kept)


def _union(first: Term, second: Term) -> Term | None:
    axes = range(len(first.books))
    if len(axes) == 1 and first.is_uniform and second.is_uniform:  # As in each turn of a loop.
        (book,) = first.books
        both = book.positions(first.codes[0].item()).joined(book.positions(second.codes[0].item()))
        return Term(
            first.layer, first.books, (np.array(book.code(both), np.int32, ndmin=first.present.ndim),), first.present
        )

    def paired(one: Any, other: Any) -> Any:
        return np.stack(np.broadcast_arrays(one, other))

    pairs = [paired(*(absent_as_nothing(term, axis) for term in (first, second))) for axis in axes]
    codes = tuple(book.union(pair, (0,))[0, ...] for book, pair in zip(first.books, pairs))
    stencil = IRREGULAR if first.stencil or second.stencil else None
    if not stencil and sum(not same_codes(first, second, axis) for axis in axes) > 1:
        stencil = stencil_of_union(first.books, pairs, paired(first.present, second.present), (0,))
    return tidied(Term(first.layer, first.books, codes, np.asarray(first.present | second.present), stencil))


def _is_piece_of(whole: Term, part: Term) -> bool:
    """Whether `part` is one turn of a loop that `whole` already holds."""
    if any(codes.size > 1 for codes in part.codes) or (part.present & ~whole.present).any():
        return False
    return all(((ours == theirs) | ~part.present).all() for ours, theirs in zip(whole.codes, part.codes))
