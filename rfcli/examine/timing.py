"""Traces a model, and holds the layer list against how the lengths of its outputs really grow."""

from dataclasses import replace
from math import lcm

from rfcli.analysis import Analysis, analyse
from rfcli.analysis.retiming import retimed
from rfcli.examine.clocks import along_growing_dims, true_clock, with_fixed_sizes
from rfcli.examine.crosscheck.growth import Growth
from rfcli.examine.crosscheck.trials import Signal
from rfcli.examine.lengths import brief_length, hop_of, with_room
from rfcli.examine.retracing import has_layer, trace_again
from rfcli.examine.sizes import beyond_its_windows, noting_one_size, without_growing_lookahead
from rfcli.examine.timed import Timed
from rfcli.examine.watching import outlet_of, signal_for
from rfcli.frontends.pytorch.trace import Settings, Trace, trace_layers
from rfcli.model.runner import ModelRaised
from rfcli.model.subject import Subject
from rfcli.network import Reach


def timed_trace(
    subject: Subject, layer: str | None, settings: Settings | None = None, *, always: bool = False
) -> Timed:
    """Unless `always`, a model of which nothing is known is not measured."""
    timed = beyond_its_windows(Timed.unmeasured(_first_trace(subject, settings or Settings()), layer))
    if timed.trace.network.time_axis is None:
        timed = noting_one_size(timed)
        found = {end.layer: outlet_of(timed.trace, end.layer) for end in timed.analysis.reported}
        return replace(timed, signals={index: Signal(index, own[0]) for index, own in found.items() if own})
    timed = _long_enough(timed)
    if always or any(timed.analysis.fields[end.layer][0].reach != Reach.UNKNOWN for end in timed.analysis.reported):
        timed = without_growing_lookahead(_in_whole_hops(_measured(timed)))
    return replace(noting_one_size(timed), given_length=subject.length)


def _first_trace(subject: Subject, settings: Settings) -> Trace:
    try:
        trace = trace_layers(subject, settings)
    except ModelRaised as error:
        if not any(given.is_length for given in subject.inputs):
            raise
        try:  # What was taken for a length may be the number of a speaker or a class.
            labels = tuple(replace(given, is_length=False) for given in subject.inputs)
            return trace_layers(replace(subject, inputs=labels), settings)
        except ModelRaised:
            raise error from None
    for number, given in enumerate(trace.subject.inputs, 1):
        if given.is_length:
            trace = trace.noting(f"Input {number} is taken for the length of each row, and holds the full length.")
    return trace


def _long_enough(timed: Timed) -> Timed:
    """Swaps a short trace for a longer one, if that shows more."""
    given, length = timed.trace.subject.length, with_room(timed.analysis)
    note = f"A length of {given} is too short to show the field, so {length} was traced."
    longer = _at_length(timed, length, note) if length > given else None
    return longer if longer and (given == 1 or _shows_more(longer.analysis, timed.analysis)) else timed


def _at_length(timed: Timed, length: int, note: str) -> Timed | None:
    """Traces at another length; None if the model refuses it, or then lacks the reported layer."""
    other = trace_again(timed.trace, length)
    if other is None or not has_layer(other.network, timed.layer):
        return None
    return Timed.unmeasured(other.noting(note), timed.layer)


def _shows_more(longer: Analysis, short: Analysis) -> bool:
    """Whether the longer trace shows more. A field that only stretches with the input shows nothing new."""
    theirs, ours = ([own.timing.fields[end.layer] for end in own.reported if own.timing] for own in (longer, short))
    return len(theirs) != len(ours) or any(
        (new.reach != old.reach and (new.reach != Reach.UNKNOWN or old.reach <= Reach.PAST))
        or (new.jump == old.jump and new.rf != old.rf and not new.drifts)
        for new, old in zip(theirs, ours)
    )


def _in_whole_hops(timed: Timed) -> Timed:
    """Traces at a whole number of hops, if some of the lookahead is only padding that completes the last hop."""

    def lookahead(analysis: Analysis) -> float:
        aheads = [analysis.local_lookahead(end.layer) for end in analysis.reported]
        return max((ahead for ahead in aheads if ahead is not None), default=float("inf"))

    trace, ours = timed.trace, lookahead(timed.analysis)
    if not 0 < ours < float("inf") or timed.whole_hops in (None, trace.subject.length):
        return timed
    note = f"The model pads its input up to a whole number of hops, so a length of {timed.whole_hops} was traced."
    other = _at_length(timed, timed.whole_hops or 0, note)
    if other is None or lookahead(other.analysis) >= ours:
        return timed
    whole = _measured(other)
    return whole if lookahead(whole.analysis) < ours else timed


def _measured(timed: Timed) -> Timed:
    trace, layer, analysis = timed.trace, timed.layer, timed.analysis
    time, returned = trace.network.time_axis, [outlet for outlet, _ in trace.returned]
    assert time is not None
    clocks = (analysis.fields[end.layer][time].clock for end in analysis.reported)
    hop = lcm(hop_of(analysis), *(clock.advance for clock in clocks if clock))
    growth = Growth(trace.subject, returned, brief_length(analysis, trace.calls), hop)
    trace = along_growing_dims(trace, growth)
    dims = map(growth.growing_dims, returned)
    outputs = (
        replace(own, grows=None if found is None else bool(found)) for own, found in zip(trace.network.outputs, dims)
    )
    network = with_fixed_sizes(replace(trace, network=replace(trace.network, outputs=tuple(outputs))), growth)

    analysis, signals, whole_hops = analyse(network, layer), {}, None
    placed = {end.layer: outlet_of(trace, end.layer) for end in analysis.reported}
    inner = [own[0] for own in placed.values() if own and own[0] not in returned]
    inner_growth = Growth(trace.subject, inner, growth.base, hop) if inner else growth
    for end, own in sorted(placed.items()):
        traced, size = analysis.fields[end][time].clock, network.layers[end].size[time]
        watched = inner_growth if own and own[0] in inner else growth
        signal = own and signal_for(end, own, size if traced else None, time, watched)
        measured = None
        if signal and signal.dim is not None:
            measured = watched.clock(signal.outlet, signal.dim, signal.inner * signal.outer, traced)
        if traced and size:
            whole_hops = whole_hops or (measured if measured and measured.eats is None else traced).needs(size + 1) - 1
            measured = true_clock(trace, end, traced, measured, watched.base)
            network = retimed(network, end, measured)
        if signal:
            signals[end] = replace(signal, clock=measured)
    analysis = analysis if network is analysis.network else analyse(network, layer)
    return Timed(replace(trace, network=network), layer, analysis, trace.subject.length, growth, signals, whole_hops)
