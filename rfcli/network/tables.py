"""Steps as explicit tables of source positions. Separate from `steps.py`, since it needs numpy."""

import numpy as np
from numpy.typing import NDArray

from rfcli.errors import RfcliError
from rfcli.network.steps import SAME, Gather, LocalStep, Reach, Step

Table = NDArray[np.int64]
MAX_TABLE = 1 << 27
NO_SOURCE = np.iinfo(np.int64).min


def reads_all(step: Step, length: int) -> bool:
    """Whether each output reads the whole axis, as it does if the axis has one position."""
    return step.reach >= Reach.GLOBAL or (step == SAME and length == 1)


def endless_table(step: LocalStep, outputs: Table) -> Table:
    """Returns a row of source positions for each of these outputs on an infinite axis, padded with NO_SOURCE."""
    period, advance = step.cycle
    periods, phases = np.divmod(outputs, period)
    distinct, inverse = np.unique(phases, return_inverse=True)
    pattern = _padded_table([list(step.sources(phase)) for phase in distinct.tolist()])
    if pattern.shape[1] * len(outputs) > MAX_TABLE:
        raise RfcliError(f"a layer has more than the limit of {MAX_TABLE:,} connections to follow one by one")
    rows = pattern[inverse]
    return np.where(rows == NO_SOURCE, NO_SOURCE, rows + periods[:, None] * advance)


def source_table(step: LocalStep, length: int, outputs: int) -> Table:
    """Returns a row of source positions for each output on an axis of `length`, with the padding mode applied.

    Entries that read nothing are -1.
    """
    table = endless_table(step, np.arange(outputs))
    if isinstance(step, Gather) and (border := step.copies(length)):
        table = np.hstack([table, _padded_table([list(border.get(n, ())) for n in range(outputs)])])
    mode = step.padding_mode
    if mode == "circular":
        table = table % length
    elif mode == "reflect":
        table = np.minimum(abs(table), 2 * (length - 1) - table)
    elif mode == "replicate":
        table = np.where(table == NO_SOURCE, -1, table.clip(0, length - 1))
    table[: step.first_reader] = -1
    return np.where((table >= 0) & (table < length), table, -1)


def _padded_table(rows: list[list[int]]) -> Table:
    width = max([1, *map(len, rows)])
    return np.array([row + [NO_SOURCE] * (width - len(row)) for row in rows], np.int64).reshape(len(rows), width)
