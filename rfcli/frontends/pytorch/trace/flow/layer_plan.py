"""Decides which layers a new layer reads, and through which steps.

Where no pattern shows, it replaces source layers by their own sources and tries again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, lru_cache, reduce
from itertools import takewhile

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import varying
from rfcli.frontends.pytorch.trace.flow.axis_labels import Labeller, Labelling
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.flattened_scans import fills_the_grid, with_own_positions
from rfcli.frontends.pytorch.trace.flow.patterns import BORDER
from rfcli.frontends.pytorch.trace.flow.pending_layers import PendingLayer, PendingNetwork
from rfcli.frontends.pytorch.trace.flow.positions import (
    EMPTY,
    EVERYTHING,
    NOTHING,
    Codebook,
    Codes,
    Positions,
    positions_of,
    solid,
)
from rfcli.frontends.pytorch.trace.flow.stencils import IRREGULAR
from rfcli.frontends.pytorch.trace.flow.terms import Term, coalesced, merged, tidied
from rfcli.network import SAME, Reach, Step, Window
from rfcli.network.tables import reads_all, source_table

_SHORT_PIECE = 1 / 2
"""A map that reads a smaller share of an axis is taken for one iteration of a loop, and makes no layer yet."""
_NEARLY_ALL = 7 / 8
"""A map that reaches beyond this share of an axis counts as spanning it: a crop or a stride may drop the rest."""
_MOST_TERMS_TO_TRY = 12
"""With more terms, pieces are traced back before a pattern is tried, since each try costs one fit per term."""
_LONGEST_WAIT = 16
"""After more operations in a row without a layer, only a concatenation or a window is likely to show a pattern."""
_MOST_TRACED_BACK = 500
"""Once more layers have been traced back without finding a pattern, the run is abandoned for the next `Fitting`."""
_FEWEST_LOOP_ITERATIONS = 8
"""Picks from fewer layers than this may be the taps of a hand-written filter, and not the iterations of a loop."""
_MOST_WEIGHTS_WAITING, _MOST_TERMS_WAITING = 16, 8
"""With more weighted operations and more terms that have made no layer, the run is abandoned for the next `Fitting`."""


class GaveUp(BaseException):
    """Ends a run for which `is_hopeless` holds. Not an `Exception`, so that the model does not catch it."""


class Urgency(IntEnum):
    """How urgently a layer is needed. A higher level makes a layer in cases where a lower one would wait."""

    ANY_ARRANGEMENT = 0
    """Positions may stay folded, flattened or reversed."""
    ON_A_GRID = 1
    """Positions are numbered by their index along the dimension that they run along."""
    EVEN_A_PIECE = 2
    """Even a short slice of the axis makes a layer, without waiting for the other iterations of a loop."""
    EVEN_A_PICK = 3
    """Even a few picked positions make a layer, which counts as reading the whole axis."""


@dataclass(frozen=True)
class LayerPlan:
    """A layer that could be made: the terms that it reads, and their steps on each axis."""

    terms: tuple[Term, ...]
    labellings: list[Labelling]
    """One labelling per axis."""
    bypassed: tuple[int, ...]
    """The layers that were traced back through. The new layer takes over their work."""

    @property
    def has_border(self) -> bool:
        return any(labelling.has_border for labelling in self.labellings)

    @property
    def is_short_piece(self) -> bool:
        """Whether the new layer would read less than half of an axis, as one iteration of a loop does."""
        return any(
            max(_share_read(term, axis) for term in self.terms) < _SHORT_PIECE
            for axis, labelling in enumerate(self.labellings)
            if labelling.on_grid and SAME not in labelling.steps and not labelling.has_border
        )


def _share_read(term: Term, axis: int) -> float:
    """Returns the share of the axis that the term's first and last elements span between them."""
    book = term.books[axis]
    ends = [book.positions(code) for code in term.present_codes(axis).ravel()[[0, -1]].tolist()]
    return (max(end.last for end in ends) - min(end.first for end in ends) + 1) / book.length


