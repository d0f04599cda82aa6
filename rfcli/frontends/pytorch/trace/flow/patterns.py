"""Fits a step to a table that lists, for each output, the source positions that it reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial, reduce
from itertools import pairwise
from math import ceil

from rfcli.frontends.pytorch.trace.flow.positions import EMPTY, Positions, positions_of, solid
from rfcli.network import SAME, Gather, Global, Listed, LocalStep, Reach, Resample, Scan, Step, Window, ceil_div
from rfcli.network.tables import source_table

Table = Sequence[Positions]
BORDER = 1 / 4
"""The share of an axis that may be border. Padding bends a pattern at the ends, so it need hold only on the rest.

The step lists whatever a border output reads beyond the pattern, so no tap is lost.
"""
INTERIOR = 1 - BORDER
MAX_PERIOD = 4096
"""The longest period searched for, in outputs, since the search is quadratic. Beyond it the layer is unknown."""
MAX_CLIPPED_PERIOD = 128
"""The longest period where the ends of the axis clip every window, so that each candidate needs the whole table."""
_SPOT_CHECKS = 7
"""About how many outputs a candidate pattern is checked on before all the others. This only saves time."""
_LONGEST_PREFIX = 64
"""The longest prefix of the axis that every output may read, as a baseline. It is listed once for each output."""


@dataclass(frozen=True)
class Fit:
    """A step that was fitted to a table."""

    step: Step
    reads: range
    """The outputs at which the pattern reads something."""

    @property
    def has_border(self) -> bool:
        return bool(self.step.local and self.step.local.copies(0))


@dataclass(frozen=True)
class _Pattern:
    """A candidate pattern: the union of what `outputs` read, folded into one period.

    Phases are computed on demand, since most candidates fail after one or two.
    """

    table: Table
    outputs: range
    period: int
    advance: int
    _phases: dict[int, Positions] = field(default_factory=dict)

    def phase(self, n: int) -> Positions:
        if n not in self._phases:
            alike = self.outputs[(n - self.outputs.start) % self.period :: self.period]
            rows = (self.table[output].shifted(-(output // self.period) * self.advance) for output in alike)
            self._phases[n] = reduce(Positions.joined, rows, EMPTY)
        return self._phases[n]

    def row(self, n: int, length: int) -> Positions:
        turns, phase = divmod(n, self.period)
        return self.phase(phase).shifted(turns * self.advance).clipped(length)


def reading(table: Table) -> range:
    """Returns the range from the first to the last output that reads anything."""
    active = [n for n, positions in enumerate(table) if positions.bits]
    return range(active[0], active[-1] + 1) if active else range(0)


def fit(table: Table, length: int, learned: bool) -> Fit | None:
    """Fits a step to a table of sources on an axis of this length; None if no pattern repeats."""
    return _fitted(tuple(table), length, learned)


@lru_cache(maxsize=1024)  # The repeated blocks of a network have equal tables.
def _fitted(table: Table, length: int, learned: bool) -> Fit | None:
    active = reading(table)
    rows = [table[n] for n in active if table[n].bits]
    if len(set(rows)) == 1 and len(active) > max(1, len(table) // 2):
        if rows[0].last < min(max(int(BORDER * length), 1), _LONGEST_PREFIX) and length > 1:
            return Fit(Scan(border_only(table), learned=False), active)
        reads_the_end = rows[0].last + 1 > INTERIOR * length
        return Fit(Global(keeps_positions=False, learned=learned), active) if reads_the_end else None
    if len(rows) < 2:
        return None
    margin = max(1, int(BORDER * len(rows)))
    early, late = rows[:margin], rows[-margin:]
    if all(row.is_solid and row.last == length - 1 for row in rows):
        # Rows that grow belong to a scan over a reversed axis, which has yet to be flipped back.
        whole = Global(keeps_positions=len(table) == length, learned=learned)
        return Fit(whole, active) if rows[0].first <= rows[-1].first else None
    reaches_back = max(row.first for row in late) == max(row.first for row in early) < int(BORDER * length)
    if reaches_back and min(row.last for row in late) > min(row.last for row in early):
        newest = [solid(row.last, 1) if row.bits else row for row in table]
        step = _repeating(newest, length, active)
        return Fit(Scan(step, learned), active) if step else None
    step = None if _window_may_exceed_axis(table, length, active) else _repeating(table, length, active)
    return Fit(step, active) if step else None


def without_output_length(found: Fit, outputs: int, length: int) -> Fit:
    """Makes a scan set no output length if it covers only a part of its axis, as with fewer queries than keys."""
    if not isinstance(found.step, Scan) or outputs / found.step.newest.rate > INTERIOR * length:
        return found
    newest = found.step.newest
    phases = tuple(tuple(newest.sources(n)) for n in range(newest.cycle[0]))
    unpaced = Gather(phases, newest.cycle[1], None, newest.border if isinstance(newest, Gather) else ())
    return replace(found, step=replace(found.step, newest=unpaced))


def listed(table: Table, length: int, learned: bool) -> Fit:
    """Returns the table itself as a `Listed` step, or as a scan over one if each output reads a prefix of the axis."""
    from_the_start = all(row.is_solid and row.first == 0 for row in table) and len(set(table)) > 2
    rows = tuple((row.last,) if from_the_start and row.bits else row.listed() for row in table)
    step = Listed(rows, length, (len(table), length))
    return Fit(Scan(step, learned) if from_the_start else step, range(len(table)))


def is_exact(step: Step, table: Table, length: int) -> bool:
    """Whether the step reads exactly what the table lists, at every output."""
    if step.local is None or step.reach == Reach.GLOBAL:
        return all(row == solid(0, length) for row in table)
    rows = (positions_of(sources[sources >= 0]) for sources in source_table(step.local, length, len(table)))
    return all(
        traced == (solid(0, row.last + 1) if step.reach and row.bits else row) for traced, row in zip(table, rows)
    )


def with_blank_start(found: Fit, length: int) -> Fit:
    """Marks the step's first outputs as reading nothing, where the table says so and the pattern does not."""
    step, blank = found.step, found.reads.start
    if not isinstance(step, Gather | Window) or not any(
        0 <= tap < length for n in range(blank) for tap in step.sources(n)
    ):
        return found
    if isinstance(step, Window):
        step = Gather((tuple(step.sources(0)),), step.stride, (1, step.needs(1)))
    return replace(found, step=replace(step, blank=blank))


