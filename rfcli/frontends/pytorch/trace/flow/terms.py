"""Terms, which a dependency map consists of, and the operations on them.

A term's arrays have the tensor's rank but size 1 wherever they do not vary. So a term for a plain feature map is one
row of positions per axis, however large the feature map is.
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
_LAYOUT_INDEPENDENT_PROPERTIES = {"labels_axis", "on_grid", "is_uniform"}
_LOWEST = np.iinfo(np.int32).min


@dataclass(eq=False)
class Term:
    """The positions of one layer that each element of a tensor reads."""

    layer: int
    books: tuple[Codebook, ...]
    codes: tuple[Codes, ...]
    """For each axis, the code of the positions that each element reads. Meaningless where `present` is False."""
    present: Mask
    """The mask of the elements that read this layer."""
    stencil: Stencil | None = None
    """None if an element reads every combination of its positions on the axes."""

    @cached_property
    def labels_axis(self) -> tuple[bool, ...]:
        """For each axis, whether every position occurs and each element reads just one. A class token may read all."""
        each = enumerate(zip(self.books, self.codes))
        return tuple(
            [
                codes.size >= book.length and _labels_every_position(self.present_codes(axis), book)
                for axis, (book, codes) in each
            ]
        )

    @cached_property
    def on_grid(self) -> bool:
        """Whether each axis runs in order along a dimension of its own, or has only one position."""
        dims = [self.grid_dim(axis) for axis, book in enumerate(self.books) if book.length > 1]
        return None not in dims and len(set(dims)) == len(dims)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether all elements read the same positions."""
        return self.present.size == 1 and all(codes.size == 1 for codes in self.codes)

    @cached_property
    def contents(self) -> Contents | None:
        """A cache key for the term's arrays. None for a large term, since a copy would cost more than it saves."""
        arrays = (*self.codes, self.present)
        is_large = max(array.size for array in arrays) > _LARGEST_COMPARED
        return (
            None if is_large else (*((array.shape, array.tobytes()) for array in arrays), *filter(None, [self.stencil]))
        )

    @property
    def has_stencil(self) -> bool:
        """Whether the elements read one known shape that is not a rectangle, such as a ring or a diagonal."""
        return self.stencil is not None and self.stencil != IRREGULAR

    @property
    def is_a_pick(self) -> bool:
        """Whether all elements read the same positions, and those are only a part of some axis."""
        return self.is_uniform and any(
            book.length > 1 and codes.item() != EVERYTHING for book, codes in zip(self.books, self.codes)
        )

    def present_codes(self, axis: int) -> Codes:
        """Returns the codes on an axis, without those of the elements that do not read this layer."""
        codes = self.codes[axis]
        if self.present.size == 1:
            return codes
        present = self.present.any(tuple(set(range(codes.ndim)) - set(varying(codes))), keepdims=True)
        return codes[np.broadcast_to(present, codes.shape)]

    def grid_dim(self, axis: int) -> int | None:
        """Returns the dimension along which this axis runs 0, 1, 2, ..., or None."""
        codes = self.codes[axis]
        dim = codes.shape.index(codes.size) if codes.size > 1 and codes.size in codes.shape else None
        return dim if dim is not None and self.present.shape[dim] == 1 and self.books[axis].counts_up(codes) else None

    def varies_along(self, dim: int) -> bool:
        return any(codes.shape[dim] > 1 for codes in self.codes)

    def mapped(self, change: Callable[[Any], Any]) -> "Term":
        """Makes the same change of shape to each array."""
        return Term(self.layer, self.books, tuple(map(change, self.codes)), change(self.present), self.stencil)

    def relabelled(self, change: Callable[[Any], Any]) -> "Term":
        """Like `mapped`, for a change that keeps every element. The cached properties that still hold are kept."""
        term = self.mapped(change)
        vars(term).update({name: vars(self)[name] for name in vars(self).keys() & _LAYOUT_INDEPENDENT_PROPERTIES})
        return term

    def only_where(self, mask: Mask) -> "Term | None":
        return tidied(replace(self, present=self.present & mask))


def _labels_every_position(codes: Codes, book: Codebook) -> bool:
    """Whether every position of the axis occurs, and each code is a single position or `EVERYTHING`."""
    if codes.size < book.length:
        return False
    if book.counts_up(codes):
        return True
    singles = codes[codes != EVERYTHING]
    return bool(singles.size and singles.min() >= 0 and np.bincount(singles, minlength=book.length).all())


def tidied(term: Term) -> Term | None:
    """Returns the term in its most compact form; None if it is present nowhere."""
    is_compact = term.present.base is None and (term.present.size == 1 or not term.present.flags.writeable)
    present = term.present if is_compact else compact(term.present)
    if not (present.any() if present.size != 1 else present.item()):
        return None
    codes = [
        compact(axis_codes) if present.size == 1 else _compact_where(axis_codes, present) for axis_codes in term.codes
    ]
    if term.has_stencil:
        codes = [_with_corners_restored(book, axis_codes, present) for book, axis_codes in zip(term.books, codes)]
    return Term(term.layer, term.books, tuple(codes), present, term.stencil)


