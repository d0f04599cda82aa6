"""Compares the analysis with the measurement, and decides whether they agree."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rfcli.analysis import Analysis, Counterexample
from rfcli.network import Network, Reach

Pair = tuple[int, int]
"""An output position and an input position."""


@dataclass(frozen=True)
class Measures:
    rf: int | None
    holes: int | None
    reach: Reach
    lookahead: int | None
    leak: Pair | None


@dataclass(frozen=True)
class MeasureRow:
    """One figure from the analysis, with the measured lower and upper bounds."""

    measure: str
    analysed: Any
    least: Any
    most: Any
    """The upper bound; None where the measurement sets none."""

    @property
    def agrees(self) -> bool | None:
        if self.analysed is None or self.least is None:
            return None
        return bool(self.least <= self.analysed and (self.most is None or self.analysed <= self.most))


@dataclass(frozen=True)
class AxisVerification:
    """The analysed and the measured figures of one reported layer along one axis."""

    layer: str
    axis: int
    shape: tuple[int, ...]
    probed: int
    length: int
    outputs: int
    of_outputs: int
    """The total number of outputs, of which `outputs` were measured."""
    clipped: bool
    """Whether the input could not be made long enough to hold the window."""
    analysed: Measures
    analysed_jump: Fraction | None
    analysed_causal: bool | None
    jump: Fraction | None
    low: Measures
    """The lower bounds, from the taps that a nudge or a gradient proves."""
    high: Measures | None
    """The upper bounds, from the taps that NaN reaches."""
    confirmed: bool
    """Whether NaN reaches only what the analysis predicts, which means that it has crossed no mask."""
    unforeseen: Pair | None
    unseen: Pair | None
    leak_size: float | None
    unforeseen_size: float | None
    """How much the outputs of the leak and of `unforeseen` change; 0 if only the gradient shows it."""

    def rows(self, timed: bool) -> list[MeasureRow]:
        # An input that cuts the window short bounds nothing from above.
        high = None if self.clipped else self.high
        low = high if high and self.confirmed else self.low
        return [*self._field_rows(low, high), *(self._time_rows(low, high) if timed else ())]

    def _field_rows(self, low: Measures, high: Measures | None) -> Iterator[MeasureRow]:
        analysed = self.analysed
        reach = None if analysed.reach == Reach.UNKNOWN else analysed.reach
        # A wider reach hides the local window from any probe.
        window_shows = (self.clipped or low.reach == Reach.LOCAL) if reach is None else reach == Reach.LOCAL
        widest = high if high and high.reach == Reach.LOCAL else None
        holes = low.holes if window_shows and widest and (widest.rf, widest.holes) == (low.rf, low.holes) else None
        yield MeasureRow("RF", analysed.rf, low.rf if window_shows else None, widest and widest.rf)
        yield MeasureRow("jump", self.analysed_jump, self.jump, self.jump)
        yield MeasureRow("holes", analysed.holes, holes, holes)
        yield MeasureRow("reach", reach, None if self.clipped else low.reach, high and high.reach)

    def _time_rows(self, low: Measures, high: Measures | None) -> Iterator[MeasureRow]:
        bounded = self.clipped or Reach.GLOBAL not in (low.reach, self.analysed.reach)
        most = high.lookahead if high and high.reach != Reach.GLOBAL else None
        yield MeasureRow("lookahead", self.analysed.lookahead, low.lookahead if bounded else None, most)
        if low.lookahead is not None:
            leaks = None if self.analysed_causal is None else not self.analysed_causal
            bounds_agree = high is not None and bool(high.leak) == bool(low.leak)
            yield MeasureRow("reads ahead", leaks, bool(low.leak), bool(low.leak) if bounds_agree else None)


@dataclass(frozen=True)
class Verification:
    analysis: Analysis
    axes: list[AxisVerification]
    any_leak: Counterexample | None
    """A leak at any of the noise scales, lengths and batch sizes that the gate tries."""
    contradiction: Counterexample | None

    @property
    def network(self) -> Network:
        return self.analysis.network

    def rows(self, one: AxisVerification) -> list[MeasureRow]:
        return one.rows(one.axis == self.network.time_axis)

    def leak(self, one: AxisVerification) -> Pair | None:
        return one.low.leak if one.axis == self.network.time_axis else None

    @property
    def agrees(self) -> bool | None:
        """Whether analysis and measurement agree; None if the analysis is unknown and nothing contradicts it."""
        if self.contradiction:
            return False
        if any(
            axis.unforeseen or axis.unseen or False in [row.agrees for row in self.rows(axis)] for axis in self.axes
        ):
            return False
        return None if any(axis.analysed.reach == Reach.UNKNOWN for axis in self.axes) else True
