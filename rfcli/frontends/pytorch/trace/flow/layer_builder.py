"""Turns a dependency map into a layer, once what its elements read forms a pattern."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import along_dim, everywhere, varying
from rfcli.frontends.pytorch.trace.flow.axis_labels import Labelling
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap, Shape
from rfcli.frontends.pytorch.trace.flow.layer_plan import GaveUp, Urgency, plan_layer, traced_back
from rfcli.frontends.pytorch.trace.flow.patterns import BORDER
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation, PendingNetwork, likeliest_cause, uncounted
from rfcli.frontends.pytorch.trace.flow.stencils import boxes_of
from rfcli.frontends.pytorch.trace.flow.terms import Term, any_present, tidied
from rfcli.model.inputs import Input
from rfcli.network import INPUT, SAME, Edge, Global, NoPattern, Reach, Role, Step, Unknown

_MOST_HEAD_ROWS = 32
"""More operations than this after a pool are taken for a loop, and share one layer."""


class LayerBuilder:
    """Adds layers to a `PendingNetwork`, and returns the dependency maps of their outputs."""

    makes_layers = True
    follows_rows = False
    fits_patterns = True
    """False for a builder that tracks single elements exactly, and never rounds them up to a pattern."""

    def __init__(self, pending: PendingNetwork) -> None:
        self.pending = pending

    def input_terms(self, index: int, given: Input, first: Input) -> tuple[Term, ...]:
        """Returns what the model's input with this index reads: itself, if it is followed."""
        if given.is_separate or not given.axes:
            return ()
        return self._along([dict(zip(given.axes, given.axis_dims))[axis] for axis in first.axes], given.shape)

    def _along(self, dims: Sequence[int], shape: Shape) -> tuple[Term, ...]:
        codes = tuple(along_dim(np.arange(shape[dim], dtype=np.int32), dim, len(shape)) for dim in dims)
        return (Term(INPUT, self.pending.books(INPUT), codes, everywhere(len(shape))),)

    def as_layer(
        self, dep_map: DependencyMap, operation: Operation | None, urgency: Urgency = Urgency.ANY_ARRANGEMENT
    ) -> DependencyMap | None:
        """Makes a layer of the map and returns the map of that layer's output; None if no layer can be made yet."""
        if not dep_map.terms or (dep_map.held and urgency < Urgency.EVEN_A_PIECE):
            return None
        if urgency >= Urgency.ON_A_GRID and _interleaves_parts(dep_map):
            assert dep_map.parts is not None
            if made := self.as_layer(replace(dep_map, terms=dep_map.parts, parts=None), operation, urgency):
                return made
        learned = any(step.learned for step in (*dep_map.trail, *filter(None, [operation])))
        plan = plan_layer(dep_map, self.pending, urgency, learned)
        if plan is None or (urgency < Urgency.EVEN_A_PIECE and plan.is_short_piece):
            return None
        terms, labellings = plan.terms, plan.labellings
        absorbed = uncounted(dep_map.trail) if operation else []
        size = tuple(labelling.size for labelling in labellings)
        edges = _edges(terms, labellings)
        if operation and not any(size) and any(step != SAME for edge in edges for step in edge.steps):
            layer = self._pooled(edges, [step for step in absorbed if step is not operation], operation)
        else:
            layer = self.pending.add(self._blaming_attention(edges, size, absorbed), size, operation, absorbed)
        self.pending.layers[layer].is_fitted = any(step != SAME for edge in edges for step in edge.steps)
        dims = (varying(labelling.codes) for labelling in labellings)
        self.pending.layers[layer].dims = tuple(along[0] - dep_map.rank if len(along) == 1 else None for along in dims)
        for bypassed in plan.bypassed:
            self.pending.layers[bypassed].successor = layer
            # A late iteration of a loop reads nearly the whole axis, which its layer has rounded up to global.
            steps = (step for edge in self.pending.layers[bypassed].edges for step in edge.steps)
            self.pending.has_rough_loop |= plan.has_border and any(step.reach != Reach.LOCAL for step in steps)
        present = any_present(terms, dep_map.rank)
        grid = tuple(dim for labelling in labellings if labelling.on_grid for dim in varying(labelling.codes))
        codes = tuple(labelling.codes for labelling in labellings)
        whole = Term(layer, self.pending.books(layer), codes, present)
        if present.size > 1:
            whole = tidied(replace(whole, present=np.asarray(present.any(grid, keepdims=True)))) or whole
        if operation and not operation.shape:
            self.pending.layers[layer].shape = dep_map.shape
        # Keep the operations that reordered the positions, to blame them if the order is never restored.
        # Behind a scan, they would be the iterations of its loop.
        trail = () if whole.on_grid or self.pending.fitting.scans else dep_map.trail
        return DependencyMap(dep_map.shape, (whole,), distinct_parts(dep_map.parts or terms, whole), trail)

    def tried(self, dep_map: DependencyMap, reader: Operation) -> DependencyMap:
        """Tries to make a layer of an `untried` map, such as a partial write leaves. Returns the map to use next."""
        if dep_map.is_layer_output and dep_map.terms[0].on_grid:
            return replace(dep_map, trail=(), untried=False)
        made = self.as_layer(dep_map, dep_map.trail[-1] if dep_map.trail else reader, Urgency.ON_A_GRID)
        return made or replace(dep_map, untried=False)

    def unknown(
        self, dep_maps: Iterable[DependencyMap], shape: Shape, operation: Operation, step: Unknown
    ) -> DependencyMap:
        """Adds a layer that reads all the maps' sources through the unknown `step`, and returns its output's map."""
        dep_maps = list(dep_maps)
        sources = dict.fromkeys(term.layer for dep_map in dep_maps for term in dep_map.terms)
        axes = len(self.pending.layers[INPUT].size)
        edges = [Edge(source, (step,) * axes) for source in sources]
        absorbed = uncounted(earlier for dep_map in dep_maps for earlier in dep_map.trail)
        return self.spread(self.pending.add(edges, (None,) * axes, operation, absorbed), shape)

    def spread(self, layer: int, shape: Shape) -> DependencyMap:
        """Returns the map of a tensor in which every element reads the single position of a layer without axes."""
        books = self.pending.books(layer)
        zero = np.zeros((1,) * len(shape), np.int32)
        return DependencyMap(shape, (Term(layer, books, (zero,) * len(books), everywhere(len(shape))),))

    def without_pieces(self, terms: tuple[Term, ...]) -> tuple[Term, ...]:
        """Replaces the terms of layers that work on a short slice of the signal by terms of those layers' sources."""
        while pieces := [term.layer for term in terms if self.pending.layers[term.layer].piece_of]:
            self.pending.layers[max(pieces)].successor = len(self.pending.layers)
            terms = traced_back(terms, max(pieces), self.pending)
        return terms

    def _blaming_attention(
        self, edges: list[Edge], size: tuple[int | None, ...], absorbed: list[Operation]
    ) -> list[Edge]:
        """Makes a layer for an absorbed attention operation, so that it takes the blame for the global edges.

        Attention among every other position, for example, spans the whole axis only once a window follows it.
        """
        attention = next(
            (step for step in absorbed if step.macs and step.learned and Role.of(step.type) == Role.ATTENTION), None
        )
        spanning = [edge for edge in edges if attention and all(step.reach == Reach.GLOBAL for step in edge.steps)]
        if not spanning:
            return edges
        pooled = (Global(keeps_positions=False, learned=True),) * len(size)
        layer = self.pending.add([Edge(edge.source, pooled) for edge in spanning], (None,) * len(size), attention)
        others = [edge for edge in edges if edge not in spanning]
        kept = [edge for edge in spanning if any(step.local for step in edge.steps)]
        return [*others, *(Edge(edge.source, (SAME,) * len(size)) for edge in kept), Edge(layer, (SAME,) * len(size))]

    def _pooled(self, edges: list[Edge], earlier: list[Operation], operation: Operation) -> int:
        """Adds a layer without axes, and returns its index.

        The operation that picked positions, and later ones with a cost, get layers of their own, as in a pooling head.
        """
        size = (None,) * len(edges[0].steps)
        if any(step.slides for step in earlier):
            if self.pending.gives_up_on_scans and len(earlier) > _MOST_HEAD_ROWS:
                raise GaveUp
            # Windows that never became layers would be mistaken for a part of the head.
            edges = [Edge(edge.source, (NoPattern(),) * len(size)) for edge in edges]
            edges = [Edge(self.pending.add(edges, size, likeliest_cause(earlier), earlier), (SAME,) * len(size))]
            earlier = []
        own_layer_operations = [
            step for index, step in enumerate(earlier) if step.macs or (index == 0 and not operation.macs)
        ]
        for step in own_layer_operations if len(earlier) <= _MOST_HEAD_ROWS else ():
            edges = [Edge(self.pending.add(edges, size, step), (SAME,) * len(size))]
        return self.pending.add(edges, size, operation, earlier)


