"""A term says which positions of one layer each element of a tensor reads. Terms are joined where they can be.

Its arrays have the tensor's rank but size 1 wherever they do not vary, so a term for a plain
feature map is one row of positions per axis, however large the map is.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rfcli.frontends.pytorch.trace.flow.arrays import Mask, compact, everywhere, varying
from rfcli.frontends.pytorch.trace.flow.memo import Contents
from rfcli.frontends.pytorch.trace.flow.positions import EVERYTHING, NOTHING, Codebook, Codes
from rfcli.frontends.pytorch.trace.flow.stencils import IRREGULAR, Stencil, stencil_of_union

_LARGEST_COMPARED = 1 << 19
_IN_ANY_ARRANGEMENT = {"labels_axis", "on_grid", "is_uniform"}
_LOWEST = np.iinfo(np.int32).min


@dataclass(eq=False)
class Term:
    layer: int
    books: tuple[Codebook, ...]
    codes: tuple[Codes, ...]
    """Per axis. Meaningless where the term is not present."""
    present: Mask
    stencil: Stencil | None = None
    """None if an element reads every combination of its positions on the axes."""

    @cached_property
    def labels_axis(self) -> tuple[bool, ...]:
        """Per axis, whether every position is there and no element mixes several, but for a class token."""
        each = enumerate(zip(self.books, self.codes))
        return tuple(
            [codes.size >= book.length and _labels(self.present_codes(axis), book) for axis, (book, codes) in each]
        )

    @cached_property
    def on_grid(self) -> bool:
        """Whether each axis runs in order along a dimension of its own, or has only one position."""
        dims = [self.grid_dim(axis) for axis, book in enumerate(self.books) if book.length > 1]
        return None not in dims and len(set(dims)) == len(dims)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether all the elements read the same."""
        return self.present.size == 1 and all(codes.size == 1 for codes in self.codes)

    @cached_property
    def contents(self) -> Contents | None:
        """Equal for terms with the same arrays. None for a large one, since a copy would cost more than it saves."""
        arrays = (*self.codes, self.present)
        is_large = max(array.size for array in arrays) > _LARGEST_COMPARED
        return (
            None if is_large else (*((array.shape, array.tobytes()) for array in arrays), *filter(None, [self.stencil]))
        )

    @property
    def is_slanted(self) -> bool:
        """Whether its elements read one known shape that is no box."""
        return self.stencil is not None and self.stencil != IRREGULAR

    @property
    def is_a_pick(self) -> bool:
        """Whether all the elements read one and the same part of an axis."""
        return self.is_uniform and any(
            book.length > 1 and codes.item() != EVERYTHING for book, codes in zip(self.books, self.codes)
        )

    def present_codes(self, axis: int) -> Codes:
        codes = self.codes[axis]
        if self.present.size == 1:
            return codes
        present = self.present.any(tuple(set(range(codes.ndim)) - set(varying(codes))), keepdims=True)
        return codes[np.broadcast_to(present, codes.shape)]

    def grid_dim(self, axis: int) -> int | None:
        """Gives the dimension along which this axis runs 0, 1, 2, ... if there is one."""
        codes = self.codes[axis]
        dim = codes.shape.index(codes.size) if codes.size > 1 and codes.size in codes.shape else None
        return dim if dim is not None and self.present.shape[dim] == 1 and self.books[axis].counts_up(codes) else None

    def varies_along(self, dim: int) -> bool:
        return any(codes.shape[dim] > 1 for codes in self.codes)

    def mapped(self, change: Callable[[Any], Any]) -> "Term":
        """Makes the same change of shape to each array."""
        return Term(self.layer, self.books, tuple(map(change, self.codes)), change(self.present), self.stencil)

    def relabelled(self, change: Callable[[Any], Any]) -> "Term":
        """Does as `mapped` for a change that keeps every element, and so all that is known of them together."""
        term = self.mapped(change)
        vars(term).update({name: vars(self)[name] for name in vars(self).keys() & _IN_ANY_ARRANGEMENT})
        return term

    def only_where(self, mask: Mask) -> "Term | None":
        return tidied(replace(self, present=self.present & mask))


def _labels(codes: Codes, book: Codebook) -> bool:
    if codes.size < book.length:
        return False
    if book.counts_up(codes):
        return True
    singles = codes[codes != EVERYTHING]
    return bool(singles.size and singles.min() >= 0 and np.bincount(singles, minlength=book.length).all())


def tidied(term: Term) -> Term | None:
    """Gives the same term in its smallest form; None if it is present nowhere."""
    is_compact = term.present.base is None and (term.present.size == 1 or not term.present.flags.writeable)
    present = term.present if is_compact else compact(term.present)
    if not (present.any() if present.size != 1 else present.item()):
        return None
    codes = [
        compact(axis_codes) if present.size == 1 else _compact_where(axis_codes, present) for axis_codes in term.codes
    ]
    if term.is_slanted:
        codes = [_as_in_the_middle(book, axis_codes, present) for book, axis_codes in zip(term.books, codes)]
    return Term(term.layer, term.books, tuple(codes), present, term.stencil)


