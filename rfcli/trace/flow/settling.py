"""Turns a shadow into a layer, once what its elements read forms a pattern."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from rfcli.network import INPUT, SAME, Edge, Global, Step, Unknown, Window
from rfcli.trace.flow.drafts import Drafts, Operation, uncounted
from rfcli.trace.flow.labelling import Labeller, Labelling
from rfcli.trace.flow.shadow import Shadow, Shape
from rfcli.trace.flow.terms import Term, any_present, everywhere, on_grid, tidied, varying
from rfcli.trace.flow.unrolling import traced_back

Plan = tuple[tuple[Term, ...], list[Labelling]]
_MOST_TERMS_TO_TRY = 12
_MOST_HEAD_ROWS = 32


class Urge(IntEnum):
    """How badly a layer is needed. Each level accepts what the one before does not."""

    ANY_ARRANGEMENT = 0
    """Positions may stay folded, flattened or reversed."""
    ON_A_GRID = 1
    """Positions are numbered along the dimension that they run along."""
    EVEN_A_PIECE = 2
    """A short piece of the axis does not wait for the other turns of a loop."""
    EVEN_A_PICK = 3
    """A few picked positions count as the whole axis."""


class Settler:
    def __init__(self, drafts: Drafts) -> None:
        self.drafts = drafts

    def settled(
        self, shadow: Shadow, operation: Operation | None, urge: Urge = Urge.ANY_ARRANGEMENT
    ) -> Shadow | None:
        """The shadow as the output of a new layer, or None if it is not ready to be one."""
        if not shadow.terms or (shadow.held and urge < Urge.EVEN_A_PIECE):
            return None
        plan = self._plan(shadow, operation, urge)
        if plan is None or (urge < Urge.EVEN_A_PIECE and self._is_short_piece(plan)):
            return None
        terms, labellings = plan
        absorbed = uncounted(shadow.trail) if operation else []
        size = tuple(labelling.size for labelling in labellings)
        edges = _edges(terms, labellings)
        if operation and not any(size) and any(step != SAME for edge in edges for step in edge.steps):
            layer = self._pooled(edges, [step for step in absorbed if step is not operation], operation)
        else:
            layer = self.drafts.add(edges, size, operation, absorbed)
        present = any_present(terms, shadow.rank)
        grid = tuple(dim for labelling in labellings if labelling.on_grid for dim in varying(labelling.codes))
        codes = tuple(labelling.codes for labelling in labellings)
        whole = Term(layer, self.drafts.books(layer), codes, present)
        if present.size > 1:
            whole = tidied(replace(whole, present=np.asarray(present.any(grid, keepdims=True)))) or whole
        if operation and not operation.shape:
            self.drafts.layers[layer].shape = shadow.shape
        # What took the positions off their grid stays on record, to be blamed if they never return.
        trail = () if on_grid(whole) else shadow.trail
        return Shadow(shadow.shape, (whole,), telling_parts(shadow.parts or terms, whole), trail)

    def tried(self, shadow: Shadow, reader: Operation) -> Shadow:
        """For a shadow that a write left behind: makes the layer that the write is to blame for, if any."""
        if shadow.is_placed and on_grid(shadow.terms[0]):
            return replace(shadow, trail=(), untried=False)
        settled = self.settled(shadow, shadow.trail[-1] if shadow.trail else reader, Urge.ON_A_GRID)
        return settled or replace(shadow, untried=False)

    def unknown(self, shadows: Iterable[Shadow], shape: Shape, operation: Operation, reason: str) -> Shadow:
        shadows = list(shadows)
        sources = dict.fromkeys(term.layer for shadow in shadows for term in shadow.terms)
        axes = len(self.drafts.layers[INPUT].size)
        edges = [Edge(source, (Unknown(reason),) * axes) for source in sources]
        absorbed = uncounted(step for shadow in shadows for step in shadow.trail)
        return self.spread(self.drafts.add(edges, (None,) * axes, operation, absorbed), shape)

    def spread(self, layer: int, shape: Shape) -> Shadow:
        """The shadow of a tensor whose every element is the one position of a layer without axes."""
        books = self.drafts.books(layer)
        zero = np.zeros((1,) * len(shape), np.int32)
        return Shadow(shape, (Term(layer, books, (zero,) * len(books), everywhere(len(shape))),))

    def without_pieces(self, terms: tuple[Term, ...]) -> tuple[Term, ...]:
        while pieces := [term.layer for term in terms if self.drafts.layers[term.layer].piece_of]:
            terms = traced_back(terms, max(pieces), self.drafts)
        return terms

    def _pooled(self, edges: list[Edge], earlier: list[Operation], operation: Operation) -> int:
        """Gives a pick and what follows it rows of their own, as a pooling head has."""
        size = (None,) * len(edges[0].steps)
        if slid := next((step for step in earlier if step.slides), None):
            # Windows that never became layers would be mistaken for a part of the head.
            reason = Unknown("its window runs over positions that do not repeat in order")
            return self.drafts.add(
                [Edge(e.source, (reason,) * len(size)) for e in edges], size, slid, earlier
            )
        rows = [
            step for index, step in enumerate(earlier) if step.macs or (index == 0 and not operation.macs)
        ]
        for step in rows if len(earlier) <= _MOST_HEAD_ROWS else ():
            edges = [Edge(self.drafts.add(edges, size, step), (SAME,) * len(size))]
        return self.drafts.add(edges, size, operation, earlier)

    def _plan(self, shadow: Shadow, operation: Operation | None, urge: Urge) -> Plan | None:
        learned = any(step.learned for step in (*shadow.trail, *filter(None, [operation])))

        def attempt(terms: tuple[Term, ...]) -> Plan | None:
            labellings = []
            for axis in range(len(terms[0].codes)):
                labeller = Labeller(terms, axis, shadow.shape, self.drafts, learned)
                labelling = labeller.best(grid_first=urge >= Urge.ON_A_GRID, picks=urge == Urge.EVEN_A_PICK)
                if labelling is None:
                    return None
                labellings.append(labelling)
            return terms, labellings

        # Stretches from different layers may show their pattern only in terms of what those layers read.
        terms, bordered = shadow.terms, None
        while terms:
            stretches = self._stretches(terms)
            plan = attempt(terms) if len(terms) <= _MOST_TERMS_TO_TRY or not stretches else None
            if plan and not any(labelling.has_border for labelling in plan[1]):
                return plan
            bordered = bordered or plan
            if not stretches or len({term.layer for term in terms}) == 1:
                break
            latest = max(term.layer for term in terms)
            if self.drafts.layers[latest].unknown or (bordered and self._has_window(latest)):
                break
            if operation and self._has_window(latest):
                operation.slides = True
            terms = traced_back(terms, latest, self.drafts)
        return bordered

    @staticmethod
    def _stretches(terms: Sequence[Term]) -> bool:
        """Whether some term is present along only a part of an axis that has a dimension to itself."""
        for axis in range(len(terms[0].codes)):
            dims = {dim for term in terms for dim in varying(term.codes[axis])}
            if len(dims) == 1 and any(term.present.shape[min(dims)] > 1 for term in terms):
                return True
        return False

    def _has_window(self, layer: int) -> bool:
        steps = (step for edge in self.drafts.layers[layer].edges for step in edge.steps)
        return not all(isinstance(step, Window) and step.kernel == 1 for step in steps)

    @staticmethod
    def _is_short_piece(plan: Plan) -> bool:
        """Whether the new layer would read less than half of an axis, as one turn of a loop does."""
        terms, labellings = plan
        for axis, labelling in enumerate(labellings):
            if not labelling.on_grid or SAME in labelling.steps:
                continue
            shares = []
            for term in terms:
                book = term.books[axis]
                ends = [book.positions(code) for code in term.present_codes(axis).ravel()[[0, -1]].tolist()]
                shares.append(
                    (max(end.last for end in ends) - min(end.first for end in ends) + 1) / book.length
                )
            if max(shares) < 0.5 and not labelling.has_border:
                return True
        return False


def _edges(terms: Sequence[Term], labellings: Sequence[Labelling]) -> list[Edge]:
    edges = [Edge(term.layer, tuple(l.steps[index] for l in labellings)) for index, term in enumerate(terms)]  # noqa: E741
    # A norm reads each position and a statistic of them all: that is one edge, which keeps its positions.
    passed_on = {edge.source for edge in edges if all(step == SAME for step in edge.steps)}
    statistics = {
        edge.source: tuple(
            replace(s, keeps_positions=True) if isinstance(s, Global) else s for s in edge.steps
        )
        for edge in edges
        if edge.source in passed_on and _only_pools(edge.steps)
    }
    return [
        Edge(edge.source, statistics[edge.source])
        if edge.source in statistics
        and (edge.steps == (SAME,) * len(edge.steps) or _only_pools(edge.steps))
        and sum(other.source == edge.source for other in edges) == 2
        else edge
        for edge in edges
    ]


def _only_pools(steps: tuple[Step, ...]) -> bool:
    return any(step != SAME for step in steps) and all(
        step == SAME or isinstance(step, Global) for step in steps
    )


def telling_parts(parts: Sequence[Term], whole: Term) -> tuple[Term, ...] | None:
    """The parts, if they differ between elements at one position; otherwise the whole says it all."""
    placed = {dim for codes in whole.codes for dim in varying(codes)}
    return (
        tuple(parts)
        if len(parts) > 1 and any(set(varying(part.present)) - placed for part in parts)
        else None
    )
