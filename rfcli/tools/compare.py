"""`rfcli compare`: networks or saved reports side by side. It works on their JSON form, so either will do."""

import json
import os
from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from rfcli.analysis.coverage import EFFECTIVE_SHARE
from rfcli.errors import Place, RfcliError, listing
from rfcli.project.files import read_file
from rfcli.project.jobs import Job
from rfcli.report.columns import shape_text
from rfcli.report.data import to_dict
from rfcli.report.effective import structural_estimates
from rfcli.report.json_form import SCHEMA, Json
from rfcli.report.screen import Column, Screen
from rfcli.rules.phrases import abbreviated, per_axis
from rfcli.units import decimal

FIELD = ("rf", "jump", "offset", "holes", "reach", "lookahead")
_LABELS = {
    "measured_from": "measured from",
    "bypasses": "bypassed from",
    **{key: key for key in (*FIELD, "causal")},
    "rf": "RF",
    "effective_rule": "effective, by rule",
    "effective_paths": "effective, by paths",
    "kernel_weights": "weights per channel pair",
    "params": "parameters",
    "input": "input",
    "macs": "multiply-adds on it",
}


class _Field(BaseModel):
    rf: list[int | None] = Field(min_length=1)
    jump: list[int | float | None] = Field(min_length=1)
    offset: list[int | None] = Field(min_length=1)
    holes: list[int | None] = Field(min_length=1)
    reach: list[str] = Field(min_length=1)
    lookahead: int | None


class _Layer(_Field):
    name: str
    type: str
    kernel: list[int | None] | None = None


class _Summary(_Field):
    layer: str
    causal: bool | None = None


class _Given(BaseModel):
    input: list[int | None]
    macs: int | None


class _Bypass(BaseModel):
    source: str


class _Start(BaseModel):
    layer: str
    bypasses: list[_Bypass]


class _Report(BaseModel):
    name: str
    axes: list[str]
    layers: list[_Layer]
    summary: _Summary
    outputs: list[_Summary] = Field(default_factory=list)
    params: int | None = None
    macs: int | None = None
    input: list[int | None] | None = None
    given: _Given | None = None
    measured_from: _Start | None = None


def saved_reports(content: bytes, file: str) -> list[Json] | None:
    """Reads the JSON reports in a file; None if it has none, since a spec may be JSON too."""
    rest = content.decode(json.detect_encoding(content), "replace").strip()
    if not rest.startswith("{") or '"schema"' not in rest:
        return None
    reports = []
    while rest:
        try:
            data, end = json.JSONDecoder().raw_decode(rest)
            if data["schema"] > SCHEMA:
                raise RfcliError(f"a report of schema {data['schema']} needs a newer rfcli", Place(file))
            reports.append(_Report.model_validate(data).model_dump())
        except ValidationError as invalid:
            key = ".".join(map(str, invalid.errors()[0]["loc"]))
            raise RfcliError(f"not a whole report: {key}: {invalid.errors()[0]['msg']}", Place(file)) from None
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise RfcliError(f"not a whole report: {error}", Place(file)) from None
        rest = rest[end:].lstrip()
    return reports


def _reports_of(job: Job) -> list[Json]:
    """Returns the saved reports in the target's file, or else a new report with its effective field."""
    if os.path.isfile(job.model) and (saved := saved_reports(read_file(Path(job.model)), job.model)):
        return [report | {"name": f"{report['name']} ({job.model})"} for report in saved]
    verdict = job.verdict(enforced=False)
    effective = structural_estimates(verdict.analysis, verdict.analysis.reported[0].layer)
    return [to_dict(verdict) | {"effective": effective}]


def doubt_about(result: Json) -> str | None:
    """Explains why an unchanged comparison proves nothing, if some target's field is unknown."""
    unknown = [side["name"] for side in result["targets"] if "unknown" in side["reach"]]
    return f"The field of {unknown[0]} is unknown, so a change in it could go unseen." if unknown else None


def comparison(jobs: Sequence[Job]) -> Json:
    """Compares the targets. A saved report has no effective field, which does not count as a change."""
    reports = [report for job in jobs for report in _reports_of(job)]
    if len(reports) < 2:
        raise RfcliError("compare needs two targets or more")
    first, *others = sides = list(map(_target_summary, reports))
    partings = [_first_difference(reports[0], other) for other in reports[1:]]
    compared = (*FIELD, "causal", "params", "macs", "further_outputs")
    changes = [key for key in compared if any(other[key] != first[key] for other in others)]
    if all(report["macs"] == reports[0]["macs"] for report in reports):  # An older report has only the traced cost.
        changes = [key for key in changes if key != "macs"]
    # New names alone are no change.
    changes += [key for key in ("measured_from", "bypasses") if len({bool(side[key]) for side in sides}) > 1]
    changes += ["layers"] * any(partings)
    return {"schema": SCHEMA, "targets": sides, "partings": partings, "changes": changes, "changed": bool(changes)}


