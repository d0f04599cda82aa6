"""Follows the rows of the batch in place of the axes. No layers are made: each element keeps the rows that it reads."""

from dataclasses import replace

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import compact
from rfcli.frontends.pytorch.trace.flow.dependency_map import DependencyMap
from rfcli.frontends.pytorch.trace.flow.layer_builder import LayerBuilder
from rfcli.frontends.pytorch.trace.flow.layer_plan import Urge
from rfcli.frontends.pytorch.trace.flow.pending_layers import Operation, uncounted
from rfcli.frontends.pytorch.trace.flow.positions import NOTHING, Codes
from rfcli.frontends.pytorch.trace.flow.terms import absent_as_nothing


class RowFollower(LayerBuilder):
    follows_rows = True
    fits_patterns = False

    def as_layer(
        self, dep_map: DependencyMap, operation: Operation | None, urge: Urge = Urge.ANY_ARRANGEMENT
    ) -> DependencyMap | None:
        """Wipes the trail while the rows are apart, so that a trail starts where they meet."""
        if not dep_map.terms:
            return None
        if rows_read(dep_map) is not None:
            return replace(dep_map, trail=(), untried=False, held=False)
        if operation:
            operation.mixes_rows = True
        return None


def rows_read(dep_map: DependencyMap) -> Codes | None:
    """Gives the one row that each element reads, if any; None if some element reads several."""
    rows = np.full((1,) * dep_map.rank, NOTHING, np.int32)
    for term in dep_map.terms:
        read = absent_as_nothing(term, 0)
        if (read < NOTHING).any() or ((read != rows) & (read != NOTHING) & (rows != NOTHING)).any():
            return None
        rows = np.maximum(rows, read)
    return compact(np.asarray(rows))


def keeps_rows(dep_map: DependencyMap, dim: int, rows: int) -> bool:
    """Whether each row along `dim` reads only itself. The dimension may hold something else as well, such as time."""
    read = rows_read(dep_map)
    if read is None:
        return False
    size, read = dep_map.shape[dim], np.moveaxis(read, dim, -1)
    runs = (run for run in range(1, size // rows + 1) if size % (run * rows) == 0)
    return any(((read == np.arange(size) // run % rows) | (read == NOTHING)).all() for run in runs)


def where_rows_meet(dep_map: DependencyMap) -> Operation | None:
    steps = uncounted(dep_map.trail)
    return next((step for step in steps if step.mixes_rows), steps[0] if steps else None)
