"""Finds how reports differ. It works on their JSON form, so a saved one serves as well as a fresh one."""

import os
from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from pathlib import Path

from rfcli.analysis.coverage import EFFECTIVE_SHARE
from rfcli.errors import RfcliError
from rfcli.project.files import read_file
from rfcli.project.jobs import Job
from rfcli.report.data import to_dict
from rfcli.report.effective import structural_estimates
from rfcli.report.json_form import SCHEMA, Json
from rfcli.tools.compare.saved import saved_reports

FIELD = ("rf", "jump", "offset", "holes", "reach", "lookahead")


def _reports_of(job: Job) -> list[Json]:
    """Gives the reports that a file holds, or else a fresh one with its effective field."""
    if os.path.isfile(job.model) and (saved := saved_reports(read_file(Path(job.model)), job.model)):
        return [report | {"name": f"{report['name']} ({job.model})"} for report in saved]
    verdict = job.verdict(enforced=False)
    effective = structural_estimates(verdict.analysis, verdict.analysis.reported[0].layer)
    return [to_dict(verdict) | {"effective": effective}]


def doubt_about(result: Json) -> str | None:
    """Says why a comparison that shows no change proves none; None if it does."""
    unknown = [side["name"] for side in result["targets"] if "unknown" in side["reach"]]
    return f"The field of {unknown[0]} is unknown, so a change in it could go unseen." if unknown else None


def comparison(jobs: Sequence[Job]) -> Json:
    """Sets the targets side by side. A saved report has no effective field, and that counts as no change."""
    reports = [report for job in jobs for report in _reports_of(job)]
    if len(reports) < 2:
        raise RfcliError("compare needs two targets or more")
    first, *others = sides = list(map(_side, reports))
    partings = [_parting(reports[0], other) for other in reports[1:]]
    compared = (*FIELD, "causal", "params", "macs", "further_outputs")
    changes = [key for key in compared if any(other[key] != first[key] for other in others)]
    if all(report["macs"] == reports[0]["macs"] for report in reports):  # An older report has only the traced cost.
        changes = [key for key in changes if key != "macs"]
    changes += ["layers"] * any(partings)
    return {"schema": SCHEMA, "targets": sides, "partings": partings, "changes": changes, "changed": bool(changes)}


def _side(report: Json) -> Json:
    effective = report.get("effective") or {}
    kernels = [layer["kernel"] for layer in report["layers"] if layer["type"].startswith("conv") and layer["kernel"]]
    return {
        "name": report["name"],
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


def _parting(ours: Json, theirs: Json) -> list[Json | None] | None:
    """Finds the first windows after which the fields differ. Names do not count, nor does a pad of its own."""
    if _is_rolled_up(ours) or _is_rolled_up(theirs):
        return None
    for pair in zip_longest(_windows(ours), _windows(theirs)):
        if None in pair or any(pair[0][key] != pair[1][key] for key in FIELD):
            return [layer and {key: layer[key] for key in ("name", "kernel", *FIELD)} for layer in pair]
    return None


def _windows(report: Json) -> list[Json]:
    found: list[Json] = []
    for layer in report["layers"]:
        slides = layer["kernel"] and layer["type"] not in ("pad", "crop")
        widens_reach = layer["reach"] != (found[-1]["reach"] if found else ["local"] * len(layer["reach"]))
        found += [layer] if slides or (widens_reach and any(layer["jump"])) else []
    return found
