"""Chooses the chunk at which a step graph is judged, and how many calls of it are run."""

from dataclasses import replace
from math import inf

from rfcli.analysis import Analysis
from rfcli.errors import RfcliError
from rfcli.frontends.pytorch.trace import Trace, trace_layers
from rfcli.gate.baseline import Baseline
from rfcli.gate.hook_points import hook_point_of, signal_for
from rfcli.gate.runs import Failure, Runs, attempted
from rfcli.model.loaded_model import LoadedModel
from rfcli.model.runner import Returned
from rfcli.model.stepwise import Chunking, Stepwise
from rfcli.network import Reach, ceil_div
from rfcli.probe.growth import Growth

_SHORTEST_STREAM = 32
"""The minimum length of the stream, in samples. It only affects the shapes and the cost that are shown."""
_MOST_NODE_RUNS = 300_000
"""The limit on node executions in one run of a whole stream. This many take about a second."""


def step_graph_baseline(trace: Trace, layer: str | None, *, tries_a_long_chunk: bool) -> Baseline:
    loaded_model, stream = trace.loaded_model, _stream_of(trace.loaded_model)
    if loaded_model.segments:
        raise RfcliError(f"{loaded_model.name} is a step graph, which knows no borders, so it takes no --segments")
    baseline = Baseline.unmeasured(trace, layer, Runs(loaded_model))
    if tries_a_long_chunk and stream.chunking.long_chunk:
        baseline = _at_the_long_chunk(baseline)
    loaded_model, chunking = baseline.trace.loaded_model, _stream_of(baseline.trace.loaded_model).chunking
    length = max(loaded_model.length, _length_for(loaded_model, 2 * _widest(baseline.analysis)))
    overlap = f", {chunking.hop} apart" * (chunking.hop != chunking.chunk)
    trace = trace_layers(loaded_model.at(length), trace.settings)
    if not chunking.stated:  # Otherwise the note on the metadata has the hop.
        trace = trace.noting(f"It is run in chunks of {chunking.chunk}{overlap}.")
    return _baseline_with_signals(trace, layer, baseline.runs)


def _at_the_long_chunk(baseline: Baseline) -> Baseline:
    """Switches to a longer chunk, which has more future to read, if it shows more lookahead or the same field."""
    given = _stream_of(baseline.trace.loaded_model).chunking
    chunking = given.with_long_chunk()
    other = _in_chunks(baseline, chunking)
    if _lookahead(other.analysis) <= _lookahead(baseline.analysis):
        return other if _figures(other.analysis) == _figures(baseline.analysis) else baseline
    if _lookahead(other.analysis) < inf and _reads_further_again(other, chunking):
        other = _in_chunks(baseline, replace(chunking, lookahead_grows=True))
    advice = f"If it always gets chunks of {given.chunk}, say so with --chunk."
    return other.noting(f"Its length is open, and in a longer chunk it reads further ahead. {advice}")


def _in_chunks(baseline: Baseline, chunking: Chunking) -> Baseline:
    loaded_model = baseline.trace.loaded_model
    model = Stepwise(_stream_of(loaded_model).step, chunking, {})
    longer = replace(loaded_model, model=model).at(chunking.length(chunking.fewest_calls))
    trace = trace_layers(longer, baseline.trace.settings)
    return Baseline.unmeasured(trace, baseline.layer, Runs(trace.loaded_model))


def _reads_further_again(baseline: Baseline, chunking: Chunking) -> bool:
    """Whether the lookahead grows once more in a chunk of twice the length. If that cannot be traced, it may."""
    doubled = replace(chunking, chunk=2 * chunking.chunk, hop=2 * chunking.hop)
    longest = attempted(lambda: _in_chunks(baseline, doubled))
    return isinstance(longest, Failure) or _lookahead(longest.analysis) > _lookahead(baseline.analysis)


def _lookahead(analysis: Analysis) -> float:
    lookaheads = (analysis.lookahead(end.layer) for end in analysis.reported)
    return max(inf if ahead is None else ahead for ahead in lookaheads)


def _figures(analysis: Analysis) -> list[object]:
    fields = (analysis.fields[end.layer][0] for end in analysis.reported)
    return [(field.rf, field.jump, field.holes, field.reach) for field in fields]


def _widest(analysis: Analysis) -> int:
    """Returns how far back the widest reported window reaches, its delay included."""
    fields = (analysis.fields[end.layer][0] for end in analysis.reported)
    return max(max(field.rf or 0, -(field.offset or 0)) for field in fields)


def _baseline_with_signals(trace: Trace, layer: str | None, runs: Runs) -> Baseline:
    outputs = tuple(replace(output, grows=True) for output in trace.network.outputs)
    baseline = Baseline.unmeasured(replace(trace, network=replace(trace.network, outputs=outputs)), layer, runs)
    signals, growth = {}, _growth(trace)
    for end in baseline.analysis.reported:
        field, placed = baseline.analysis.fields[end.layer][0], hook_point_of(trace, end.layer, Returned)
        if placed and field.size:
            signals[end.layer] = replace(
                signal_for(end.layer, placed, field.size, 0, growth), length_fn=field.length_fn
            )
    is_known = any(baseline.analysis.fields[end.layer][0].reach != Reach.UNKNOWN for end in baseline.analysis.reported)
    return replace(
        baseline, given_length=trace.loaded_model.length, growth=growth if is_known else None, signals=signals
    )


def in_few_calls(baseline: Baseline) -> Baseline:
    """Returns the baseline with a short stream to run, which is still longer than any delay of the outputs."""
    timing, chunking = baseline.analysis.timing, _stream_of(baseline.trace.loaded_model).chunking
    assert timing is not None
    delay = max(0, *(-(timing.lead[end.layer] or 0) for end in baseline.analysis.reported))
    return _run_at(baseline, chunking.length(chunking.fewest_calls + ceil_div(delay, chunking.hop)))


def with_room_for_windows(baseline: Baseline) -> Baseline:
    """Lengthens a step graph's stream enough to test its windows, if that is affordable."""
    loaded_model = baseline.trace.loaded_model
    if not isinstance(loaded_model.model, Stepwise):
        return baseline
    length = _length_for(loaded_model, 4 * _widest(baseline.analysis))
    is_affordable = (
        loaded_model.model.chunking.calls(length) * len(list(loaded_model.model.modules())) <= _MOST_NODE_RUNS
    )
    return _run_at(baseline, length) if is_affordable else in_few_calls(baseline)


def _run_at(baseline: Baseline, length: int) -> Baseline:
    trace = replace(baseline.trace, loaded_model=baseline.trace.loaded_model.at(length))
    return replace(baseline, trace=trace, given_length=length, growth=_growth(trace))


def _growth(trace: Trace) -> Growth:
    chunking, hook_points = _stream_of(trace.loaded_model).chunking, [hook_point for hook_point, _ in trace.returned]
    return Growth(trace.loaded_model, hook_points, chunking.length(chunking.fewest_calls), chunking.hop)


def _length_for(loaded_model: LoadedModel, samples: int) -> int:
    chunking = _stream_of(loaded_model).chunking
    return chunking.length(max(chunking.fewest_calls, ceil_div(max(samples, _SHORTEST_STREAM), chunking.hop)))


def _stream_of(loaded_model: LoadedModel) -> Stepwise:
    assert isinstance(loaded_model.model, Stepwise)
    return loaded_model.model
