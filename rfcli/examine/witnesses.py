"""Holds what the traces claim against the running model."""

from dataclasses import replace

from rfcli.analysis import Analysis, CrossCheck, Evidence, analyse
from rfcli.examine.crosscheck.trials import cross_check, cross_check_windows
from rfcli.examine.plan import rows_to_try, signals_of, trials_for
from rfcli.examine.timing import Timed
from rfcli.network import INPUT, Edge, Network, Reach, Unknown

_UNCONFIRMED = "it may read the whole time axis, but in the running model no output reads ahead"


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
    found = cross_check_windows(timed.trace.subject, signals, windows)
    return replace(found if found.witness else earlier or found, runs=found.runs + (earlier.runs if earlier else 0))


def without_unconfirmed_mixing(timed: Timed, analysis: Analysis) -> Analysis:
    """Makes unknown the mixing that the tracer only assumed, unless the running model shows it."""
    assert analysis.timing is not None
    time, network = analysis.timing.axis, analysis.network
    mixed = {end.layer for end in analysis.reported if analysis.timing.fields[end.layer].reach == Reach.GLOBAL}
    cleared = set()
    for signal in (own for own in timed.signals.values() if own.layer in mixed and own.clock and own.dim is not None):
        found = cross_check(timed.trace.subject, [signal], trials_for(timed, [], None, thorough=True))
        if not (found.witness or found.obstacle):
            cleared.add(signal.layer)
    doubted = set(network.feeding(cleared)) - set(network.feeding(mixed - cleared))
    return analyse(_doubting(network, doubted, time), timed.layer, analysis.chunk) if cleared else analysis


def _doubting(network: Network, doubted: set[int], time: int) -> Network:
    def doubt(edge: Edge) -> Edge:
        is_global = edge.steps[time].reach == Reach.GLOBAL
        return Edge(edge.source, (Unknown(_UNCONFIRMED),) * len(edge.steps)) if is_global else edge

    layers = (
        replace(layer, edges=tuple(map(doubt, layer.edges))) if index in doubted and not layer.sized else layer
        for index, layer in enumerate(network.layers)
    )
    return replace(network, layers=tuple(layers))
