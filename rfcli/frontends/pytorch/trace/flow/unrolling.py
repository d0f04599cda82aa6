"""Terms traced back through layers."""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from rfcli.frontends.pytorch.trace.flow.drafts import Drafts
from rfcli.frontends.pytorch.trace.flow.joining import merged
from rfcli.frontends.pytorch.trace.flow.positions import EMPTY, NOTHING, Codebook, Codes, Positions, positions_of, solid
from rfcli.frontends.pytorch.trace.flow.stencils import IRREGULAR
from rfcli.frontends.pytorch.trace.flow.terms import Term, tidied
from rfcli.network import SAME, Reach, Step
from rfcli.network.tables import reads_all, source_table


def traced_back(terms: tuple[Term, ...], layer: int, drafts: Drafts) -> tuple[Term, ...]:
    """Gives the same dependence, with that on `layer` replaced by that on the layers which it reads."""
    earlier: list[Term | None] = []
    for term in (term for term in terms if term.layer == layer):
        for edge in drafts.layers[layer].edges:
            books = drafts.books(edge.source)
            codes = tuple(map(_codes_before, term.codes, edge.steps, term.books, books))
            present = term.present
            for axis_codes in codes:
                present = present & (axis_codes != NOTHING)
            stencil = term.stencil
            if edge.boxes != () or (stencil and any(step != SAME for step in edge.steps)):
                stencil = IRREGULAR
            earlier.append(tidied(Term(edge.source, books, codes, np.asarray(present), stencil)))
    return merged([*(term for term in terms if term.layer != layer), *earlier])


def _codes_before(codes: Codes, step: Step, book: Codebook, earlier: Codebook) -> Codes:
    if step == SAME and book is earlier:
        return codes
    distinct, inverse = np.unique(codes, return_inverse=True)
    known = _known(step, earlier.length, book.length)
    read = (earlier.code(known(book.positions(code))) for code in distinct.tolist())
    return np.array(list(read), np.int32)[inverse].reshape(codes.shape)


@lru_cache(maxsize=32)  # Each later turn of a loop, and each later block, asks the same again.
def _known(step: Step, length: int, count: int) -> Callable[[Positions], Positions]:
    """Gives a function from some of a step's outputs to what they read."""
    local = None if reads_all(step, length) else step.local
    table = None if local is None else source_table(local, length, count)

    @cache
    def read_by(outputs: Positions) -> Positions:
        if table is None or not outputs.bits:
            return solid(0, length) if outputs.bits else EMPTY
        sources = table[outputs.as_array()]
        return solid(0, int(sources.max()) + 1) if step.reach == Reach.PAST else positions_of(sources[sources >= 0])

    return read_by
