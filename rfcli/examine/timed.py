"""A trace, with what has been measured of it."""

from dataclasses import dataclass, field, replace

from rfcli.analysis import Analysis, analyse
from rfcli.examine.crosscheck.growth import Growth
from rfcli.examine.crosscheck.trials import Signal
from rfcli.frontends.pytorch.trace import Trace


@dataclass(frozen=True)
class Timed:
    trace: Trace
    """With the measured clocks in its network."""
    layer: str | None
    """The layer or module that is reported in place of the outputs."""
    analysis: Analysis
    """Of the trace alone."""
    given_length: int = 0
    growth: Growth | None = None
    """Of the model's outputs; None without a time axis, or if nothing is known."""
    signals: dict[int, Signal] = field(default_factory=dict)
    """The reported layers that can be watched in the untraced model."""
    whole_hops: int | None = None
    """The longest input that gives the first of them no more outputs."""

    @classmethod
    def unmeasured(cls, trace: Trace, layer: str | None) -> "Timed":
        return cls(trace, layer, analyse(trace.network, layer))

    def noting(self, note: str) -> "Timed":
        trace = self.trace.noting(note)
        return replace(self, trace=trace, analysis=replace(self.analysis, network=trace.network))