def plan_layer(dep_map: DependencyMap, pending: PendingNetwork, urgency: Urgency, learned: bool) -> LayerPlan | None:
    """Plans a layer for the map, or returns None. Slices of several layers may show a pattern only in their sources."""
    terms = dep_map.terms
    bypassed: list[int] = []

    if urgency < Urgency.EVEN_A_PICK and not all(_spans(terms, axis, pending) for axis in pending.fitting.waits):
        return None
    if urgency < Urgency.EVEN_A_PIECE and any(_loses(terms, axis) for axis in pending.fitting.scans):
        return None  # The late iterations of a scan read the whole axis, but are no pool.
    if urgency >= Urgency.EVEN_A_PIECE and pending.fitting.scans:
        terms = with_own_positions(terms, dep_map.shape)
    for axis in pending.fitting.waits:
        terms = coalesced(terms, axis)

    def attempt(lists: frozenset[int] = frozenset()) -> LayerPlan | None:
        labellings = _labellings(
            terms,
            dep_map.shape,
            pending,
            (urgency >= Urgency.ON_A_GRID, urgency == Urgency.EVEN_A_PICK and not bypassed, learned, lists),
        )
        return None if labellings is None else LayerPlan(terms, labellings, tuple(bypassed))

    # A map that has long shown no pattern will show one only at a concatenation or a window.
    is_stale = urgency == Urgency.ANY_ARRANGEMENT and any(step.waited > _LONGEST_WAIT for step in dep_map.trail)
    with_border = None
    while terms:
        is_patchy = any(term.present.size > 1 for term in terms)
        pieced = is_patchy and (_has_stretches(terms) or _picks_from_many_layers(terms))
        plan = attempt() if len(terms) <= _MOST_TERMS_TO_TRY or not pieced else None
        if plan and not plan.has_border:
            return plan
        with_border = with_border or plan
        latest = max(term.layer for term in terms)
        if not pieced or is_stale or all(term.layer == latest for term in terms) or pending.layers[latest].unknown:
            break
        if with_border and _has_window(pending.layers[latest]):
            break
        bypassed.append(latest)
        terms = traced_back(terms, latest, pending)
        if with_border and not any(pending.layers[latest].size):  # A loop's last iteration reads the whole axis.
            terms = reduce(coalesced, range(len(pending.layers[latest].size)), terms)
    pending.traced_back_without_pattern += len(bypassed)
    if with_border or not pending.fitting.lists:
        return with_border
    if len(dep_map.terms) <= _MOST_TERMS_TO_TRY:
        terms, bypassed = dep_map.terms, []
    return attempt(pending.fitting.lists) if terms else None


def _labellings(
    terms: tuple[Term, ...],
    shape: tuple[int, ...],
    pending: PendingNetwork,
    how: tuple[bool, bool, bool, frozenset[int]],
) -> list[Labelling] | None:
    """Labels each axis; None if one has no pattern."""
    grid_first, picks, learned, lists = how

    def labelled() -> list[Labelling] | None:
        axes = range(len(terms[0].codes))
        labellers = (Labeller(terms, axis, shape, pending, learned, axis in lists) for axis in axes)
        found = list(
            filter(None, takewhile(bool, (labeller.best(grid_first=grid_first, picks=picks) for labeller in labellers)))
        )
        if len(found) < len(axes):
            return None
        labels, sizes = [labelling.codes for labelling in found], [labelling.size or 1 for labelling in found]
        return found if not pending.fitting.scans or fills_the_grid(labels, sizes) else None

    sources = tuple((pending.layers[term.layer].size, pending.layers[term.layer].has_copies) for term in terms)
    contents = [term.contents for term in terms]
    return pending.labellings.of(
        (shape, how, sources),
        contents,
        labelled,
        lambda found: sum(labelling.codes.nbytes for labelling in found or ()),
    )


def is_a_piece(dep_map: DependencyMap, axis: int, pending: PendingNetwork) -> bool:
    """Whether the map covers only a slice of the axis, or comes from a layer that works on such a slice."""
    if any(pending.layers[term.layer].piece_of for term in dep_map.terms):
        return True
    return not any(term.labels_axis[axis] for term in dep_map.terms) and not _spans(dep_map.terms, axis, pending)


def is_hopeless(dep_map: DependencyMap, pending: PendingNetwork) -> bool:
    """Whether so much work has made no layer that the run should be abandoned, since each further block costs more."""
    if (
        pending.gives_up_on is not None
        and not pending.fitting.waits
        and pending.traced_back_without_pattern > _MOST_TRACED_BACK
    ):
        return True
    if pending.gives_up_on is None or len(dep_map.terms) <= _MOST_TERMS_WAITING:
        return False
    return pending.weights_waiting > _MOST_WEIGHTS_WAITING and _spans(dep_map.terms, pending.gives_up_on, pending)


