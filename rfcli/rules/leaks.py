"""The layers that read the future, each with a fix that has itself been analysed."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Literal

from rfcli.analysis import Analysis
from rfcli.analysis.blame import Overrun, overruns
from rfcli.analysis.borders import BorderLeak
from rfcli.errors import listing
from rfcli.network import Layer, Network, Reach
from rfcli.rules import repairs
from rfcli.rules.rule import Fix

Kind = Literal["overrun", "mixing", "border"]
Cause = tuple[Kind, int]
_MOST_SUSPECTS = 16
_NO_FIX = Fix("no change to this layer alone is enough; mend the other findings, then check again")


def is_dynamic_scale(network: Network, layer: Layer) -> bool:
    """Whether the layer finds the range of a tensor, by which a graph or a quantized module then rounds it."""
    if network.is_exported:
        return layer.type == "aminmax"
    return layer.type.endswith("_dynamic") or layer.type in ("quantized_lstm", "quantized_gru")


class Leaks:
    """The causes of an analysis's lookahead: overruns, global mixing and border copies, with a fix for each."""

    def __init__(self, analysis: Analysis) -> None:
        assert analysis.timing is not None, "the causal gate is on only with a time axis"
        self.analysis, self.timing = analysis, analysis.timing

    @cached_property
    def overruns(self) -> dict[int, tuple[Overrun, int]]:
        """For each layer, its largest share in any output's lookahead, and the largest such lookahead."""
        by_layer = dict(self._every_overrun)
        # Upsampling is no cause if it stays within a chunk, or only shifts the phases of another layer's lookahead.
        suspects = [layer for layer, (overrun, _) in by_layer.items() if overrun.upsamples(self.timing)]
        suspects += [layer for layer in by_layer if layer not in suspects and self.analysis.chunk > 1]
        for layer in suspects[:_MOST_SUSPECTS]:
            others = (
                repairs.delayed(self.timing, overrun) for index, (overrun, _) in by_layer.items() if index != layer
            )
            after = self.analysis.after(change for fix in others for change in fix.changes)
            if not any(after.local_lookahead(end.layer) for end in after.reported):
                del by_layer[layer]
        return by_layer

    @cached_property
    def _every_overrun(self) -> dict[int, tuple[Overrun, int]]:
        by_layer: dict[int, tuple[Overrun, int]] = {}
        for end in self.analysis.reported:
            total = self.analysis.local_lookahead(end.layer) or 0
            for overrun in overruns(self.timing, end.layer) if total else ():
                other, other_total = by_layer.get(overrun.layer, (overrun, total))
                by_layer[overrun.layer] = (
                    max(overrun, other, key=lambda candidate: candidate.samples),
                    max(total, other_total),
                )
        return by_layer

    @cached_property
    def mixing(self) -> list[int]:
        """The layers that read the whole time axis and feed a reported layer."""

        def mixes(index: int) -> bool:
            # A layer whose input has already lost the time axis is not a further cause.
            placed = (
                edge for edge in self.analysis.network.layers[index].edges if self.timing.fields[edge.source].length_fn
            )
            return any(edge.steps[self.timing.axis].reach == Reach.GLOBAL for edge in placed)

        # An unknown layer may undo the mixing, as a scatter undoes a sort.
        known = (end.layer for end in self.analysis.reported if self.timing.fields[end.layer].reach != Reach.UNKNOWN)
        return list(filter(mixes, self.analysis.network.feeding(known)))

    @cached_property
    def borders(self) -> dict[int, BorderLeak]:
        """The worst border leak of each layer that has one."""
        every_leak = [leak for leaks in self.analysis.border_leaks.values() for leak in leaks]
        return {leak.layer: leak for leak in sorted(every_leak, key=lambda leak: (leak.ahead is None, leak.ahead))}

    def fix(self, kind: Kind, layer: int) -> Fix:
        return self._fixes[kind, layer]

    @cached_property
    def _fixes(self) -> dict[Cause, Fix]:
        """The fix for each cause: the smallest change, or a larger one if analysing that still shows the leak."""
        fixes = self._proposed(set())
        if remaining := self._left_after(fixes):
            fixes = self._proposed(remaining)
            remaining = self._left_after(fixes)
        if uncovered := sorted({layer for _, layer in remaining - fixes.keys()}):
            names, last = listing(self.analysis.network.layers[layer].name for layer in uncovered), max(fixes)
            fixes[last] = replace(fixes[last], help=f"{fixes[last].help}. The fixes uncover a smaller leak at {names}")
        return {cause: _NO_FIX if cause in remaining else fix for cause, fix in fixes.items()}

    def _proposed(self, stubborn: set[Cause]) -> dict[Cause, Fix]:
        fixes: dict[Cause, Fix] = {("border", layer): repairs.for_border(self.timing, layer) for layer in self.borders}
        fixes |= {("mixing", layer): repairs.for_mixing(self.timing, layer) for layer in self.mixing}
        bypassed = repairs.bypassed_layers(self.analysis) if self.overruns else set()
        for layer, (overrun, _) in self.overruns.items():
            if ("overrun", layer) in stubborn:
                fixes["overrun", layer] = repairs.delayed(self.timing, overrun)
            else:
                zeros = ("border", layer) in stubborn
                fixes["overrun", layer] = repairs.for_overrun(
                    self.timing, overrun, may_shorten=layer not in bypassed, zeros=zeros
                )
        return fixes

    def _left_after(self, fixes: dict[Cause, Fix]) -> set[Cause]:
        after = Leaks(self.analysis.after(change for fix in fixes.values() for change in fix.changes))
        original = {layer.name: index for index, layer in enumerate(self.analysis.network.layers)}
        causes: dict[Kind, Iterable[int]] = {"overrun": after.overruns, "mixing": after.mixing, "border": after.borders}
        layers = after.analysis.network.layers
        return {(kind, original[layers[index].name]) for kind, indices in causes.items() for index in indices}


@lru_cache(maxsize=1)
def leaks_of(analysis: Analysis) -> Leaks:
    """Returns the leaks of an analysis. Cached, since the causality rules run one after another on the same one."""
    return Leaks(analysis)
