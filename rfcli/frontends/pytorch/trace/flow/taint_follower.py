"""Follows taints element by element, in place of positions on the axes. No layers are made."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod

import numpy as np
from numpy.typing import NDArray

from rfcli.frontends.pytorch.trace.flow import terms as on_terms
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.layer_plan import Urgency
from rfcli.frontends.pytorch.trace.flow.pending_layers import Fitting, Operation, PendingLayer, PendingNetwork
from rfcli.frontends.pytorch.trace.flow.positions import NOTHING, Codebook, Codes, Positions
from rfcli.frontends.pytorch.trace.flow.terms import Term, absent_as_nothing, tidied
from rfcli.model.inputs import Input
from rfcli.network.taint import Numbers, Reads, Taint

_SMALL = 1 << 12
"""Terms are joined if the result is this small, or hardly larger than they are. Those of queries and keys are not."""


class HighestOnly(Codebook):
    """A codebook in which the highest position of a set stands for it, so that a union is a maximum."""

    def code(self, positions: Positions) -> int:
        return positions.last if positions.bits else NOTHING

    def union(self, codes: Codes, dims: tuple[int, ...]) -> Codes:
        return np.asarray(codes.max(dims, keepdims=True))

    def flagged(self, flags: NDArray[np.bool_], dim: int, first: int) -> Codes:
        last = first + flags.shape[dim] - 1 - np.flip(flags, dim).argmax(dim, keepdims=True)
        return np.where(flags.any(dim, keepdims=True), last, NOTHING).astype(np.int32)

    def running_union(self, codes: Codes, dim: int) -> Codes:
        return np.maximum.accumulate(codes, dim)


class TaintFollower(LayerBuilder):
    """A layer builder whose only layers are the taints, and the operations that cannot be modelled."""

    makes_layers = fits_patterns = False

    def __init__(self, taints: Sequence[Taint], pending: PendingNetwork) -> None:
        super().__init__(pending)
        # No element has the last position, so no tensor is taken for a whole axis, and no rule takes a shortcut.
        lengths = [int(taint.positions.max()) + 2 for taint in taints]
        self._taints = taints
        self._books = [(Codebook if taint.keeps_sets else HighestOnly)(n) for taint, n in zip(taints, lengths)]
        pending.layers[:] = [PendingLayer((), (length,), None, repeats=(1,)) for length in lengths]
        pending.fitting = Fitting(exact=frozenset([0]))

    def input_terms(self, index: int, given: Input, first: Input) -> tuple[Term, ...]:
        terms = (
            tidied(Term(number, (book,), (taint.positions.astype(np.int32),), taint.positions >= 0))
            for number, (taint, book) in enumerate(zip(self._taints, self._books))
            if taint.input == index
        )
        return tuple(filter(None, terms))

    def as_layer(
        self, dep_map: DependencyMap, operation: Operation | None, urgency: Urgency = Urgency.ANY_ARRANGEMENT
    ) -> DependencyMap | None:
        """Joins the terms of each taint, so that they do not pile up."""
        if not dep_map.terms:
            return None
        terms = []
        for alike in _by_layer(dep_map).values():
            sizes = [_size_of([term]) for term in alike]
            is_cheap = len(alike) > 1 and _size_of(alike) <= max(_SMALL, 2 * max(sizes))
            terms += [_joined(alike)] if is_cheap else alike
        return DependencyMap(dep_map.shape, tuple(terms))

    def reads(self, dep_map: DependencyMap, most: float = np.inf) -> dict[int, Reads | None]:
        """Returns what the map reads of each taint that reaches it; None for one that takes over `most` elements."""
        return {
            number: _reads(_joined(terms)) if _size_of(terms) <= most else None
            for number, terms in _by_layer(dep_map).items()
            if number < len(self._taints)
        }

    def unknown_layer(self, dep_map: DependencyMap) -> int | None:
        """Returns the first layer in the map that cannot be modelled."""
        return min((term.layer for term in dep_map.terms if term.layer >= len(self._taints)), default=None)


def _by_layer(dep_map: DependencyMap) -> dict[int, list[Term]]:
    by_layer: dict[int, list[Term]] = {}
    for term in dep_map.terms:
        by_layer.setdefault(term.layer, []).append(term)
    return by_layer


def _size_of(terms: Sequence[Term]) -> int:
    """Returns the number of elements in an array that can hold all of these terms."""
    return prod(map(max, zip(*(array.shape for term in terms for array in (term.codes[0], term.present)))))


def _joined(terms: Sequence[Term]) -> Term:
    return reduce(lambda one, other: on_terms.union(one, other) or one, terms)


def _reads(term: Term) -> Reads:
    codes, (book,) = absent_as_nothing(term, 0), term.books
    if isinstance(book, HighestOnly):
        return Reads(codes)
    return Reads(np.where(codes < NOTHING, book.length - codes, codes), partial(_includes, book, codes))


def _includes(book: Codebook, codes: Codes, positions: Numbers) -> NDArray[np.bool_]:
    def includes(code: int, position: int) -> bool:
        first, bits = book.positions(code)
        return position >= first and bool(bits >> (position - first) & 1)

    return np.asarray(np.frompyfunc(includes, 2, 1)(codes, positions), bool)
