"""Runs the recurrence over every axis of a network."""

from dataclasses import dataclass

from rfcli.analysis.borders import BorderLeak, border_leaks
from rfcli.analysis.field import Field, Reach, fields_along
from rfcli.analysis.heads import Reported, reported_layers
from rfcli.analysis.lookahead import Lookahead
from rfcli.network import Network


@dataclass(frozen=True)
class Analysis:
    network: Network
    fields: list[tuple[Field, ...]]
    """By layer, then by axis."""
    timing: Lookahead | None
    reported: list[Reported]
    border_leaks: dict[int, list[BorderLeak]]
    """By reported layer."""

    @property
    def judged_axes(self) -> list[int]:
        """The axes that a target applies to: the time axis alone, where there is one."""
        time = self.network.time_axis
        return list(range(len(self.network.axes))) if time is None else [time]

    def lookahead(self, layer: int) -> int | None:
        """None without a time axis, and where the layer may read any distance ahead."""
        if self.timing is None or self.timing.fields[layer].reach > Reach.PAST:
            return None
        if any(leak.widespread for leak in self.border_leaks.get(layer, ())):
            return None
        lead = self.timing.lead[layer]
        return None if lead is None else max(lead, 0)

    def is_causal(self, reported: int) -> bool | None:
        """None without a time axis, and behind a layer that cannot be modelled."""
        if self.timing is None or self.timing.fields[reported].reach == Reach.UNKNOWN:
            return None
        return self.lookahead(reported) == 0 and not self.border_leaks[reported]

    def feeding_reported(self) -> list[int]:
        return self.network.feeding(reported.layer for reported in self.reported)


def analyse(network: Network, layer: str | None = None) -> Analysis:
    """`layer` names the layer or module to report in place of the outputs."""
    by_axis = [fields_along(network, axis) for axis in range(len(network.axes))]
    fields = list(zip(*by_axis))
    time = network.time_axis
    timing = None if time is None else Lookahead(network, time, by_axis[time])
    reported = reported_layers(network, fields) if layer is None else [Reported(network.find(layer), layer)]
    leaks = {end.layer: border_leaks(timing, end.layer) if timing else [] for end in reported}
    return Analysis(network, fields, timing, reported, leaks)
