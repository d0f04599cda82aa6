"""Follows the rows of the batch in place of the axes. No layers are made: each element keeps the rows that it reads."""

from dataclasses import replace

import numpy as np

from rfcli.frontends.pytorch.trace.flow.arrays import compact
from rfcli.frontends.pytorch.trace.flow.drafts import Operation, uncounted
from rfcli.frontends.pytorch.trace.flow.layering import LayerMaker
from rfcli.frontends.pytorch.trace.flow.planning import Urge
from rfcli.frontends.pytorch.trace.flow.positions import NOTHING, Codes
from rfcli.frontends.pytorch.trace.flow.shadow import Shadow
from rfcli.frontends.pytorch.trace.flow.terms import absent_as_nothing


class RowFollower(LayerMaker):
    follows_rows = True
    fits_patterns = False

    def as_layer(self, shadow: Shadow, operation: Operation | None, urge: Urge = Urge.ANY_ARRANGEMENT) -> Shadow | None:
        """Wipes the trail while the rows are apart, so that a trail starts where they meet."""
        if not shadow.terms:
            return None
        if rows_read(shadow) is not None:
            return replace(shadow, trail=(), untried=False, held=False)
        if operation:
            operation.mixes_rows = True
        return None


def rows_read(shadow: Shadow) -> Codes | None:
    """Gives the one row that each element reads, if any; None if some element reads several."""
    rows = np.full((1,) * shadow.rank, NOTHING, np.int32)
    for term in shadow.terms:
        read = absent_as_nothing(term, 0)
        if (read < NOTHING).any() or ((read != rows) & (read != NOTHING) & (rows != NOTHING)).any():
            return None
        rows = np.maximum(rows, read)
    return compact(np.asarray(rows))


def keeps_rows(shadow: Shadow, dim: int, rows: int) -> bool:
    """Whether each row along `dim` reads only itself. The dimension may hold something else as well, such as time."""
    read = rows_read(shadow)
    if read is None:
        return False
    size, read = shadow.shape[dim], np.moveaxis(read, dim, -1)
    runs = (run for run in range(1, size // rows + 1) if size % (run * rows) == 0)
    return any(((read == np.arange(size) // run % rows) | (read == NOTHING)).all() for run in runs)


def where_rows_meet(shadow: Shadow) -> Operation | None:
    steps = uncounted(shadow.trail)
    return next((step for step in steps if step.mixes_rows), steps[0] if steps else None)
