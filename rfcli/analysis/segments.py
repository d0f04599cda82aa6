"""Finds the layers that read across a border, where the input packs several documents or clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rfcli.analysis.connections import Flags, Locator
from rfcli.analysis.positions import due_samples
from rfcli.analysis.questions import Segments
from rfcli.analysis.run import Analysis
from rfcli.errors import RfcliError
from rfcli.network import INPUT, Reach
from rfcli.network.taint import Numbers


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
    own = due_samples(field.length_fn, len(reads[reported])) if field.length_fn else None
    is_wrong = _reads_other_segments(reads[reported], own, segments)
    if not is_wrong.any():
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
    if causes or own is None:
        return causes or [crossing(reported, reads[reported][is_wrong])]
    return [crossing(reported, (reads[reported] | reads[INPUT][np.minimum(own, starts[-1] - 1)])[is_wrong])]


def _reads_other_segments(flags: Flags, own: Numbers | None, segments: Sequence[int]) -> Flags:
    """Marks the outputs that break the rule of `Segments`. One without a position may read any one segment."""
    if own is None:
        return np.asarray(flags.sum(1) > 1)
    length, starts = sum(segments), np.cumsum([0, *segments[:-1]])
    is_wrong = np.zeros(len(flags), bool)
    for question in (Segments(lengths=tuple(segments), is_backwards=is_backwards) for is_backwards in (False, True)):
        forbidden = question.numbered(starts, length) > question.limit(own, length, length)[:, None]
        is_wrong |= (flags & forbidden).any(1)
    return is_wrong
