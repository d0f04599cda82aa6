"""A report as JSON. Its keys are a public interface: docs/reports.md."""

import json
from collections.abc import Iterable
from typing import Any

from rfcli.analysis import Reported
from rfcli.analysis.coverage import beyond_the_input
from rfcli.analysis.evidence import Witness
from rfcli.errors import Place
from rfcli.network import INPUT, Network
from rfcli.report.effective import object_record, structural_estimates
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.model import Report, View
from rfcli.report.rows import Row, rows_of
from rfcli.rules import Finding
from rfcli.units import milliseconds, number


def to_json(report: Report, depth: int | None = None) -> str:
    return json.dumps(to_dict(report, depth))


def to_dict(report: Report, depth: int | None = None) -> Json:
    network, gate = report.network, report.gate
    outputs = [_summary(report, end) for end in report.analysis.reported]
    checks = {key: getattr(gate, key) for key in ("causal", "max_lookahead", "target", "max_rf", "no_holes")}
    return {
        "schema": SCHEMA,
        "name": network.name,
        "axes": list(network.axes),
        "rate": number(network.rate),
        "input": _listed(network.layers[INPUT].shape),
        "time_dim": network.time_dim,
        "layers": [layer_record(report, row) for row in rows_of(report, View(every_layer=True, depth=depth))],
        "summary": outputs[0],
        "outputs": outputs,
        "params": network.params,
        "macs": report.macs,
        "beyond_input": [network.layers[index].name for index in beyond_the_input(report.analysis)],
        "findings": list(map(_finding, report.findings)),
        "ignored": list(map(_finding, report.judged.ignored)),
        "notes": list(network.notes),
        "cross_check": _cross_check(report),
        "checks": checks | {"chunk": report.analysis.chunk} if gate.enforced else None,
        "passed": report.passed if gate.enforced else None,
    }


def _cross_check(report: Report) -> Json | None:
    checked = report.analysis.evidence.cross_check
    if checked is None:
        return None
    witness = checked.witness and witness_record(report.network, checked.witness)
    return {"runs": checked.runs, "obstacle": checked.obstacle, "witness": witness}


def witness_record(network: Network, witness: Witness) -> Json:
    figures = {key: getattr(witness, key) for key in ("output", "input", "change", "scale")}
    return {"layer": network.layers[witness.layer].name, **figures, "shape": list(witness.shape)}


def _finding(finding: Finding) -> Json:
    return {key: getattr(finding, key) for key in ("rule", "severity", "layer", "message", "help")} | _place(
        finding.place
    )


def layer_record(report: Report, row: Row) -> Json:
    layers, geometry = report.network.layers, row.geometry
    layer = layers[row.layer]
    return {
        "name": row.name,
        "type": row.type,
        "inputs": [layers[edge.source].name for edge in layer.edges] if row.name == layer.name else None,
        "kernel": geometry and geometry.kernel,
        "stride": geometry and [number(stride) for stride in geometry.stride],
        "dilation": geometry and geometry.dilation,
        "padding": geometry and [_listed(pair) for pair in geometry.padding],
        **_field(report, row.layer),
        "shape": _listed(layer.shape),
        "params": row.params,
        "macs": row.macs,
        **_place(layer.place),
    }


def _field(report: Report, layer: int) -> Json:
    network, fields = report.network, report.analysis.fields[layer]
    lookahead = report.analysis.lookahead(layer)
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
        "min_rf": list(report.analysis.narrowest[layer]),
        "jump": [number(field.jump) for field in fields],
        "offset": [field.offset for field in fields],
        "holes": [field.holes for field in fields],
        "reach": [str(field.reach) for field in fields],
        "reach_from": [network.layers[field.reach_from].name if field.reach_from else None for field in fields],
        "lookahead": lookahead,
        "ms": in_milliseconds,
    }


def _summary(report: Report, end: Reported) -> Json:
    analysis, size = report.analysis, report.object_size
    clock = analysis.timing and analysis.timing.fields[end.layer].clock
    return {
        "layer": report.network.layers[end.layer].name,
        "output": end.output,
        "head": None if end.head is None else report.network.layers[end.head].name,
        **_field(report, end.layer),
        "causal": report.analysis.is_causal(end.layer),
        "first_due": clock.due(0) if clock else None,
        "object": size and object_record(analysis, end.layer, size, structural_estimates(analysis, end.layer)),
    }


def _listed(values: Iterable[Any] | None) -> list[Any] | None:
    return None if values is None else list(values)


def _place(place: Place | None) -> Json:
    return {"file": place and place.file, "line": place and place.line}
