"""Labels each element of a tensor with its position in a new layer, and fits the steps of that layer, for one axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import along_dim, compact, varying
from rfcli.frontends.pytorch.trace.flow.flattened_scans import has_a_scan, rounded_up
from rfcli.frontends.pytorch.trace.flow.flattened_windows import runs_into_the_next_row
from rfcli.frontends.pytorch.trace.flow.patterns import (
    BORDER,
    Fit,
    border_only,
    fit,
    is_exact,
    listed,
    reading,
    with_blank_start,
    without_output_length,
)
from rfcli.frontends.pytorch.trace.flow.pending_layers import PendingNetwork
from rfcli.frontends.pytorch.trace.flow.positions import EMPTY, EVERYTHING, NOTHING, Codebook, Codes, Positions, solid
from rfcli.frontends.pytorch.trace.flow.terms import Term, absent_as_nothing, same_codes
from rfcli.network import SAME, Global, Reach, Step

_MOST_ANCHORS = 3
_MOST_PATCH_TERMS = 4
"""These two limit the search for labels. A map that it misses gets no layer, and is unknown at an output."""
_LARGE, _SAMPLED = 1 << 10, 6
"""From `_LARGE` elements on, labels are first checked on `_SAMPLED` elements per dimension. That only saves time."""
_MOST_LISTED = 1 << 23
"""The most taps in a `Listed` step. A larger table would take gigabytes, so its layer is unknown."""


@dataclass(frozen=True)
class Labelling:
    """One axis of a new layer: each element's position (its label), the axis length, and the steps from the sources."""

    codes: Codes
    size: int | None
    steps: tuple[Step, ...]
    """One step per term."""
    on_grid: bool = False
    """The labels are just the indices along one dimension."""
    has_border: bool = False