def _spans(terms: Sequence[Term], axis: int, pending: PendingNetwork) -> bool:
    """Whether the terms cover the axis from its start to its end, and not only a slice of it."""
    shares = [
        (term.books[axis].positions(code).last + 1) / term.books[axis].length
        for term in terms
        if pending.layers[term.layer].size[axis]
        for code in set(term.present_codes(axis).ravel().tolist())
    ]
    most = max(shares, default=1)
    return not shares or (
        min(shares) <= BORDER and (most == 1 if axis in pending.fitting.exact else most > _NEARLY_ALL)
    )


def _loses(terms: Sequence[Term], axis: int) -> bool:
    """Whether the sources have positions on the axis, but all elements read the same ones."""
    return all(term.codes[axis].size == 1 for term in terms) and any(term.books[axis].length > 1 for term in terms)


def _has_stretches(terms: Sequence[Term]) -> bool:
    """Whether some term is present along only a part of an axis that has a dimension to itself."""
    for axis in range(len(terms[0].codes)):
        dims = {dim for term in terms for dim in varying(term.codes[axis])}
        if len(dims) == 1 and any(term.present.shape[min(dims)] > 1 for term in terms):
            return True
    return False


def _picks_from_many_layers(terms: Sequence[Term]) -> bool:
    """Whether the terms take a few positions each from many layers, as a loop over time steps does."""
    picks = {
        (term.layer, codes.item())
        for term in terms
        for codes, book in zip(term.codes, term.books)
        if term.present.size > 1 and codes.size == 1 and book.length > 1 and codes.item() != EVERYTHING
    }
    return min(len(set(column)) for column in zip(*picks)) >= _FEWEST_LOOP_ITERATIONS if picks else False


def _has_window(pending_layer: PendingLayer) -> bool:
    steps = (step for edge in pending_layer.edges for step in edge.steps)
    return not all(step.reach == Reach.GLOBAL or (isinstance(step, Window) and step.kernel == 1) for step in steps)


def traced_back(terms: tuple[Term, ...], layer: int, pending: PendingNetwork) -> tuple[Term, ...]:
    """Returns equivalent terms, with those of `layer` replaced by terms of the layers that it reads."""
    earlier: list[Term | None] = []
    for term in (term for term in terms if term.layer == layer):
        for edge in pending.layers[layer].edges:
            books = pending.books(edge.source)
            codes = tuple(map(_source_codes, term.codes, edge.steps, term.books, books))
            present = term.present
            for axis_codes in codes:
                present = present & (axis_codes != NOTHING)
            stencil = term.stencil
            if edge.boxes != () or (stencil and any(step != SAME for step in edge.steps)):
                stencil = IRREGULAR
            earlier.append(tidied(Term(edge.source, books, codes, np.asarray(present), stencil)))
    return merged([*(term for term in terms if term.layer != layer), *earlier])


def _source_codes(codes: Codes, step: Step, book: Codebook, earlier: Codebook) -> Codes:
    """Maps codes of a step's outputs, in `book`, to the codes of the sources that they read, in `earlier`."""
    if step == SAME and book is earlier:
        return codes
    distinct, inverse = np.unique(codes, return_inverse=True)
    sources_of = _source_lookup(step, earlier.length, book.length)
    read = (earlier.code(sources_of(book.positions(code))) for code in distinct.tolist())
    return np.array(list(read), np.int32)[inverse].reshape(codes.shape)


@lru_cache(maxsize=32)  # Loop iterations and repeated blocks use the same steps.
def _source_lookup(step: Step, length: int, count: int) -> Callable[[Positions], Positions]:
    """Returns a function from a set of a step's outputs to the source positions that they read."""
    local = None if reads_all(step, length) else step.local
    table = None if local is None else source_table(local, length, count)

    @cache
    def read_by(outputs: Positions) -> Positions:
        if table is None or not outputs.bits:
            return solid(0, length) if outputs.bits else EMPTY
        sources = table[outputs.as_array()]
        return solid(0, int(sources.max()) + 1) if step.reach == Reach.PAST else positions_of(sources[sources >= 0])

    return read_by