def _interleaves_parts(dep_map: DependencyMap) -> bool:
    """Whether branches that were concatenated as channels now alternate along an axis."""
    lines = [varying(codes) for term in dep_map.terms for codes in term.codes] if dep_map.parts else []
    exclusive_dims = {dims[0] for dims in lines if len(dims) == 1 and lines.count(dims) == 1}
    return any(exclusive_dims.intersection(varying(part.present)) for part in dep_map.parts or ())


def _edges(terms: Sequence[Term], labellings: Sequence[Labelling]) -> list[Edge]:
    """Returns the new layer's edges: one per term, but for a norm."""
    drops_masks = len(labellings) > 1 and (len(terms) > 1 or any(labelling.on_grid for labelling in labellings))
    edges = [
        Edge(term.layer, steps, None if drops_masks and _is_ragged(term, labellings) else boxes_of(term.stencil, steps))
        for term, steps in zip(terms, zip(*(labelling.steps for labelling in labellings)))
    ]
    if len({edge.source for edge in edges}) == len(edges):
        return edges
    # A norm reads each position and a global statistic. Both become one global edge that keeps its positions.
    passed_on = {edge.source for edge in edges if all(step == SAME for step in edge.steps)}
    statistics = {
        edge.source: tuple(replace(s, keeps_positions=True) if isinstance(s, Global) else s for s in edge.steps)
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


def _is_ragged(term: Term, labellings: Sequence[Labelling]) -> bool:
    """Whether the positions that read the term are not whole rows and columns, as under a checkerboard."""
    dims = set(varying(term.present))
    labels = [labelling for labelling in labellings if dims.intersection(varying(labelling.codes))]
    if len(labels) < 2:
        return False
    present, *codes = np.broadcast_arrays(term.present, *(labelling.codes for labelling in labels))
    sizes = [labelling.size or 1 for labelling in labels]
    # Near a corner, every tap of a non-rectangular window may fall on padding.
    margins = [int(BORDER * size) for size in sizes]
    inner = np.all([(margin <= at) & (at < size - margin) for at, size, margin in zip(codes, sizes, margins)], 0)
    places = [axis_codes[present & inner] for axis_codes in codes]
    distinct = np.unique(np.ravel_multi_index(places, sizes))
    return len(distinct) < prod(len(np.unique(place)) for place in places)


def _only_pools(steps: tuple[Step, ...]) -> bool:
    return any(step != SAME for step in steps) and all(step == SAME or step.reach == Reach.GLOBAL for step in steps)


def distinct_parts(parts: Sequence[Term], whole: Term) -> tuple[Term, ...] | None:
    """Returns the parts if elements at one position, such as channels, differ in which they read; otherwise None."""
    placed = {dim for codes in whole.codes for dim in varying(codes)}
    return tuple(parts) if len(parts) > 1 and any(set(varying(part.present)) - placed for part in parts) else None
