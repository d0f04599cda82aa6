"""Traces a model, and corrects the layer list by how the lengths of its outputs really grow."""

from collections import Counter
from dataclasses import replace
from functools import reduce
from math import lcm

from rfcli.analysis import Analysis, analyse
from rfcli.analysis.length_corrections import retimed
from rfcli.errors import ModelRaised
from rfcli.frontends.pytorch.trace import Settings, Trace, trace_layers
from rfcli.gate.baseline import Baseline
from rfcli.gate.fixed_sizes import with_fixed_axes
from rfcli.gate.hook_points import hook_point_of, signal_for
from rfcli.gate.length_functions import along_growing_dims, true_length_fn, with_fixed_sizes
from rfcli.gate.lengths import brief_length, hop_of, with_room
from rfcli.gate.runs import LOG, Runs
from rfcli.gate.signals import notes_on_guesses, with_settled_signals
from rfcli.gate.step_graphs import step_graph_baseline
from rfcli.gate.windows import (
    beyond_its_windows,
    noting_one_size,
    with_true_widths,
    without_growing_lookahead,
    without_impossible_lookahead,
)
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.outputs import list_name
from rfcli.model.runner import Returned
from rfcli.model.sandbox import quietly
from rfcli.model.stepwise import Stepwise
from rfcli.network import INPUT, Network, Reach
from rfcli.probe.paths import Path
from rfcli.probe.searches import Signal


def baseline_of(
    loaded_model: LoadedModel,
    layer: str | None,
    settings: Settings | None = None,
    *,
    always: bool = False,
    max_length: int | None = None,
    for_any_size: bool = False,
    has_roles: bool = False,
    has_horizon: bool = False,
) -> Baseline:
    """Traces the user's call, and measures the lengths of its outputs.

    `always` is for a tool that works at this exact size: it measures even if every output is unknown.

    `for_any_size` is for a bound or a tiling, which must hold on a larger input too.
    `has_roles` says that an earlier baseline has settled which inputs are signals.
    `has_horizon` is for a forecaster. Each of its signals may hold the horizon, so none is taken for an encoder's.
    """
    trace = first_trace(loaded_model, settings or Settings())
    as_given = trace.loaded_model
    trace = trace if has_roles else with_settled_roles(trace, may_guess=not has_horizon)
    if isinstance(loaded_model.model, Stepwise):
        return step_graph_baseline(trace, layer, tries_a_long_chunk=not always)
    return replace(_with_figures(trace, layer, always, max_length, for_any_size), as_given=as_given)


def with_settled_roles(trace: Trace, *, may_guess: bool = True) -> Trace:
    """Settles which inputs are signals, and traces again if that changes any."""
    if (settled := with_settled_signals(trace.loaded_model, may_guess=may_guess)) is not trace.loaded_model:
        with quietly():
            trace = trace_layers(settled, trace.settings)
    return reduce(Trace.noting, notes_on_guesses(trace.loaded_model), trace)


def _with_figures(
    trace: Trace, layer: str | None, always: bool, max_length: int | None, for_any_size: bool
) -> Baseline:
    """Traces at further sizes until the figures hold, and measures the outputs."""
    loaded_model = trace.loaded_model
    baseline = beyond_its_windows(Baseline.unmeasured(trace, layer, Runs(trace.loaded_model)))
    if baseline.trace.network.time_axis is None:
        baseline = _with_given_cost(
            with_fixed_axes(noting_one_size(baseline), for_any_size=for_any_size), trace.network
        )
        hook_points = {end.layer: hook_point_of(baseline.trace, end.layer) for end in baseline.analysis.reported}
        return replace(
            baseline, signals={index: Signal(index, placed[0]) for index, placed in hook_points.items() if placed}
        )
    baseline = _at_sufficient_length(_with_lists_of_steps(baseline))
    baseline = baseline if always else with_true_widths(replace(baseline, given_length=loaded_model.length), max_length)
    if always or any(
        baseline.analysis.fields[end.layer][0].reach != Reach.UNKNOWN for end in baseline.analysis.reported
    ):
        baseline = without_impossible_lookahead(without_growing_lookahead(_in_whole_hops(measured(baseline))))
    baseline = _with_given_cost(with_fixed_axes(noting_one_size(baseline), for_any_size=for_any_size), trace.network)
    return replace(baseline, given_length=loaded_model.length)


