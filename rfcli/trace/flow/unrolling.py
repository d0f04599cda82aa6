"""Steps written out over an axis of a real length, and terms traced back through layers with them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rfcli.network import SAME, Gather, Global, LocalStep, Resample, Scan, Step, Unknown, Window
from rfcli.trace.flow.drafts import Drafts
from rfcli.trace.flow.positions import EMPTY, NOTHING, Codebook, Codes, Positions, positions_of, solid
from rfcli.trace.flow.terms import Term, merged, tidied


def real_sources(step: LocalStep, length: int) -> Callable[[int], list[int]]:
    if isinstance(step, Window):
        return lambda n: step.real_sources(n, length)
    if isinstance(step, Resample):
        return lambda n: [min(max(source, 0), length - 1) for source in step.sources(n)]
    border = step.copies(length) if isinstance(step, Gather) else {}
    return lambda n: [*(source for source in step.sources(n) if 0 <= source < length), *border.get(n, ())]


def source_table(step: LocalStep, length: int, outputs: int) -> NDArray[np.int64]:
    """One row per output, filled up with -1."""
    rows = list(map(real_sources(step, length), range(outputs)))
    width = max([1, *map(len, rows)])
    return np.array([row + [-1] * (width - len(row)) for row in rows], np.int64).reshape(outputs, width)


def traced_back(terms: tuple[Term, ...], layer: int, drafts: Drafts) -> tuple[Term, ...]:
    """The same dependence, with that on `layer` replaced by that on the layers which it reads."""
    earlier: list[Term | None] = []
    for term in (term for term in terms if term.layer == layer):
        for edge in drafts.layers[layer].edges:
            books = drafts.books(edge.source)
            codes = tuple(map(_codes_before, term.codes, edge.steps, term.books, books))
            present = term.present
            for axis_codes in codes:
                present = present & (axis_codes != NOTHING)
            earlier.append(tidied(Term(edge.source, books, codes, np.asarray(present))))
    return merged([*(term for term in terms if term.layer != layer), *earlier])


def _codes_before(codes: Codes, step: Step, book: Codebook, earlier: Codebook) -> Codes:
    if step == SAME and book is earlier:
        return codes
    distinct, inverse = np.unique(codes, return_inverse=True)
    read = (_read_by(book.positions(code), step, earlier.length) for code in distinct.tolist())
    return np.array([earlier.code(positions) for positions in read], np.int32)[inverse].reshape(codes.shape)


def _read_by(outputs: Positions, step: Step, length: int) -> Positions:
    if not outputs.bits:
        return EMPTY
    # An axis of one position, or one that was pooled away, is spread over all the outputs.
    if isinstance(step, Global | Unknown) or (step == SAME and length == 1):
        return solid(0, length)
    if isinstance(step, Scan):
        return solid(0, _read_by(outputs, step.newest, length).last + 1)
    sources = real_sources(step, length)
    return positions_of(source for n in outputs.listed() for source in sources(n))