@dataclass(frozen=True)
class Labeller:
    """Searches for a `Labelling` of one axis under which every term has a repeating pattern."""

    terms: Sequence[Term]
    axis: int
    shape: tuple[int, ...]
    pending: PendingNetwork
    learned: bool
    lists: bool = False
    """Whether a table without a pattern may become a `Listed` step."""

    def best(self, *, grid_first: bool, picks: bool) -> Labelling | None:
        """Returns the labelling that fits best, or None.

        `grid_first` prefers the indices along a dimension as labels. With `picks`, reading a few positions of the axis
        may count as reading all of it.
        """
        dims = self.dims(self.axis)
        if not dims:
            return self._without_dim(picks)
        exclusive = len(dims) == 1 and not any(dims & self.dims(other) for other in self._other_axes())
        if exclusive and grid_first and not self._has_folded_batch(min(dims)):
            return self._by_grid(min(dims))
        by_anchor = next(filter(None, map(self._by_anchor, self._anchors())), None)
        if by_anchor or not exclusive:
            return by_anchor or self._by_patches()
        period = self._period(min(dims))
        return self._by_period(min(dims), period) if period else self._by_grid(min(dims))

    def dims(self, axis: int) -> set[int]:
        """Returns the dimensions along which some term's positions on `axis` vary."""
        shapes = {term.codes[axis].shape for term in self.terms}
        return {dim for shape in shapes for dim, size in enumerate(shape) if size > 1}

    def _other_axes(self) -> Iterator[int]:
        return (axis for axis in range(len(self.terms[0].codes)) if axis != self.axis)

    def _size_of(self, term: Term) -> int | None:
        return self.pending.layers[term.layer].size[self.axis]

    def _without_dim(self, picks: bool) -> Labelling | None:
        """Labels an axis on which all elements read the same positions: it is pooled away, or has one position left."""
        steps: list[Step] = []
        for term in self.terms:
            whole = term.codes[self.axis].item() == EVERYTHING
            if (self._size_of(term) or 1) > 1 and not (whole or picks):
                return None
            steps.append(SAME if (self._size_of(term) or 1) == 1 else Global(False, self.learned and whole))
        size = 1 if any(self._size_of(term) == 1 for term in self.terms) else None
        return Labelling(np.zeros((1,) * len(self.shape), np.int32), size, tuple(steps))

    def _anchors(self) -> list[Term]:
        """Returns the terms whose own positions can serve as labels, the longest axis first."""
        anchors = [term for term in self.terms if term.labels_axis[self.axis] and term.codes[self.axis].size > 1]
        return sorted(anchors, key=lambda term: -term.books[self.axis].length)[:_MOST_ANCHORS]

    def _by_grid(self, dim: int) -> Labelling | None:
        """Labels each element with its index along `dim`."""
        size = self.shape[dim]
        labels = along_dim(np.arange(size, dtype=np.int32), dim, len(self.shape))
        known = [term.grid_dim(self.axis) == dim for term in self.terms]
        fitted = self._steps(labels, size, known)
        return fitted and Labelling(labels, size, fitted[0], on_grid=True, has_border=fitted[1])

    def _period(self, dim: int) -> int | None:
        """Returns the period with which `dim` repeats the axis, as it does when a batch is folded into it; or None."""
        size = self.shape[dim]
        lines = [
            array for term in self.terms for array in (term.codes[self.axis], term.present) if array.shape[dim] > 1
        ]
        periods = (period for period in range(2, size // 2 + 1) if size % period == 0)
        return next(
            (period for period in periods if all(np.array_equal(line, np.roll(line, period, dim)) for line in lines)),
            None,
        )

    def _has_folded_batch(self, dim: int) -> bool:
        """Whether the dimension runs through the axis once for each row of the batch."""
        return self.pending.rows > 1 and self.pending.rows * (self._period(dim) or 0) == self.shape[dim]

    def _by_period(self, dim: int, period: int) -> Labelling | None:
        labels = along_dim(np.arange(self.shape[dim], dtype=np.int32) % period, dim, len(self.shape))
        fitted = self._steps(labels, period, [False] * len(self.terms))
        return fitted and Labelling(labels, period, fitted[0], has_border=fitted[1])

    def _by_anchor(self, anchor: Term) -> Labelling | None:
        """Uses the anchor term's positions as the labels, in whatever arrangement: folded, flattened or reversed."""
        axis, size = self.axis, anchor.books[self.axis].length
        alike = [
            term.books[axis] is anchor.books[axis] and same_codes(term, anchor, axis) and term.labels_axis[axis]
            for term in self.terms
        ]
        if all(same or self._size_of(term) is None for same, term in zip(alike, self.terms)):
            steady = all(term.present.shape[dim] == 1 for term in self.terms for dim in self.dims(axis))
            if steady or len(self.terms) == 1:
                return Labelling(anchor.codes[axis], size, (SAME,) * len(self.terms))
        if self.pending.fitting.scans and has_a_scan(self.terms, absent_as_nothing(anchor, axis), size, axis):
            return self._as_a_scan(anchor)
        if any(runs_into_the_next_row(term, anchor, axis) for term in self.terms):
            return None
        others = (term for term in self.terms if term is not anchor and not term.has_stencil)
        if any(self._disagrees_in_a_sample(anchor, term) for term in others):
            return None
        return self._by_labels(absent_as_nothing(anchor, axis), size, anchor)

    def _as_a_scan(self, anchor: Term) -> Labelling | None:
        """Rounds up every term that reads more than the anchor's own position. A class token then reads everything."""
        axis, size = self.axis, anchor.books[self.axis].length
        labels, is_time = absent_as_nothing(anchor, axis), axis not in self.pending.fitting.scans
        steps: list[Step] = []
        for term in self.terms:
            codes = absent_as_nothing(term, axis)
            is_token = (labels < 0) & (codes != NOTHING)
            if is_time and (is_token & (codes != EVERYTHING)).any():
                return None
            is_own = term.books[axis].length == size and ((codes == labels) | (codes == NOTHING) | is_token).all()
            if not (step := SAME if is_own else rounded_up(term, labels, size, axis, is_time=is_time)):
                return None
            steps.append(step)
            labels = np.where(is_token, np.int32(EVERYTHING), labels)
        return Labelling(compact(labels), size, tuple(steps))

    def _disagrees_in_a_sample(self, anchor: Term, term: Term) -> bool:
        """Whether a spot check of a large map finds two elements with one label that read different positions."""
        if np.broadcast(anchor.present, anchor.codes[self.axis], term.present, term.codes[self.axis]).size < _LARGE:
            return False
        picks = np.ix_(*(np.linspace(0, size - 1, min(size, _SAMPLED), dtype=int) for size in self.shape))

        def sampled(array: Any) -> Any:
            return array[
                tuple(pick if size > 1 else np.zeros((1,) * array.ndim, int) for pick, size in zip(picks, array.shape))
            ]

        labels = absent_as_nothing(anchor.mapped(sampled), self.axis)
        return self._table(term.mapped(sampled), labels, anchor.books[self.axis].length) is None

    def _by_patches(self) -> Labelling | None:
        """Labels the patches that tile the axis, where they share one dimension with the patches of another axis."""
        if any(term.labels_axis[self.axis] for term in self.terms) or len(self.terms) > _MOST_PATCH_TERMS:
            return None
        term = max(self.terms, key=lambda candidate: len(np.unique(candidate.present_codes(self.axis))))
        codes, book = absent_as_nothing(term, self.axis), term.books[self.axis]
        patches = sorted((book.positions(code), code) for code in np.unique(codes[codes < EVERYTHING]).tolist())
        width = patches[0][0].last + 1 if patches else 0
        if len(patches) < 2 or [patch for patch, _ in patches] != [
            solid(n * width, width) for n in range(len(patches))
        ]:
            return None
        if book.length - len(patches) * width >= width or (codes >= 0).any():
            return None
        numbers = {code: n for n, (_, code) in enumerate(patches)}
        labels = np.vectorize(lambda code: numbers.get(code, code), otypes=[np.int32])(codes)
        return self._by_labels(labels, len(patches), None)

    def _by_labels(self, labels: Codes, size: int, anchor: Term | None) -> Labelling | None:
        for term in self.terms:
            # Only a class token, which reads everything, may go without a label.
            term_codes = absent_as_nothing(term, self.axis)
            if ((labels < 0) & (term_codes != NOTHING) & (term_codes != EVERYTHING)).any():
                return None
            labels = np.where((labels < 0) & (term_codes == EVERYTHING), np.int32(EVERYTHING), labels)
        labels = compact(labels)
        fitted = self._steps(labels, size, [term is anchor for term in self.terms])
        return fitted and Labelling(labels, size, fitted[0], has_border=fitted[1])

    def _steps(self, labels: Codes, size: int, known: list[bool]) -> tuple[tuple[Step, ...], bool] | None:
        """Returns a step for each term and whether there is a border, or None. `known` terms get the identity step."""
        fits: dict[int, Fit | None] = {}
        tables: dict[int, list[Positions]] = {}
        for index, term in enumerate(self.terms):
            spread_evenly = term.codes[self.axis].size == 1 and not set(varying(term.present)) & set(varying(labels))
            if known[index] or (spread_evenly and self._size_of(term) is None):
                fits[index] = Fit(SAME, range(size))
            elif spread_evenly and term.codes[self.axis].item() == EVERYTHING:
                fits[index] = Fit(Global(False, self.learned), range(size))
            elif (table := self._table(term, labels, size)) is not None:
                tables[index] = table
                fits[index] = self._fit(term, table, beside_labels=any(known))
            else:
                return None
        reconciled = _reconciled(fits, tables, [term.books[self.axis].length for term in self.terms])
        if reconciled or not (self.lists and tables):
            return reconciled
        if sum(row.bits.bit_count() for table in tables.values() for row in table) > _MOST_LISTED:
            return None
        for index, table in tables.items():
            fitted = fits[index]
            if not (fitted and fitted.reads == range(size) and fitted.step.local):
                fits[index] = listed(table, self.terms[index].books[self.axis].length, self.learned)
        return tuple(term_fit.step for term_fit in fits.values() if term_fit), False

    def _fit(self, term: Term, table: list[Positions], *, beside_labels: bool) -> Fit | None:
        length = term.books[self.axis].length
        fitted = fit(table, length, self.learned)
        if fitted and self.pending.layers[term.layer].has_copies:
            fitted = with_blank_start(fitted, length)
        if fitted and self.axis in self.pending.fitting.exact and not is_exact(fitted.step, table, length):
            return None
        return without_output_length(fitted, len(table), length) if fitted and beside_labels else fitted

    def _table(self, term: Term, labels: Codes, size: int) -> list[Positions] | None:
        """Returns, for each label, the term's positions that it reads; None if elements with one label disagree."""
        labels, codes = np.broadcast_arrays(labels, compact(absent_as_nothing(term, self.axis)))
        counted = (labels >= 0) & (codes != NOTHING)
        labels, codes = labels[counted], codes[counted]
        table = np.full(size, NOTHING, np.int32)
        table[labels] = codes
        if (table[labels] != codes).any():
            return _widest(term.books[self.axis], labels, codes, size) if term.stencil else None
        return list(map(term.books[self.axis].positions, table.tolist()))


def _widest(book: Codebook, labels: Codes, codes: Codes, size: int) -> list[Positions] | None:
    """Returns each label's widest window, for a non-rectangular kernel that the border of another axis cuts short."""
    table = [EMPTY] * size
    pairs = {(label, book.positions(code)) for label, code in set(zip(labels.tolist(), codes.tolist()))}
    for label, positions in pairs:
        table[label] = table[label].joined(positions)
    return table if all(pair in pairs for pair in enumerate(table) if pair[1].bits) else None


def _covers_most_of_axis(table: list[Positions], length: int) -> bool:
    """Whether the table moves through most of the axis, as a downsampled copy appended to attention's keys does."""
    newest = {row.last for row in table if row.bits}
    return len(newest) > 2 and 2 * (max(newest) - min(newest) + 1) > length


def _reconciled(
    fits: dict[int, Fit | None], tables: dict[int, list[Positions]], lengths: Sequence[int]
) -> tuple[tuple[Step, ...], bool] | None:
    """Returns one step per term and whether there is a border; None if the terms' patterns do not fit together.

    The patterns must overlap in the outputs that they cover. A term outside that overlap is a border, if it is short.
    """
    spans = {index: fitted.reads if fitted else reading(tables[index]) for index, fitted in fits.items()}
    start, stop = min(span.start for span in spans.values()), max(span.stop for span in spans.values())
    shared = range(start, stop)
    steps: dict[int, Step] = {}
    bordering: set[int] = set()
    for index in sorted(fits, key=lambda index: -len(spans[index])):
        fitted = fits[index]
        overlap = range(max(shared.start, spans[index].start), min(shared.stop, spans[index].stop))
        if fitted and len(overlap) > 1:
            steps[index], shared = fitted.step, overlap
        elif steps and index in tables and not _covers_most_of_axis(tables[index], lengths[index]):
            bordering.update(n for n, row in enumerate(tables[index]) if row.bits)
        else:
            return None
    has_length = any(fitted and index in steps and fitted.step.reach != Reach.GLOBAL for index, fitted in fits.items())
    keeps_positions = any(step.reach == Reach.GLOBAL and step.local for step in steps.values())
    if (
        len(bordering) > BORDER * (stop - start)
        or (start + stop) // 2 in bordering
        or not (has_length or keeps_positions)
    ):
        return None
    steps |= {index: border_only(tables[index]) for index in fits if index not in steps}
    has_border = bool(bordering) or any(fitted.has_border for fitted in fits.values() if fitted)
    return tuple(steps[index] for index in sorted(steps)), has_border