def at_the_given_length(baseline: Baseline) -> Baseline:
    """Returns the baseline of the user's own length, since a forecaster's input means something else at another."""
    loaded_model = baseline.trace.loaded_model
    if loaded_model.length == baseline.given_length:
        return baseline
    with quietly():
        trace = trace_layers(loaded_model.at(baseline.given_length), baseline.trace.settings)
    return replace(measured(Baseline.unmeasured(trace, baseline.layer, baseline.runs)), as_given=baseline.as_given)


def _with_given_cost(baseline: Baseline, given: Network) -> Baseline:
    """Records the shape and the MACs of the user's own input, if another size was traced."""
    shape = given.layers[INPUT].shape
    if shape is None or shape == baseline.trace.network.layers[INPUT].shape:
        return baseline
    network = replace(baseline.trace.network, given_cost=(shape, given.macs))
    return replace(
        baseline, trace=replace(baseline.trace, network=network), analysis=replace(baseline.analysis, network=network)
    )


def first_trace(loaded_model: LoadedModel, settings: Settings) -> Trace:
    LOG.info("tracing %s on %s: as given", loaded_model.name, loaded_model.inputs[0])
    try:
        trace = trace_layers(loaded_model, settings)
    except ModelRaised as error:
        if not any(given.is_length for given in loaded_model.inputs):
            raise
        try:  # What was taken for a length may be the number of a speaker or a class.
            labels = tuple(replace(given, is_length=False) for given in loaded_model.inputs)
            return trace_layers(replace(loaded_model, inputs=labels), settings)
        except ModelRaised:
            raise error from None
    for number, given in enumerate(trace.loaded_model.inputs, 1):
        if given.is_length and not loaded_model.swap:  # The whole model's trace has noted it, by the user's count.
            trace = trace.noting(f"Input {number} is taken for the length of each row.")
    return trace


