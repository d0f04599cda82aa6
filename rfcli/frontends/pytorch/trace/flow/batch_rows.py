"""Tracks which rows of the batch each element reads, in place of its positions on the axes. No layers are made."""

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import compact
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.layer_plan import Urgency
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation, PendingLayer, PendingNetwork, uncounted
from rfcli.frontends.pytorch.trace.flow.positions import NOTHING, Codes
from rfcli.frontends.pytorch.trace.flow.terms import Term, absent_as_nothing
from rfcli.model.inputs import Input


class RowFollower(LayerBuilder):
    """A layer builder that makes no layers, and marks the operations that mix rows of the batch."""

    follows_rows = True
    makes_layers = fits_patterns = False

    def __init__(self, pending: PendingNetwork) -> None:
        super().__init__(pending)
        pending.layers[:1] = [PendingLayer((), (pending.rows,), None, repeats=(1,))]

    def input_terms(self, index: int, given: Input, first: Input) -> tuple[Term, ...]:
        return self._along([given.layout.index("N")], given.shape) if given.batch == first.batch else ()

    def as_layer(
        self, dep_map: DependencyMap, operation: Operation | None, urgency: Urgency = Urgency.ANY_ARRANGEMENT
    ) -> DependencyMap | None:
        """Clears the trail while each element reads one row at most, so that a trail starts where rows first mix."""
        if not dep_map.terms:
            return None
        first, *others = dep_map.terms
        if (not others and first.codes[0].min() >= NOTHING) or rows_read(dep_map) is not None:
            return DependencyMap(dep_map.shape, dep_map.terms, dep_map.parts)
        if operation:
            operation.mixes_rows = True
        return None


def rows_read(dep_map: DependencyMap) -> Codes | None:
    """Returns the row that each element reads, or `NOTHING` for it; None if some element reads several rows."""
    rows = np.full((1,) * dep_map.rank, NOTHING, np.int32)
    for term in dep_map.terms:
        read = absent_as_nothing(term, 0)
        if (read < NOTHING).any() or ((read != rows) & (read != NOTHING) & (rows != NOTHING)).any():
            return None
        rows = np.maximum(rows, read)
    return compact(np.asarray(rows))


def keeps_rows(dep_map: DependencyMap, dim: int, rows: int) -> bool:
    """Whether each batch row reads only itself. `dim` is the batch dimension, and may have time folded into it."""
    read = rows_read(dep_map)
    if read is None:
        return False
    size, read = dep_map.shape[dim], np.moveaxis(read, dim, -1)
    runs = (run for run in range(1, size // rows + 1) if size % (run * rows) == 0)
    return any(((read == np.arange(size) // run % rows) | (read == NOTHING)).all() for run in runs)


def where_rows_meet(dep_map: DependencyMap) -> Operation | None:
    """Returns the first operation on the trail that mixes rows of the batch, or else the trail's first operation."""
    operations = uncounted(dep_map.trail)
    return next((operation for operation in operations if operation.mixes_rows), operations[0] if operations else None)
