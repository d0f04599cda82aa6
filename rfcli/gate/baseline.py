"""The trace of the given call, with what has been measured of it. The reported figures come from it."""

from dataclasses import dataclass, field, replace

from rfcli.analysis import Analysis
from rfcli.frontends.pytorch.trace import Trace
from rfcli.gate.hook_points import has_layer
from rfcli.gate.runs import Runs
from rfcli.model.loaded_model import LoadedModel
from rfcli.probe.growth import Growth
from rfcli.probe.searches import Signal


@dataclass(frozen=True)
class Baseline:
    trace: Trace
    """With the measured length functions in its network."""
    layer: str | None
    """The layer or module that is reported in place of the outputs."""
    analysis: Analysis
    """Of the trace alone."""
    runs: Runs
    given_length: int = 0
    growth: Growth | None = None
    """Of the model's outputs; None without a time axis, or if nothing is known."""
    signals: dict[int, Signal] = field(default_factory=dict)
    """The reported layers that can be watched in the untraced model."""
    whole_hops: int | None = None
    """The longest input that gives the first of them no more outputs."""

    @classmethod
    def unmeasured(cls, trace: Trace, layer: str | None, runs: Runs) -> "Baseline":
        return cls(trace, layer, runs.analysis(trace.network, layer), runs)

    def on(self, loaded_model: LoadedModel, why: str) -> "Baseline | None":
        """Traces another input; None if there is no such trace, or if it lacks the reported layer."""
        trace = self.runs.retrace(loaded_model, self.trace.settings, why)
        return (
            Baseline.unmeasured(trace, self.layer, self.runs)
            if trace and has_layer(trace.network, self.layer)
            else None
        )

    def noting(self, note: str) -> "Baseline":
        trace = self.trace.noting(note)
        return replace(self, trace=trace, analysis=replace(self.analysis, network=trace.network))