def _as_in_the_middle(book: Codebook, codes: Codes, present: Mask) -> Codes:
    """Gives a slanted window its whole extent on one axis also where the border of another cuts a corner off."""
    for dim in varying(codes):
        read = np.where(present, codes, np.int32(NOTHING))
        if np.array_equal(middle := read.take([read.shape[dim] // 2], dim), book.union(read, (dim,))):
            codes = compact(middle)
    return codes


def _compact_where(codes: Codes, present: Mask) -> Codes:
    codes = compact(codes)
    for dim in varying(codes):
        if codes.size == codes.shape[dim] == present.shape[dim] and _differ_in_a_line(codes, present, dim):
            continue
        steady = tuple(other for other in varying(present) if codes.shape[other] == 1)
        counted = present.any(steady, keepdims=True) if steady else present
        highest = np.where(counted, codes, _LOWEST).max(dim, keepdims=True)
        if ((codes == highest) | ~counted).all():
            codes = np.where(highest == _LOWEST, NOTHING, highest).astype(np.int32)
    return codes


def _differ_in_a_line(codes: Codes, present: Mask, dim: int) -> bool:
    """Whether one line of the mask already has two codes. That saves an array of the mask's size."""
    line = present[tuple(slice(None) if other == dim else size // 2 for other, size in enumerate(present.shape))]
    found = codes.ravel()[line]
    return bool((found != found[:1]).any())


def absent_as_nothing(term: Term, axis: int) -> Codes:
    return np.where(term.present, term.codes[axis], np.int32(NOTHING))


def reduced(term: Term, dims: Sequence[int]) -> Term:
    """Makes every element read what the elements along `dims` read between them."""
    steady = tuple(dim for dim in dims if not term.varies_along(dim) and term.present.shape[dim] > 1)
    if steady:
        term = replace(term, present=compact(np.asarray(term.present.any(steady, keepdims=True))))
    mixed = tuple(dim for dim in dims if term.varies_along(dim))
    if not mixed:
        return term
    codes = tuple(
        _union_along(term, axis, mixed) if any(axis_codes.shape[dim] > 1 for dim in mixed) else axis_codes
        for axis, axis_codes in enumerate(term.codes)
    )
    stencil = IRREGULAR if term.stencil else stencil_of_union(term.books, term.codes, term.present, mixed)
    result = tidied(Term(term.layer, term.books, codes, np.asarray(term.present.any(mixed, keepdims=True)), stencil))
    assert result is not None
    return result


def _union_along(term: Term, axis: int, dims: tuple[int, ...]) -> Codes:
    book, codes, present = term.books[axis], term.codes[axis], term.present
    if len(dims) == 1 and codes.size == present.shape[dims[0]] and codes.min() >= 0 and _counts_on(codes):
        return book.flagged(present, dims[0], int(codes.flat[0]))  # The rows of a mask are the sets already.
    return book.union(absent_as_nothing(term, axis), dims)


def _counts_on(codes: Codes) -> bool:
    return bool((np.diff(codes.ravel()) == 1).all())


def gathered(term: Term, dim: int, table: NDArray[np.int64]) -> Term | None:
    """Makes element i along `dim` read the elements that row i of the table lists; -1 lists nothing."""
    rank = term.present.ndim

    def spread(array: Any) -> Any:
        if array.shape[dim] == 1:
            return array[..., None]
        return np.moveaxis(array.take(np.maximum(table, 0), dim), dim + 1, -1)

    listed = np.moveaxis(np.expand_dims(table >= 0, tuple(range(2, rank + 1))), (0, 1), (dim, -1))
    wide = term.mapped(spread).only_where(listed)
    return wide and reduced(wide, [rank]).mapped(lambda array: array[..., 0])


def irregular(term: Term) -> Term:
    return replace(term, stencil=IRREGULAR)


def scanned(term: Term, dim: int) -> Term | None:
    codes = tuple(
        book.running_union(absent_as_nothing(term, axis), dim) if codes.shape[dim] > 1 else codes
        for axis, (book, codes) in enumerate(zip(term.books, term.codes))
    )
    return tidied(replace(term, codes=codes, present=np.logical_or.accumulate(term.present, dim)))


def same_codes(first: Term, second: Term, axis: int) -> bool:
    return first.codes[axis] is second.codes[axis] or np.array_equal(first.codes[axis], second.codes[axis])


def any_present(terms: Sequence[Term], rank: int) -> Mask:
    if terms and terms[0].present.size == 1 and terms[0].present.item():
        return terms[0].present.copy()
    return compact(np.asarray(reduce(np.logical_or, (term.present for term in terms), ~everywhere(rank))))


def remembered(task: object, work: Callable[..., Term | None], first: Term, *others: Term) -> Term | None:
    """Does work on terms of one layer, or takes its result from equal terms of another."""
    operands = [term.contents for term in (first, *others)]
    found = first.books[0].memo.of((task, first.books), operands, lambda: work(first, *others), _bytes)
    if found is None or found.layer == first.layer:
        return found
    moved = object.__new__(Term)  # Unlike `replace`, this keeps what it has worked out about itself.
    vars(moved).update(vars(found), layer=first.layer)
    return moved


def _bytes(term: Term | None) -> int:
    return sum(array.nbytes for array in (*term.codes, term.present)) if term else 0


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
            alike = all(
                same_codes(term, other, other_axis) for other_axis in range(len(term.codes)) if other_axis != axis
            )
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
