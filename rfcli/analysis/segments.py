"""Finds the layers that read across a border, where the input packs several documents or clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rfcli.analysis.connections import Flags, Locator
from rfcli.analysis.run import Analysis
from rfcli.errors import RfcliError
from rfcli.network import INPUT, Reach


@dataclass(frozen=True)
class Crossing:
    """A layer that reads across a border between two segments."""

    layer: int
    border: int
    """The first sample of the later segment."""


def crossings(analysis: Analysis, reported: int, segments: Sequence[int]) -> list[Crossing]:
    """Returns the layers at fault if an output reads any segment but the one in which it is due."""
    assert analysis.timing is not None
    field, starts = analysis.timing.fields[reported], np.cumsum([0, *segments])
    if field.reach == Reach.UNKNOWN:
        return []
    locator = Locator(analysis, reported, analysis.timing.axis, int(starts[-1]))
    if not all(locator.lengths.values()):
        raise RfcliError(
            f"{analysis.network.name}: --segments add up to {starts[-1]}, which is too short for any output"
        )
    reads: dict[int, Flags] = {INPUT: np.repeat(np.eye(len(segments), dtype=bool), segments, 0)}
    for index in locator.order[1:]:
        reads[index] = locator.passed_on(index, reads)
    involved = reads[reported].copy()
    if field.length_fn:
        due_samples = np.clip([field.length_fn.due(n) for n in range(len(involved))], 0, starts[-1] - 1).astype(int)
        involved |= reads[INPUT][due_samples]
    if not (is_wrong := involved.sum(1) > 1).any():
        return []

    def crossing(index: int, flags: Flags) -> Crossing:
        return Crossing(index, int(starts[flags[0].argmax() + 1]))

    # A position belongs to the last segment that it reads, so that no layer is blamed for an earlier one's leak.
    own_segment = {index: read & (read[:, ::-1].cumsum(1)[:, ::-1] == 1) for index, read in reads.items()}
    read_by_wrong_outputs, causes = locator.read_by(is_wrong), []
    for index in locator.order[1:]:
        joined = locator.passed_on(index, own_segment)
        if (joins := (joined.sum(1) > 1) & read_by_wrong_outputs[index]).any():
            causes.append(crossing(index, joined[joins]))
    return causes or [crossing(reported, involved[is_wrong])]
