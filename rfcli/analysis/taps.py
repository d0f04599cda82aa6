"""The exact set of input positions that one output reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from rfcli.network import ceil_div

MAX_COUNTED_WIDTH = 1 << 27
"""A set with holes takes one bit per position, so sets wider than this keep only their first and last position."""


@dataclass(frozen=True, slots=True)
class Taps:
    """A set of input positions: the range from `first` to `last`, without the gaps."""

    first: int
    last: int
    gaps: int | None = 0
    """Bit i is set if position first + i is not read. None if the set is too wide to tell."""

    @property
    def width(self) -> int:
        return self.last - self.first + 1

    @property
    def holes(self) -> int | None:
        return None if self.gaps is None else self.gaps.bit_count()

    @property
    def widest_gap(self) -> int:
        if not self.gaps:
            return 0
        # Bit i of `starts` is set where a gap of at least `length` starts. The step doubles, or halves on a miss.
        starts, length, step = self.gaps, 1, 1
        while step:
            if longer := starts & starts >> step:
                starts, length, step = longer, length + step, min(2 * step, length + step)
            else:
                step //= 2
        return length

    def within(self, window: "Taps") -> "Taps":
        """Returns the part of this set between the first and last position of `window`, which must be a subset."""
        gaps = None if self.gaps is None else self.gaps >> (window.first - self.first) & _ones(window.width)
        return Taps(window.first, window.last, gaps)

    def clipped(self, length: int) -> "Taps | None":
        """Returns the part of this set that lies on an axis of this length."""
        first, last = max(self.first, 0), min(self.last, length - 1)
        if self.gaps and first <= last:
            read = ~self.gaps >> (first - self.first) & _ones(last - first + 1)
            first, last = (first + (read & -read).bit_length() - 1, first + read.bit_length() - 1) if read else (1, 0)
        return self.within(Taps(first, last)) if first <= last else None

    def __add__(self, distance: int) -> "Taps":
        return Taps(self.first + distance, self.last + distance, self.gaps)


def union(sets: Sequence[Taps], widest: int = MAX_COUNTED_WIDTH) -> Taps:
    """Returns the union of the sets. Its gaps are not recorded if it is wider than `widest`."""
    if len(sets) == 1:
        return sets[0]
    first, last = min(taps.first for taps in sets), max(taps.last for taps in sets)
    if _solid_sets_cover(sets, first, last):
        return Taps(first, last)
    if last - first >= min(widest, MAX_COUNTED_WIDTH) or any(taps.gaps is None for taps in sets):
        return Taps(first, last, None)
    read = 0
    for taps in sets:
        read |= (_ones(taps.width) ^ (taps.gaps or 0)) << (taps.first - first)
    return Taps(first, last, _ones(last - first + 1) ^ read)


def unread_residues(sets: Sequence[Taps], period: int) -> int | None:
    """Counts the positions per period that stay unread when the sets repeat; None if the period is too long."""
    if any(taps.gaps == 0 and taps.width >= period for taps in sets):
        return 0
    if period >= MAX_COUNTED_WIDTH:
        return period - sets[0].width if len(sets) == 1 and sets[0].gaps == 0 else None
    read = 0
    for taps in sets:
        read |= (_ones(taps.width) ^ (taps.gaps or 0)) << (taps.first % period)
    while (periods := ceil_div(read.bit_length(), period)) > 1:
        half = periods // 2 * period
        read = read >> half | read & _ones(half)
    return period - read.bit_count()


def _solid_sets_cover(sets: Sequence[Taps], first: int, last: int) -> bool:
    """Whether the sets without holes cover `first` to `last`. That is the usual case, and needs no bit set."""
    covered = first - 1
    for start, end in sorted((taps.first, taps.last) for taps in sets if taps.gaps == 0):
        if start > covered + 1:
            return False
        covered = max(covered, end)
    return covered == last


def _ones(count: int) -> int:
    return (1 << count) - 1
