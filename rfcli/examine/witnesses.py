"""Holds what the traces claim against the running model."""

from dataclasses import replace

from rfcli.analysis import Analysis, CrossCheck, Evidence, analyse
from rfcli.analysis.blame import overruns
from rfcli.examine.crosscheck.trials import Trial, cross_check, cross_check_segments, cross_check_windows
from rfcli.examine.plan import SCALES, rows_to_try, signals_of, trials_for
from rfcli.examine.timed import Timed
from rfcli.network import INPUT, Edge, Layer, Network, Reach, Unknown

_UNCONFIRMED = "it may {}, but in the running model no output reads ahead"
_AIMED_CUTS = 3
_FAR_LOUDER = 1e6


def cross_checked(timed: Timed, analysis: Analysis, *, thorough: bool = False) -> CrossCheck:
    """Holds the running model to the lookahead that the traces give it."""
    rows = None if analysis.evidence.row_mixing else rows_to_try(timed)
    in_eval = replace(analysis, evidence=Evidence(tuple(one for one in analysis.evidence.variants if not one.training)))
    signals = [
        replace(own, ahead=ahead)
        for own in signals_of(timed, analysis, rows)
        if own.clock and own.dim is not None and (ahead := in_eval.worst_lookahead(own.layer)) is not None
    ]
    trials = trials_for(timed, _lengths_of(analysis), rows, thorough=thorough)
    found = cross_check(timed.trace.subject, signals, trials, analysis.chunk) if signals else None
    missing = [end.layer for end in analysis.reported if end.layer not in {own.layer for own in signals}]
    if found and (found.witness or found.obstacle or not missing):
        return found
    name, unbounded = analysis.network.layers[missing[0]].name, in_eval.worst_lookahead(missing[0]) is None
    obstacle = f"{name} may read any distance ahead" if unbounded else f"{name} cannot be watched without tracing"
    return CrossCheck(found.runs if found else 0, obstacle=obstacle)


def _lengths_of(analysis: Analysis) -> list[int]:
    time = analysis.network.time_axis or 0
    return [variant.analysis.network.layers[INPUT].size[time] or 0 for variant in analysis.evidence.variants]


def any_leak(timed: Timed, analysis: Analysis) -> CrossCheck:
    """Looks for any output that reads ahead or reads another row, whatever the traces say."""
    rows = rows_to_try(timed)
    trials = trials_for(timed, _lengths_of(analysis), rows, thorough=True)
    signals = signals_of(timed, analysis, rows)
    return cross_check(timed.trace.subject, signals, trials) if signals else CrossCheck(0)


def windows_checked(timed: Timed, analysis: Analysis, earlier: CrossCheck | None) -> CrossCheck | None:
    signals = list(timed.signals.values())
    windows = [[own.rf if own.reach == Reach.LOCAL else None for own in analysis.fields[one.layer]] for one in signals]
    sizes = analysis.network.layers[INPUT].size
    if not any(rf and 4 * rf <= (size or 0) for own in windows for rf, size in zip(own, sizes)):
        return earlier or CrossCheck(0, obstacle="the input has no room around the field")
    return _after(earlier, cross_check_windows(timed.trace.subject, signals, windows))


def segments_checked(timed: Timed, earlier: CrossCheck | None) -> CrossCheck:
    signals = [own for own in timed.signals.values() if own.clock and own.dim is not None]
    if not signals:
        return CrossCheck(earlier.runs if earlier else 0, obstacle="no output can be watched along time")
    return _after(earlier, cross_check_segments(timed.trace.subject, signals))


def _after(earlier: CrossCheck | None, found: CrossCheck) -> CrossCheck:
    return replace(found if found.witness else earlier or found, runs=found.runs + (earlier.runs if earlier else 0))


def without_unconfirmed_leaks(timed: Timed, analysis: Analysis) -> Analysis:
    """Makes unknown the leaks that the tracer only assumed or fitted, unless the running model shows them."""
    assert analysis.timing is not None
    timing, network = analysis.timing, analysis.network
    suspects = {end.layer: own for end in analysis.reported if (own := _assumed_leaks(analysis, end.layer))}
    cleared = set()
    for signal in (
        own for own in timed.signals.values() if own.layer in suspects and own.clock and own.dim is not None
    ):
        # A floor some decibels below the loudest frame shows only where the rest is far quieter.
        trials = [
            *trials_for(timed, [], None, thorough=True),
            Trial(timed.trace.subject.length, cuts=_AIMED_CUTS, louder=_FAR_LOUDER),
        ]
        if timing.fields[signal.layer].reach != Reach.GLOBAL:
            aimed = _samples_read_early(analysis, signal.layer)
            trials = [*(Trial(timed.trace.subject.length, scale, 0, aimed=aimed) for scale in SCALES), *trials]
        found = cross_check(timed.trace.subject, [signal], trials)
        if not (found.witness or found.obstacle):
            cleared.add(signal.layer)
    confirmed = {index for end, own in suspects.items() if end not in cleared for index in own}
    doubted = {index for end in cleared for index in suspects[end]} - confirmed
    return analyse(_doubting(network, doubted, timing.axis), timed.layer, analysis.chunk) if doubted else analysis


def _assumed_leaks(analysis: Analysis, end: int) -> list[int]:
    """Gives the layers at fault for this one's leak, where the fault may lie in the trace."""
    timing, layers = analysis.timing, analysis.network.layers
    assert timing is not None
    if timing.fields[end].reach == Reach.GLOBAL:
        unsized = (index for index in analysis.network.feeding([end]) if not layers[index].sized)
        return [
            index for index in unsized if any(own.reach == Reach.GLOBAL for own in layers[index].along(timing.axis))
        ]
    faults = [own.layer for own in overruns(timing, end)] if timing.fields[end].clock else []
    return faults if any(layers[index].is_fitted for index in analysis.network.feeding([end])) else []


def _samples_read_early(analysis: Analysis, end: int) -> tuple[int, ...]:
    """Gives the newest samples of the outputs that read furthest ahead, the middle ones first."""
    assert analysis.timing is not None
    timing, field = analysis.timing, analysis.timing.fields[end]
    clock, size, length = field.clock, field.size or 0, timing.fields[INPUT].size or 0
    newest = ((n, timing.newest_sample(end, n)) for n in range(size))
    early = [(clock.due(n) - own, abs(2 * n - size), own) for n, own in newest if clock and own and 0 < own < length]
    return tuple(dict.fromkeys(sample for *_, sample in sorted(early)))[:_AIMED_CUTS]


def _doubting(network: Network, doubted: set[int], time: int) -> Network:
    def doubt(layer: Layer) -> Layer:
        mixes = any(step.reach == Reach.GLOBAL for step in layer.along(time))
        unsure = (Unknown(_UNCONFIRMED.format("read the whole time axis" if mixes else "read ahead")),) * len(
            network.axes
        )
        edges = (
            Edge(own.source, unsure) if own.steps[time].reach == Reach.GLOBAL or not mixes else own
            for own in layer.edges
        )
        return replace(layer, edges=tuple(edges))

    return replace(network, layers=tuple(doubt(own) if n in doubted else own for n, own in enumerate(network.layers)))