def _with_corners_restored(book: Codebook, codes: Codes, present: Mask) -> Codes:
    """Restores a non-rectangular window's full extent on one axis, where the border of another cuts off a corner."""
    for dim in varying(codes):
        read = np.where(present, codes, np.int32(NOTHING))
        if np.array_equal(middle := read.take([read.shape[dim] // 2], dim), book.union(read, (dim,))):
            codes = compact(middle)
    return codes


def _compact_where(codes: Codes, present: Mask) -> Codes:
    """Like `compact`, but ignores the codes of the elements that are not present."""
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
    """Whether the mask's middle line along `dim` already has two codes. This check avoids a full-size array."""
    line = present[tuple(slice(None) if other == dim else size // 2 for other, size in enumerate(present.shape))]
    line_codes = codes.ravel()[line]
    return bool((line_codes != line_codes[:1]).any())


def absent_as_nothing(term: Term, axis: int) -> Codes:
    """Returns the codes on an axis, with `NOTHING` for the elements that do not read the term's layer."""
    return np.where(term.present, term.codes[axis], np.int32(NOTHING))


def reduced(term: Term, dims: Sequence[int]) -> Term:
    """Takes the union of the term's positions along `dims`, which are kept with size 1."""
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
    if len(dims) == 1 and codes.size == present.shape[dims[0]] and codes.min() >= 0 and _is_consecutive(codes):
        return book.flagged(present, dims[0], int(codes.flat[0]))  # The rows of a mask are the sets already.
    return book.union(absent_as_nothing(term, axis), dims)


def _is_consecutive(codes: Codes) -> bool:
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
    """Makes each element also read what the elements before it along `dim` read."""
    codes = tuple(
        book.running_union(absent_as_nothing(term, axis), dim) if codes.shape[dim] > 1 else codes
        for axis, (book, codes) in enumerate(zip(term.books, term.codes))
    )
    return tidied(replace(term, codes=codes, present=np.logical_or.accumulate(term.present, dim)))


def same_codes(first: Term, second: Term, axis: int) -> bool:
    return first.codes[axis] is second.codes[axis] or np.array_equal(first.codes[axis], second.codes[axis])


def any_present(terms: Sequence[Term], rank: int) -> Mask:
    """Returns the mask of the elements at which some term is present."""
    if terms and terms[0].present.size == 1 and terms[0].present.item():
        return terms[0].present.copy()
    return compact(np.asarray(reduce(np.logical_or, (term.present for term in terms), ~everywhere(rank))))


def remembered(task: object, work: Callable[..., Term | None], first: Term, *others: Term) -> Term | None:
    """Returns `work(first, *others)` for terms of one layer, cached by their arrays so that other layers share it."""
    operands = [term.contents for term in (first, *others)]
    result = first.books[0].memo.of((task, first.books), operands, lambda: work(first, *others), _bytes)
    if result is None or result.layer == first.layer:
        return result
    for_this_layer = object.__new__(Term)  # Unlike `replace`, this keeps the cached properties.
    vars(for_this_layer).update(vars(result), layer=first.layer)
    return for_this_layer


def _bytes(term: Term | None) -> int:
    return sum(array.nbytes for array in (*term.codes, term.present)) if term else 0


def merged(terms: Iterable[Term | None]) -> tuple[Term, ...]:
    """Merges the terms of each layer where possible, so that loops do not pile up terms."""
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
    """Returns one term for two terms of the same layer; None if they must stay apart."""
    if first.is_uniform and second.is_uniform and all(first.labels_axis) == all(second.labels_axis):
        return union(first, second)
    return remembered("join", _joined_uncached, first, second)


def _joined_uncached(first: Term, second: Term) -> Term | None:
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
    # The rows and the columns of an attention matrix stay apart, and so does a term that can label the positions.
    same_dims = all(a.shape == b.shape for a, b in zip(first.codes, second.codes))
    if not same_dims or all(first.labels_axis) != all(second.labels_axis):
        return None
    return union(first, second)


def coalesced(terms: Iterable[Term], axis: int) -> tuple[Term, ...]:
    """Merges the terms of one layer that differ only on this axis, and there along one dimension at most."""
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
                kept[index] = union(other, term) or other
                break
        else:
            kept.append(term)
    return tuple(kept)


def union(first: Term, second: Term) -> Term | None:
    """Returns the term that reads what either of two terms of one layer does."""
    axes = range(len(first.books))
    if len(axes) == 1 and first.is_uniform and second.is_uniform:  # A fast path for the iterations of a loop.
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
    """Whether `part` reads one set of positions that `whole` already reads there, as with one iteration of a loop."""
    if any(codes.size > 1 for codes in part.codes) or (part.present & ~whole.present).any():
        return False
    return all(((ours == theirs) | ~part.present).all() for ours, theirs in zip(whole.codes, part.codes))
