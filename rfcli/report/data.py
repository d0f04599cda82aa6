"""A report as JSON. Its keys are a public interface, documented in docs/reports.md."""

import json
from collections.abc import Iterable, Sequence
from math import isfinite
from typing import Any

from rfcli.analysis import (
    Answer,
    Counterexample,
    Field,
    Latency,
    Mismatch,
    Reported,
    ScenarioResult,
    SignalFigures,
    StreamCheck,
    StreamRun,
)
from rfcli.analysis.coverage import beyond_the_input
from rfcli.analysis.questions import BlindSpot, Horizon, MaxLookahead, Padded, Question
from rfcli.errors import Place
from rfcli.network import INPUT, Network
from rfcli.report.effective import object_record, structural_estimates
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.rows import Row, View, rows_of
from rfcli.rules import Finding, Verdict
from rfcli.units import FrameRate, millimetres, milliseconds, number


def to_json(verdict: Verdict, depth: int | None = None) -> str:
    return json.dumps(to_dict(verdict, depth))


def to_dict(verdict: Verdict, depth: int | None = None) -> Json:
    network, gate = verdict.network, verdict.gate
    outputs = [_summary(verdict, end) for end in verdict.analysis.reported]
    checks = {key: getattr(gate, key) for key in ("causal", "max_lookahead", "max_latency", "no_holes")}
    for key, length in (("target", gate.target), ("max_rf", gate.max_rf)):
        by_axis = length and list(map(verdict.analysis.by_axis(length).get, range(len(network.axes))))
        checks |= {key: length and int(length), f"{key}_by_axis": by_axis}
    checks |= {"chunk": verdict.analysis.chunk, "segments": list(gate.segments) or None}
    checks |= {"free": [name.strip("`") for name in gate.free]}
    return {
        "schema": SCHEMA,
        "name": network.name,
        "axes": list(network.axes),
        "rate": number(network.rate),
        "frame_hop": network.rate.hop if isinstance(network.rate, FrameRate) else None,
        "spacing": network.spacing and list(map(number, network.spacing)),
        "input": _listed(network.layers[INPUT].shape),
        "measured_from": start_record(network),
        "time_dim": network.time_dim,
        "layers": [layer_record(verdict, row) for row in rows_of(verdict, View(every_layer=True, depth=depth))],
        "summary": outputs[0],
        "outputs": outputs,
        "signals": [_signal(verdict, figures) for figures in verdict.analysis.evidence.signals],
        "questions": list(map(_answer, verdict.analysis.evidence.answers)),
        "params": network.params,
        "macs": verdict.network.macs,
        "given": network.given_cost and {"input": list(network.given_cost[0]), "macs": network.given_cost[1]},
        "beyond_input": [network.layers[index].name for index in beyond_the_input(verdict.analysis)],
        "findings": list(map(_finding, verdict.findings)),
        "ignored": list(map(_finding, verdict.judged.ignored)),
        "notes": list(network.notes),
        "scenarios": list(map(_scenario, verdict.analysis.evidence.scenarios)),
        "left_out": [*(network.start.left_out if network.start else ()), *verdict.analysis.evidence.left_out],
        "cross_check": _cross_check(verdict),
        "stream": _stream(verdict.analysis.evidence.stream),
        "checks": checks if gate.enforced else None,
        "passed": verdict.passed if gate.enforced else None,
    }


def start_record(network: Network) -> Json | None:
    """Returns the record of the layer whose positions the figures count; None if they count the input's."""
    if (start := network.start) is None:
        return None
    return {
        "layer": start.name,
        "jump": [number(start.jump_on(axis)) for axis in network.axes],
        "bypasses": [
            {"source": bypass.source.known_as, "reader": bypass.reader, "when": bypass.when}
            for bypass in start.bypasses
        ],
    }


def _signal(verdict: Verdict, figures: SignalFigures) -> Json:
    alone = figures.analysis
    fields = alone.fields[alone.reported[0].layer] if alone else ()
    return {
        "input": figures.input.title.strip("`"),
        "axes": [axis for axis, _ in figures.input.axes],
        "rate": number(figures.input.rate),
        "rf": [field.rf for field in fields] or None,
        "holes": [field.holes for field in fields] or None,
        "reach": [str(field.reach) for field in fields] or None,
        "lookahead": verdict.analysis.signal_lookahead(figures),
    }


def _question(question: Question) -> Json:
    """Returns the option that asks a question, and its value."""
    if isinstance(question, MaxLookahead):
        option, order = (
            "lookahead" if question.is_exact else "max_lookahead",
            "raster" if question.is_raster else "time",
        )
        return {"question": option, "value": question.budget + question.shared_budget, "order": order}
    if isinstance(question, Horizon):
        return {"question": "horizon", "value": question.steps}
    if isinstance(question, Padded):
        return {"question": "padded" if question.is_about_values else "reads_padding", "value": question.side}
    return {"question": "blind_spot" if isinstance(question, BlindSpot) else "segments", "value": None}


def _answer(answer: Answer) -> Json:
    question, breach = answer.question, answer.breach
    return {
        **_question(question),
        "input": question.name and question.name.strip("`"),
        "holds": answer.holds,
        "ahead": None if answer.has_no_bound or answer.doubt else answer.ahead,
        "breach": breach
        and {"layer": breach.layer and breach.layer.known_as, "when": answer.scenario.when, "change": breach.change},
    }