def border_only(table: Table) -> Gather:
    """Returns a step with no pattern and no output length, which lists the whole table as its border."""
    return Gather(((),), 1, None, tuple((n, row.listed()) for n, row in enumerate(table) if row.bits))


def _repeating(table: Table, length: int, active: range) -> LocalStep | None:
    """Finds a pattern that holds around the middle and for three quarters of the outputs. The rest is border."""
    middle = next(n for n in active[len(active) // 2 :] if table[n].bits)
    best: tuple[int, LocalStep] | None = None
    for pattern in _candidates(table, length, active, middle):
        period, advance, expected = pattern.period, pattern.advance, partial(pattern.row, length=length)
        if best and period > len(getattr(best[1], "phases", "1")):
            break
        # Any run of three quarters includes the middle half, so a few outputs there rule out most candidates.
        half = active[ceil(BORDER * len(active)) : int(INTERIOR * len(active))]
        if any(table[n] != expected(n) for n in (*half[:1], *half[-1:], *half[:: max(1, len(half) // _SPOT_CHECKS)])):
            continue
        start = next((n + 1 for n in range(middle, active.start - 1, -1) if table[n] != expected(n)), active.start)
        stop = next((n for n in range(middle, active.stop) if table[n] != expected(n)), active.stop)
        regular = stop - start
        if regular < INTERIOR * len(active) or regular < 2 * period or (best and best[0] >= regular):
            continue
        outside = (*range(active.start, start), *range(stop, active.stop))
        border = tuple((n, table[n].listed()) for n in outside if table[n].joined(expected(n)) != expected(n))
        listed = tuple(pattern.phase(n).listed() for n in range(period))
        # With a stride, the last few inputs may or may not be needed. The earlier due time is the safe one.
        slack = ceil_div(advance, period) - 1
        shortest = max(length - slack, min(length, max(expected(n).last for n in range(len(table))[-period:]) + 1))
        best = regular, plainest(Gather(listed, advance, (len(table), shortest), border))
    return best and best[1]


def _window_may_exceed_axis(table: Table, length: int, active: range) -> bool:
    """Whether even the outermost outputs read to the far end of the axis, so that the window's size is never seen."""

    def reach_the_end(rows: Table, mirrored: bool) -> bool:
        taps = [sorted(length - 1 - tap if mirrored else tap for tap in row.listed()) for row in rows]
        return all(len(tap) >= 3 and tap[0] < tap[1] - tap[0] for tap in taps)

    # Two outputs at each end: a single one may wrap around or be reflected.
    last_two, first_two = table[active.stop - 2 : active.stop], table[active.start : active.start + 2]
    return reach_the_end(last_two, mirrored=False) or reach_the_end(first_two, mirrored=True)


def _candidates(table: Table, length: int, active: range, middle: int) -> Iterator[_Pattern]:
    """Yields the patterns that the outputs around `middle` suggest, the shortest period first."""
    here = table[middle]
    clipped = here.first == 0 or here.last == length - 1
    for period in range(1, min(len(active) // 2, MAX_PERIOD) + 1):
        before, after = (middle - period, middle) if middle + period >= active.stop else (middle, middle + period)
        if before < 0 or not (table[before].bits and table[after].bits):
            continue
        advances = {table[after].first - table[before].first, table[after].last - table[before].last}
        for advance in sorted(advance for advance in advances if advance > 0):
            if len(advances) == 1 and _seems_to_repeat(table, before, period, advance):
                yield _Pattern(table, range(before, before + period), period, advance)
            if (
                clipped
                and period <= MAX_CLIPPED_PERIOD
                and _are_one_window(table[before], table[after], advance, length)
            ):
                # No single output shows the whole window, but all of them together do.
                yield _Pattern(table, active, period, advance)


def _are_one_window(earlier: Positions, later: Positions, advance: int, length: int) -> bool:
    """Whether two rows are the same window `advance` positions apart, except where the ends of the axis clip it."""
    return earlier.shifted(advance).clipped(length) == later.shifted(-advance).clipped(length).shifted(advance)


def _seems_to_repeat(table: Table, start: int, period: int, advance: int) -> bool:
    samples = (n for n in {start, start + period // 2, start + period - 1} if n + period < len(table))
    return all(table[n + period].last - table[n].last in (advance, 0) for n in samples)


def plainest(gather: Gather) -> LocalStep:
    """Returns the pattern as a `Window` or a `Resample` if it is one, since those are easier to read in a report."""
    first, *others = gather.phases
    if gather.border or not first:
        return gather
    plain: LocalStep
    if others:
        plain = Resample(gather.rate)
        alike = all(tuple(plain.sources(n)) == phase for n, phase in enumerate(gather.phases))
        return plain if alike and plain.needs(1) == gather.needs(1) and gather.advance == 1 else gather
    gaps = {later - earlier for earlier, later in pairwise(first)}
    if len(gaps) > 1:
        return gather
    plain = replace(SAME, kernel=len(first), stride=gather.advance, dilation=max(gaps, default=1), before=-first[0])
    assert isinstance(plain, Window)
    return replace(plain, after=plain.needs(1) - gather.needs(1))
