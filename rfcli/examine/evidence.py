"""Gathers what one trace cannot show: other lengths, other rows, training mode, and the running model."""

from dataclasses import replace

from rfcli.analysis import NO_EVIDENCE, Analysis, Evidence, Remark
from rfcli.analysis.segments import crossings
from rfcli.examine.timed import Timed
from rfcli.examine.timing import timed_trace
from rfcli.examine.variants import in_training, traced_evidence
from rfcli.examine.witnesses import cross_checked, segments_checked, windows_checked, without_unconfirmed_leaks
from rfcli.model.sandbox import Stopped, quietly
from rfcli.network import INPUT, Edge, Unknown

_CONTRADICTED = "the running model contradicts the trace"


def with_evidence(timed: Timed, analysis: Analysis, *, may_pass: bool, windows: bool) -> Analysis:
    """Puts the analysis to the test before a verdict rests on it.

    `may_pass` says that the trace alone would pass as causal, or within its budget. With `windows`, the verdict
    rests on the width of the field.
    """
    try:
        return _examined(timed, analysis, may_pass, windows)
    except Stopped as stop:
        layer = replace(analysis.network.layers[analysis.reported[0].layer], place=stop.place)
        when = "in training mode" if stop.training else "on another input"
        remark = Remark(layer, f"the run was stopped in its sandbox, since it {stop.action}", when=when)
        return replace(analysis, evidence=Evidence(unknown=(remark,)))


def _examined(timed: Timed, analysis: Analysis, may_pass: bool, windows: bool) -> Analysis:
    evidence = NO_EVIDENCE
    if timed.growth and not may_pass:
        analysis = without_unconfirmed_leaks(timed, analysis)
    elif timed.growth:
        evidence = traced_evidence(timed, analysis)
        if timed.trace.relied_on & timed.trace.settings.lessons.updated_buffers:
            return _with_updated_buffers_free(timed, analysis, windows)
        evidence = replace(evidence, cross_check=cross_checked(timed, replace(analysis, evidence=evidence)))
    if (segments := timed.trace.subject.segments) and timed.growth and not evidence.witness:
        evidence = evidence if may_pass else Evidence(tuple(in_training(timed, analysis)))
        if not any(crossings(analysis, end.layer, segments) for end in analysis.reported):
            evidence = replace(evidence, cross_check=segments_checked(timed, evidence.cross_check))
    if windows and not evidence.witness:
        evidence = replace(evidence, cross_check=windows_checked(timed, analysis, evidence.cross_check))
    if (witness := evidence.witness) and (witness.input is not None or witness.axis is not None):
        analysis = _contradicted(analysis, witness.layer)
    return analysis if evidence is NO_EVIDENCE else replace(analysis, evidence=evidence)


def _contradicted(analysis: Analysis, index: int) -> Analysis:
    """Makes this layer unknown, since nothing that the trace says of it can be trusted."""
    network, layers = analysis.network, list(analysis.network.layers)
    layers[index] = replace(
        layers[index], edges=(*layers[index].edges, Edge(INPUT, (Unknown(_CONTRADICTED),) * len(network.axes)))
    )
    return analysis.of(replace(network, layers=tuple(layers)))


def _with_updated_buffers_free(timed: Timed, analysis: Analysis, windows: bool) -> Analysis:
    """Starts again, since training has changed a buffer that the trace took as fixed."""
    with quietly():
        again = timed_trace(timed.trace.subject, timed.layer, timed.trace.settings)
    network = replace(again.trace.network, name=analysis.network.name, rate=analysis.network.rate)
    again = replace(again, trace=replace(again.trace, relied_on=frozenset()))
    return with_evidence(
        again, replace(again.analysis, network=network, chunk=analysis.chunk), may_pass=True, windows=windows
    )