def _scenario(result: ScenarioResult) -> Json:
    scenario = result.scenario
    return {
        "length": result.length,
        "size": _listed(scenario.size),
        "rows": result.rows,
        "padding": str(scenario.padding),
        **{key: getattr(scenario, key) for key in ("padding_token", "training", "seed", "earlier_length", "device")},
        **{key: getattr(scenario, key) for key in ("has_free_borders", "has_autocast")},
        "end": str(result.end),
        "traced": result.is_traced,
        "cross_checked": result.is_cross_checked,
        "reason": result.reason,
    }


def _cross_check(verdict: Verdict) -> Json | None:
    checked = verdict.analysis.evidence.cross_check
    if checked is None:
        return None
    example = [counterexample_record(verdict.network, example) for example in verdict.analysis.evidence.counterexamples]
    return {"runs": checked.runs, "obstacle": checked.obstacle, "witness": next(iter(example), None)}


def _stream(check: StreamCheck | None) -> Json | None:
    def mismatch(found: Mismatch) -> Json:
        figures = {key: getattr(found, key) for key in ("chunk", "output", "module", "problem")}
        return figures | {"sample": found.samples.start, "size": found.size if isfinite(found.size) else None}

    def record(run: StreamRun) -> Json:
        plain = ("chunks", "delay", "warm_up", "difference", "refusal", "rows", "prompt", "longest")
        figures = {key: getattr(run, key) for key in plain}
        return figures | {"sizes": list(run.sizes), "mismatch": run.mismatch and mismatch(run.mismatch)}

    if check is None:
        return None
    return {
        "name": check.name,
        "length": check.length,
        "equal": not check.failed,
        "runs": list(map(record, check.runs)),
        "tolerated": list(map(record, check.tolerated)),
        "notes": list(check.notes),
    }


def counterexample_record(network: Network, found: Counterexample) -> Json:
    figures = {key: getattr(found, key) for key in ("output", "input", "change", "scale")}
    return {
        "layer": network.layers[found.layer].name,
        **figures,
        "shape": list(found.shape),
        "when": found.scenario.when,
    }


def _finding(finding: Finding) -> Json:
    return {key: getattr(finding, key) for key in ("rule", "severity", "layer", "message", "help")} | _place(
        finding.place
    )


def layer_record(verdict: Verdict, row: Row) -> Json:
    layers, geometry = verdict.network.layers, row.geometry
    layer = layers[row.layer]
    return {
        "name": row.name,
        "type": row.type,
        "inputs": [layers[edge.source].name for edge in layer.edges] if row.name == layer.name else None,
        "kernel": geometry and geometry.kernel,
        "stride": geometry and [number(stride) for stride in geometry.stride],
        "dilation": geometry and geometry.dilation,
        "padding": geometry and [_listed(pair) for pair in geometry.padding],
        **_field(verdict, row.layer),
        "shape": _listed(layer.shape),
        "params": row.params,
        "macs": row.macs,
        **_place(layer.place),
    }


def _field(verdict: Verdict, layer: int) -> Json:
    network, fields = verdict.network, verdict.analysis.fields[layer]
    lookahead = verdict.analysis.lookahead(layer)
    in_milliseconds = None
    if network.rate and network.time_axis is not None:
        time = fields[network.time_axis]
        lengths = {"rf": time.rf, "jump": time.jump, "offset": time.offset, "holes": time.holes}
        in_milliseconds = {
            key: None if length is None else milliseconds(length, network.rate)
            for key, length in (lengths | {"lookahead": lookahead}).items()
        }
    return {
        "rf": [field.rf for field in fields],
        "min_rf": list(verdict.analysis.narrowest[layer]),
        "jump": [number(field.jump) for field in fields],
        "offset": [field.offset for field in fields],
        "holes": [field.holes for field in fields],
        "reach": [str(field.reach) for field in fields],
        "reach_from": [network.layers[field.reach_from].name if field.reach_from else None for field in fields],
        "lookahead": lookahead,
        "ms": in_milliseconds,
        "mm": _in_millimetres(network, fields),
    }


def _in_millimetres(network: Network, fields: Sequence[Field]) -> Json | None:
    def along_each_axis(key: str) -> list[float | None]:
        pairs = ((getattr(field, key), network.spacing_on(axis)) for axis, field in enumerate(fields))
        return [None if length is None or not spacing else millimetres(length, spacing) for length, spacing in pairs]

    return {key: along_each_axis(key) for key in ("rf", "jump", "offset", "holes")} if network.spacing else None


def _summary(verdict: Verdict, end: Reported) -> Json:
    analysis, size = verdict.analysis, verdict.gate.object_size
    length_fn = analysis.timing and analysis.timing.fields[end.layer].length_fn
    field, latency = _field(verdict, end.layer), analysis.latency(end.layer)
    if field["ms"] and verdict.network.rate:
        field["ms"]["latency"] = latency and milliseconds(latency.samples, verdict.network.rate)
    return {
        "layer": verdict.network.layers[end.layer].name,
        "title": verdict.network.title_of(end.layer),
        "output": end.output,
        "head": None if end.head is None else verdict.network.layers[end.head].name,
        **field,
        **latency_record(latency),
        "causal": verdict.analysis.is_causal_in_every_signal(end.layer),
        "first_due": length_fn.due(0) if length_fn else None,
        "object": size and object_record(analysis, end.layer, size, structural_estimates(analysis, end.layer)),
    }


def latency_record(latency: Latency | None) -> Json:
    shares = latency and [{"layer": share.layer.known_as, "samples": share.samples} for share in latency.shares]
    return {"latency": latency and latency.samples, "latency_shares": shares}


def _listed(values: Iterable[Any] | None) -> list[Any] | None:
    return None if values is None else list(values)


def _place(place: Place | None) -> Json:
    return {"file": place and place.file, "line": place and place.line}
