"""The baseline: the trace of the user's own call, with its measurements. The reported figures come from it."""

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
    """A trace, its analysis, and what has been measured on the running model."""

    trace: Trace
    """The trace, with the measured length functions in its network."""
    layer: str | None
    """The layer or module that is reported in place of the outputs."""
    analysis: Analysis
    """The analysis of the trace alone, without evidence from other scenarios."""
    runs: Runs
    given_length: int = 0
    growth: Growth | None = None
    """How the model's outputs grow with the input; None without a time axis, or if every output is unknown."""
    signals: dict[int, Signal] = field(default_factory=dict)
    """The tensors of the reported layers that can be observed in the untraced model, by layer index."""
    whole_hops: int | None = None
    """The longest input that gives the first reported layer as many outputs as the traced input does."""
    as_given: LoadedModel | None = None
    """The model before an encoder's inputs were taken out of time."""

    @classmethod
    def unmeasured(cls, trace: Trace, layer: str | None, runs: Runs) -> "Baseline":
        """Returns a baseline of the trace alone, without measurements from the running model."""
        return cls(trace, layer, runs.analysis(trace.network, layer), runs)

    def on(self, loaded_model: LoadedModel, why: str) -> "Baseline | None":
        """Traces the model on another input. Returns None if that fails, or if the trace lacks the reported layer."""
        trace = self.runs.retrace(loaded_model, self.trace.settings, why)
        return (
            Baseline.unmeasured(trace, self.layer, self.runs)
            if trace and has_layer(trace.network, self.layer)
            else None
        )

    def noting(self, note: str) -> "Baseline":
        """Returns a copy with a note for the user added to its network."""
        trace = self.trace.noting(note)
        return replace(self, trace=trace, analysis=replace(self.analysis, network=trace.network))