def _target_summary(report: Json) -> Json:
    effective = report.get("effective") or {}
    kernels = [layer["kernel"] for layer in report["layers"] if layer["type"].startswith("conv") and layer["kernel"]]
    start = report["measured_from"] or {"layer": None, "bypasses": []}
    return {
        "name": report["name"],
        "measured_from": start["layer"],
        "bypasses": [bypass["source"] for bypass in start["bypasses"]] or None,
        **{key: report["summary"][key] for key in ("layer", *FIELD, "causal")},
        "effective_rule": [rf and float(EFFECTIVE_SHARE * rf) for rf in report["summary"]["rf"]],
        "effective_paths": (effective.get("structure") or {}).get("half_peak"),
        "kernel_weights": None if _is_rolled_up(report) else sum(prod(filter(None, kernel)) for kernel in kernels),
        "params": report["params"],
        **{key: (report["given"] or report)[key] for key in ("input", "macs")},
        "further_outputs": [{key: output[key] for key in (*FIELD, "causal")} for output in report["outputs"][1:]],
    }


def _is_rolled_up(report: Json) -> bool:
    return any(layer["type"] == "block" for layer in report["layers"])


def _first_difference(ours: Json, theirs: Json) -> list[Json | None] | None:
    """Finds the first pair of window layers whose fields differ. Names and separate padding layers are ignored."""
    if _is_rolled_up(ours) or _is_rolled_up(theirs):
        return None
    for pair in zip_longest(_windows(ours), _windows(theirs)):
        if None in pair or any(pair[0][key] != pair[1][key] for key in FIELD):
            return [layer and {key: layer[key] for key in ("name", "kernel", *FIELD)} for layer in pair]
    return None


def _windows(report: Json) -> list[Json]:
    windows: list[Json] = []
    for layer in report["layers"]:
        slides = layer["kernel"] and layer["type"] not in ("pad", "crop")
        widens_reach = layer["reach"] != (windows[-1]["reach"] if windows else ["local"] * len(layer["reach"]))
        windows += [layer] if slides or (widens_reach and any(layer["jump"])) else []
    return windows


def print_comparison(screen: Screen, result: Json) -> None:
    sides = result["targets"]
    letters = [chr(ord("A") + index) if len(sides) <= 26 else str(index + 1) for index in range(len(sides))]
    for letter, side in zip(letters, sides):
        screen.wrapped(f"{letter}  ", f"{side['name']}, at {side['layer']}")
    screen.line()
    keys = [key for key in _LABELS if any(side[key] is not None for side in sides)]
    rows = [[_cell(key, side[key]) for side in sides] for key in keys]
    differs = [len(set(row) - {"-"}) > 1 or key in result["changes"] for key, row in zip(keys, rows)]
    columns = [Column(letter, cells) for letter, cells in zip(letters, zip(*rows))]
    labels = Column("", [_LABELS[key] for key in keys], numeric=False)
    screen.table(
        [labels, *columns, Column("", ["*" * is_different for is_different in differs])],
        ["yellow" * is_different for is_different in differs],
    )
    screen.wrapped("", "* differs. By paths is the width above half the peak." if any(differs) else "", "dim")
    screen.line()
    for letter, difference in zip(letters[1:], result["partings"]):
        if difference:
            screen.wrapped("", f"{letters[0]} and {letter} first part at:")
            for mark, layer in zip((letters[0], letter), difference):
                screen.wrapped(f"  {mark}  ", _layer_text(layer, difference))
    if rolled_up := [letter for letter, side in zip(letters, sides) if side["kernel_weights"] is None]:
        screen.wrapped("", f"The layers of {listing(rolled_up)} were not compared: --depth has rolled them up.")
    elif "layers" not in result["changes"]:
        screen.wrapped("", "Their windows are the same, layer by layer." if result["changed"] else "Nothing differs.")
    if "further_outputs" in result["changes"]:
        screen.wrapped("", "Their further outputs differ; --format json lists them.")


def _cell(key: str, value: Any) -> str:
    if key == "input" and value:
        return shape_text(tuple(value))
    if key == "bypasses" and value:
        return listing(value)
    if isinstance(value, list):
        return per_axis([decimal(part) if isinstance(part, float) else part for part in value])
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "no"}[value]
    return abbreviated(value) if key == "macs" else f"{value:,}" if key == "params" else str(value)


def _layer_text(layer: Json | None, parting: list[Json | None]) -> str:
    if layer is None:
        return "its end"
    keys = [key for key in FIELD if key == "rf" or any(other and other[key] != layer[key] for other in parting)]
    kernel = [f"kernel {per_axis(layer['kernel'])}"] if layer["kernel"] else []
    return f"{layer['name']}: {', '.join([*kernel, *(f'{_LABELS[key]} {_cell(key, layer[key])}' for key in keys)])}"
