"""Makes a layer unknown where the running model and the trace disagree about it, in either direction."""

from collections.abc import Iterable
from dataclasses import replace

from rfcli.analysis import Analysis, analyse
from rfcli.analysis.blame import overruns
from rfcli.gate.probe_witness import SCALES, THOROUGH_CUTS
from rfcli.model.loaded_model import LoadedModel
from rfcli.network import INPUT, Contradicted, Edge, Layer, Network, Reach, Unknown
from rfcli.probe.perturbation import Noise, without_zero_weights
from rfcli.probe.searches import Search, Signal, Trial, cross_check

_UNCONFIRMED = "it may {}, but in the running model no output reads ahead"
_AIMED_CUTS = 3
"""The number of input samples to perturb where the trace says that an output reads ahead.

If none of them shows the leak, the layer is unknown.
"""
_FAR_LOUDER = 1e6
"""120 dB, more than the range that a log spectrogram is usually clamped to."""


def contradicted(analysis: Analysis, index: int) -> Analysis:
    """Marks a layer as unknown, because the running model contradicts what the trace says of it."""
    network, layers = analysis.network, list(analysis.network.layers)
    unknown = Edge(INPUT, (Contradicted(),) * len(network.axes))
    layers[index] = replace(layers[index], edges=(*layers[index].edges, unknown))
    return analysis.of(replace(network, layers=tuple(layers)))


def without_unconfirmed_leaks(
    loaded_model: LoadedModel, signals: Iterable[Signal], analysis: Analysis, layer: str | None
) -> Analysis:
    """Turns each leak that the tracer only assumed or fitted into unknown, unless the running model shows it."""
    assert analysis.timing is not None
    timing, network = analysis.timing, analysis.network
    suspects = {end.layer: leaks for end in analysis.reported if (leaks := _assumed_leaks(analysis, end.layer))}
    signals = [signal for signal in signals if signal.layer in suspects and signal.has_steps]
    cleared = {signal.layer for signal in signals if _never_reads_ahead(loaded_model.runnable, analysis, signal)}
    confirmed = {index for end, layers in suspects.items() if end not in cleared for index in layers}
    doubted = {index for end in cleared for index in suspects[end]} - confirmed
    return analyse(_with_unknown_layers(network, doubted, timing.axis), layer, analysis.chunk) if doubted else analysis


def _never_reads_ahead(loaded_model: LoadedModel, analysis: Analysis, signal: Signal) -> bool:
    """Whether the running model responds to perturbations, and yet no output reads ahead."""
    assert analysis.timing is not None
    is_global = analysis.timing.fields[signal.layer].reach == Reach.GLOBAL
    aimed = () if is_global else _samples_read_early(analysis, signal.layer)
    trials = [Trial(Noise(scale, seed), THOROUGH_CUTS, aimed) for seed, scale in enumerate(SCALES)]
    # A clamp at some decibels below the loudest frame only takes effect if the rest of the input is far quieter.
    trials.append(Trial(Noise(louder=_FAR_LOUDER), _AIMED_CUTS))
    with without_zero_weights(loaded_model):
        checked = cross_check(loaded_model, [signal], Search.along_time, trials)
    return not (checked.counterexample or checked.obstacle)


def _assumed_leaks(analysis: Analysis, end: int) -> list[int]:
    """Returns the layers that are blamed for the leak of layer `end`, if the trace itself may be wrong about them."""
    timing, layers = analysis.timing, analysis.network.layers
    assert timing is not None
    if timing.fields[end].reach == Reach.GLOBAL:
        unsized = (index for index in analysis.network.feeding([end]) if not layers[index].sized)
        return [
            index for index in unsized if any(step.reach == Reach.GLOBAL for step in layers[index].along(timing.axis))
        ]
    faults = [overrun.layer for overrun in overruns(timing, end)] if timing.fields[end].length_fn else []
    return faults if any(layers[index].is_fitted for index in analysis.network.feeding([end])) else []


def _samples_read_early(analysis: Analysis, end: int) -> tuple[int, ...]:
    """Returns the newest input sample of each of the outputs that read furthest ahead, middle outputs first."""
    assert analysis.timing is not None
    timing, field = analysis.timing, analysis.timing.fields[end]
    length_fn, size, length = field.length_fn, field.size or 0, timing.fields[INPUT].size or 0
    newest = ((n, timing.newest_sample(end, n)) for n in range(size))
    early = [
        (length_fn.due(n) - sample, abs(2 * n - size), sample)
        for n, sample in newest
        if length_fn and sample and 0 < sample < length
    ]
    return tuple(dict.fromkeys(sample for *_, sample in sorted(early)))[:_AIMED_CUTS]


def _with_unknown_layers(network: Network, doubted: set[int], time: int) -> Network:
    def doubt(layer: Layer) -> Layer:
        mixes = any(step.reach == Reach.GLOBAL for step in layer.along(time))
        unsure = (Unknown(_UNCONFIRMED.format("read the whole time axis" if mixes else "read ahead")),) * len(
            network.axes
        )
        edges = (
            Edge(edge.source, unsure) if edge.steps[time].reach == Reach.GLOBAL or not mixes else edge
            for edge in layer.edges
        )
        return replace(layer, edges=tuple(edges))

    return replace(
        network, layers=tuple(doubt(layer) if n in doubted else layer for n, layer in enumerate(network.layers))
    )