def _with_lists_of_steps(baseline: Baseline) -> Baseline:
    """Stacks each returned list that grows with the input. Taken one by one, its items would look like heads."""
    loaded_model, timing = baseline.trace.loaded_model, baseline.analysis.timing
    assert timing is not None
    outputs = zip(baseline.trace.returned, baseline.trace.network.outputs)
    steps = (
        list_name(hook_point.name)
        for (hook_point, _), output in outputs
        if (timing.fields[output.layer].size or 1) == 1 and isinstance(hook_point, Returned)
    )
    lists = {name for name, count in Counter(steps).items() if count > 1}
    if not lists:
        return baseline
    paths = (
        baseline.runs.path(loaded_model.at(length))
        for length in (loaded_model.length, 2 * loaded_model.length, loaded_model.length // 2)
    )
    counts = [Counter(map(list_name, path.shapes)) for path in paths if isinstance(path, Path)]
    if len(counts) > 1:
        lists = {name for name in lists if len({count[name] for count in counts}) > 1}
    else:  # The model accepts only one length.
        lists = {name for name in lists if any(count[name] == loaded_model.length for count in counts)}
    stacked = (
        baseline.on(replace(loaded_model, step_lists=frozenset(lists)), "it returns a list of steps") if lists else None
    )
    return stacked or baseline


def _at_sufficient_length(baseline: Baseline) -> Baseline:
    """Replaces the trace with one of a longer input, if that shows more of the receptive field."""
    given, length = baseline.trace.loaded_model.length, with_room(baseline.analysis)
    note = f"A length of {given} is too short to show the field, so {length} was traced."
    longer = _at_length(baseline, length, note) if length > given else None
    return longer if longer and (given == 1 or _shows_more(longer.analysis, baseline.analysis)) else baseline


def _at_length(baseline: Baseline, length: int, note: str) -> Baseline | None:
    """Traces at another length; None if the model refuses it, or then lacks the reported layer."""
    other = baseline.on(baseline.trace.loaded_model.at(length), "the figures need another length")
    return other and other.noting(note)


def _shows_more(longer: Analysis, short: Analysis) -> bool:
    """Whether the longer trace shows more of the field. A field that merely scales with the input does not count."""
    long_fields, short_fields = (
        [analysis.timing.fields[end.layer] for end in analysis.reported if analysis.timing]
        for analysis in (longer, short)
    )
    return len(long_fields) != len(short_fields) or any(
        (new.reach != old.reach and (new.reach != Reach.UNKNOWN or old.reach <= Reach.PAST))
        or (new.jump == old.jump and new.rf != old.rf and not new.drifts)
        for new, old in zip(long_fields, short_fields)
    )


def _in_whole_hops(baseline: Baseline) -> Baseline:
    """Traces at a whole number of hops, if some of the lookahead is only padding that completes the last hop."""

    def lookahead(analysis: Analysis) -> float:
        lookaheads = [analysis.local_lookahead(end.layer) for end in analysis.reported]
        return max((ahead for ahead in lookaheads if ahead is not None), default=float("inf"))

    trace, given_lookahead = baseline.trace, lookahead(baseline.analysis)
    if not 0 < given_lookahead < float("inf") or baseline.whole_hops in (None, trace.loaded_model.length):
        return baseline
    note = f"The model pads its input up to a whole number of hops, so a length of {baseline.whole_hops} was traced."
    other = _at_length(baseline, baseline.whole_hops or 0, note)
    if other is None or lookahead(other.analysis) >= given_lookahead:
        return baseline
    whole = measured(other)
    return whole if lookahead(whole.analysis) < given_lookahead else baseline


def measured(baseline: Baseline) -> Baseline:
    """Measures the length function of each reported layer on the running model, and corrects the trace by it."""
    trace, layer, analysis, runs = baseline.trace, baseline.layer, baseline.analysis, baseline.runs
    time, returned = trace.network.time_axis, [hook_point for hook_point, _ in trace.returned]
    assert time is not None
    length_fns = (analysis.fields[end.layer][time].length_fn for end in analysis.reported)
    hop = lcm(hop_of(analysis), *(length_fn.advance for length_fn in length_fns if length_fn))
    growth = runs.growth(trace.loaded_model, returned, brief_length(analysis, trace.calls), hop)
    trace = along_growing_dims(trace, growth, runs)
    dims = map(growth.growing_dims, returned)
    outputs = (
        replace(output, grows=None if entry is None else bool(entry))
        for output, entry in zip(trace.network.outputs, dims)
    )
    network = with_fixed_sizes(replace(trace, network=replace(trace.network, outputs=tuple(outputs))), growth, runs)

    analysis, signals, whole_hops = analyse(network, layer), {}, None
    placed = {end.layer: hook_point_of(trace, end.layer) for end in analysis.reported}
    inner = [entry[0] for entry in placed.values() if entry and entry[0] not in returned]
    inner_growth = runs.growth(trace.loaded_model, inner, growth.base, hop) if inner else growth
    for end, watchable in sorted(placed.items()):
        traced, size = analysis.fields[end][time].length_fn, network.layers[end].size[time]
        watched = inner_growth if watchable and watchable[0] in inner else growth
        signal = watchable and signal_for(end, watchable, size if traced else None, time, watched)
        length_fn = None
        if signal and signal.dim is not None:
            length_fn = watched.length_fn(signal.hook_point, signal.dim, signal.inner * signal.outer, traced)
        if traced and size:
            whole_hops = (
                whole_hops or (length_fn if length_fn and length_fn.eats is None else traced).needs(size + 1) - 1
            )
            length_fn = true_length_fn(trace, end, traced, length_fn, watched.base, runs)
            network = retimed(network, end, length_fn)
        if signal:
            signals[end] = replace(signal, length_fn=length_fn)
    analysis = analysis if network is analysis.network else analyse(network, layer)
    return Baseline(
        replace(trace, network=network), layer, analysis, runs, trace.loaded_model.length, growth, signals, whole_hops
    )
